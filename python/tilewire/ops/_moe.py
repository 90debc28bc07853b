"""`moe`, and its halves `moe_dispatch` and `moe_combine`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._interop import dtype_of
from tilewire._language.teams import WORLD
from tilewire.comm import Team
from tilewire.ops import _grouped_matmul, _joint_tilings, _products, _tilings
from tilewire.ops import _moe_kernels as kernels
from tilewire.ops._call import FLOAT8S, FLOATS
from tilewire.ops._joint_call import JointCall
from tilewire.ops._moe_kernels import MoeTile, Route
from tilewire.ops._tiles import sum_dtype

MOST_CHOICES = 64


@dataclass(frozen=True)
class _Plan:
    """What the way back needs to know of the way there."""

    team: Team
    route: Route
    max_tokens: int
    tokens: int
    capacity: int


@dataclass(frozen=True)
class Dispatched:
    """The tokens that chose this PE's experts, in the form that `grouped_matmul` takes."""

    rows: Any  # sorted by expert; those past the last offset are not written
    offsets: Any  # int32: where each expert's rows end
    scales: Any  # float32: what each 8-bit row must be multiplied by; else None
    places: Any  # int32 (PE, token, choice): the row here of every PE's choices, or -1
    _plan: _Plan = field(repr=False)


def moe(
    x: Any,
    expert_ids: Any,
    expert_weights: Any,
    gate_up: Any,
    down: Any,
    max_tokens: int,
    *,
    max_rows: int | None = None,
    dispatch_dtype: object = None,
    team: Any = WORLD,
    out: Any = None,
) -> Any:
    """A layer of SwiGLU experts: each token's weighted sum over the experts that it chose.

    `x` is (tokens, H), and the ids and weights (tokens, k); an id of -1 chooses nothing. PE p holds
    the experts from p * E on: `gate_up` is (E, H, 2 * I) with the gate first, and `down` (E, I, H).
    The other arguments are those of `moe_dispatch`.
    """
    call = JointCall("moe", team)
    tokens, ids, weights = _describe_tokens(call, x, expert_ids, expert_weights)
    first, second = (
        call.input(name, value, [tokens.dtype], 3)
        for name, value in [("gate_up", gate_up), ("down", down)]
    )
    (experts, inner, _), width = second.shape, tokens.shape[1]
    call.expect_shape("down", second, (experts, inner, width))
    call.expect_shape("gate_up", first, (experts, width, 2 * inner))
    out, result = call.output(out, tokens.shape, tokens.dtype, may_be="x")
    wire = _wire_dtype(call, dispatch_dtype, tokens)
    plan = _plan(call, tokens, ids, experts, max_tokens, max_rows)
    rows = call.temporary((plan.capacity, width), tokens.dtype)
    hidden = call.temporary((plan.capacity, inner), tokens.dtype)
    offsets = call.temporary((experts,), ct.int32)
    _dispatch(call, plan, tokens, ids, weights, wire, rows, (), offsets)

    def config_for(n: int, k: int, twice: bool) -> _products.GemmConfig:
        shape = _grouped_matmul.typical_group(experts, max(max_tokens * ids.shape[1], 1), n, k)
        return _products.choose_config(call, tokens.dtype, "exact", shape, twice=twice)

    halves = [
        first._view(start * first.strides[2], (experts, width, inner), first.strides)
        for start in (0, inner)
    ]
    grid, product = (call.workers,), _grouped_matmul.grouped_matmul_kernel
    config = config_for(inner, width, True)
    call.launch(grid, kernels.swiglu_kernel, rows, *halves, hidden, offsets, config)
    call.launch(grid, product, hidden, second, rows, offsets, (), config_for(width, inner, False))
    _combine(call, plan, rows, result)
    return call.result(out)


def moe_dispatch(
    x: Any,
    expert_ids: Any,
    expert_weights: Any,
    experts_per_pe: int,
    max_tokens: int,
    *,
    max_rows: int | None = None,
    dispatch_dtype: object = None,
    places: Any = None,
    team: Any = WORLD,
) -> Dispatched:
    """Brings each token to its experts' PEs. No count passes through the host.

    `max_tokens` is the most tokens that any PE has, and is the same on all. `max_rows` is the room
    for the rows that arrive: by default enough for every choice of every token. With an 8-bit float
    as `dispatch_dtype`, the tokens travel in that, with a scale each. With the `places` of an
    earlier call that had the same ids, the rows come in that call's order.
    """
    call = JointCall("moe_dispatch", team)
    tokens, ids, weights = _describe_tokens(call, x, expert_ids, expert_weights)
    wire = _wire_dtype(call, dispatch_dtype, tokens)
    plan = _plan(call, tokens, ids, experts_per_pe, max_tokens, max_rows)
    layouts = [((plan.capacity, tokens.shape[1]), wire), ((experts_per_pe,), ct.int32)]
    if wire in FLOAT8S:
        layouts.append(((plan.capacity,), ct.float32))
    results, (rows, offsets, *scales) = zip(*(call.output(None, *x) for x in layouts), strict=True)
    shape = call.n_pes, max_tokens, ids.shape[1]
    if is_given := places is not None:
        table = call.input_like("places", places, shape, ct.int32)
    else:
        places, table = call.output(None, shape, ct.int32)
    outputs = rows, tuple(scales), offsets
    _dispatch(call, plan, tokens, ids, weights, wire, *outputs, (table,), is_given)
    rows, offsets, *scales = map(call.result, results)
    return Dispatched(rows, offsets, scales[0] if scales else None, call.result(places), plan)


def moe_combine(rows: Any, dispatched: Dispatched, *, out: Any = None) -> Any:
    """Each of this PE's tokens, as the weighted sum of what its experts made of it.

    `rows` has a row, of any width, for each of `dispatched.rows`.
    """
    if not isinstance(dispatched, Dispatched):
        kind = type(dispatched).__name__
        raise TypeError(f"moe_combine: dispatched must be what moe_dispatch returned, not {kind}")
    plan = dispatched._plan
    call = JointCall("moe_combine", plan.team)
    done = call.input("rows", rows, FLOATS, 2)
    call.expect_shape("rows", done, (plan.capacity, done.shape[1]))
    out, result = call.output(out, (plan.tokens, done.shape[1]), done.dtype)
    _combine(call, plan, done, result)
    return call.result(out)


def _describe_tokens(call: JointCall, x: Any, ids: Any, weights: Any) -> tuple[Array, Array, Array]:
    tokens = call.input("x", x, FLOATS, 2)
    chosen = call.input("expert_ids", ids, [ct.int32, ct.int64], 2)
    shares = call.input("expert_weights", weights, FLOATS)
    call.expect_shape("expert_ids", chosen, (tokens.shape[0], chosen.shape[1]))
    call.expect_shape("expert_weights", shares, chosen.shape)
    if chosen.shape[1] > MOST_CHOICES:
        call.refuse(f"a token can choose {MOST_CHOICES} experts, not {chosen.shape[1]}")
    return tokens, chosen, shares


def _wire_dtype(call: JointCall, asked: object, x: Array) -> ct.DType:
    dtype = x.dtype if asked is None else dtype_of(asked)
    if dtype not in (x.dtype, *FLOAT8S):
        call.refuse(f"dispatch_dtype must be an 8-bit float or {x.dtype}, not {dtype}", TypeError)
    return dtype


def _plan(
    call: JointCall, x: Array, ids: Array, experts: int, max_tokens: int, max_rows: int | None
) -> _Plan:
    call.count("the number of a PE's experts", experts, least=1)
    if x.shape[0] > call.count("max_tokens", max_tokens):
        call.refuse(f"x has {x.shape[0]} tokens, but max_tokens is {max_tokens}")
    capacity = call.n_pes * max_tokens * ids.shape[1]
    if max_rows is not None:
        capacity = call.count("max_rows", max_rows)
    whole = _joint_tilings.MOST_PUBLISHED  # So that no job is cut short.
    choices = call.n_pes, -(-max_tokens // whole) * whole, _tilings.power_of_two(ids.shape[1])
    dtypes = ct.int32, sum_dtype(x.dtype), ct.int32
    tables = [call.scratch(choices, dtype) for dtype in dtypes]
    route = Route(tables[0], tables[1], tables[2], call.scratch((experts,), ct.int32))
    return _Plan(call.team, route, max_tokens, x.shape[0], capacity)


def _dispatch(
    call: JointCall,
    plan: _Plan,
    x: Array,
    ids: Array,
    weights: Array,
    wire: ct.DType,
    rows: Array,
    row_scales: tuple[Array, ...],
    offsets: Array,
    places: tuple[Array, ...] = (),
    has_places: bool = False,
) -> None:
    (pes, padded, _), max_tokens = plan.route.experts.shape, plan.max_tokens
    call.must_agree(max_tokens, x.shape[1], x.dtype, ids.shape[1], offsets.shape, wire)
    staged, factors = call.buffers(((max_tokens, x.shape[1]), wire), ((max_tokens,), ct.float32))
    source = staged, (factors,) if wire in FLOAT8S else ()
    tile = _tile(plan, _joint_tilings.published_tokens(max_tokens), 1)
    args = ids, weights, plan.route, call.handshake(), tile
    call.launch((1 + padded // tile[0],), kernels.publish_kernel, *args)
    tile = _tile(plan, *_joint_tilings.moe_tile(max_tokens, x.shape[1]))
    jobs, lag = padded // tile[0], _joint_tilings.MOE_LAG
    rest = (
        row_scales,
        offsets,
        places,
        has_places,
        plan.route,
        call.handshake(pes * jobs),
        lag,
        tile,
    )
    call.launch((1 + pes * (jobs + lag),), kernels.dispatch_kernel, x, *source, rows, *rest)


def _combine(call: JointCall, plan: _Plan, rows: Array, out: Array) -> None:
    (pes, padded, choices), max_tokens = plan.route.experts.shape, plan.max_tokens
    call.must_agree(max_tokens, rows.shape[1], rows.dtype)
    (inbox,) = call.buffers(((min(pes, choices), max_tokens, rows.shape[1]), rows.dtype))
    tile = _tile(plan, *_joint_tilings.moe_tile(max_tokens, rows.shape[1]))
    jobs, lag = padded // tile[0], _joint_tilings.MOE_LAG
    rest = plan.route, call.handshake(jobs), lag, tile
    call.launch((1 + pes * (jobs + lag),), kernels.combine_kernel, rows, inbox, out, *rest)


def _tile(plan: _Plan, tokens: int, width: int) -> MoeTile:
    experts = _tilings.power_of_two(plan.route.starts.shape[0])
    return tokens, width, plan.route.experts.shape[2], experts
