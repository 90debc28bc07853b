"""Compiles and launches bare_flags.cu through NVRTC and the driver, bypassing the compiler."""

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p
from pathlib import Path

from bench.bare_cuda import LaunchConfig, compile_cubin
from tilewire import _core

SOURCE = Path(__file__).with_suffix(".cu")
THREADS = 256
PITCH = 64  # Each PE's flags have cache lines of their own.


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(os.getenv("TILEWIRE_LIBCUDA", "libcuda.so.1"))


def _call(function: str, *args: object) -> None:
    if result := getattr(_driver(), function)(*args):
        raise RuntimeError(f"{function} returned {result}")


@functools.cache
def cubin_for(sm: int) -> bytes:
    nvrtc = ctypes.CDLL(_core.nvrtc_version()[2])
    return compile_cubin(nvrtc, SOURCE.name, SOURCE.read_text(), [f"-arch=sm_{sm}"])


def launcher(stream: int, flags: int, me: int, pes: int, rounds: int) -> Callable[[], None]:
    """Loads the kernel for a PE. `flags` is the address of (pes, PITCH) int32 zeros, for all."""
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), cubin_for(_core.gpu_properties(0).sm))
    _call("cuModuleGetFunction", byref(function), module, b"flag_rounds")
    _call("cuFuncLoad", function)
    values = c_void_p(flags), c_int(PITCH), c_int(me), c_int(pes), c_int(rounds)
    config = LaunchConfig((1, 1, 1), (THREADS, 1, 1), 0, int(stream))

    def launch() -> None:
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        _call("cuLaunchKernelEx", byref(config), function, pointers, None)

    return launch
