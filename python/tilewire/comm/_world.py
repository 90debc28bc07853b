"""One PE's handle on its world."""

from __future__ import annotations

import math
import operator
import sys
import threading
from collections.abc import Iterable
from typing import Any, SupportsIndex

from tilewire import _core, _kernel
from tilewire._dtypes import DType
from tilewire._errors import CommError
from tilewire._interop import dtype_of, row_major_strides
from tilewire.comm._array import SymmetricArray, element_bytes, to_host

Shape = SupportsIndex | Iterable[SupportsIndex]


class Stream(int):
    """The handle of a PE's CUDA stream, under the names that other libraries look for too."""

    @property
    def cuda_stream(self) -> int:
        return int(self)

    ptr = cuda_stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


class World:
    """What `comm.run` gives each PE. It belongs to that PE's thread.

    Every PE must make the collective calls (`empty`, `zeros`, `array` and `barrier`) in the same
    order, with the same shapes and dtypes.
    """

    def __init__(self, shared: _core.World, pe: int) -> None:
        self._shared = shared
        self._pe = pe
        self._gpu = shared.gpu(pe)
        self._stream = None if self._gpu is None else Stream(shared.stream(pe))
        self._thread = threading.current_thread()

    @property
    def my_pe(self) -> int:
        return self._pe

    @property
    def n_pes(self) -> int:
        return self._shared.n_pes

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda"."""
        return "cpu" if self._gpu is None else "cuda"

    @property
    def stream(self) -> Stream | None:
        """The stream to launch on; None on the CPU."""
        return self._stream

    def empty(self, shape: Shape, dtype: object) -> SymmetricArray:
        """Collective: a symmetric array with any content."""
        return self._allocate(shape, dtype_of(dtype))

    def zeros(self, shape: Shape, dtype: object) -> SymmetricArray:
        """Collective: a symmetric array, zero on every PE."""
        return self._allocate(shape, dtype_of(dtype), zeroed=True)

    def array(self, values: object) -> SymmetricArray:
        """Collective: a symmetric array that holds a copy of this PE's `values`."""
        import numpy

        self.synchronize()  # `values` may be on the GPU, where a copy must not wait in the driver.
        packed = numpy.asarray(to_host(values), order="C")
        return self._allocate(packed.shape, dtype_of(packed.dtype), values=packed.ctypes.data)

    def _allocate(
        self, shape: Any, dtype: DType, zeroed: bool = False, values: int | None = None
    ) -> SymmetricArray:
        extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        width = element_bytes(dtype)
        if min(extents, default=0) < 0:
            raise ValueError(f"An array cannot have the shape {extents}")
        if math.prod(max(extent, 1) for extent in extents) * width > sys.maxsize // 2:
            raise MemoryError(f"No memory can hold an array of shape {extents}")
        # The PEs must agree on this text. They are free to fill their copies differently.
        call = f"an allocation of shape {extents} and dtype {dtype}"
        layout = _core.Array(0, dtype, extents, row_major_strides(extents), None, False)
        size = math.prod(extents) * width
        array = self._shared.allocate(self._own_pe(), call, layout, size, zeroed, values)
        return SymmetricArray(array, self._shared, self._pe)

    def prepare(self, kernel: _kernel.kernel, args: tuple[object, ...]) -> int:
        """Compiles and loads a kernel, and returns how many of its blocks can be resident."""
        self._own_pe()
        return _core.prepare(kernel, args, self._gpu)

    def barrier(self) -> None:
        """Collective, on the stream: what any PE launched before is complete and visible after."""
        self._shared.barrier(self._own_pe())

    def synchronize(self) -> None:
        """Waits for all that this PE has launched, and raises what its kernels reported."""
        self._shared.synchronize(self._own_pe())

    def _own_pe(self) -> int:
        if threading.current_thread() is not self._thread:
            raise CommError(
                f"PE {self._pe}: a world can only be used by its own PE's thread, inside comm.run"
            )
        return self._pe

    def __repr__(self) -> str:
        return f"World(my_pe={self._pe}, n_pes={self.n_pes}, device={self.device!r})"
