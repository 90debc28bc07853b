"""Hand-written CUDA over the device headers, through NVRTC and the driver. The tests use it too."""

import ctypes
import functools
import os
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[1] / "include"


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("blocks", c_uint * 3),
        ("threads", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(os.getenv("TILEWIRE_LIBCUDA", "libcuda.so.1"))


def call_driver(function: str, *args: object) -> None:
    if result := getattr(_driver(), function)(*args):
        raise RuntimeError(f"{function} returned {result}")


def _strings(items: Sequence[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(items))(*(item.encode() for item in items))


def compile_cubin(nvrtc: ctypes.CDLL, name: str, source: str, options: Sequence[str]) -> bytes:
    headers = sorted(INCLUDE.glob("tilewire/device/**/*.*"))
    texts = _strings([header.read_text() for header in headers])
    names = _strings([str(header.relative_to(INCLUDE)) for header in headers])
    program = c_void_p()
    nvrtc.nvrtcCreateProgram(
        byref(program), source.encode(), name.encode(), len(headers), texts, names
    )

    def fetch(part: str) -> bytes:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer.raw

    try:
        words = _strings(["-std=c++20", "-default-device", *options])
        if nvrtc.nvrtcCompileProgram(program, len(words), words):
            raise RuntimeError(fetch("ProgramLog").decode())
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
