"""A small stand-in for nvshmem4py, which needs a real GPU."""
