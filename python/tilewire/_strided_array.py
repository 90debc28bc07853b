"""What Tilewire's own arrays have in common: views, and sharing with other libraries."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tilewire import _core
from tilewire._dtypes import DType, tfloat32
from tilewire._interop import row_major_strides

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray
    from typing_extensions import Self

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


def element_bytes(dtype: DType) -> int:
    return (dtype.bitwidth + 7) // 8


def numpy_dtype(dtype: DType) -> numpy.dtype[Any]:
    import ml_dtypes
    import numpy

    name = "float32" if dtype is tfloat32 else dtype.name
    element: Any = getattr(numpy, name, None) or getattr(ml_dtypes, name, None)
    if element is None:
        raise TypeError(f"NumPy and ml_dtypes have no dtype for {name}")
    found: numpy.dtype[Any] = numpy.dtype(element)
    return found


def as_numpy(array: _core.Array, owner: object) -> NDArray[Any]:
    """A NumPy view of host memory, which keeps `owner` alive."""
    import numpy

    if 0 in array.shape:
        return numpy.empty(array.shape, numpy_dtype(array.dtype))
    width = element_bytes(array.dtype)
    interface = {
        "version": 3,
        "data": (array._address, False),
        "shape": array.shape,
        "strides": tuple(stride * width for stride in array.strides),
        "typestr": f"=u{width}",  # The interface cannot name the dtypes of ml_dtypes.
    }
    holder = SimpleNamespace(__array_interface__=interface, owner=owner)
    return numpy.asarray(holder).view(numpy_dtype(array.dtype))


def strides_for(shape: Sequence[int], array: _core.Array) -> tuple[int, ...] | None:
    """The strides of a view of `array` in another shape of its size, or None if there is none."""
    if 0 in shape:
        return tuple(row_major_strides(tuple(shape)))
    axes = [axis for axis in zip(array.shape, array.strides, strict=True) if axis[0] != 1]
    strides: list[int] = []
    left, stride = 1, 1  # Of the evenly spaced elements that the next axes are cut from.
    for extent in reversed(shape):
        while left % extent:
            more, spacing = axes.pop()
            if left > 1 and spacing != left * stride:
                return None
            left, stride = left * more, stride if left > 1 else spacing
        strides.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(strides))


class StridedArray(_core.Array):
    """It has `shape`, `dtype` and `strides` (in elements). Its slices share its memory."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda"."""
        return "cpu" if self._gpu is None else "cuda"

    @property
    def T(self) -> Self:
        return self._viewed(0, self.shape[::-1], self.strides[::-1])

    def swapaxes(self, first: int, second: int) -> Self:
        """A view with two axes exchanged."""
        shape, strides = list(self.shape), list(self.strides)
        for each in shape, strides:
            each[first], each[second] = each[second], each[first]
        return self._viewed(0, tuple(shape), tuple(strides))

    def reshape(self, *shape: Any) -> Self:
        """A view in another shape, of which one extent may be -1. It never copies."""
        given = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        extents = [operator.index(extent) for extent in given]
        if extents.count(-1) == 1 and (known := -math.prod(extents)) > 0:
            extents[extents.index(-1)] = self.size // known
        if min(extents, default=0) < 0 or math.prod(extents) != self.size:
            raise ValueError(f"An array of shape {self.shape} cannot take the shape {tuple(given)}")
        if (strides := strides_for(extents, self)) is None:
            raise ValueError(f"The strides {self.strides} allow no view of shape {tuple(extents)}")
        return self._viewed(0, tuple(extents), strides)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d array has no length")
        return self.shape[0]

    def __getitem__(self, index: Any) -> Self:
        """A view, by integers, slices, `None` and `...`."""
        entries = list(index) if isinstance(index, tuple) else [index]
        unnamed = self.ndim - sum(entry is not None and entry is not ... for entry in entries)
        ellipses = [at for at, entry in enumerate(entries) if entry is ...] or [len(entries)]
        if unnamed < 0 or len(ellipses) > 1:
            raise IndexError(f"{index!r} cannot index an array of rank {self.ndim}")
        entries[ellipses[0] : ellipses[0] + 1] = [slice(None)] * unnamed

        offset, shape, strides = 0, [], []
        axes = zip(self.shape, self.strides, strict=True)
        for entry in entries:
            extent, stride = (1, 0) if entry is None else next(axes)
            if entry is None or isinstance(entry, slice):
                chosen = range(extent)[entry or slice(None)]
                offset += chosen.start * stride if chosen else 0
                shape.append(len(chosen))
                strides.append(chosen.step * stride if len(chosen) > 1 else stride)
            elif -extent <= (position := operator.index(entry)) < extent:
                offset += position % extent * stride
            else:
                raise IndexError(f"Index {position} is outside an axis of {extent} elements")
        return self._viewed(offset if self.size else 0, tuple(shape), tuple(strides))

    def _viewed(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Self:
        raise NotImplementedError

    def _order_before(self, stream: int | None) -> None:
        """Makes what was launched so far visible to a consumer that will use `stream`."""
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self._gpu is not None:
            raise TypeError("The array is on a GPU; call its numpy() for a host copy")
        view = as_numpy(self, self)
        return view.astype(view.dtype if dtype is None else dtype, copy=bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CPU, 0) if self._gpu is None else (_DLPACK_CUDA, self._gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("This array is only shared, not copied; call its numpy()")
        if self._gpu is not None and stream != -1:
            self._order_before(stream)
        return self._capsule(max_version is not None and max_version[0] >= 1)
