"""Memory behind a multicast address, made through the driver as another library would."""

import ctypes
import os
from ctypes import byref, c_int, c_size_t, c_uint64

import numpy as np

from tilewire import _core

BYTES = 4 << 20


class MulticastMemory:
    """A zeroed copy on each of so many devices."""

    def __init__(self, devices):
        self.driver = ctypes.CDLL(os.environ["TILEWIRE_LIBCUDA"])
        self.devices = devices
        context, switch = c_uint64(), c_uint64()
        self.call("Init", 0)
        self.call("DevicePrimaryCtxRetain", byref(context), 0)
        self.call("CtxPushCurrent_v2", context)
        self.call("MulticastCreate", byref(switch), (c_uint64 * 4)(devices, BYTES, 1, 0))
        for device in range(devices):
            self.call("MulticastAddDevice", switch, device)
        self.copies = [self.add_copy(switch, device) for device in range(devices)]
        self.address = self.map(switch)

    def call(self, name, *args):
        assert getattr(self.driver, f"cu{name}")(*args) == 0, name

    def add_copy(self, switch, device):
        handle, zero = c_uint64(), c_size_t(0)
        pinned_and_shared = (c_int * 8)(1, 1, 1, device)
        self.call("MemCreate", byref(handle), c_size_t(BYTES), pinned_and_shared, zero)
        self.call("MulticastBindMem", switch, zero, handle, zero, c_size_t(BYTES), zero)
        address = self.map(handle)
        self.call("MemsetD8Async", c_uint64(address), 0, c_size_t(BYTES), None)
        return address

    def map(self, handle):
        address, size, zero = c_uint64(), c_size_t(BYTES), c_size_t(0)
        self.call("MemAddressReserve", byref(address), size, size, zero, zero)
        self.call("MemMap", address, size, zero, handle, zero)
        for device in range(self.devices):
            self.call("MemSetAccess", address, size, (c_int * 3)(1, device, 3), c_size_t(1))
        return address.value

    def array(self, dtype, shape):
        """Of the first device's copy."""
        return _core.Array(self.copies[0], dtype, shape, (shape[1], 1), 0, False)

    def read(self, device, dtype, shape):
        values = np.empty(shape, dtype)
        target, source = c_uint64(values.ctypes.data), c_uint64(self.copies[device])
        self.call("MemcpyDtoHAsync_v2", target, source, c_size_t(values.nbytes), None)
        self.call("CtxSynchronize")
        return values
