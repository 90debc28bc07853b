"""Small functions that the kernels share."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import tilewire as ct
from tilewire.ops._call import INTEGERS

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
    check_bounds: bool = True,
) -> ct.Tile:
    """A tile of the array's last axes. On the axes before those, `index` names one element."""
    ones = ct.static_eval((1,) * (array.ndim - len(shape)))
    return ct.load(
        array, index, ones + shape, padding_mode=padding, latency=latency, check_bounds=check_bounds
    ).reshape(shape)


def store(
    array: ct.Array,
    index: Index,
    tile: ct.Tile,
    latency: int | None = None,
    check_bounds: bool = True,
) -> None:
    """The reverse of `load`. The tile is `saturated` to the array's dtype."""
    ones = ct.static_eval((1,) * (array.ndim - tile.ndim))
    tile = saturated(tile, array.dtype)
    ct.store(
        array, index, tile.reshape(ones + tile.shape), latency=latency, check_bounds=check_bounds
    )


def unravel(number: Int, extents: tuple[Any, ...]) -> Index:
    """The index of the element with this number, in row-major order."""
    if len(extents) <= 1:
        return (number,)[: len(extents)]
    return (*unravel(number // extents[-1], extents[:-1]), number % extents[-1])


def positions(index: Int, size: int) -> ct.Tile:
    """The numbers of the elements of tile `index` along an axis."""
    return index * size + ct.arange(size, dtype=ct.int32)


def ring_peer(step: Int, team: Any) -> ct.Tile:
    """Each member starts its round of the others at another place, so that no link is crowded."""
    member: ct.Tile = (team.my_pe + step) % team.n_pes
    return member


def within(value: ct.Tile, most: Int) -> ct.Tile:
    """A number from the user's array, as an int32 from 0 to `most`."""
    return ct.minimum(ct.maximum(value, 0), most).astype(ct.int32)


def sum_dtype(dtype: ct.DType) -> ct.DType:
    """The dtype in which elements of `dtype` are summed."""
    if dtype in (ct.int8, ct.uint8, ct.int16, ct.uint16):
        return ct.int32
    return dtype if dtype in (ct.float64, ct.int32, ct.int64, ct.uint32, ct.uint64) else ct.float32


def largest(dtype: ct.DType) -> float:
    """The largest finite value of an 8-bit float."""
    return 448.0 if dtype == ct.float8_e4m3fn else 57344.0


def saturated(tile: ct.Tile, dtype: ct.DType) -> ct.Tile:
    """Rounds to nearest even. What is too large for an integer or an 8-bit float takes its limit.

    As an integer, NaN is zero.
    """
    if tile.dtype == dtype:
        return tile
    if dtype in INTEGERS and tile.dtype in INTEGERS:
        return _clamped(tile, dtype).astype(dtype)
    if dtype in INTEGERS and tile.dtype != ct.bool_:
        return _nearest_integer(
            tile if tile.dtype == ct.float64 else tile.astype(ct.float32), dtype
        )
    if dtype == ct.float8_e5m2:  # The other has no infinity, and saturates by itself.
        wide = tile.astype(ct.float64 if tile.dtype == ct.float64 else ct.float32)
        tile = ct.minimum(wide, largest(dtype), propagate_nan=True)
        tile = ct.maximum(tile, -largest(dtype), propagate_nan=True)
    return tile.astype(dtype)


def _limits(integer: ct.DType) -> tuple[int, int]:
    count = 1 << integer.bitwidth
    return (0, count - 1) if integer.name.startswith("u") else (-count // 2, count // 2 - 1)


def _clamped(integers: ct.Tile, dtype: ct.DType) -> ct.Tile:
    least, most = ct.static_eval(_limits(dtype))
    own_least, own_most = ct.static_eval(_limits(integers.dtype))
    if ct.static_eval(own_least < least):
        integers = ct.maximum(integers, least)
    return ct.minimum(integers, most) if ct.static_eval(own_most > most) else integers


def _nearest_integer(floats: ct.Tile, dtype: ct.DType) -> ct.Tile:
    least, most = ct.static_eval(_limits(dtype))
    # From here on a float has no fraction, so adding this rounds one away. `astype` truncates.
    whole = 2.0**52 if floats.dtype == ct.float64 else 2.0**23
    floats = ct.maximum(ct.where(ct.isnan(floats), 0, floats), float(least))
    if dtype.bitwidth <= 16:
        return (ct.minimum(floats, most) + 1.5 * whole - 1.5 * whole).astype(dtype)
    size = abs(floats)
    size = ct.where(size < whole, size + whole - whole, size)
    # As a float `most` may round up, past what the dtype holds.
    return ct.where(floats >= float(most), most, ct.where(floats < 0, -size, size).astype(dtype))
