"""Symmetric arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tilewire import _core
from tilewire._interop import is_instance, is_torch_tensor, torch_version_bump
from tilewire._strided_array import StridedArray, as_numpy, numpy_dtype

if TYPE_CHECKING:
    from numpy.typing import NDArray


def to_host(values: Any) -> NDArray[Any]:
    """The values of any library's array, or of nested sequences, as a NumPy array."""
    import numpy

    if isinstance(values, SymmetricArray):
        return values.numpy()
    if is_instance(values, "cupy", "ndarray"):
        values = values.get()
    if is_torch_tensor(values):
        values = values.detach().cpu()
    array = None if hasattr(values, "__array_interface__") else _core.read_array(values)
    if array is None or array._gpu is not None:
        return numpy.asarray(values)
    return as_numpy(array, values)


class SymmetricArray(StridedArray):
    """This PE's copy of an array that every PE has, made by `world.empty`, `zeros` or `array`.

    It has `shape`, `dtype` and `strides` (in elements). Slices of it, and the arrays that NumPy,
    torch or CuPy make of it through DLPack, share its memory and are symmetric too.
    """

    def __init__(self, array: _core.Array, world: _core.World, pe: int) -> None:
        super().__init__(array)
        self._world = world
        self._pe = pe

    def numpy(self) -> NDArray[Any]:
        """A host copy, taken after all that this PE has launched."""
        import numpy

        copy = numpy.empty(self.shape, numpy_dtype(self.dtype))
        self._world.read(self._pe, self, copy.ctypes.data)
        return copy

    def copy_from(self, values: Any) -> None:
        """Refills this PE's copy, after all that it has launched.

        It casts and broadcasts as `numpy.copyto` does.
        """
        import numpy

        # A new array also keeps a source that overlaps this one from being read half-written.
        packed = numpy.empty(self.shape, numpy_dtype(self.dtype))
        numpy.copyto(packed, values if isinstance(values, int | float) else to_host(values))
        self._world.write(self._pe, self, packed.ctypes.data)

    def _viewed(
        self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> SymmetricArray:
        return SymmetricArray(self._view(offset, shape, strides), self._world, self._pe)

    def _order_before(self, stream: int | None) -> None:
        if not self._world.closed and stream != self._world.stream(self._pe):
            self._world.synchronize(self._pe)

    def __repr__(self) -> str:
        return (
            f"SymmetricArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r}, "
            f"pe={self._pe})"
        )


class RegisteredTensor(SymmetricArray):
    """A view of a registered torch tensor, whose autograd must hear of what is written to it.

    It is a class of its own so that a launch can tell by the type which arrays have a `_tensor`.
    """

    def __init__(self, array: SymmetricArray, tensor: Any) -> None:
        super().__init__(array, array._world, array._pe)
        self._tensor = tensor

    def copy_from(self, values: Any) -> None:
        super().copy_from(values)
        torch_version_bump()([self._tensor])

    def _viewed(
        self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> RegisteredTensor:
        return RegisteredTensor(super()._viewed(offset, shape, strides), self._tensor)
