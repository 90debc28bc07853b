"""Compiles and launches bare_flags.cu through NVRTC and the driver, bypassing the compiler."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

from tilewire import _core

SOURCE = Path(__file__).with_suffix(".cu")
INCLUDE = Path(__file__).parents[1] / "include"
THREADS = 256
PITCH = 64  # Each PE's flags have cache lines of their own.


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("blocks", c_uint * 3),
        ("threads", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def _strings(items: Sequence[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(items))(*(item.encode() for item in items))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(os.getenv("TILEWIRE_LIBCUDA", "libcuda.so.1"))


def _call(function: str, *args: object) -> None:
    if result := getattr(_driver(), function)(*args):
        raise RuntimeError(f"{function} returned {result}")


@functools.cache
def cubin_for(sm: int) -> bytes:
    nvrtc, program = ctypes.CDLL(_core.nvrtc_version()[2]), c_void_p()
    headers = sorted(INCLUDE.glob("tilewire/device/*"))
    texts = _strings([header.read_text() for header in headers])
    names = _strings([str(header.relative_to(INCLUDE)) for header in headers])
    source = SOURCE.read_bytes()
    nvrtc.nvrtcCreateProgram(byref(program), source, b"bare_flags.cu", len(headers), texts, names)

    def fetch(part: str) -> bytes:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer.raw

    try:
        options = ["-std=c++20", "-default-device", f"-arch=sm_{sm}"]
        if nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
            raise RuntimeError(fetch("ProgramLog").decode())
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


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
