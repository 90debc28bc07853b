"""`ring_attention`: keys and values go round the members, a head at a time, through a queue.

A block attends from one tile of queries to one member's keys. Its running sums wait in memory for
the block of the next step, since a slot is free only once every tile has seen its keys.
"""

from __future__ import annotations

import math
from typing import Any

import tilewire as ct
from tilewire._language.teams import WORLD
from tilewire.ops import _attention, _joint_tilings
from tilewire.ops._joint_call import JointCall
from tilewire.ops._online_softmax import AttentionTile, no_sums, sum_over_keys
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


@ct.kernel
def ring_attention_kernel(
    q: ct.Array,
    keys: tuple[ct.Array, ct.Array, ct.comm.Queue],
    running: tuple[ct.Array, ct.Array, ct.Array],
    steps_done: ct.comm.Counters,
    out: ct.Array,
    lse: tuple[ct.Array, ...],
    scale: float,
    tile: ct.Constant[AttentionTile],
    mask: ct.Constant[str | None],
) -> None:
    """The grid is (the tiles of the queries that share a head of keys, those heads, the steps)."""
    (k, v, ring), (tq, tk, key_width, value_width) = keys, tile
    within, head, step = ct.bid(0), ct.bid(1), ct.bid(2)
    blocks, heads, is_last = ct.num_blocks(0), ct.num_blocks(1), step == ct.num_blocks(2) - 1
    me, pes, length = ring.team.my_pe, ring.team.n_pes, k.shape[2]
    group, at = ct.int32(q.shape[1] // k.shape[1]), ct.divmod(head, ct.int32(k.shape[1]))
    tiles, message = blocks // group, step * heads + head
    # The last queries see the most keys, so they go first.
    queries = at[0], at[1] * group + within // tiles, tiles - 1 - within % tiles

    sums = no_sums(tq, value_width)
    if step > 0:
        at, (k, v) = (ring.receive(message - heads), 0), ring.buffers
        steps_done.wait(head, step * blocks)
        sums = (
            load(running[0], queries, (tq,))[:, None],
            load(running[1], queries, (tq,))[:, None],
            load(running[2], (*queries, 0), (tq, value_width)),
        )
    if me < pes - 1 if mask == "contiguous" else not is_last:
        for part in range(within, ring.writers, blocks):
            of_head = k.slice(1, at[1], at[1] + 1), v.slice(1, at[1], at[1] + 1)
            ring.forward(message, of_head, at[0], part)

    source, first = (me - step) % pes, queries[2] * tq

    def masked(scores: ct.Tile, j: Int) -> ct.Tile:
        if (j + 1) * tk > keys_seen(first, source, me, length, mask):
            seen = keys_seen(positions(queries[2], tq)[:, None], source, me, length, mask)
            scores = ct.where(positions(j, tk)[None, :] < seen, scores, -math.inf)
        return scores

    sums = sum_over_keys(
        load(q, (*queries, 0), (tq, key_width)),
        range(ct.cdiv(keys_seen(first + tq - 1, source, me, length, mask), tk)),
        lambda j: load(k, (*at, j, 0), (tk, key_width)),
        masked,
        lambda j: load(v, (*at, j, 0), (tk, value_width)),
        scale,
        tile,
        sums,
    )
    if is_last:
        if first < q.shape[2]:
            _attention.store_results(out, lse, queries, sums, scale)
    else:
        store(running[0], queries, sums[0].reshape((tq,)))
        store(running[1], queries, sums[1].reshape((tq,)))
        store(running[2], (*queries, 0), sums[2])
        steps_done.add(head, me)
    if step > 0:
        ring.release(message - heads, (READERS + within) // blocks)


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
    mask = order if causal else None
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

    ring = call.channels().queue(
        [((1, *each.shape[2:]), each.dtype) for each in (keys, values)],
        slots=max(min(call.n_pes - 1, 2) * batch * heads, 1),
        writers=max(-(-length // _joint_tilings.FORWARDED_KEYS), 1),
        readers=READERS,
        shift=1,
    )
    # A member with no queries still passes the keys on.
    tiles = max(-(-queries.shape[2] // tile[0]), 1)
    steps = call.my_pe + 1 if mask == "contiguous" else call.n_pes
    padded = *queries.shape[:2], tiles * tile[0] if steps > 1 else 0
    running = tuple(call.temporary(x, ct.float32) for x in (padded, padded, (*padded, tile[3])))
    arrays = queries, (keys, values, ring), running, call.counters(batch * heads)
    grid = queries.shape[1] // heads * tiles, batch * heads, steps
    options = filled[0], tuple(filled[1:]), factor, tile, mask
    call.launch(grid, ring_attention_kernel, *arrays, *options)
    return tuple(map(call.result, results)) if return_lse else call.result(results[0])
