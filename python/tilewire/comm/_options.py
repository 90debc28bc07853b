"""The options that `comm.run` and `comm.init` have in common."""

from __future__ import annotations

import operator
import os
from typing import NamedTuple, SupportsFloat

from tilewire import _core
from tilewire._errors import TileUnsupportedFeatureError

MAX_PES = 72
_LONGEST_TIMEOUT = 1e9  # seconds; its nanoseconds fit 64 bits


class Options(NamedTuple):
    gpus: int  # that the PEs may use; with none they run on the CPU
    timeout: float
    check: bool
    seed: int | None

    def require_supported_between_processes(self) -> None:
        if self.check or (self.seed is not None and self.gpus == 0):
            raise TileUnsupportedFeatureError(
                f"{'check=True' if self.check else 'A seed on the CPU'} needs all the PEs in one "
                "process: use comm.run, without a launcher"
            )


def read_options(device: str | None, timeout: float, check: bool, seed: int | None) -> Options:
    """The arguments, checked and completed from the environment."""
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f'device must be "cpu", "cuda" or None, not {device!r}')
    if not isinstance(timeout, SupportsFloat):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if seed is not None and not 0 < operator.index(seed) < 2**64:
        raise ValueError(f"seed must be a positive integer below 2**64, not {seed}")
    always_check, default_seed = _core.debug_options_requested()
    check = bool(check) or always_check
    if check and device == "cuda":
        raise ValueError('The checker runs on the CPU, so device must be "cpu" or None')
    gpus = 0 if check else _count_gpus(device)
    seed = default_seed if seed is None else operator.index(seed)
    return Options(gpus, min(timeout, _LONGEST_TIMEOUT), check, seed)


def _count_gpus(device: str | None) -> int:
    if device == "cpu":
        return 0
    # Streams share this many hardware queues, and a kernel that spins stalls its whole queue. The
    # driver reads the variable once, as it starts. A process that is one PE needs few, and under
    # MPS it takes them from a pool that all share.
    if _core.find_launcher() is None:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    return _core.gpu_count() if device == "cuda" or _core.has_gpu() else 0
