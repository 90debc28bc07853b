"""The host's calls, on the real NVSHMEM or the emulator's, for two processes of one machine."""

import ctypes
import time

import numpy as np
from devices import GpuArray, address_of

from nvshmem import bindings

INIT_WITH_UNIQUE_ID, INITIALISED, VERSION_1 = 8, 2, 1 << 16

Teams = {}
_identity = (ctypes.c_int * 32)(VERSION_1 + 128)
my_pe = bindings.library.nvshmem_my_pe


def init(rank, folder):
    if rank == 0:
        assert bindings.library.nvshmemx_get_uniqueid(_identity) == 0
        (folder / "draft").write_bytes(_identity)
        (folder / "draft").rename(folder / "id")
    while not (folder / "id").exists():
        time.sleep(0.01)
    ctypes.memmove(_identity, (folder / "id").read_bytes(), 128)
    attributes = (ctypes.c_int * 36)(VERSION_1 + 144, 0, 0, 0, VERSION_1 + 128, 0, VERSION_1 + 24)
    assert bindings.library.nvshmemx_set_attr_uniqueid_args(rank, 2, _identity, attributes) == 0
    bindings.hostlib_init_attr(INIT_WITH_UNIQUE_ID, attributes)


def finalize():
    bindings.hostlib_finalize()


def is_running():
    return bindings.library.nvshmemx_init_status() >= INITIALISED


def array(gpu, values):
    mirror = np.array(values)
    address = bindings.library.nvshmem_malloc(ctypes.c_size_t(mirror.nbytes))
    gpu._copy("cuMemcpyHtoDAsync_v2", address, address_of(mirror), mirror.nbytes)
    bindings.library.nvshmem_barrier_all()
    return GpuArray(mirror, mirror.view(np.uint8), address)
