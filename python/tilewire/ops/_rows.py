"""`rms_norm`, `layer_norm` and `softmax`.

A block holds whole rows, as `held` pieces, so it reads each byte once. Only of a row that is too
long for that does it read the `rest`, past the first piece, a second time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire.ops import _tilings, _views
from tilewire.ops._call import FLOATS, HALVES, Call, with_hints
from tilewire.ops._tiles import LOG2_E, ZERO, Index, Int, load, positions, store, sum_dtype, unravel

# A tile's rows and columns, and whether a row is longer than that.
RowTile = tuple[int, int, bool]
Pieces = tuple[ct.Tile, ...]


def my_rows(x: ct.Array) -> Index:
    return *unravel(ct.bid(1), x.shape[:-2]), ct.bid(0)


def piece(x: ct.Array, j: Int, tile: RowTile, padding: ct.PaddingMode = ZERO) -> ct.Tile:
    return load(x, (*my_rows(x), j), tile[:2], padding).astype(sum_dtype(x.dtype))


def rest(x: ct.Array, tile: RowTile) -> range:
    return range(1, ct.cdiv(x.shape[-1], tile[1]) if tile[2] else 1)


def affine(
    y: ct.Tile, j: Int, weight: tuple[ct.Array, ...], bias: tuple[ct.Array, ...] = ()
) -> ct.Tile:
    """Each of `weight` and `bias` holds one array, or none."""
    if len(weight):
        y = y * load(weight[0], (j,), y.shape[1:]).astype(y.dtype)
    return y + load(bias[0], (j,), y.shape[1:]).astype(y.dtype) if len(bias) else y


def row_sum(tile: ct.Tile) -> ct.Tile:
    return ct.sum(tile, axis=1, keepdims=True)


def pieces(x: ct.Array, tile: RowTile, held: int, padding: ct.PaddingMode = ZERO) -> Pieces:
    return tuple(piece(x, j, tile, padding) for j in ct.static_iter(range(held)))


def folded(combine: Callable[[ct.Tile, ct.Tile], ct.Tile], tiles: Pieces) -> ct.Tile:
    """Element by element, so that one reduction across the threads serves all the pieces."""
    total = tiles[0]
    for each in ct.static_iter(tiles[1:]):
        total = combine(total, each)
    return total


@ct.kernel
def rms_norm_kernel(
    x: ct.Array,
    out: ct.Array,
    tile: ct.Constant[RowTile],
    held: ct.Constant[int],
    weight: tuple[ct.Array, ...],
    eps: float,
) -> None:
    first = pieces(x, tile, held)
    squares = row_sum(folded(ct.add, tuple(each * each for each in ct.static_iter(first))))
    for j in rest(x, tile):
        values = piece(x, j, tile)
        squares = squares + row_sum(values * values)
    scale = ct.rsqrt(squares / x.shape[-1] + eps)
    for i in ct.static_iter(range(held)):
        store(out, (*my_rows(x), i), affine(first[i] * scale, i, weight))
    for j in rest(x, tile):
        store(out, (*my_rows(x), j), affine(piece(x, j, tile) * scale, j, weight))


@ct.kernel
def layer_norm_kernel(
    x: ct.Array,
    out: ct.Array,
    tile: ct.Constant[RowTile],
    held: ct.Constant[int],
    weight: tuple[ct.Array, ...],
    bias: tuple[ct.Array, ...],
    eps: float,
) -> None:
    def moments(values: Pieces, j: Int) -> tuple[ct.Tile, ct.Tile, ct.Tile]:
        """The length of the pieces from j on, their mean, and their squared distances from it."""
        count = ct.minimum(x.shape[-1] - j * tile[1], len(values) * tile[1])
        mean = row_sum(folded(ct.add, values)) / count
        last = ct.where(positions(len(values) - 1, tile[1]) < count, values[-1] - mean, 0)
        centred = *tuple(each - mean for each in ct.static_iter(values[:-1])), last
        squares = folded(ct.add, tuple(each * each for each in ct.static_iter(centred)))
        return count.astype(mean.dtype), mean, row_sum(squares)

    first = pieces(x, tile, held)
    count, mean, squares = moments(first, 0)
    for j in rest(x, tile):
        more, their_mean, their_squares = moments((piece(x, j, tile),), j)
        gap, share = their_mean - mean, more / (count + more)
        squares = squares + their_squares + gap * gap * count * share
        count, mean = count + more, mean + gap * share
    scale = ct.rsqrt(squares / count + eps)
    for i in ct.static_iter(range(held)):
        store(out, (*my_rows(x), i), affine((first[i] - mean) * scale, i, weight, bias))
    for j in rest(x, tile):
        store(out, (*my_rows(x), j), affine((piece(x, j, tile) - mean) * scale, j, weight, bias))


@ct.kernel
def softmax_kernel(
    x: ct.Array, out: ct.Array, tile: ct.Constant[RowTile], held: ct.Constant[int]
) -> None:
    def scores(j: Int) -> ct.Tile:
        return piece(x, j, tile, ct.PaddingMode.NEG_INF)

    def exp(y: ct.Tile) -> ct.Tile:
        if x.dtype in (ct.float32, ct.float64):
            return ct.exp(y)
        return ct.exp2(y * LOG2_E, flush_to_zero=True)  # Two instructions, and enough for 16 bits.

    first = pieces(x, tile, held, ct.PaddingMode.NEG_INF)
    # The floor keeps a piece that is all -inf from making NaNs of a row that is not.
    lowest = -1.7976931348623157e308 if x.dtype == ct.float64 else -3.4028234663852886e38
    highest = ct.max(folded(ct.maximum, first), axis=1, keepdims=True)
    highest = first_highest = ct.maximum(highest, lowest)
    weights = tuple(exp(each - highest) for each in ct.static_iter(first))
    total = row_sum(folded(ct.add, weights))
    for j in rest(x, tile):
        values = scores(j)
        higher = ct.maximum(highest, ct.max(values, axis=1, keepdims=True))
        highest, total = higher, total * exp(highest - higher) + row_sum(exp(values - higher))
    scale = exp(first_highest - highest) / total
    for i in ct.static_iter(range(held)):
        store(out, (*my_rows(x), i), weights[i] * scale)
    for j in rest(x, tile):
        store(out, (*my_rows(x), j), exp(scores(j) - highest) * (1 / total))


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight`, along the last axis. `out` may be `x`."""
    call = Call("rms_norm")
    rows = describe_rows(call, x)
    options = describe_weight(call, "weight", weight, rows), checked_eps(call, eps)
    return _map_rows(call, rms_norm_kernel, rows, out, options)


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, on the last axis. `out` may be `x`."""
    call = Call("layer_norm")
    rows = describe_rows(call, x)
    weights = describe_weight(call, "weight", weight, rows)
    options = weights, describe_weight(call, "bias", bias, rows), checked_eps(call, eps)
    return _map_rows(call, layer_norm_kernel, rows, out, options)


def softmax(x: Any, axis: int = -1, *, out: Any = None) -> Any:
    """`exp(x) / sum(exp(x))`, along `axis`. `out` may be `x`."""
    call = Call("softmax")
    rows = describe_rows(call, x)
    expect_axis(call, rows, axis)
    return _map_rows(call, softmax_kernel, rows, out, (), axis)


def describe_rows(call: Call, x: Any, name: str = "x") -> Array:
    rows = call.input(name, x, FLOATS)
    if not rows.shape:
        call.refuse(f"{name} needs at least one axis")
    return rows


def expect_axis(call: Call, x: Array, axis: int, name: str = "x") -> None:
    if axis not in range(-len(x.shape), len(x.shape)):
        call.refuse(f"{name} has no axis {axis}; its shape is {x.shape}")


def describe_weight(call: Call, name: str, weight: Any, x: Array) -> tuple[Array, ...]:
    if weight is None:
        return ()
    array = call.input(name, weight, FLOATS)
    call.expect_shape(name, array, x.shape[-1:])
    return (array,)


def checked_eps(call: Call, eps: float) -> float:
    if not (number := call.one_float("eps", eps)) >= 0:
        call.refuse(f"eps must be a number that is not negative, not {eps!r}")
    return number


def _map_rows(
    call: Call, kernel: ct.kernel, x: Array, out: Any, options: Sequence[Any], axis: int = -1
) -> Any:
    out, y = call.output(out, x.shape, x.dtype, may_be="x")
    launch_on_rows(call, kernel, (x, y), options, axis)
    return call.result(out)


def launch_on_rows(
    call: Call, kernel: ct.kernel, arrays: Sequence[Array], options: Sequence[Any], axis: int
) -> None:
    """The `arrays` have one shape. A block holds rows of each but the last, which it writes."""
    shape = arrays[0].shape
    if 0 in shape:
        return
    if (axis := axis % len(shape)) != len(shape) - 1:
        order = [*range(axis), *range(axis + 1, len(shape)), axis]
        arrays = [_views.permuted(each, order) for each in arrays]
    arrays = _views.folded(arrays)
    *batch, count, width = arrays[0].shape
    rows, columns, held, warps, occupancy = _choose_chunks(call, arrays)
    grid, tile = (-(-count // rows), math.prod(batch)), (rows, columns, width > held * columns)
    kernel = with_hints(kernel, num_worker_warps=warps, occupancy=occupancy)
    call.launch(grid, kernel, *arrays, tile, held, *options)


def _choose_chunks(call: Call, arrays: Sequence[Array]) -> _tilings.RowChunks:
    x, y = arrays[-2:]
    *_, count, width = x.shape
    is_strided = x.strides[-2] == 1 and count > 1 < width
    rows, columns = _tilings.row_tile(call.on_gpu, width, is_strided, len(arrays) - 1)
    if not call.on_gpu or width > columns:
        return _tilings.RowChunks(rows, columns)
    are_contiguous = x.strides[-1] == y.strides[-1] == 1
    if x.dtype in HALVES and are_contiguous and width in _tilings.BOUNDED_WIDTHS.get(call.name, ()):
        return _tilings.bounded_row_chunks(width)
    return _tilings.row_chunks(width, rows, columns)
