"""Memory from the driver's `cuMemCreate`, made as another library would make it."""

from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import numpy as np
from devices import GpuArray

GRANULE = 2 << 20
PRIVATE, DESCRIPTOR, FABRIC = 0, 1, 8
PINNED, ON_DEVICE, READ_AND_WRITE = 1, 1, 3


def allocate(gpu, granules, handle_types=DESCRIPTOR, dtype=np.int32):
    """A vector, never freed, over handles in a row: one for each of the sizes in `granules`."""
    total, base = sum(granules) * GRANULE, c_void_p()
    gpu.call("cuMemAddressReserve", byref(base), c_size_t(total), c_size_t(0), None, c_uint64(0))
    properties = (c_int * 8)(PINNED, handle_types, ON_DEVICE, gpu.ordinal)
    access = (c_int * 3)(ON_DEVICE, gpu.ordinal, READ_AND_WRITE)
    for piece, count in enumerate(granules):
        handle, size = c_uint64(), c_size_t(count * GRANULE)
        start = c_void_p(base.value + sum(granules[:piece]) * GRANULE)
        gpu.call("cuMemCreate", byref(handle), size, properties, c_uint64(0))
        gpu.call("cuMemMap", start, size, c_size_t(0), handle, c_uint64(0))
        gpu.call("cuMemSetAccess", start, size, access, c_size_t(1))
    storage = np.zeros(total, np.uint8)
    return GpuArray(storage.view(dtype), storage, base.value, gpu.ordinal)
