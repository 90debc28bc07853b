"""Starts NVSHMEM among torch's processes and allocates from its heap. The tests use it too."""

import contextlib
import ctypes
import functools
import importlib.util
import os
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import distributed

from bench.row import Unavailable

INIT_WITH_UNIQUE_ID = 8
VERSION_1 = 1 << 16


def home() -> Path:
    """The folder with `lib` and `include`: that of the wheel which torch loads, or NVSHMEM_HOME."""
    with contextlib.suppress(ModuleNotFoundError):
        if wheel := importlib.util.find_spec("nvidia.nvshmem"):
            return Path(next(iter(wheel.submodule_search_locations or [])))
    if named := os.getenv("NVSHMEM_HOME"):
        return Path(named)
    raise Unavailable("needs NVSHMEM, from NVIDIA's wheel or in NVSHMEM_HOME")


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(home() / "lib" / "libnvshmem_host.so.3"))
    library.nvshmem_malloc.restype = c_void_p
    return library


def call(function: str, *args: object) -> None:
    if result := getattr(_library(), function)(*args):
        raise RuntimeError(f"{function} returned {result}")


def version() -> str:
    parts = [ctypes.c_int() for _ in range(3)]
    _library().nvshmemx_vendor_get_version_info(*map(byref, parts))
    return ".".join(str(part.value) for part in parts)


def _versioned(*structs: tuple[int, int]) -> "ctypes.Array[ctypes.c_int]":
    """Zeros for structs of (offset, bytes), the outermost first. Each starts with a version."""
    words = (ctypes.c_int * (structs[0][1] // 4))()
    for offset, size in structs:
        words[offset // 4] = VERSION_1 + size
    return words


@contextlib.contextmanager
def started() -> Iterator[None]:
    """Collective, on one machine. Each process of torch's default group becomes a PE."""
    os.environ.setdefault("NVSHMEM_REMOTE_TRANSPORT", "none")
    os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo")
    os.environ.setdefault("NVSHMEM_DISABLE_NCCL", "1")  # Only the host's collectives would use it.
    torch.cuda.synchronize()  # NVSHMEM takes the GPU of the current context.
    rank, identity = distributed.get_rank(), _versioned((0, 128))
    if rank == 0:
        call("nvshmemx_get_uniqueid", identity)
    distributed.broadcast(torch.frombuffer(identity, dtype=torch.int32), 0)
    attributes = _versioned((0, 144), (16, 128), (24, 24))
    call(
        "nvshmemx_set_attr_uniqueid_args", rank, distributed.get_world_size(), identity, attributes
    )
    call("nvshmemx_hostlib_init_attr", INIT_WITH_UNIQUE_ID, attributes)
    yield
    torch.cuda.synchronize()
    _library().nvshmemx_hostlib_finalize()


def tensor_at(address: int, length: int, dtype: torch.dtype) -> torch.Tensor:
    """A vector over GPU memory that the caller keeps alive."""
    size = length * dtype.itemsize
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    memory = SimpleNamespace(__cuda_array_interface__=interface)
    return torch.as_tensor(memory, device="cuda").view(dtype)


def empty(length: int, dtype: torch.dtype) -> torch.Tensor:
    """Collective: a vector on the heap, which lasts until NVSHMEM ends."""
    address = _library().nvshmem_malloc(c_size_t(length * dtype.itemsize))
    if not address:
        raise MemoryError(f"NVSHMEM's heap has no room for {length} elements of {dtype}")
    return tensor_at(address, length, dtype)
