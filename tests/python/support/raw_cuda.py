"""Compiles and launches hand-written CUDA over the device headers, bypassing the compiler."""

import ctypes
import functools
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import pytest
from devices import ALIGNMENT, GpuArray, address_of

from bench.bare_cuda import LaunchConfig, compile_cubin
from tilewire import _core

SOURCES = Path(__file__).with_name("primitives")
PREAMBLE = """\
#include "tilewire/device/ptx/memory.cuh"
#include "tilewire/device/numeric.cuh"
#include "tilewire/device/ptx/pipeline.cuh"
#include "tilewire/device/ptx/mma.cuh"
#include "tilewire/device/ptx/thread.cuh"
using namespace tilewire::device;
"""
SHARED_BYTES = 64 * 1024
MAX_DYNAMIC_SHARED_BYTES = 8
MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
MAP_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}


@functools.cache
def nvrtc():
    """The one that Tilewire uses. Raises RuntimeError where there is none."""
    return ctypes.CDLL(_core.nvrtc_version()[2])


def require_nvrtc():
    try:
        nvrtc()
    except RuntimeError as error:
        pytest.skip(str(error))


def source_of(name, **macros):
    defines = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    return defines + (SOURCES / f"{name}.cu").read_text()


@functools.cache
def compile_cuda(source, arch="sm_90a"):
    """The cubin of a source whose kernel is called `test`."""
    return compile_cubin(nvrtc(), "test.cu", PREAMBLE + source, ["--fmad=false", f"-arch={arch}"])


def aligned_bytes(count):
    spare = np.zeros(count + ALIGNMENT, np.uint8)
    return spare[-address_of(spare) % ALIGNMENT :][:count]


def tensor_map(gpu, array, box, swizzle=16):
    """A map of `array` for a `box` whose axes are in NumPy's order. A swizzle of 16 is none."""
    rank = array.ndim
    encoded = aligned_bytes(128)
    gpu.call(
        "cuTensorMapEncodeTiled",
        c_void_p(address_of(encoded)),
        MAP_TYPES[array.dtype.itemsize],
        rank,
        c_void_p(array.address),
        (c_uint64 * rank)(*array.shape[::-1]),
        (c_uint64 * rank)(*array.mirror.strides[-2::-1]),
        (c_uint32 * rank)(*box[::-1]),
        (c_uint32 * rank)(*[1] * rank),
        0,
        MAP_SWIZZLES[swizzle],
        0,
        0,
    )
    return encoded


def aligned_copy(values):
    """C-contiguous, and as aligned as a device's allocation."""
    copy = aligned_bytes(values.nbytes).view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def upload(gpu, values):
    return gpu.array(aligned_copy(values))


def load(gpu, source):
    module, function = c_void_p(), c_void_p()
    gpu.call("cuModuleLoadData", byref(module), compile_cuda(source))
    gpu.call("cuModuleGetFunction", byref(function), module, b"test")
    gpu.call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, c_int(SHARED_BYTES))
    return function


def start(gpu, function, *arguments, blocks=1, threads=128, stream=None):
    """An argument is a device array, an int, or a NumPy array that holds a parameter's bytes."""

    def parameter(argument):
        if isinstance(argument, GpuArray):
            return np.array(argument.address, np.uint64)
        return np.array(argument, np.int32) if isinstance(argument, int) else argument

    values = [parameter(argument) for argument in arguments]
    config = LaunchConfig((blocks, 1, 1), (threads, 1, 1), SHARED_BYTES, stream)
    pointers = (c_void_p * len(values))(*map(address_of, values))
    gpu.call("cuLaunchKernelEx", byref(config), function, pointers, None)


def run(gpu, source, *arguments, **shape):
    start(gpu, load(gpu, source), *arguments, **shape)
    gpu.synchronize()
