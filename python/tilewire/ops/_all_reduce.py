"""`all_reduce`. The algorithms of one step are in `_exchange`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._language.teams import WORLD
from tilewire._strided_array import element_bytes
from tilewire.ops import _joint_tilings
from tilewire.ops._call import HALVES
from tilewire.ops._exchange import Long, combined, describe_terms, exchange, my_jobs
from tilewire.ops._handshake import ring_peer
from tilewire.ops._joint_call import JointCall
from tilewire.ops._reshaping import reading, writing
from tilewire.ops._tiles import ONCE, Int, load, store

ALGORITHMS = "lamport", "one_shot", "two_shot", "multimem", "direct"


def reduce_in_two_shots(
    count: Int,
    take: Callable[[Int], ct.Tile],
    give: Callable[[Int, ct.Tile], None],
    inbox: ct.Array,
    how: tuple[str, int, bool],
    signature: int,
    team: Any,
) -> None:
    """Calls `give(i, all_reduce(take(i)))` for i up to `count`. PE p combines each p-th piece.

    `how` is the op, the length of a piece, and whether the switch is to add. `inbox` is (block,
    row, element), with a row for each member and one for the result.
    """
    op, tile, in_switch = how
    me, pes, block = team.my_pe, team.n_pes, ct.bid(0)
    jobs = my_jobs(ct.cdiv(count, pes), signature, team)
    ct.comm.barrier(team=team)
    for job in jobs:
        for step in range(pes):
            pe = ring_peer(step, team)
            if job * pes + pe < count:
                if in_switch:
                    store(inbox, (block, pe, 0), take(job * pes + pe))
                else:
                    store(ct.comm.peer(inbox, pe, team=team), (block, me, 0), take(job * pes + pe))
        ct.comm.barrier(team=team)
        if job * pes + me < count:
            if in_switch:
                everyone = ct.comm.multicast(inbox, team=team)
                store(everyone, (block, me, 0), load(everyone, (block, me, 0), (tile,)))
            else:
                store(inbox, (block, pes, 0), combined(inbox, (block,), tile, op, team))
        ct.comm.barrier(team=team)
        for step in range(pes):
            pe = ring_peer(step, team)
            if job * pes + pe < count:
                source = inbox if in_switch else ct.comm.peer(inbox, pe, team=team)
                give(job * pes + pe, load(source, (block, pe if in_switch else pes, 0), (tile,)))


@ct.kernel
def two_shot_kernel(
    x: Long,
    out: Long,
    inbox: ct.Array,
    how: ct.Constant[tuple[str, int, bool]],
    signature: int,
    team: Any,
) -> None:
    reduce_in_two_shots(
        ct.cdiv(x.shape[0], how[1]),
        lambda i: load(x, (i,), (how[1],), latency=ONCE),
        lambda i, total: store(out, (i,), total, ONCE),
        inbox,
        how,
        signature,
        team,
    )


@ct.kernel
def direct_kernel(x: Long, out: Long, tile: ct.Constant[int], signature: int, team: Any) -> None:
    """Between symmetric arrays nothing needs staging: each byte is read once and written once."""
    jobs = my_jobs(ct.cdiv(x.shape[0], tile * team.n_pes), signature, team)
    ct.comm.barrier(team=team)
    for job in jobs:
        at = (job * team.n_pes + team.my_pe,)
        if at[0] < ct.cdiv(x.shape[0], tile):
            total = load(ct.comm.multicast(x, team=team), at, (tile,))
            store(ct.comm.multicast(out, team=team), at, total)
    ct.comm.barrier(team=team)


def all_reduce(
    x: Any,
    op: str = "sum",
    *,
    algorithm: str | None = None,
    team: Any = WORLD,
    max_sms: int | None = None,
    out: Any = None,
) -> Any:
    """Combines every PE's `x` with `op`. `out` may be `x`.

    `op` is "sum", "prod", "min" or "max"; for floats "avg"; for integers "and", "or" or "xor".

    All PEs get the same bits. `algorithm` is chosen by size among "lamport", "one_shot", "two_shot"
    and "multimem". "direct" is never chosen: it needs `x` to be the same part of one symmetric
    array on every PE, and `out` too. Anything else is an error.
    """
    call = JointCall("all_reduce", team)
    mine = describe_terms(call, x, op)
    if algorithm is None:
        algorithm = choose_algorithm(call, mine, op)
    elif algorithm not in ALGORITHMS:
        call.refuse(f"algorithm must be None or one of {ALGORITHMS}, not {algorithm!r}")
    elif algorithm in ("multimem", "direct") and op != "sum":
        call.refuse(f'algorithm="{algorithm}" can only sum')
    elif algorithm == "direct" and out is None:
        call.refuse('algorithm="direct" needs a symmetric out=')
    out, result = call.output(out, mine.shape, mine.dtype, may_be="x")
    if algorithm in ("lamport", "one_shot"):
        exchange(call, mine, result, op, max_sms, scatters=False, is_small=algorithm == "lamport")
    else:
        _reduce_shares(call, mine, result, op, algorithm, max_sms)
    return call.result(out)


def choose_algorithm(call: JointCall, x: Array, op: str) -> str:
    size = math.prod(x.shape) * element_bytes(x.dtype)
    if _joint_tilings.is_small_reduction(size, call.n_pes):
        return "lamport"
    if op == "sum" and x.dtype in (*HALVES, ct.float32) and call.has_switch:
        return "multimem"
    # Between two PEs, one shot sends no more than two would.
    return "one_shot" if call.n_pes <= 2 else "two_shot"


def _reduce_shares(
    call: JointCall, x: Array, out: Array, op: str, algorithm: str, max_sms: int | None
) -> None:
    pes, length, is_direct = call.n_pes, math.prod(x.shape), algorithm == "direct"
    tile = _joint_tilings.share_tile(-(-length // pes), x.dtype, pes)
    blocks = call.blocks(
        min(-(-length // (tile * pes)) + 1, _joint_tilings.EXCHANGE_BLOCKS), max_sms
    )
    if is_direct:
        call.forbid_replay()
    # A PE reaches its peers' arrays at the place of its own.
    places = [(call.team._own().locate(each), each.strides) for each in (x, out) if is_direct]
    call.must_agree(x.shape, x.dtype, op, blocks, algorithm, *places)
    source = reading(call, x, (length,))
    with writing(call, out, (length,)) as target:
        if is_direct:
            call.launch((blocks,), direct_kernel, source, target, tile, call.signature, call.team)
        else:
            (inbox,) = call.buffers(((blocks, pes + 1, tile), x.dtype))
            options = (op, tile, algorithm == "multimem"), call.signature, call.team
            call.launch((blocks,), two_shot_kernel, source, target, inbox, *options)
