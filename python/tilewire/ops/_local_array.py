"""The result of an operation whose inputs' library cannot allocate one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tilewire import _core
from tilewire._scratch import allocate
from tilewire._strided_array import StridedArray, as_numpy, element_bytes
from tilewire.comm import _world
from tilewire.ops._views import byte_range

if TYPE_CHECKING:
    from numpy.typing import NDArray


class LocalArray(StridedArray):
    """An array that only this PE has. It offers what a symmetric array does, but to no peer."""

    def __init__(self, array: _core.Array, stream: int) -> None:
        super().__init__(array)
        self._stream = stream

    def numpy(self) -> NDArray[Any]:
        """A host copy, taken after all that was launched on the stream that made this array."""
        if (world := _world.current()) is not None:
            world.synchronize()
        if self._gpu is None or self.size == 0:
            return as_numpy(self, self).copy()
        low, high = byte_range(self)
        width = element_bytes(self.dtype)
        mirror = allocate(((high - low) // width,), self.dtype, None, 0)
        _core.read_gpu(self._gpu, self._stream, low, mirror._address, high - low)
        view = mirror._view((self._address - low) // width, self.shape, self.strides)
        return as_numpy(view, view).copy()

    def _viewed(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> LocalArray:
        return LocalArray(self._view(offset, shape, strides), self._stream)

    def _order_before(self, stream: int | None) -> None:
        if self._gpu is None or stream == self._stream:
            return
        if (world := _world.current()) is not None:
            world.synchronize()
        _core.read_gpu(self._gpu, self._stream, 0, 0, 0)  # With no bytes it only waits.

    def __repr__(self) -> str:
        return f"LocalArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"
