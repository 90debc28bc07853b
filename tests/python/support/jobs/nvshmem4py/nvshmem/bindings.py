import ctypes
import importlib.util
import os

os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo")
library = ctypes.CDLL(
    os.getenv("TILEWIRE_LIBNVSHMEM")
    or os.path.join(
        *importlib.util.find_spec("nvidia.nvshmem").submodule_search_locations,
        "lib/libnvshmem_host.so.3",
    )
)
library.nvshmem_malloc.restype = ctypes.c_void_p


def hostlib_init_attr(flags, attributes):
    assert library.nvshmemx_hostlib_init_attr(flags, attributes) == 0


def hostlib_finalize():
    library.nvshmemx_hostlib_finalize()
