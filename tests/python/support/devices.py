"""The places where a test can run a kernel, behind one interface that needs only NumPy."""

import contextlib
import ctypes
import os
import weakref
from ctypes import POINTER, byref, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np

import tilewire as ct

ALIGNMENT = 256
NON_BLOCKING = 1
CAPTURE_GLOBAL, CAPTURE_THIS_THREAD = 0, 1


def address_of(array):
    return array.__array_interface__["data"][0]


def copy_with_layout(array):
    """A copy with the strides and misalignment of `array`, and the aligned bytes that hold it."""
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides)]
    below = -sum(min(reach, 0) for reach in reaches) if array.size else 0
    above = sum(max(reach, 0) for reach in reaches) if array.size else 0
    start = (address_of(array) - below) % ALIGNMENT + below
    size = start + above + array.itemsize
    spare = np.zeros(size + ALIGNMENT, np.uint8)
    storage = spare[-address_of(spare) % ALIGNMENT :][:size]
    copy = np.ndarray(array.shape, array.dtype, storage, start, array.strides)
    copy[...] = array
    return copy, storage


class Device:
    """`name` is the fixture's parameter, and `comm` what `ct.comm.run` calls the device."""

    def zeros(self, shape, dtype=np.float32):
        return self.array(np.zeros(shape, dtype))

    def launch(self, grid, kernel, *args):
        ct.launch(self.stream, grid, kernel, args)

    def run(self, grid, kernel, *args):
        """Launches on copies of the NumPy arrays in `args`, and writes back those that changed."""
        pairs = []

        def place(value):
            if isinstance(value, tuple | list):
                return type(value)(map(place, value))
            if isinstance(value, np.ndarray):
                pairs.append((value, self.array(value)))
                return pairs[-1][1]
            return value

        self.launch(grid, kernel, *map(place, args))
        self.synchronize()
        results = [(host, self.numpy(placed)) for host, placed in pairs]
        for host, result in [(h, r) for h, r in results if h.tobytes() != r.tobytes()]:
            host[...] = result


class Cpu(Device):
    name = comm = "cpu"
    is_gpu = False
    stream = None

    def array(self, values):
        """A copy on this device with the same strides and the same offset from alignment."""
        return copy_with_layout(np.asarray(values))[0]

    def view(self, array, select):
        """`select` maps a NumPy array to a view of it; this is that view of `array`."""
        return select(array)

    def numpy(self, array):
        return array.copy()

    def synchronize(self):
        pass

    def release_memory(self):
        pass


class Gpu(Device):
    comm = "cuda"
    is_gpu = True
    stream = 0

    def __init__(self, name, ordinal=0):
        """Raises OSError where there is no GPU."""
        self.name, self.ordinal = name, ordinal
        self._driver = ctypes.CDLL(os.environ.get("TILEWIRE_LIBCUDA", "libcuda.so.1"))
        self._context = c_void_p()
        self._unused = []
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), ordinal)

    def _call(self, function, *args):
        if result := getattr(self._driver, function)(*args):
            raise OSError(f"{function} returned {result}")

    def call(self, function, *args):
        """Calls the driver in the primary context, and leaves the thread's context as it was."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            self._call(function, *args)
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _copy(self, function, target, source, size):
        self.synchronize()
        self.call(function, c_void_p(target), c_void_p(source), c_size_t(size), None)
        self.synchronize()

    def array(self, values):
        mirror, storage = copy_with_layout(np.asarray(values))
        address = c_void_p()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(storage.size))
        self._copy("cuMemcpyHtoDAsync_v2", address.value, address_of(storage), storage.size)
        weakref.finalize(storage, self._unused.append, address)
        return GpuArray(mirror, storage, address.value, self.ordinal)

    def view(self, array, select):
        return array.view(select)

    def numpy(self, array):
        storage = array.storage
        self._copy("cuMemcpyDtoHAsync_v2", address_of(storage), array.base_address, storage.size)
        return array.mirror.copy()

    def synchronize(self):
        self.call("cuCtxSynchronize")

    def free_bytes(self):
        free = c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(c_size_t()))
        return free.value

    def new_stream(self):
        stream = c_void_p()
        self.call("cuStreamCreate", byref(stream), NON_BLOCKING)
        return stream.value

    @contextlib.contextmanager
    def capture(self, stream, mode=CAPTURE_THIS_THREAD):
        """Captures a graph. Once the block has ended, each call of the result replays it."""
        stream, graph, executable = c_void_p(stream), c_void_p(), c_void_p()

        def replay():
            self.call("cuGraphLaunch", executable, stream)

        self.call("cuStreamBeginCapture_v2", stream, mode)
        try:
            yield replay
        finally:
            self.call("cuStreamEndCapture", stream, byref(graph))
        self.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        self.call("cuGraphDestroy", graph)
        weakref.finalize(replay, self.call, "cuGraphExecDestroy", executable)

    def release_memory(self):
        """Put off until a test ends, because a free blocks while any kernel waits."""
        while self._unused:
            self.call("cuMemFree_v2", self._unused.pop())


class ManagedTensor(ctypes.Structure):
    """DLPack's `DLManagedTensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


DLPACK_CUDA = 2
DLPACK_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
DLPACK_NAMES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12, "float8_e8m0fnu": 14}
CAPSULE_NAME = b"dltensor"
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
# They have no deleter, so they must outlive every consumer.
exported_tensors = []


class GpuArray:
    """Device memory, described by `mirror`: a NumPy view of `storage`, its copy on the host."""

    def __init__(self, mirror, storage, base_address, ordinal=0):
        self.ordinal = ordinal
        self.mirror, self.storage, self.base_address = mirror, storage, base_address
        self.shape, self.dtype, self.ndim = mirror.shape, mirror.dtype, mirror.ndim
        self.address = base_address + address_of(mirror) - address_of(storage)

    def view(self, select):
        mirror = select(self.mirror)
        if mirror.size and not np.may_share_memory(mirror, self.storage):
            raise ValueError("this selection is a copy, not a view")
        return GpuArray(mirror, self.storage, self.base_address, self.ordinal)

    def __getitem__(self, index):
        return self.view(lambda mirror: mirror[index])

    @property
    def T(self):
        return self.view(np.transpose)

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.ordinal

    def __dlpack__(self, **_options):
        name, size = self.dtype.name, self.dtype.itemsize
        tensor = ManagedTensor(
            data=self.address,
            device_type=DLPACK_CUDA,
            device_id=self.ordinal,
            ndim=self.ndim,
            type_code=DLPACK_NAMES[name] if name in DLPACK_NAMES else DLPACK_KINDS[self.dtype.kind],
            bits=8 * size,
            lanes=1,
            shape=(c_int64 * self.ndim)(*self.shape),
            strides=(c_int64 * self.ndim)(*(stride // size for stride in self.mirror.strides)),
        )
        exported_tensors.append(tensor)
        return new_capsule(ctypes.addressof(tensor), CAPSULE_NAME, None)
