"""`matmul_reduce_scatter` and `matmul_all_reduce`.

Each PE owns some rows of the result. It computes the other owners' tiles first and sends them as
they finish, so that their tiles are there when it comes to its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._language.teams import WORLD
from tilewire.ops import _block_scales, _joint_tilings, _products, _tilings
from tilewire.ops._agreement import check_agreement
from tilewire.ops._block_scales import BlockScales
from tilewire.ops._call import FLOAT8S, FLOATS
from tilewire.ops._joint_call import SECOND, JointCall
from tilewire.ops._products import Epilogue, GemmConfig, finish, product
from tilewire.ops._replay import with_plan_cache
from tilewire.ops._reshaping import as_rows, reading, writing
from tilewire.ops._tiles import Index, load, saturated, store, sum_dtype

# What applies before the sum over the members: the scales of whole rows and columns, and any bias.
Scaling = tuple[Epilogue, tuple[ct.Array, ...]]
Factors = tuple[ct.Array, ct.Array, BlockScales, Scaling]
COLLECTED_COLUMNS = 64  # beside a product's sums
PANEL_ROWS = 128  # of a gathered matrix, which a load awaits together


def own_term(part: ct.Tile, at: Index, scaling: Scaling) -> ct.Tile:
    part = finish(part, at, scaling[0])
    for bias in ct.static_iter(scaling[1]):
        part = part + load(bias, at[-1:], part.shape[-1:])
    return part


@ct.kernel
def matmul_reduce_scatter_kernel(
    factors: Factors,
    sums: ct.comm.ScatteredSum,
    c: ct.Array,
    config: ct.Constant[GemmConfig],
    epilogue: Epilogue,
) -> None:
    """`a` is (owner, row, K)."""
    a, b, scales, scaling = factors
    owner, row, column = at = sums.tile_order()
    part = product(a, (owner, row * config[0]), b, (column,), config, scales=scales)
    part = own_term(part, at, scaling)
    if owner != sums.team.my_pe:
        sums.add(at, saturated(part, sums.dtype))
    else:
        store(c, at[1:], finish(sums.total(at[1:], part), at[1:], epilogue))


@ct.kernel
def matmul_all_reduce_kernel(
    factors: Factors,
    sums: ct.comm.ScatteredSum,
    totals: ct.comm.Gathered,
    c: ct.Array,
    lag: int,
    config: ct.Constant[GemmConfig],
    epilogue: Epilogue,
) -> None:
    """An owner gives its totals to every member. Each block also finishes one of those.

    That is a tile of an earlier round, `lag` blocks behind, so that it has come by then.
    """
    (a, b, scales, scaling), (tm, tn) = factors, config[:2]
    rows = sums.shape[0] // tm
    owner, row, column = sums.tile_order(min(ct.bid(0), sums.tiles - 1))
    at = owner * rows + row, column
    has_tile = (ct.bid(0) < sums.tiles) & (at[0] * tm < c.shape[0])
    steps = range(ct.where(has_tile, ct.cdiv(b.shape[0], config[2]), 0))
    part = product(a, (at[0] * tm,), b, at[1:], config, steps, scales=scales)
    # Here the last block's signal is long gone, and this one's has yet to hold up any store.
    if ct.bid(0) >= lag:
        number, across = ct.bid(0) - lag, ct.cdiv(c.shape[1], tn)
        turn, theirs = ct.divmod(number // across, sums.team.n_pes)
        i, width = theirs * rows + turn, min(tn, COLLECTED_COLUMNS)
        first = number % across * (tn // width)
        if i * tm < c.shape[0]:
            for j in range(first, min(first + tn // width, ct.cdiv(c.shape[1], width))):
                total = totals.load((i, j), (tm, width)).astype(sum_dtype(sums.dtype))
                store(c, (i, j), finish(total, (i, j), epilogue))
    if not has_tile:
        return
    part = own_term(part, at, scaling)
    if owner != sums.team.my_pe:
        sums.add((owner, row, column), saturated(part, sums.dtype))
    else:
        totals.store(at, saturated(sums.total((row, column), part), totals.dtype))


@ct.kernel
def few_rows_kernel(
    factors: Factors,
    c: ct.Array,
    wire: ct.Constant[ct.DType],
    config: ct.Constant[GemmConfig],
    epilogue: Epilogue,
    signature: int,
    team: Any,
) -> None:
    """For an all-reduce `a` is a matrix. Else a tile holds some rows of each of its owners."""
    if ct.bid(0) == 0:
        check_agreement(signature, team)
        return
    a, b, scales, scaling = factors
    owners = ct.comm.pe_rows(team=team) if a.ndim == 3 else 1
    height = config[0] // owners
    column, row = ct.divmod(ct.bid(0) - 1, ct.cdiv(c.shape[0], height))
    if a.ndim == 3:
        parts = product(a, (0, row * height), b, (column,), config, matrices=owners, scales=scales)
        parts = own_term(parts.reshape((owners, height, -1)), (0, row, column), scaling)
        total = ct.comm.reduce_scatter(parts.astype(wire), team=team)
    else:
        part = product(a, (row * height,), b, (column,), config, scales=scales)
        part = own_term(part, (row, column), scaling)
        total = ct.comm.all_reduce(part.astype(wire), team=team)
    store(c, (row, column), finish(total.astype(sum_dtype(wire)), (row, column), epilogue))


def matmul_reduce_scatter(
    a: Any,
    b: Any,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    precision: str = "exact",
    epilogue: Callable[..., ct.Tile] | None = None,
    epilogue_args: Sequence[Any] = (),
    out_dtype: object = None,
    team: Any = WORLD,
    out: Any = None,
) -> Any:
    """`reduce_scatter(matmul(a, b))` in one kernel. `b` is a matrix, and K may differ by PE.

    The keywords are those of `matmul`. The scales apply before the sum, and the epilogue after it.
    """
    call = JointCall("matmul_reduce_scatter", team)
    options = (scale_a, scale_b), precision, epilogue, epilogue_args, out_dtype
    return _multiply_and_reduce(call, a, b, *options, out, scatters=True)


def matmul_all_reduce(
    a: Any,
    b: Any,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    precision: str = "exact",
    epilogue: Callable[..., ct.Tile] | None = None,
    epilogue_args: Sequence[Any] = (),
    out_dtype: object = None,
    team: Any = WORLD,
    out: Any = None,
) -> Any:
    """`all_reduce(matmul(a, b))` in one kernel, with the keywords of `matmul_reduce_scatter`."""
    call = JointCall("matmul_all_reduce", team)
    options = (scale_a, scale_b), precision, epilogue, epilogue_args, out_dtype
    return _multiply_and_reduce(call, a, b, *options, out, scatters=False)


@with_plan_cache
def reduce_linear(a: Any, b: Any, bias: Any, scatters: bool, team: Any) -> Any:
    """Either of the two, of `a @ b + bias`. Each member has a bias of its own, or None."""
    call = JointCall("matmul_reduce_scatter" if scatters else "matmul_all_reduce", team)
    options = (None, None), "exact", None, (), None
    return _multiply_and_reduce(call, a, b, *options, None, scatters, bias)


def _multiply_and_reduce(
    call: JointCall,
    a: Any,
    b: Any,
    scale_pair: tuple[Any, Any],
    precision: str,
    epilogue: Any,
    epilogue_args: Sequence[Any],
    out_dtype: object,
    out: Any,
    scatters: bool,
    bias: Any = None,
) -> Any:
    x, w = _products.describe_factors(call, a, b, precision)
    k, n = w.shape
    shape = call.share_of("a", x) if scatters else x.shape[0], *x.shape[1:-1], n
    blocks = _block_scales.describe(call, x, w, *scale_pair)
    scales = [] if blocks else _products.describe_scales(call, *scale_pair, (*x.shape[:-1], n))
    operands = _products.describe_operands(call, epilogue_args, shape)
    biases = () if bias is None else (call.broadcast("bias", call.input("bias", bias), (n,)),)
    is_plain = not scales and not blocks and epilogue is None
    dtype = _products.result_dtype(call, x, out, out_dtype, is_plain)
    out, result = call.output(out, shape, dtype)
    # An epilogue may bring into the result's range a sum that is far outside it. Of the narrower
    # dtypes only bfloat16 has the range of a sum, and only that of float32.
    may_overflow = epilogue is not None and (dtype is ct.float16 or x.dtype is ct.float64)
    wire = ct.float32 if scales and x.dtype is not ct.float64 else sum_dtype(x.dtype)
    if dtype in FLOATS and not may_overflow:
        wire = dtype

    shape = as_rows(shape)
    rows = (call.n_pes, shape[0]) if scatters else shape[:1]
    scaling = _products.make_epilogue(call, _products.reshaped(call, scales, (*rows, n)), None, ())
    blocks = _block_scales.for_rows(call, blocks, rows)
    factors = reading(call, x, (*rows, k)), w, blocks, (scaling, biases)
    finishing = _products.make_epilogue(
        call, (), epilogue, _products.reshaped(call, operands, shape)
    )
    with writing(call, result, shape) as c:
        _launch(call, factors, c, wire, precision, finishing)
    return call.result(out)


def _launch(
    call: JointCall, factors: Any, c: Array, wire: ct.DType, precision: str, epilogue: Any
) -> None:
    a, b, blocks, _ = factors
    pes, (m, n), k, scatters = call.n_pes, c.shape, b.shape[0], len(a.shape) == 3
    # With one block of K, block scales look like plain ones. The members' tiles must still agree.
    # On a GPU they do unless the precision is "fast", where plain scales need the widest tile.
    block_scaled = bool(blocks) or (a.dtype in FLOAT8S and not call.on_gpu)
    choose_config = functools.partial(
        _products.choose_config, call, a.dtype, precision, block_scaled=block_scaled
    )
    if (
        m < _joint_tilings.FEWEST_OWN_ROWS
        if scatters
        else m <= _joint_tilings.MOST_ROWS_IN_ONE_SHOT
    ):
        owners = _tilings.power_of_two(pes) if scatters else 1
        tm, *rest = choose_config((1, owners * m, n, k), twice=True)
        few: Any = max(tm, owners), *rest
        call.must_agree(m, n, wire, few[:2])
        tiles = -(-m // (few[0] // owners)) * -(-n // few[1])
        args = factors, c, wire, few, epilogue, call.signature, call.team
        call.launch((1 + tiles,), few_rows_kernel, *args)
        return

    own = m if scatters else -(-m // pes)
    config = choose_config((pes, own, n, k))
    tile = tm, tn = config[:2]
    call.must_agree(m, n, wire)
    if scatters:
        sums = call.channels().scattered_sum((own, n), wire, tile, None)
        call.launch((sums.tiles,), matmul_reduce_scatter_kernel, factors, sums, c, config, epilogue)
        return
    rows = -(-own // tm)
    workers = call.workers if call.on_gpu else 1
    in_a_round = _joint_tilings.round_rows(own, tm, rows * -(-n // tn), workers)
    if tm < PANEL_ROWS:  # A panel could reach into a later round, whose blocks have not started.
        in_a_round = rows * tm
    sums = call.channels().scattered_sum((rows * tm, n), wire, tile, in_a_round)
    totals = call.channels(SECOND).gathered_from_blocks((m, n), wire)
    in_flight = _joint_tilings.WAVES_OF_A_TRIP * workers
    lag = min(pes * (in_a_round // tm) * -(-n // tn) + in_flight, sums.tiles)
    arrays = factors, sums, totals, c
    call.launch((lag + sums.tiles,), matmul_all_reduce_kernel, *arrays, lag, config, epilogue)
