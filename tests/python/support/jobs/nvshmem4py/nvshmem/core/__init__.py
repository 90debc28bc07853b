"""The host's calls, on the real NVSHMEM or the emulator's, for two processes of one machine."""

import ctypes
import importlib.util
import os
import time

import numpy as np
from devices import GpuArray, address_of

INIT_WITH_UNIQUE_ID, INITIALISED, VERSION_1 = 8, 2, 1 << 16

os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo")
_path = os.getenv("TILEWIRE_LIBNVSHMEM") or os.path.join(
    *importlib.util.find_spec("nvidia.nvshmem").submodule_search_locations,
    "lib/libnvshmem_host.so.3",
)
_library = ctypes.CDLL(_path)
_library.nvshmem_malloc.restype = ctypes.c_void_p
_identity = (ctypes.c_int * 32)(VERSION_1 + 128)
my_pe = _library.nvshmem_my_pe


def init(rank, folder):
    if rank == 0:
        assert _library.nvshmemx_get_uniqueid(_identity) == 0
        (folder / "draft").write_bytes(_identity)
        (folder / "draft").rename(folder / "id")
    while not (folder / "id").exists():
        time.sleep(0.01)
    ctypes.memmove(_identity, (folder / "id").read_bytes(), 128)
    attributes = (ctypes.c_int * 36)(VERSION_1 + 144, 0, 0, 0, VERSION_1 + 128, 0, VERSION_1 + 24)
    assert _library.nvshmemx_set_attr_uniqueid_args(rank, 2, _identity, attributes) == 0
    assert _library.nvshmemx_hostlib_init_attr(INIT_WITH_UNIQUE_ID, attributes) == 0


def finalize():
    _library.nvshmemx_hostlib_finalize()


def is_running():
    return _library.nvshmemx_init_status() >= INITIALISED


def array(gpu, values):
    mirror = np.array(values)
    address = _library.nvshmem_malloc(ctypes.c_size_t(mirror.nbytes))
    gpu._copy("cuMemcpyHtoDAsync_v2", address, address_of(mirror), mirror.nbytes)
    _library.nvshmem_barrier_all()
    return GpuArray(mirror, mirror.view(np.uint8), address)
