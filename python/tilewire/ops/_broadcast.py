"""`broadcast`."""

from __future__ import annotations

import math
from typing import Any

import tilewire as ct
from tilewire._language.teams import WORLD
from tilewire.ops import _joint_tilings
from tilewire.ops._exchange import Long, my_jobs
from tilewire.ops._joint_call import JointCall
from tilewire.ops._reshaping import reading, writing
from tilewire.ops._tiles import load, store


@ct.kernel
def broadcast_kernel(
    x: Long,
    out: Long,
    inbox: ct.Array,
    root: int,
    tile: ct.Constant[int],
    signature: int,
    team: Any,
) -> None:
    """`inbox` is (block, turn, tile), so the root fills one turn while the rest read the other."""
    jobs = my_jobs(ct.cdiv(x.shape[0], tile), signature, team)
    ct.comm.barrier(team=team)
    for job in jobs:
        slot = ct.bid(0), job // ct.num_blocks(0) % 2, 0
        if team.my_pe == root:
            store(ct.comm.multicast(inbox, team=team), slot, load(x, (job,), (tile,)))
        ct.comm.barrier(team=team)
        store(out, (job,), load(inbox, slot, (tile,)))


def broadcast(
    x: Any, root: int, *, team: Any = WORLD, max_sms: int | None = None, out: Any = None
) -> Any:
    """The `x` of member `root`. The others' gives only the shape and dtype. `out` may be `x`."""
    call = JointCall("broadcast", team)
    mine, root = call.input("x", x), call.member("root", root)
    out, result = call.output(out, mine.shape, mine.dtype, may_be="x")
    length = math.prod(mine.shape)
    tile = _joint_tilings.exchange_tile(length, mine.dtype, 1)
    blocks = call.blocks(min(-(-length // tile) + 1, _joint_tilings.EXCHANGE_BLOCKS), max_sms)
    call.must_agree(mine.shape, mine.dtype, root, blocks)
    (inbox,) = call.buffers(((blocks, 2, tile), mine.dtype))
    source = reading(call, mine, (length,))
    with writing(call, result, (length,)) as target:
        options = root, tile, call.signature, call.team
        call.launch((blocks,), broadcast_kernel, source, target, inbox, *options)
    return call.result(out)
