"""`matmul_all_reduce_rms_norm`: a row-parallel layer, and the step to the next."""

from __future__ import annotations

from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._language.teams import WORLD
from tilewire.ops import _few_rows, _matmul, _products, _tilings
from tilewire.ops._agreement import check_agreement
from tilewire.ops._all_reduce_rms_norm import Norm, describe_pair, reduce_and_normalise
from tilewire.ops._call import FLOATS, HALVES
from tilewire.ops._joint_call import JointCall
from tilewire.ops._reshaping import as_rows, reading, writing
from tilewire.ops._rows import checked_eps, describe_weight, row_sum
from tilewire.ops._tiles import Int, load, positions, store, sum_dtype

WIDEST_ROW = 8192
NORMALISED_ELEMENTS = 4096  # that a block takes of narrower rows
MOST_COLUMNS = 128


def normalise_rows(row: Int, tiles: Int, arrivals: ct.Array, norm: Norm, shape: Any) -> None:
    """Once all the tiles of the all-reduce have arrived in `norm.out`."""
    wide = sum_dtype(norm.out.dtype)
    residual = load(norm.residual, (row, 0), shape)
    weight = load(norm.weight[0], (0,), shape[1:]) if len(norm.weight) else ct.ones((), wide)
    order = ct.MemoryOrder.ACQUIRE
    while (
        ct.load(arrivals, (row,), (), memory_order=order, memory_scope=ct.MemoryScope.DEVICE)
        < tiles
    ):
        pass
    total = load(norm.out, (row, 0), shape)
    ct.store(arrivals, (row,), 0)
    summed = (total.astype(wide) + residual.astype(wide)).astype(norm.out.dtype)
    values = summed.astype(wide)
    factor = ct.rsqrt(row_sum(values * values) / norm.out.shape[1] + norm.eps)
    store(norm.out, (row, 0), values * factor * weight.astype(wide))
    store(norm.summed, (row, 0), summed)


@ct.kernel(**_few_rows.HINTS)
def matmul_all_reduce_rms_norm_kernel(
    a: ct.Array,
    b: ct.Array,
    norm: Norm,
    arrivals: ct.Array,
    tile: ct.Constant[_few_rows.Shape],
    normalised: ct.Constant[tuple[int, int]],
    constant_b: ct.Constant[bool],
    signature: int,
    team: Any,
) -> None:
    """A block multiplies and all-reduces some columns. The last blocks normalise the rows.

    Each of those counts this PE's finished tiles in its word of `arrivals`. A channel's counters
    would not do: they take an epoch, and so cannot be opened before the previous kernel has ended.
    """
    ct.grid_dependency_control_launch_dependents()
    column, tiles = ct.bid(0), ct.num_blocks(0) - arrivals.shape[0]
    steps = _few_rows.steps_of(a, tile) if column < tiles else 0
    part = _few_rows.product(a, b, column, steps, tile, 1, constant_b).astype(norm.out.dtype)
    if column < tiles:
        total = ct.comm.all_reduce(part, team=team) if team.n_pes > 1 else part
        # Not a store, which TMA might make: the release would then wait for it much longer.
        at = positions(0, tile[0])[:, None], positions(column, tile[1])[None, :]
        ct.scatter(norm.out, at, total)
        everyone = positions(0, _few_rows.MOST_ROWS)
        ct.atomic_add(arrivals, everyone, 1, memory_order=ct.MemoryOrder.RELEASE)
    else:
        if column == tiles:
            check_agreement(signature, team)
        normalise_rows(column - tiles, tiles, arrivals, norm, normalised)


def matmul_all_reduce_rms_norm(
    a: Any,
    b: Any,
    residual: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    constant_b: bool = False,
    team: Any = WORLD,
    out: tuple[Any, Any] = (None, None),
) -> tuple[Any, Any]:
    """`all_reduce_rms_norm(matmul(a, b), residual, weight, eps)`; for up to 16 rows, one kernel.

    `b` is a matrix of floats, and K may differ by PE. `constant_b` is as in `matmul`. `out` is a
    pair, whose second may be `residual`.
    """
    call = JointCall("matmul_all_reduce_rms_norm", team)
    x = call.input("a", a, FLOATS)
    w = call.input("b", b, FLOATS, 2)
    if not x.shape:
        call.refuse("a needs an axis, but its shape is ()")
    _products.check_operands(call, x, w, "exact")
    added = call.input_like("residual", residual, (*x.shape[:-1], w.shape[1]), x.dtype)
    options = describe_weight(call, "weight", weight, added), checked_eps(call, eps), 1.0
    is_constant = call.is_constant("constant_b", constant_b)
    (normed, y), (summed, total) = describe_pair(call, out, added, x.dtype)

    m, n = shape = as_rows(added.shape)
    rows = reading(call, x, (m, w.shape[0]))
    with writing(call, y, shape) as y_rows, writing(call, total, shape) as total_rows:
        norm = Norm(reading(call, added, shape), *options, y_rows, total_rows)
        if 0 < m <= _few_rows.MOST_ROWS and 0 < n <= WIDEST_ROW:
            _launch_fused(call, rows, w, norm, is_constant)
        else:
            plain = _products.make_epilogue(call, (), None, ())
            _matmul.multiply(call, rows, w, y_rows, "exact", (), plain)
            reduce_and_normalise(call, y_rows, norm, added.shape, None)
    return call.result(normed), call.result(summed)


def choose_columns(n: int, workers: int) -> int:
    """A block has one tile, and an SM one block."""
    columns = _tilings.power_of_two(-(-n // workers))
    return min(max(columns, _tilings.WGMMA_COLUMNS), MOST_COLUMNS)


def choose_normalised(m: int, n: int, spare_sms: int) -> tuple[int, int]:
    """The tile of a block that normalises. Twice the rows take less time than a late start does."""
    width = _tilings.power_of_two(n)
    rows = max(NORMALISED_ELEMENTS // width, 1)
    if width < WIDEST_ROW and rows * spare_sms < m <= 2 * rows * spare_sms:
        rows *= 2
    return min(rows, _tilings.power_of_two(m)), width


def _launch_fused(call: JointCall, a: Array, b: Array, norm: Norm, constant_b: bool) -> None:
    """The members' tiles have one shape, whatever their K and strides."""
    m, n = norm.out.shape
    columns = choose_columns(n, call.workers) if call.on_gpu else _few_rows.CPU_COLUMNS
    rows = _few_rows.tile_rows(m, columns) if call.on_gpu else _tilings.power_of_two(m)
    x, w, tile, _ = _few_rows.operands(call, a, b, rows, columns)
    tiles = -(-n // columns)
    # Twice the rows of float64 would spill, and decoding is done in halves.
    spare_sms = call.workers - tiles if call.on_gpu and a.dtype in HALVES else 0
    normalised = choose_normalised(m, n, spare_sms)
    call.must_agree(m, n, a.dtype)
    arrivals = call.zeroed_words(-(-m // normalised[0]))
    args = x, w, norm, arrivals, tile, normalised, constant_b, call.signature, call.team
    grid = (tiles + arrivals.shape[0],)
    call.launch(grid, matmul_all_reduce_rms_norm_kernel, *args, waits_itself=True)
