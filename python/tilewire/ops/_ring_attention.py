"""`ring_attention`: keys and values go round the members, a head at a time, through a queue.

A block attends from one tile of queries to the keys of one member after another, and meanwhile
passes on a part of a later head's keys. A slot is free only once every tile has seen its keys. So
where the slots cannot hold a head's keys from all members, its blocks take those in several rounds,
between which their running sums wait in memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import tilewire as ct
from tilewire._language.teams import WORLD
from tilewire.ops import _attention, _joint_tilings
from tilewire.ops._joint_call import JointCall
from tilewire.ops._online_softmax import AttentionTile, Sums, no_sums, sum_over_keys
from tilewire.ops._tiles import Int, load, positions, store

ORDERS = "contiguous", "zigzag"
# The members may have different numbers of queries, so each divides this among a head's blocks.
READERS = 1 << 24


def keys_seen(query: Int, source: Int, me: Int, length: Int, mask: str | None) -> Int:
    """How many of the first keys of member `source` a query sees. `mask` is the causal order."""
    if mask is None:
        return length
    own = ct.minimum(query + 1, length)
    if mask == "contiguous":
        return ct.where(source == me, own, length)
    of_later_member = ct.where(query < length // 2, 0, length)
    return ct.where(source == me, own, ct.where(source < me, length // 2, of_later_member))


@dataclass(frozen=True)
class Route:
    """A head's keys make so many hops to this member, and from it. A job is a head's round."""

    hops_in: Any
    hops_out: Any
    span: Any  # the hops of a round
    rounds: Any
    ahead: Any  # the jobs by which the keys travel ahead of the blocks that need them


def pass_on(k: ct.Array, v: ct.Array, ring: ct.comm.Queue, route: Route, job: Int) -> None:
    head, turn = ct.divmod(job, route.rounds)
    batch, within = ct.divmod(head, ct.int32(k.shape[1]))
    for hop in range(turn * route.span, min((turn + 1) * route.span, route.hops_out)):
        message = head * route.hops_out + hop
        if hop == 0:
            own = k.slice(1, within, within + 1), v.slice(1, within, within + 1)
            ring.forward(message, own, batch, ct.bid(0))
        else:
            ring.relay(message, head * route.hops_in + hop - 1, ct.bid(0))


@ct.kernel
def ring_attention_kernel(
    q: ct.Array,
    keys: tuple[ct.Array, ct.Array, ct.comm.Queue],
    route: Route,
    between_rounds: tuple[tuple[tuple[ct.Array, ...], ct.comm.Counters], ...],
    out: ct.Array,
    lse: tuple[ct.Array, ...],
    scale: float,
    tile: ct.Constant[AttentionTile],
    mask: ct.Constant[str | None],
) -> None:
    """The grid is (the tiles of the queries that share a head of keys, the jobs)."""
    (k, v, ring), (tq, tk, key_width, value_width) = keys, tile
    within, blocks, job = ct.bid(0), ct.num_blocks(0), ct.bid(1) - route.ahead
    if within < ring.writers and ct.bid(1) < ct.num_blocks(1) - route.ahead:
        pass_on(k, v, ring, route, ct.bid(1))
    head, turn = ct.divmod(job, route.rounds)
    start, end = turn * route.span, min((turn + 1) * route.span, route.hops_in)
    if job < 0 or (turn > 0 and start >= end):
        return

    me, pes, length = ring.team.my_pe, ring.team.n_pes, k.shape[2]
    group, own = ct.int32(q.shape[1] // k.shape[1]), ct.divmod(head, ct.int32(k.shape[1]))
    tiles, counter = blocks // group, head * ring.writers + within % ring.writers
    # The last queries see the most keys, so they go first.
    mine = own[0], own[1] * group + within // tiles, tiles - 1 - within % tiles
    first, sums = mine[2] * tq, no_sums(tq, value_width)
    for running, done in ct.static_iter(between_rounds):
        if turn > 0:
            done.wait(counter, turn * ct.cdiv(blocks - within % ring.writers, ring.writers))
            sums = (
                load(running[0], mine, (tq,))[:, None],
                load(running[1], mine, (tq,))[:, None],
                load(running[2], (*mine, 0), (tq, value_width)),
            )
    queries = load(q, (*mine, 0), (tq, key_width))

    def with_keys_of(source: Int, k: ct.Array, v: ct.Array, at: Any, sums: Sums) -> Sums:
        def masked(scores: ct.Tile, j: Int) -> ct.Tile:
            if (j + 1) * tk > keys_seen(first, source, me, length, mask):
                seen = keys_seen(positions(mine[2], tq)[:, None], source, me, length, mask)
                scores = ct.where(positions(j, tk)[None, :] < seen, scores, -math.inf)
            return scores

        count = ct.cdiv(keys_seen(first + tq - 1, source, me, length, mask), tk)
        return sum_over_keys(
            queries,
            range(ct.where(first < q.shape[2], count, 0)),
            lambda j: load(k, (*at, j, 0), (tk, key_width)),
            masked,
            lambda j: load(v, (*at, j, 0), (tk, value_width)),
            scale,
            tile,
            sums,
        )

    for hop in range(ct.where(turn == 0, -1, start), end):  # Its own keys have made none.
        at, held = own, (k, v)
        if hop >= 0:
            at, held = (ring.receive(head * route.hops_in + hop), ct.int32(0)), ring.buffers
        sums = with_keys_of((me - 1 - hop) % pes, *held, at, sums)
    if end == route.hops_in and first < q.shape[2]:
        _attention.store_results(out, lse, mine, sums, scale)
    for running, done in ct.static_iter(between_rounds):
        if end < route.hops_in:
            store(running[0], mine, sums[0].reshape((tq,)))
            store(running[1], mine, sums[1].reshape((tq,)))
            store(running[2], (*mine, 0), sums[2])
            done.add(counter, me)
    for hop in range(start, end):
        readers = READERS - ct.where(hop + 1 < route.hops_out, ring.writers, 0)
        ring.release(head * route.hops_in + hop, (readers + within) // blocks)


def ring_attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    *,
    scale: float | None = None,
    order: str = "contiguous",
    return_lse: bool = False,
    team: Any = WORLD,
    out: Any = None,
) -> Any:
    """`attention` over positions that are split evenly across the PEs.

    It returns the result for this PE's queries. In the `order` "contiguous", PE p holds the p-th
    of n parts. In "zigzag" it holds parts p and 2n - 1 - p of 2n, which balances a causal mask.
    """
    call = JointCall("ring_attention", team)
    queries, keys, values = _attention.describe_heads(call, q, k, v)
    batch, heads, length, _ = keys.shape
    if not isinstance(order, str) or order not in ORDERS:
        call.refuse(f"order must be one of {ORDERS}, not {order!r}")
    mask = order if _attention.is_causal(call, causal) else None
    if causal and queries.shape[2] != length:
        call.refuse(
            f"a causal mask needs a key for each query: q is {queries.shape}, k {keys.shape}"
        )
    if mask == "zigzag" and length % 2:
        call.refuse(f"the zigzag order needs two equal parts on each PE, but k is {keys.shape}")
    factor = _attention.scale_of(call, scale, queries)
    results, filled = _attention.describe_results(call, queries, values, out, return_lse)
    tile = _attention.choose_tile(call, queries, values)
    call.must_agree(keys.shape, values.shape, keys.dtype, queries.shape[1], mask)

    group, all_heads = queries.shape[1] // heads, batch * heads
    parts = _joint_tilings.ring_parts(length, group)
    ring = call.channels().queue(
        [((1, *each.shape[2:]), each.dtype) for each in (keys, values)],
        slots=_joint_tilings.RING_SLOTS * max(all_heads, 1),
        writers=parts,
        readers=READERS,
        shift=1,
    )
    route = _route(call, max(all_heads, 1), parts, is_open=mask == "contiguous")
    # A member with few queries, or none, still passes the keys on.
    tiles = max(-(-queries.shape[2] // tile[0]), -(-parts // max(group, 1)))
    between_rounds: tuple[Any, ...] = ()
    if route.rounds > 1:
        rows = *queries.shape[:2], tiles * tile[0]
        running = tuple(call.temporary(x, ct.float32) for x in (rows, rows, (*rows, tile[3])))
        between_rounds = ((running, call.counters(all_heads * parts)),)
    grid = group * tiles, all_heads * route.rounds + route.ahead
    options = filled[0], tuple(filled[1:]), factor, tile, mask
    arrays = queries, (keys, values, ring), route, between_rounds
    call.launch(grid, ring_attention_kernel, *arrays, *options)
    return tuple(map(call.result, results)) if return_lse else call.result(results[0])


def _route(call: JointCall, heads: int, parts: int, is_open: bool) -> Route:
    """In a ring that `is_open`, nothing goes from the last member to the first."""
    hops = call.n_pes - 1
    span = max(min(hops, heads), 1)
    # A wave of blocks ahead, if the slots can hold that twice, and the job in hand.
    most_ahead = (_joint_tilings.RING_SLOTS * heads // span - 1) // 2
    ahead = min(-(-call.workers // parts), most_ahead) if call.on_gpu else 1
    ends = (call.my_pe, (call.my_pe + 1) % call.n_pes) if is_open else (hops, hops)
    return Route(*ends, span, max(-(-hops // span), 1), ahead)
