"""`ring_attention`: each block sends keys and values of a later head, and then attends."""

from __future__ import annotations

from typing import Any

import tilewire as ct
from tilewire._language.teams import WORLD
from tilewire.ops import _attention
from tilewire.ops._attention import attend_tile
from tilewire.ops._handshake import Handshake, await_handshake, open_handshake, ring_peer
from tilewire.ops._joint_call import JointCall
from tilewire.ops._online_softmax import AttentionTile
from tilewire.ops._tiles import Index, Shape, load, store


def send_tile(
    mine: ct.Array, gathered: ct.Array, at: Index, shape: Shape, readers: Any, team: Any
) -> None:
    start = team.my_pe * mine.shape[2]
    tile = load(mine, (*at, 0), shape)
    for step in range(readers):
        theirs = ct.comm.peer(gathered, ring_peer(step, team), team=team)
        store(theirs.slice(2, start, start + mine.shape[2]), (*at, 0), tile)


@ct.kernel
def ring_attention_kernel(
    q: ct.Array,
    mine: tuple[ct.Array, ct.Array],
    gathered: tuple[ct.Array, ct.Array],
    outboxes: ct.Restrict[tuple[ct.Array, ct.Array]],
    out: ct.Array,
    lse: tuple[ct.Array, ...],
    handshake: Handshake,
    lead: int,
    scale: float,
    tile: ct.Constant[AttentionTile],
    causal: ct.Constant[bool],
) -> None:
    """`mine` and `gathered` are keys and values. If `causal`, `gathered` ends with this PE's.

    `outboxes` is `gathered` again: flags order the two, so the loads need not wait for the puts.
    Those go `lead` heads of keys ahead, and the first blocks only send.
    """
    team, (batch, heads, length, _) = handshake.team, mine[0].shape
    if ct.bid(0) == 0:
        open_handshake(handshake)
        return
    pieces, tiles = ct.cdiv(length, tile[1]), max(ct.cdiv(q.shape[2], tile[0]), 1)
    group = q.shape[1] // heads
    sent, within = ct.divmod(ct.bid(0) - 1, group * tiles)
    await_handshake(handshake)
    if sent < batch * heads:
        readers = team.n_pes - team.my_pe if causal else team.n_pes
        for piece in range(within, pieces, group * tiles):
            at = *ct.divmod(sent, heads), piece
            send_tile(mine[0], outboxes[0], at, (tile[1], tile[2]), readers, team)
            send_tile(mine[1], outboxes[1], at, (tile[1], tile[3]), readers, team)
            ct.comm.signal(ct.comm.multicast(handshake.flags, team=team), (sent,))
    if sent >= lead:
        sample, head = ct.divmod(sent - lead, heads)
        ct.comm.wait(handshake.flags, (sent - lead,), pieces * team.n_pes)
        queries = sample, head * group + within // tiles, tiles - 1 - within % tiles
        attend_tile(q, *gathered, out, lse, queries, scale, tile, causal)


def ring_attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    team: Any = WORLD,
    out: Any = None,
) -> Any:
    """`attention` over positions that are split evenly across the PEs, in order.

    It returns the result for this PE's queries.
    """
    call = JointCall("ring_attention", team)
    queries, keys, values = _attention.describe_heads(call, q, k, v)
    batch, heads, length, _ = keys.shape
    if causal and queries.shape[2] != length:
        call.refuse(
            f"a causal mask needs a key for each query: q is {queries.shape}, k {keys.shape}"
        )
    factor = _attention.scale_of(call, scale, queries)
    results, filled = _attention.describe_results(call, queries, values, out, return_lse)
    tile = _attention.choose_tile(call, queries, values)
    call.must_agree(keys.shape, values.shape, keys.dtype, queries.shape[1], bool(causal), tile[1])

    buffers = call.buffers(
        *(((batch, heads, call.n_pes * length, x.shape[3]), x.dtype) for x in (keys, values))
    )
    seen = (call.my_pe + 1 if causal else call.n_pes) * length
    gathered = tuple(x._view(0, (batch, heads, seen, x.shape[3]), x.strides) for x in buffers)
    # Even with no queries the keys are awaited, so that no signal outlives the launch.
    blocks_of_a_head = queries.shape[1] // heads * max(-(-queries.shape[2] // tile[0]), 1)
    # A head is sent a whole wave of workers before its first block.
    lead = min(1 + -(-call.workers // max(blocks_of_a_head, 1)), batch * heads)
    arrays = queries, (keys, values), gathered, gathered, filled[0], tuple(filled[1:])
    options = call.handshake(batch * heads), lead, factor, tile, bool(causal)
    grid = (1 + (lead + batch * heads) * blocks_of_a_head,)
    call.launch(grid, ring_attention_kernel, *arrays, *options)
    return tuple(map(call.result, results)) if return_lse else call.result(results[0])
