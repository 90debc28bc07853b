"""Memory behind a multicast address, made through the driver as another library would."""

from ctypes import byref, c_int, c_size_t, c_uint64

import numpy as np
from devices import Gpu
from virtual_memory import DESCRIPTOR, ON_DEVICE, PINNED, READ_AND_WRITE

from tilewire import _core

BYTES = 4 << 20


class MulticastMemory:
    """A zeroed copy on each of so many devices."""

    def __init__(self, devices):
        self.call, self.devices, switch = Gpu("host_gpu").call, devices, c_uint64()
        self.call("cuMulticastCreate", byref(switch), (c_uint64 * 4)(devices, BYTES, DESCRIPTOR, 0))
        for device in range(devices):
            self.call("cuMulticastAddDevice", switch, device)
        self.copies = [self.add_copy(switch, device) for device in range(devices)]
        self.address = self.map(switch)

    def add_copy(self, switch, device):
        handle, zero = c_uint64(), c_size_t(0)
        properties = (c_int * 8)(PINNED, DESCRIPTOR, ON_DEVICE, device)
        self.call("cuMemCreate", byref(handle), c_size_t(BYTES), properties, zero)
        self.call("cuMulticastBindMem", switch, zero, handle, zero, c_size_t(BYTES), zero)
        address = self.map(handle)
        self.call("cuMemsetD8Async", c_uint64(address), 0, c_size_t(BYTES), None)
        return address

    def map(self, handle):
        address, size, zero = c_uint64(), c_size_t(BYTES), c_size_t(0)
        self.call("cuMemAddressReserve", byref(address), size, size, zero, zero)
        self.call("cuMemMap", address, size, zero, handle, zero)
        for device in range(self.devices):
            self.call(
                "cuMemSetAccess",
                address,
                size,
                (c_int * 3)(ON_DEVICE, device, READ_AND_WRITE),
                c_size_t(1),
            )
        return address.value

    def array(self, dtype, shape):
        """Of the first device's copy."""
        return _core.Array(self.copies[0], dtype, shape, (shape[1], 1), 0, False)

    def read(self, device, dtype, shape):
        values = np.empty(shape, dtype)
        target, source = c_uint64(values.ctypes.data), c_uint64(self.copies[device])
        self.call("cuMemcpyDtoHAsync_v2", target, source, c_size_t(values.nbytes), None)
        self.call("cuCtxSynchronize")
        return values
