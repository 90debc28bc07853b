"""The options that `comm.run` and `comm.init` have in common."""

from __future__ import annotations

import os

from tilewire import _core

MAX_PES = 64
LONGEST_TIMEOUT = 1e9  # seconds; its nanoseconds fit 64 bits


def check_options(device: str | None, timeout: float) -> None:
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f'device must be "cpu", "cuda" or None, not {device!r}')
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")


def count_gpus(device: str | None) -> int:
    """How many GPUs the PEs may use. With none they run on the CPU."""
    if device == "cpu":
        return 0
    # Streams share this many hardware queues, and a kernel that spins stalls its whole queue. The
    # driver reads the variable once, as it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    try:
        return _core.gpu_count()
    except RuntimeError:
        if device == "cuda":
            raise
        return 0
