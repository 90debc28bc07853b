"""Compiles and launches bare_flags.cu through NVRTC and the driver, bypassing the compiler."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p
from pathlib import Path

from bench.bare_cuda import LaunchConfig, call_driver, compile_cubin
from tilewire import _core

SOURCE = Path(__file__).with_suffix(".cu")
THREADS = 256
PITCH = 64  # Each PE's flags have cache lines of their own.


@functools.cache
def cubin_for(sm: int) -> bytes:
    nvrtc = ctypes.CDLL(_core.nvrtc_version()[2])
    return compile_cubin(nvrtc, SOURCE.name, SOURCE.read_text(), [f"-arch=sm_{sm}"])


def check_counts(counts: list[int], rounds: int) -> None:
    """`counts` has every flag, after any number of launches."""
    if len(set(counts)) > 1 or counts[0] % rounds:
        raise AssertionError(f"the bare rounds gave up, at the counts {sorted(set(counts))}")


def launcher(stream: int, flags: int, me: int, pes: int, rounds: int) -> Callable[[], None]:
    """Loads the kernel for a PE. `flags` is the address of (pes, PITCH) int32 zeros, for all."""
    module, function = c_void_p(), c_void_p()
    call_driver("cuModuleLoadData", byref(module), cubin_for(_core.gpu_properties(0).sm))
    call_driver("cuModuleGetFunction", byref(function), module, b"flag_rounds")
    call_driver("cuFuncLoad", function)
    values = c_void_p(flags), c_int(PITCH), c_int(me), c_int(pes), c_int(rounds)
    config = LaunchConfig((1, 1, 1), (THREADS, 1, 1), 0, int(stream))

    def launch() -> None:
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        call_driver("cuLaunchKernelEx", byref(config), function, pointers, None)

    return launch
