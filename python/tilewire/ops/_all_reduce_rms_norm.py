"""`all_reduce_rms_norm`: the step between two tensor-parallel layers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._language.teams import WORLD
from tilewire.ops import _joint_tilings
from tilewire.ops._all_reduce import choose_algorithm, reduce_in_two_shots
from tilewire.ops._call import FLOAT8S, FLOATS, as_number
from tilewire.ops._exchange import my_jobs
from tilewire.ops._joint_call import JointCall
from tilewire.ops._reshaping import as_rows, reading, writing
from tilewire.ops._rows import (
    RowTile,
    affine,
    checked_eps,
    describe_rows,
    describe_weight,
    rest,
    row_sum,
)
from tilewire.ops._tiles import Int, load, store, sum_dtype


@dataclass(frozen=True)
class Norm:
    residual: Any
    weight: tuple[Any, ...]
    eps: float
    scale: Any  # a number, or an array of one
    out: Any
    summed: Any


def add_and_normalise(row: Int, total: Callable[[Int], ct.Tile], norm: Norm, tile: RowTile) -> None:
    """`total(j)` gives piece j of this tile's rows, summed over the PEs."""
    wide = sum_dtype(norm.summed.dtype)

    def add(j: Int) -> ct.Tile:
        residual = load(norm.residual, (row, j), tile[:2])
        values = (total(j).astype(wide) + residual.astype(wide)).astype(norm.summed.dtype)
        store(norm.summed, (row, j), values)
        return values.astype(wide)

    def normalise(values: ct.Tile, j: Int) -> None:
        store(norm.out, (row, j), affine(values * factor, j, norm.weight))

    first = add(0)
    squares = row_sum(first * first)
    for j in rest(norm.out, tile):
        values = add(j)
        squares = squares + row_sum(values * values)
    scale = ct.load(norm.scale, (0,), ()) if norm.scale.ndim else norm.scale
    factor = ct.rsqrt(squares / norm.out.shape[1] + norm.eps) / scale
    normalise(first, 0)
    for j in rest(norm.out, tile):
        normalise(load(norm.summed, (row, j), tile[:2]).astype(wide), j)


@ct.kernel(occupancy=2)  # One block computes while the other waits for its peers.
def few_rows_kernel(
    x: ct.Array, norm: Norm, tile: ct.Constant[RowTile], signature: int, team: Any
) -> None:
    for row in my_jobs(ct.cdiv(x.shape[0], tile[0]), signature, team):
        add_and_normalise(
            row,
            lambda j: ct.comm.all_reduce(load(x, (row, j), tile[:2]), team=team),  # noqa: B023
            norm,
            tile,
        )


@ct.kernel
def many_rows_kernel(
    x: ct.Array,
    norm: Norm,
    inbox: ct.Array,
    tile: ct.Constant[RowTile],
    in_switch: ct.Constant[bool],
    signature: int,
    team: Any,
) -> None:
    reduce_in_two_shots(
        (x.shape[0], None),
        lambda row, _: load(x, (row, 0), tile[1:2]),
        lambda row, total, _: add_and_normalise(row, lambda _: total, norm, tile),
        inbox,
        ("sum", tile[1], in_switch),
        signature,
        team,
    )


def all_reduce_rms_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    scale: Any = 1.0,
    out_dtype: object = None,
    team: Any = WORLD,
    max_sms: int | None = None,
    out: tuple[Any, Any] = (None, None),
) -> tuple[Any, Any]:
    """`(rms_norm(y, weight, eps) / scale, y)`, where `y = all_reduce(x) + residual`.

    `scale` is a number or a float32 array of one. With an 8-bit float as `out_dtype`, the first
    result saturates. `out` is a pair, whose first may be `x` and whose second may be `residual`.
    """
    call = JointCall("all_reduce_rms_norm", team)
    mine = describe_rows(call, x)
    added = call.input("residual", residual, [mine.dtype])
    call.expect_shape("residual", added, mine.shape)
    options = describe_weight(call, "weight", weight, mine), checked_eps(call, eps)
    divisor = _describe_scale(call, scale)
    first = _pair(call, out)[0]
    dtype = call.output_dtype(first, out_dtype, mine.dtype, (*FLOATS, *FLOAT8S))
    (normed, y), (summed, total) = describe_pair(call, out, mine, dtype)
    shape = as_rows(mine.shape)
    rows = reading(call, mine, shape)
    with writing(call, y, shape) as y_rows, writing(call, total, shape) as total_rows:
        norm = Norm(reading(call, added, shape), *options, divisor, y_rows, total_rows)
        reduce_and_normalise(call, rows, norm, mine.shape, max_sms)
    return call.result(normed), call.result(summed)


def _pair(call: JointCall, out: Any) -> Any:
    out = (None, None) if out is None else out
    if not isinstance(out, tuple | list) or len(out) != 2:
        call.refuse("out must be a pair of arrays, or of None", TypeError)
    return out


def describe_pair(
    call: JointCall, out: Any, like: Array, dtype: ct.DType
) -> tuple[tuple[Any, Array], tuple[Any, Array]]:
    """The normalised result, which has `dtype`, and the sum."""
    normed, summed = _pair(call, out)
    return (
        call.output(normed, like.shape, dtype, name="out[0]", may_be="x"),
        call.output(summed, like.shape, like.dtype, name="out[1]", may_be="residual"),
    )


def reduce_and_normalise(
    call: JointCall, x: Array, norm: Norm, given_shape: tuple[int, ...], max_sms: int | None
) -> None:
    count, width = x.shape
    columns = _joint_tilings.shared_row_tile(width)
    algorithm = "lamport" if width > columns else choose_algorithm(call, x, "sum")
    is_few = algorithm in ("lamport", "one_shot")
    height = _joint_tilings.reduced_rows(count, columns, x.dtype) if is_few else 1
    tile = height, columns, width > columns
    jobs = -(-count // (tile[0] if is_few else call.n_pes))
    blocks = call.blocks(min(jobs + 1, _joint_tilings.ROW_BLOCKS), max_sms)
    call.must_agree(given_shape, x.dtype, blocks)
    group = call.signature, call.team
    if is_few:
        call.launch((blocks,), few_rows_kernel, x, norm, tile, *group)
    else:
        (inbox,) = call.buffers(((blocks, call.n_pes + 1, width), x.dtype))
        in_switch = algorithm == "multimem"
        call.launch((blocks,), many_rows_kernel, x, norm, inbox, tile, in_switch, *group)


def _describe_scale(call: JointCall, scale: Any) -> Any:
    if as_number(scale) is not None:
        if not scale > 0:
            call.refuse(f"scale must be positive, not {scale!r}")
        return float(scale)
    array = call.input("scale", scale, [ct.float32])
    if any(extent != 1 for extent in array.shape):
        call.refuse(f"scale must have one element, but its shape is {array.shape}")
    return reading(call, array, (1,))
