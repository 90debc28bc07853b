"""The backend "tilewire" of torch.distributed.

`import torch` imports this through an entry point, so the rest waits for the first group.
"""

from __future__ import annotations

from typing import Any


def register() -> None:
    from torch import distributed

    if distributed.is_available():
        distributed.Backend.register_backend(
            "tilewire", _create, extended_api=True, devices=["cpu", "cuda"]
        )


def _create(options: Any, _backend_options: object) -> Any:
    from tilewire._distributed._creation import create_group

    return create_group(options)
