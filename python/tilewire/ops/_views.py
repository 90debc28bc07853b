"""Other shapes for the same memory, made on the host. Nothing here copies."""

from __future__ import annotations

from collections.abc import Sequence

from tilewire._core import Array, may_overlap, may_overlap_itself
from tilewire._strided_array import as_numpy, element_bytes


def permuted(array: Array, axes: Sequence[int]) -> Array:
    shape, strides = array.shape, array.strides
    return array._view(0, [shape[axis] for axis in axes], [strides[axis] for axis in axes])


def row_order(matrix: Array) -> Sequence[int]:
    """Its axes, with the last two swapped if it lies column by column."""
    *batch, rows, columns = range(len(matrix.shape))
    is_transposed = matrix.strides[rows] == 1 != matrix.strides[columns]
    return (*batch, columns, rows) if is_transposed else (*batch, rows, columns)


def has_aligned_rows(matrix: Array, alignment: int) -> bool:
    """Whether its rows, or its columns, are contiguous and start at multiples of so many bytes."""
    *outer, inner = row_order(matrix)
    width = element_bytes(matrix.dtype)
    steps = [matrix.strides[axis] * width for axis in outer if matrix.shape[axis] > 1]
    return matrix.strides[inner] == 1 and all(x % alignment == 0 for x in (matrix._address, *steps))


def with_axis(array: Array, axis: int) -> Array:
    """With a new axis of one element, which is `axis` of the result."""
    shape, strides = list(array.shape), list(array.strides)
    at = axis % (len(shape) + 1)
    shape.insert(at, 1)
    strides.insert(at, 0)
    return array._view(0, shape, strides)


def split_axis(array: Array, axis: int, parts: int) -> Array:
    """With `axis` as two axes, of which the first has `parts` elements."""
    shape, strides = list(array.shape), list(array.strides)
    length = shape[axis] // parts
    shape[axis : axis + 1] = parts, length
    strides.insert(axis, strides[axis] * length)
    return array._view(0, shape, strides)


def broadcast(array: Array, shape: Sequence[int]) -> Array | None:
    """As NumPy broadcasts; None where that would fail."""
    missing = len(shape) - len(array.shape)
    if missing < 0:
        return None
    strides = [0] * missing
    for extent, stride, wanted in zip(array.shape, array.strides, shape[missing:], strict=True):
        if extent not in (1, wanted):
            return None
        strides.append(0 if extent == 1 else stride)
    return array._view(0, shape, strides)


def folded(arrays: Sequence[Array], keep: int = 1) -> Sequence[Array]:
    """With all but the last `keep` axes as few as every array's strides allow, and at least one.

    The arrays must agree on the extents of those axes.
    """
    leading = len(arrays[0].shape) - keep
    if leading == 1:
        return arrays
    all_strides = [array.strides for array in arrays]
    extents: list[int] = []
    axes: list[int] = []  # the innermost of each run, whose stride the run takes
    for axis, extent in enumerate(arrays[0].shape[:leading]):
        if extent == 1:
            continue
        joins = axes and all(each[axes[-1]] == each[axis] * extent for each in all_strides)
        if joins and extents[-1] * extent < 1 << 31:
            extents[-1] *= extent
            axes[-1] = axis
        else:
            extents.append(extent)
            axes.append(axis)
    return [
        array._view(
            0,
            (*(extents or [1]), *array.shape[leading:]),
            (*([strides[axis] for axis in axes] or [0]), *strides[leading:]),
        )
        for array, strides in zip(arrays, all_strides, strict=True)
    ]


def byte_range(array: Array) -> tuple[int, int]:
    """The address of its lowest byte, and the one after its highest."""
    width = element_bytes(array.dtype)
    low = high = array._address
    for extent, stride in zip(array.shape, array.strides, strict=True):
        reach = (extent - 1) * stride * width
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high + width


def are_same(a: Array, b: Array) -> bool:
    return (a._address, a.dtype, a.shape, a.strides) == (b._address, b.dtype, b.shape, b.strides)


def overlap(a: Array, b: Array) -> bool:
    if not may_overlap(a, b):
        return False
    import numpy

    # That may be a guess. NumPy decides from addresses alone, so a GPU's will do.
    return bool(numpy.shares_memory(as_numpy(a, a), as_numpy(b, b)))


def overlaps_itself(array: Array) -> bool:
    """Two elements at one address differ first along some axis, where one may be taken as 0."""
    if not may_overlap_itself(array):
        return False
    shape, strides = array.shape, array.strides
    return any(
        overlap(
            array._view(0, shape[axis + 1 :], strides[axis + 1 :]),
            array._view(strides[axis], (extent - 1, *shape[axis + 1 :]), strides[axis:]),
        )
        for axis, extent in enumerate(shape)
        if extent > 1
    )
