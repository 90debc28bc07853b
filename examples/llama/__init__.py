"""A tensor-parallel language model on `tilewire.ops`. Run `python -m examples.llama --help`."""
