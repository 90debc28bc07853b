"""`moe_dispatch` and `moe_combine`: the halves of an expert layer, for experts of any kind."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._interop import dtype_of
from tilewire._language.teams import WORLD
from tilewire.comm import Team
from tilewire.ops import _joint_tilings, _tilings
from tilewire.ops import _moe_kernels as kernels
from tilewire.ops._call import FLOAT8S, FLOATS
from tilewire.ops._joint_call import JointCall
from tilewire.ops._moe_kernels import MoeTile, Route
from tilewire.ops._tiles import sum_dtype

MOST_CHOICES = 64


@dataclass(frozen=True)
class Routing:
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
    _routing: Routing = field(repr=False)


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
    tokens, ids, weights = describe_tokens(call, x, expert_ids, expert_weights)
    wire = wire_dtype(call, dispatch_dtype, tokens)
    routing = new_routing(call, tokens, ids, experts_per_pe, max_tokens, max_rows)
    layouts = [((routing.capacity, tokens.shape[1]), wire), (routing.route.starts.shape, ct.int32)]
    if wire in FLOAT8S:
        layouts.append(((routing.capacity,), ct.float32))
    results, (rows, offsets, *scales) = zip(*(call.output(None, *x) for x in layouts), strict=True)
    shape = call.n_pes, routing.max_tokens, ids.shape[1]
    if is_given := places is not None:
        table = call.input_like("places", places, shape, ct.int32)
    else:
        places, table = call.output(None, shape, ct.int32)
    outputs = rows, tuple(scales), offsets
    _dispatch(call, routing, tokens, ids, weights, wire, *outputs, (table,), is_given)
    rows, offsets, *scales = map(call.result, results)
    return Dispatched(rows, offsets, scales[0] if scales else None, call.result(places), routing)


def moe_combine(rows: Any, dispatched: Dispatched, *, out: Any = None) -> Any:
    """Each of this PE's tokens, as the weighted sum of what its experts made of it.

    `rows` has a row, of any width, for each of `dispatched.rows`.
    """
    if not isinstance(dispatched, Dispatched):
        kind = type(dispatched).__name__
        raise TypeError(f"moe_combine: dispatched must be what moe_dispatch returned, not {kind}")
    routing = dispatched._routing
    call = JointCall("moe_combine", routing.team)
    done = call.input("rows", rows, FLOATS, 2)
    call.expect_shape("rows", done, (routing.capacity, done.shape[1]))
    out, result = call.output(out, (routing.tokens, done.shape[1]), done.dtype)
    _combine(call, routing, done, result)
    return call.result(out)


def describe_tokens(call: JointCall, x: Any, ids: Any, weights: Any) -> tuple[Array, Array, Array]:
    tokens = call.input("x", x, FLOATS, 2)
    chosen = call.input("expert_ids", ids, [ct.int32, ct.int64], 2)
    shares = call.input("expert_weights", weights, FLOATS)
    call.expect_shape("expert_ids", chosen, (tokens.shape[0], chosen.shape[1]))
    call.expect_shape("expert_weights", shares, chosen.shape)
    if chosen.shape[1] > MOST_CHOICES:
        call.refuse(f"a token can choose {MOST_CHOICES} experts, not {chosen.shape[1]}")
    return tokens, chosen, shares


def wire_dtype(call: JointCall, asked: object, x: Array) -> ct.DType:
    dtype = x.dtype if asked is None else dtype_of(asked)
    if dtype not in (x.dtype, *FLOAT8S):
        call.refuse(f"dispatch_dtype must be an 8-bit float or {x.dtype}, not {dtype}", TypeError)
    return dtype


def new_routing(
    call: JointCall, x: Array, ids: Array, experts: int, max_tokens: int, max_rows: int | None
) -> Routing:
    experts = call.count("the number of a PE's experts", experts, least=1)
    if x.shape[0] > (max_tokens := call.count("max_tokens", max_tokens)):
        call.refuse(f"x has {x.shape[0]} tokens, but max_tokens is {max_tokens}")
    capacity = call.n_pes * max_tokens * ids.shape[1]
    if max_rows is not None:
        capacity = call.count("max_rows", max_rows)
    whole = _joint_tilings.MOST_PUBLISHED  # So that no job is cut short.
    choices = call.n_pes, -(-max_tokens // whole) * whole, _tilings.power_of_two(ids.shape[1])
    dtypes = ct.int32, sum_dtype(x.dtype), ct.int32
    tables = [call.scratch(choices, dtype) for dtype in dtypes]
    route = Route(tables[0], tables[1], tables[2], call.scratch((experts,), ct.int32))
    return Routing(call.team, route, max_tokens, x.shape[0], capacity)


def publish(call: JointCall, routing: Routing, ids: Array, weights: Array) -> None:
    """Fills the route. Once it has run, every member has finished its earlier calls."""
    tile = _tile(routing, _joint_tilings.published_tokens(routing.max_tokens), 1)
    args = ids, weights, routing.route, call.counters(1), tile
    blocks = max(routing.route.experts.shape[1] // tile[0], 1)
    call.launch((blocks,), kernels.publish_kernel, *args)


def _dispatch(
    call: JointCall,
    routing: Routing,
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
    (pes, padded, _), max_tokens = routing.route.experts.shape, routing.max_tokens
    call.must_agree(max_tokens, x.shape[1], x.dtype, ids.shape[1], offsets.shape, wire)
    staged, factors = call.buffers(((max_tokens, x.shape[1]), wire), ((max_tokens,), ct.float32))
    source = staged, (factors,) if wire in FLOAT8S else ()
    publish(call, routing, ids, weights)
    tile = _tile(routing, *_joint_tilings.moe_tile(max_tokens, x.shape[1]))
    jobs, lag = padded // tile[0], _joint_tilings.MOE_LAG
    rest = (
        row_scales,
        offsets,
        places,
        has_places,
        routing.route,
        call.counters(pes * jobs + 1),
        lag,
        tile,
    )
    call.launch((pes * (jobs + lag),), kernels.dispatch_kernel, x, *source, rows, *rest)


def _combine(call: JointCall, routing: Routing, rows: Array, out: Array) -> None:
    (pes, padded, choices), max_tokens = routing.route.experts.shape, routing.max_tokens
    call.must_agree(max_tokens, rows.shape[1], rows.dtype)
    (inbox,) = call.buffers(((min(pes, choices), max_tokens, rows.shape[1]), rows.dtype))
    tile = _tile(routing, *_joint_tilings.moe_tile(max_tokens, rows.shape[1]))
    jobs, lag = padded // tile[0], _joint_tilings.MOE_LAG
    rest = routing.route, call.counters(jobs), lag, tile
    call.launch((pes * (jobs + lag),), kernels.combine_kernel, rows, inbox, out, *rest)


def _tile(routing: Routing, tokens: int, width: int) -> MoeTile:
    experts = _tilings.power_of_two(routing.route.starts.shape[0])
    return tokens, width, routing.route.experts.shape[2], experts
