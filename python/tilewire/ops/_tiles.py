"""Small functions that the kernels share."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import tilewire as ct

Int: TypeAlias = "ct.Tile | int"
Index: TypeAlias = "tuple[Int, ...]"
Shape: TypeAlias = tuple[int, ...]

LOG2_E = math.log2(math.e)
ZERO = ct.PaddingMode.ZERO
# The least latency that marks data as touched once, which leaves L2 to what the PEs exchange.
ONCE = 9


def load(
    array: ct.Array,
    index: Index,
    shape: Shape,
    padding: ct.PaddingMode = ZERO,
    latency: int | None = None,
) -> ct.Tile:
    """A tile of the array's last axes. On the axes before those, `index` names one element."""
    ones = ct.static_eval((1,) * (array.ndim - len(shape)))
    return ct.load(array, index, ones + shape, padding_mode=padding, latency=latency).reshape(shape)


def store(array: ct.Array, index: Index, tile: ct.Tile, latency: int | None = None) -> None:
    """The reverse of `load`. It converts the tile to the array's dtype."""
    ones = ct.static_eval((1,) * (array.ndim - tile.ndim))
    ct.store(array, index, tile.astype(array.dtype).reshape(ones + tile.shape), latency=latency)


def unravel(number: Int, extents: tuple[Any, ...]) -> Index:
    """The index of the element with this number, in row-major order."""
    if len(extents) <= 1:
        return (number,)[: len(extents)]
    return (*unravel(number // extents[-1], extents[:-1]), number % extents[-1])


def positions(index: Int, size: int) -> ct.Tile:
    """The numbers of the elements of tile `index` along an axis."""
    return index * size + ct.arange(size, dtype=ct.int32)


def sum_dtype(dtype: ct.DType) -> ct.DType:
    """The dtype in which elements of `dtype` are summed."""
    if dtype in (ct.int8, ct.uint8, ct.int16, ct.uint16):
        return ct.int32
    return dtype if dtype in (ct.float64, ct.int32, ct.int64, ct.uint32, ct.uint64) else ct.float32


def largest(dtype: ct.DType) -> float:
    """The largest finite value of an 8-bit float."""
    return 448.0 if dtype == ct.float8_e4m3fn else 57344.0


def saturated(tile: ct.Tile, dtype: ct.DType) -> ct.Tile:
    """Converts a tile. What is too large for an 8-bit float becomes its largest value."""
    if dtype == ct.float8_e5m2:  # The other has no infinity, and saturates by itself.
        tile = ct.where(
            abs(tile) > largest(dtype), ct.where(tile < 0, -1, 1) * largest(dtype), tile
        )
    return tile.astype(dtype)
