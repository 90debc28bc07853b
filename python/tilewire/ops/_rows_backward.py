"""The gradients of `rms_norm`, `layer_norm` and `softmax`.

As in `_rows`, a block holds whole rows where it can, and so reads each byte once. For a norm it
takes every n-th tile of rows, and keeps its part of the weight's gradient in registers. A second
kernel adds those parts in a fixed order, so the result is the same in every run.
"""

from __future__ import annotations

from typing import Any

import tilewire as ct
from tilewire.ops import _reshaping, _rows, _tilings
from tilewire.ops._call import Call, with_hints
from tilewire.ops._rows import (
    Pieces,
    RowTile,
    affine,
    folded,
    my_rows,
    piece,
    pieces,
    rest,
    row_sum,
)
from tilewire.ops._tiles import Int, Shape, load, positions, store, sum_dtype

PARTS_TILE = 128, 32

# For each row: its mean, its scale, and the means of the weighted gradient and of that gradient
# times the normalised row. Without centring, the first and the third are zero.
Statistics = tuple[Any, Any, Any, Any]


def dot(left: Pieces, right: Pieces) -> ct.Tile:
    terms = tuple(left[j] * right[j] for j in ct.static_iter(range(len(left))))
    return row_sum(folded(ct.add, terms))


def wide_tile(array: ct.Array, i: Int, j: Int, tile: Shape) -> ct.Tile:
    return load(array, (i, j), tile).astype(sum_dtype(array.dtype))


def less(x: ct.Tile, mean: ct.Tile, j: Int, width: Int) -> ct.Tile:
    """Piece j of a row less its mean, with zeros past the row's end."""
    return ct.where(positions(j, x.shape[1]) < width, x - mean, 0)


def statistics_of(sums: Statistics, width: Int, eps: float) -> Statistics:
    """From the mean, and the sums of: the centred squares, the gradient, its centred products."""
    mean, squares, gradients, products = sums
    scale = ct.rsqrt(squares / width + eps)
    return mean, scale, gradients / width, products * scale / width


def held_statistics(
    x: Pieces, weighted: Pieces, width: Int, eps: float, centres: bool
) -> Statistics:
    if not centres:
        return statistics_of((0.0, dot(x, x), 0.0, dot(x, weighted)), width, eps)
    mean = row_sum(folded(ct.add, x)) / width
    centred = tuple(each - mean for each in ct.static_iter(x[:-1]))
    centred = *centred, less(x[-1], mean, len(x) - 1, width)
    sums = mean, dot(centred, centred), row_sum(folded(ct.add, weighted)), dot(centred, weighted)
    return statistics_of(sums, width, eps)


@ct.kernel
def long_statistics_kernel(
    grad: ct.Array,
    x: ct.Array,
    weight: tuple[ct.Array, ...],
    statistics: ct.Array,
    eps: float,
    tile: ct.Constant[Shape],
    centres: ct.Constant[bool],
) -> None:
    """For rows that no block can hold."""
    i, width, steps = ct.bid(0), x.shape[1], range(ct.cdiv(x.shape[1], tile[1]))
    total = squares = gradients = products = ct.zeros(tile, statistics.dtype)
    if centres:
        for j in steps:
            total = total + wide_tile(x, i, j, tile)
    mean = row_sum(total) / width
    for j in steps:
        centred = less(wide_tile(x, i, j, tile), mean, j, width)
        weighted = affine(wide_tile(grad, i, j, tile), j, weight)
        squares, products = squares + centred * centred, products + centred * weighted
        gradients = gradients + weighted if centres else gradients
    found = statistics_of(
        (mean, row_sum(squares), row_sum(gradients), row_sum(products)), width, eps
    )
    for j in ct.static_iter(range(4)):
        store(statistics, (i, j), found[j])


@ct.kernel
def norm_backward_kernel(
    grad: ct.Array,
    x: ct.Array,
    weight: tuple[ct.Array, ...],
    statistics: tuple[ct.Array, ...],
    grad_x: ct.Array,
    weight_parts: tuple[ct.Array, ...],
    bias_parts: tuple[ct.Array, ...],
    eps: float,
    tile: ct.Constant[Shape],
    held: ct.Constant[int],
    centres: ct.Constant[bool],
) -> None:
    """Each tuple holds one array, or none. With `statistics`, a block takes only some columns."""
    first = ct.bid(1) * held if len(statistics) else 0
    zeros = ct.zeros(tile, sum_dtype(x.dtype))
    of_weight = of_bias = tuple(zeros for _ in ct.static_iter(range(held)))
    for i in range(ct.bid(0), ct.cdiv(x.shape[0], tile[0]), ct.num_blocks(0)):
        rows = tuple(wide_tile(x, i, first + j, tile) for j in ct.static_iter(range(held)))
        given = tuple(wide_tile(grad, i, first + j, tile) for j in ct.static_iter(range(held)))
        weighted = tuple(affine(given[j], first + j, weight) for j in ct.static_iter(range(held)))
        if len(statistics):
            found = tuple(
                load(statistics[0], (i, j), (tile[0], 1)) for j in ct.static_iter(range(4))
            )
        else:
            found = held_statistics(rows, weighted, x.shape[1], eps, centres)
        mean, scale, shift, slope = found
        if tile[0] > 1:  # With no `eps`, the scale of a row of padding is infinite.
            scale = ct.where(positions(i, tile[0])[:, None] < x.shape[0], scale, 0)
        normal = tuple((each - mean) * scale for each in ct.static_iter(rows))
        for j in ct.static_iter(range(held)):
            store(grad_x, (i, first + j), (weighted[j] - shift - normal[j] * slope) * scale)
        of_weight = tuple(of_weight[j] + given[j] * normal[j] for j in ct.static_iter(range(held)))
        of_bias = tuple(of_bias[j] + given[j] for j in ct.static_iter(range(held)))
    for parts, sums in ct.static_iter(((weight_parts, of_weight), (bias_parts, of_bias))):
        for j in ct.static_iter(range(held * len(parts))):
            store(parts[0], (ct.bid(0), first + j), ct.sum(sums[j], axis=0))


@ct.kernel
def add_parts_kernel(parts: tuple[ct.Array, ...], totals: tuple[ct.Array, ...]) -> None:
    for n in ct.static_iter(range(len(parts))):
        if ct.bid(1) == n:
            total = ct.zeros(PARTS_TILE, parts[n].dtype)
            for i in range(ct.cdiv(parts[n].shape[0], PARTS_TILE[0])):
                total = total + load(parts[n], (i, ct.bid(0)), PARTS_TILE)
            store(totals[n], (ct.bid(0),), ct.sum(total, axis=0))


@ct.kernel
def softmax_backward_kernel(
    grad: ct.Array, y: ct.Array, out: ct.Array, tile: ct.Constant[RowTile], held: ct.Constant[int]
) -> None:
    given, weights = pieces(grad, tile, held), pieces(y, tile, held)
    mean = dot(given, weights)
    for j in rest(y, tile):
        mean = mean + row_sum(piece(grad, j, tile) * piece(y, j, tile))
    for i in ct.static_iter(range(held)):
        store(out, (*my_rows(y), i), weights[i] * (given[i] - mean))
    for j in rest(y, tile):
        store(out, (*my_rows(y), j), piece(y, j, tile) * (piece(grad, j, tile) - mean))


def rms_norm_backward(
    grad: Any, x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None
) -> Any:
    """The gradients of `x` and `weight`, given `grad`, which is that of `rms_norm`'s result.

    Without a weight the second is None. `out` holds two arrays, of which either may be None.
    """
    return _norm_backward(Call("rms_norm_backward"), grad, x, {"weight": weight}, eps, out)


def layer_norm_backward(
    grad: Any, x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """As `rms_norm_backward`, for `layer_norm`. The third result is the gradient of `bias`."""
    vectors = {"weight": weight, "bias": bias}
    return _norm_backward(Call("layer_norm_backward"), grad, x, vectors, eps, out)


def softmax_backward(grad: Any, result: Any, axis: int = -1, *, out: Any = None) -> Any:
    """The gradient of `x`, given `grad`, which is that of `result = softmax(x, axis)`.

    `out` may be `grad`.
    """
    call = Call("softmax_backward")
    y = _rows.describe_rows(call, result, "result")
    _rows.expect_axis(call, y, axis, "result")
    given = call.input_like("grad", grad, y.shape, y.dtype)
    out, grad_x = call.output(out, y.shape, y.dtype, may_be="grad")
    _rows.launch_on_rows(call, softmax_backward_kernel, (given, y, grad_x), (), axis)
    return call.result(out)


def _norm_backward(
    call: Call, grad: Any, x: Any, vectors: dict[str, Any], eps: float, out: Any
) -> tuple[Any, ...]:
    rows = _rows.describe_rows(call, x)
    given = call.input_like("grad", grad, rows.shape, rows.dtype)
    described = [_rows.describe_weight(call, *each, rows) for each in vectors.items()]
    eps = _rows.checked_eps(call, eps)
    results, filled = call.outputs(out, [rows, *(each[0] if each else None for each in described)])
    if rows.shape[-1] == 0:
        return tuple(map(call.result, results))

    (count, width), centres = _reshaping.as_rows(rows.shape), "bias" in vectors
    plan = _tilings.norm_backward_chunks(call.on_gpu, rows.dtype, width, centres)
    tile, dtype = (plan.rows, plan.columns), sum_dtype(rows.dtype)
    tiles, strips = -(-count // plan.rows), -(-width // (plan.columns * plan.held))
    blocks = min(tiles, max(call.workers * (plan.occupancy or 1) // strips, 1))
    parts = [tuple(call.temporary((blocks, width), dtype) for _ in each) for each in described]
    if count:
        inputs = (
            *(_reshaping.reading(call, each, (count, width)) for each in (given, rows)),
            described[0],
        )
        statistics = (call.temporary((count, 4), dtype),) if strips > 1 else ()
        if statistics:
            call.launch((tiles,), long_statistics_kernel, *inputs, *statistics, eps, tile, centres)
        kernel = with_hints(
            norm_backward_kernel, num_worker_warps=plan.warps, occupancy=plan.occupancy
        )
        with _reshaping.writing(call, filled[0], (count, width)) as grad_x:
            arrays = *inputs, statistics, grad_x, parts[0], parts[1] if centres else ()
            call.launch((blocks, strips), kernel, *arrays, eps, tile, plan.held, centres)
    totals = tuple(filled[1:])
    call.launch((-(-width // PARTS_TILE[1]), len(totals)), add_parts_kernel, sum(parts, ()), totals)
    return tuple(map(call.result, results))
