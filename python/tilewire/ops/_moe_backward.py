"""What the gradients of an expert layer need beside its halves and the grouped products.

These work on the rows of `moe_dispatch`. Only those up to the last offset hold anything, and the
host does not know how many that is.
"""

from __future__ import annotations

from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire.ops import _tilings
from tilewire.ops._call import FLOAT8S, FLOATS, Call
from tilewire.ops._replay import with_plan_cache
from tilewire.ops._rows import row_sum
from tilewire.ops._rows_backward import wide_tile
from tilewire.ops._tiles import Int, Shape, load, positions, store, sum_dtype

TILE_ELEMENTS, WIDEST_TILE = 1024, 512  # Few enough registers for several blocks on an SM.
CHOICES_IN_A_TILE = 1024


def rows_in_use(offsets: ct.Array, rows: ct.Array) -> Int:
    return min(ct.load(offsets, (offsets.shape[0] - 1,), ()), rows.shape[0])


def pieces_of(rows: ct.Array, tile: Shape) -> range:
    return range(ct.cdiv(rows.shape[1], tile[1]))


def sigmoid(x: ct.Tile) -> ct.Tile:
    return 1 / (1 + ct.exp(-x))


@ct.kernel
def to_rows_kernel(of_choices: ct.Array, places: ct.Array, of_rows: ct.Array) -> None:
    choices = positions(ct.bid(0), CHOICES_IN_A_TILE)
    rows = ct.gather(places, choices, padding_value=-1)
    ct.scatter(of_rows, rows, ct.gather(of_choices, choices))


@ct.kernel
def to_choices_kernel(of_rows: ct.Array, places: ct.Array, of_choices: ct.Array) -> None:
    """A choice that has no row here gets zero."""
    rows = load(places, (ct.bid(0),), (CHOICES_IN_A_TILE,))
    store(of_choices, (ct.bid(0),), ct.gather(of_rows, rows))


@ct.kernel
def tidy_kernel(
    rows: ct.Array,
    scales: tuple[ct.Array, ...],
    out: ct.Array,
    offsets: ct.Array,
    tile: ct.Constant[Shape],
) -> None:
    """Without `scales` it only clears the rows that are not in use."""
    i, used = ct.bid(0), rows_in_use(offsets, out)
    if len(scales) and i * tile[0] < used:
        scale = load(scales[0].slice(0, 0, used), (i,), tile[:1])[:, None]
        for j in pieces_of(out, tile):
            store(
                out.slice(0, 0, used), (i, j), wide_tile(rows.slice(0, 0, used), i, j, tile) * scale
            )
    if i * tile[0] < out.shape[0] - used:
        for j in pieces_of(out, tile):
            store(out.slice(0, used, out.shape[0]), (i, j), ct.zeros(tile, out.dtype))


@ct.kernel
def activation_kernel(
    gate: ct.Array, up: ct.Array, out: ct.Array, offsets: ct.Array, tile: ct.Constant[Shape]
) -> None:
    i, used = ct.bid(0), rows_in_use(offsets, out)
    if i * tile[0] < used:
        for j in pieces_of(out, tile):
            gates = wide_tile(gate.slice(0, 0, used), i, j, tile)
            values = wide_tile(up.slice(0, 0, used), i, j, tile)
            store(out, (i, j), gates * sigmoid(gates) * values)


@ct.kernel
def activation_backward_kernel(
    grad: ct.Array,
    weights: ct.Array,
    dots: ct.Array,
    gate: ct.Array,
    up: ct.Array,
    grad_gate: ct.Array,
    grad_up: ct.Array,
    offsets: ct.Array,
    tile: ct.Constant[Shape],
) -> None:
    i, used = ct.bid(0), rows_in_use(offsets, grad)
    if i * tile[0] >= used:
        return
    weight = load(weights.slice(0, 0, used), (i,), tile[:1])[:, None]
    products = ct.zeros(tile, sum_dtype(grad.dtype))
    for j in pieces_of(grad, tile):
        given = wide_tile(grad.slice(0, 0, used), i, j, tile)
        gates = wide_tile(gate.slice(0, 0, used), i, j, tile)
        values = wide_tile(up.slice(0, 0, used), i, j, tile)
        opening = sigmoid(gates)
        hidden, weighted = gates * opening * values, given * weight
        store(grad_gate, (i, j), weighted * values * opening * (1 + gates * (1 - opening)))
        store(grad_up, (i, j), weighted * gates * opening)
        store(grad, (i, j), hidden * weight)
        products = products + given * hidden
    store(dots, (i,), row_sum(products).reshape(tile[:1]))


@ct.kernel
def weighting_backward_kernel(
    grad: ct.Array,
    weights: ct.Array,
    dots: ct.Array,
    rows: ct.Array,
    offsets: ct.Array,
    tile: ct.Constant[Shape],
) -> None:
    i, used = ct.bid(0), rows_in_use(offsets, grad)
    if i * tile[0] >= used:
        return
    weight = load(weights.slice(0, 0, used), (i,), tile[:1])[:, None]
    products = ct.zeros(tile, sum_dtype(grad.dtype))
    for j in pieces_of(grad, tile):
        given = wide_tile(grad.slice(0, 0, used), i, j, tile)
        store(grad, (i, j), given * weight)
        products = products + given * wide_tile(rows.slice(0, 0, used), i, j, tile)
    store(dots, (i,), row_sum(products).reshape(tile[:1]))


@with_plan_cache
def dequantize_rows(rows: Any, scales: Any, offsets: Any, dtype: ct.DType) -> Any:
    """8-bit rows times their scales, in `dtype`. Those that are not in use are zero."""
    call = Call("dequantize_rows")
    source = call.input("rows", rows, FLOAT8S, 2)
    factors = call.input_like("scales", scales, source.shape[:1], ct.float32)
    out, result = call.output(None, source.shape, dtype)
    _launch(call, tidy_kernel, source, (factors,), result, offsets=offsets)
    return call.result(out)


@with_plan_cache
def clear_unused_rows(offsets: Any, *, out: Any) -> Any:
    call = Call("clear_unused_rows")
    _, rows = call.output(out, call.shape_of("out", out), call.dtype_of("out", out))
    _launch(call, tidy_kernel, rows, (), rows, offsets=offsets)
    return out


@with_plan_cache
def swiglu(projected: Any, offsets: Any) -> Any:
    """`silu(gate) * up`, of rows that hold the gate first."""
    call = Call("swiglu")
    gate, up = _halves(call.input("projected", projected, FLOATS, 2))
    out, result = call.output(None, gate.shape, gate.dtype)
    _launch(call, activation_kernel, gate, up, result, offsets=offsets)
    return call.result(out)


@with_plan_cache
def swiglu_backward(projected: Any, weights: Any, places: Any, offsets: Any, *, out: Any) -> Any:
    """The gradients of `projected` and `weights`, for the rows `weight * swiglu(projected)`.

    `out` holds the gradient of those rows, and then the rows themselves. `weights` and `places`
    are vectors, with an element for each choice of every PE.
    """
    call = Call("swiglu_backward")
    both = call.input("projected", projected, FLOATS, 2)
    gate, up = _halves(both)
    _, grad = call.output(out, gate.shape, gate.dtype)
    of_projected, result = call.output(None, both.shape, both.dtype)
    arrays = grad, gate, up, *_halves(result)
    of_weights = _launch_weighted(
        call, activation_backward_kernel, arrays, weights, places, offsets
    )
    return call.result(of_projected), of_weights


@with_plan_cache
def weighting_backward(rows: Any, weights: Any, places: Any, offsets: Any, *, out: Any) -> Any:
    """As `swiglu_backward`, for `weight * rows`. `out` is left with the gradient of `rows`."""
    call = Call("weighting_backward")
    given = call.input("rows", rows, FLOATS, 2)
    _, grad = call.output(out, given.shape, given.dtype)
    return _launch_weighted(
        call, weighting_backward_kernel, (grad, given), weights, places, offsets
    )


def _halves(rows: Array) -> tuple[Array, Array]:
    shape = rows.shape[0], rows.shape[1] // 2
    return rows._view(0, shape, rows.strides), rows._view(
        shape[1] * rows.strides[1], shape, rows.strides
    )


def _launch(call: Call, kernel: ct.kernel, rows: Array, *arrays: object, offsets: Any) -> None:
    width = min(_tilings.power_of_two(rows.shape[1]), WIDEST_TILE)
    tile = TILE_ELEMENTS // max(width, 32), width
    ends = call.input("offsets", offsets, [ct.int32], 1)
    call.launch((-(-rows.shape[0] // tile[0]),), kernel, rows, *arrays, ends, tile)


def _launch_weighted(
    call: Call,
    kernel: ct.kernel,
    arrays: tuple[Array, ...],
    weights: Any,
    places: Any,
    offsets: Any,
) -> Any:
    """Gives the kernel a weight for each row, and returns its dot products by choice."""
    grad, dtype = arrays[0], sum_dtype(arrays[0].dtype)
    table = call.input("places", places, [ct.int32], 1)
    shares = call.input_like("weights", weights, table.shape, dtype)
    of_rows, dots = (call.temporary(grad.shape[:1], dtype) for _ in range(2))
    out, result = call.output(None, table.shape, dtype)
    grid = (-(-table.shape[0] // CHOICES_IN_A_TILE),)
    call.launch(grid, to_rows_kernel, shares, table, of_rows)
    _launch(call, kernel, grad, of_rows, dots, *arrays[1:], offsets=offsets)
    call.launch(grid, to_choices_kernel, dots, table, result)
    return call.result(out)
