"""Other shapes for an operation's arrays: a view where the strides allow, and else a copy."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import tilewire as ct
from tilewire._core import Array
from tilewire._strided_array import element_bytes, strides_for
from tilewire.ops import _joint_tilings, _views
from tilewire.ops._call import Call
from tilewire.ops._tiles import Shape, load, store, unravel
from tilewire.ops._tilings import CACHE_LINE


@ct.kernel
def copy_kernel(
    source: ct.IndexedWithInt64, target: ct.IndexedWithInt64, tile: ct.Constant[Shape]
) -> None:
    at = *unravel(ct.bid(2), source.shape[:-2]), ct.bid(0), ct.bid(1)
    store(target, at, load(source, at, tile))


def reading(call: Call, array: Array, shape: Shape) -> Array:
    """`array` in another shape."""
    if (view := _view(array, shape)) is not None:
        return view
    packed = call.temporary(array.shape, array.dtype)
    _copy(call, array, packed)
    return reading(call, packed, shape)


@contextlib.contextmanager
def writing(call: Call, array: Array, shape: Shape, in_part: bool = False) -> Iterator[Array]:
    """An array of that shape, to fill or to write `in_part`. Then `array` has its elements."""
    if (view := _view(array, shape)) is not None:
        yield view
        return
    packed = call.temporary(array.shape, array.dtype)
    if in_part:
        _copy(call, array, packed)
    yield reading(call, packed, shape)
    _copy(call, packed, array)


def with_aligned_rows(
    call: Call, matrices: Sequence[Array], budget: int
) -> tuple[list[Array], int]:
    """Replaces those whose rows TMA cannot read by padded copies, of `budget` bytes in all.

    Also gives what is left of that.
    """
    aligned = []
    for matrix in matrices:
        order, width = _views.row_order(matrix), element_bytes(matrix.dtype)
        rows = _views.permuted(matrix, order)
        padded = *rows.shape[:-1], -(-rows.shape[-1] * width // CACHE_LINE) * CACHE_LINE // width
        if not _views.has_aligned_rows(rows, 16) and 0 < math.prod(padded) * width <= budget:
            budget -= math.prod(padded) * width
            whole = call.temporary(padded, rows.dtype)
            _copy(call, rows, rows := whole._view(0, rows.shape, whole.strides))
        aligned.append(_views.permuted(rows, order))
    return aligned, budget


def as_rows(shape: Shape) -> tuple[int, int]:
    """The shape of the matrix that keeps only the last axis."""
    return math.prod(shape[:-1]), shape[-1]


def has_view(array: Array, shape: Shape) -> bool:
    """Whether `reading` and `writing` give the array's own memory."""
    return _view(array, shape) is not None


def _view(array: Array, shape: Shape) -> Array | None:
    if array.shape == shape:
        return array
    strides = strides_for(shape, array)
    return None if strides is None else array._view(0, shape, strides)


def _copy(call: Call, source: Array, target: Array) -> None:
    source, target = _views.folded([source, target])
    *batch, rows, width = source.shape
    tile = _joint_tilings.copy_tile(width, source.dtype)
    grid = -(-rows // tile[0]), -(-width // tile[1]), math.prod(batch)
    call.launch(grid, copy_kernel, source, target, tile)
