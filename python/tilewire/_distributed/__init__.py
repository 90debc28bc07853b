"""The backend "tilewire" of torch.distributed. `_tilewire_backend` registers it."""
