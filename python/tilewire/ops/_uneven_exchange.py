"""`all_to_all` with counts that only the device knows."""

from __future__ import annotations

import math
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire.ops import _joint_tilings
from tilewire.ops._agreement import check_agreement
from tilewire.ops._joint_call import JointCall
from tilewire.ops._reshaping import reading, writing
from tilewire.ops._tiles import Int, Shape, load, positions, ring_peer, store


def part_of(array: ct.Array, counts: ct.Tile, pe: Int, skipped: Int) -> ct.Array:
    """The rows of `array` that belong to `pe`, but for the first few."""
    members = positions(0, counts.shape[0])
    start = ct.sum(ct.where(members < pe, counts, 0))
    end = min(ct.sum(ct.where(members <= pe, counts, 0)), array.shape[0])
    return array.slice(0, min(start + skipped, end), end)


def cut(inbox: ct.Array, rows: Int, columns: Int) -> ct.Array:
    """So that a tile's padding does not travel."""
    return inbox.slice(3, 0, min(rows, inbox.shape[3])).slice(4, 0, min(columns, inbox.shape[4]))


@ct.kernel
def uneven_exchange_kernel(
    x: ct.Array,
    counts: ct.Array,
    out: ct.Array,
    counts_out: ct.Array,
    inbox: ct.Array,
    tile: ct.Constant[Shape],
    signature: int,
    team: Any,
) -> None:
    """`inbox` is (block, turn, sender, rows, columns), as in the even exchange."""
    if ct.bid(0) == 0:
        check_agreement(signature, team)
    given = load(counts, (0,), (ct.comm.pe_rows(team=team),)).astype(ct.int64)
    is_valid = ct.min(given) >= 0 and max(ct.max(given), ct.sum(given)) <= x.shape[0]
    ct.assert_(is_valid, "all_to_all: a count is negative, or their sum exceeds the rows of x")
    sent = ct.where(is_valid, given, 0).astype(ct.int32)
    table = ct.comm.all_gather(sent, team=team)
    received = ct.sum(ct.where(positions(0, sent.shape[0]) == team.my_pe, table, 0), axis=1)
    fits = ct.sum(received.astype(ct.int64)) <= out.shape[0]
    ct.assert_(fits, "all_to_all: more rows arrive than the result holds; pass a longer out=")
    received = ct.where(fits, received, 0)
    if ct.bid(0) == 0:
        store(counts_out, (0,), received)

    ct.comm.barrier(team=team)
    columns = ct.cdiv(x.shape[1], tile[1])
    for job in range(ct.bid(0), ct.cdiv(ct.max(table), tile[0]) * columns, ct.num_blocks(0)):
        slot = ct.bid(0), job // ct.num_blocks(0) % 2
        done, column = job // columns * tile[0], job % columns
        width = x.shape[1] - column * tile[1]
        for step in range(team.n_pes):
            pe = ring_peer(step, team)
            rows = part_of(x, sent, pe, done)
            if rows.shape[0] > 0:
                theirs = cut(ct.comm.peer(inbox, pe, team=team), rows.shape[0], width)
                store(theirs, (*slot, team.my_pe, 0, 0), load(rows, (0, column), tile))
        ct.comm.barrier(team=team)
        for sender in range(team.n_pes):
            rows = part_of(out, received, sender, done)
            if rows.shape[0] > 0:
                arrived = load(cut(inbox, rows.shape[0], width), (*slot, sender, 0, 0), tile)
                store(rows, (0, column), arrived)


def exchange_unevenly(
    call: JointCall, x: Array, counts: Any, max_sms: int | None, out: Any
) -> tuple[Any, Any]:
    if not x.shape:
        call.refuse("x needs at least one axis")
    sizes = call.input("counts", counts, [ct.int32, ct.int64])
    call.expect_shape("counts", sizes, (call.n_pes,))
    capacity = (call.n_pes * x.shape[0],) if out is None else call.shape_of("out", out)[:1]
    out, result = call.output(out, (*(capacity or (0,)), *x.shape[1:]), x.dtype)
    arrived, arrived_sizes = call.output(None, sizes.shape, sizes.dtype)
    width = math.prod(x.shape[1:])
    # The PEs' lengths may differ, so nothing that they must agree on can depend on those.
    tile = _joint_tilings.copy_tile(width, x.dtype, call.n_pes)
    blocks = call.blocks(_joint_tilings.UNEVEN_EXCHANGE_BLOCKS, max_sms)
    call.must_agree(x.shape[1:], x.dtype, blocks)
    (inbox,) = call.buffers(((blocks, 2, call.n_pes, *tile), x.dtype))
    source = reading(call, x, (x.shape[0], width))
    with writing(call, result, (result.shape[0], width), in_part=True) as target:
        arrays = source, sizes, target, arrived_sizes, inbox
        call.launch((blocks,), uneven_exchange_kernel, *arrays, tile, call.signature, call.team)
    return call.result(out), call.result(arrived)
