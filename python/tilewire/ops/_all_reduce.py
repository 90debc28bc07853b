"""`all_reduce`. The algorithms of one step are in `_exchange`, and "direct" has its own file."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._language.teams import WORLD
from tilewire._strided_array import element_bytes
from tilewire.comm import CommError
from tilewire.ops import _all_reduce_direct as direct
from tilewire.ops import _joint_tilings
from tilewire.ops._agreement import DISAGREEMENT
from tilewire.ops._call import HALVES, Place
from tilewire.ops._exchange import (
    Long,
    combined,
    describe_terms,
    exchange,
    for_pieces,
    my_first_job,
    rows_of,
)
from tilewire.ops._joint_call import JointCall
from tilewire.ops._reshaping import has_view, reading, writing
from tilewire.ops._tiles import ONCE, Int, load, store

ALGORITHMS = "lamport", "one_shot", "two_shot", "multimem", "direct"
WARPS = 8  # since a block has its SM to itself


def reduce_in_two_shots(
    counts: tuple[Int, Int | None],
    take: Callable[[Int, bool], ct.Tile],
    give: Callable[[Int, ct.Tile, bool], None],
    inbox: ct.Array,
    how: direct.How,
    signature: int,
    team: Any,
) -> None:
    """Calls `give(i, all_reduce(take(i)))` for each piece i. PE p combines each p-th.

    `counts` and the calls' last argument are as in `for_pieces`. `inbox` is (slot, row, element),
    with a row for each member and one for the result. The blocks share its slots. Its rows are
    whole pieces, unless every piece is ragged.
    """
    (op, tile, in_switch), me, pes = how, team.my_pe, team.n_pes
    total, slots = ct.int32(ct.cdiv(counts[0], pes)), ct.int32(inbox.shape[0])
    is_cut = counts[1] is None

    def send(job: Int, pe: Int, piece: ct.Tile, _: bool) -> None:
        target = inbox if in_switch else ct.comm.peer(inbox, pe, team=team)
        store(target, (job % slots, pe if in_switch else me, 0), piece, check_bounds=is_cut)

    def reduce(slot: Int) -> None:
        if in_switch:
            everyone = ct.comm.multicast(inbox, team=team)
            store(everyone, (slot, me, 0), load(everyone, (slot, me, 0), (tile,)))
        else:
            together = 1 if is_cut else _joint_tilings.PIECES_IN_FLIGHT
            result = combined(rows_of(inbox, (slot,), tile, is_cut), op, team, together)
            store(inbox, (slot, pes, 0), result, check_bounds=is_cut)

    def fetch(job: Int, pe: Int, _: bool) -> ct.Tile:
        source = inbox if in_switch else ct.comm.peer(inbox, pe, team=team)
        at = job % slots, pe if in_switch else pes, 0
        return load(source, at, (tile,), check_bounds=is_cut)

    first = my_first_job(signature, team)
    ct.comm.barrier(team=team)
    for start in range(first, total, slots):
        jobs = range(start, min(start + slots, total), ct.num_blocks(0))
        for_pieces(jobs, counts, lambda job, pe, cut: take(job * pes + pe, cut), send, team)
        ct.comm.barrier(team=team)
        for job in jobs:
            if job * pes + me < counts[0]:
                reduce(job % slots)
        ct.comm.barrier(team=team)
        for_pieces(jobs, counts, fetch, lambda job, pe, x, cut: give(job * pes + pe, x, cut), team)


def stage_in_two_shots(
    x: ct.Array, out: ct.Array, inbox: ct.Array, how: direct.How, signature: int, team: Any
) -> None:
    reduce_in_two_shots(
        (ct.cdiv(x.shape[0], how[1]), x.shape[0] // how[1]),
        lambda i, is_ragged: load(x, (i,), (how[1],), latency=ONCE, check_bounds=is_ragged),
        lambda i, total, is_ragged: store(out, (i,), total, ONCE, is_ragged),
        inbox,
        how,
        signature,
        team,
    )


@ct.kernel(num_worker_warps=WARPS, occupancy=1)
def two_shot_kernel(
    x: Long, out: Long, inbox: ct.Array, how: ct.Constant[direct.How], signature: int, team: Any
) -> None:
    stage_in_two_shots(x, out, inbox, how, signature, team)


@ct.kernel(num_worker_warps=WARPS, occupancy=1)
def direct_kernel(
    x: Long,
    out: Long,
    inbox: ct.Array,
    ballot: direct.Ballot,
    are_symmetric: ct.Constant[tuple[bool, bool]],
    how: ct.Constant[direct.How],
    otherwise: ct.Constant[direct.How | None],
    team: Any,
) -> None:
    """Takes the best way that is open to all members. Each compiles those that are open to it."""
    share_x, share_out = direct.compare(ballot, team)
    if are_symmetric[0] and are_symmetric[1] and share_x and share_out:
        direct.reduce_between_symmetric(x, out, how, team)
    elif are_symmetric[0] and share_x:
        direct.reduce_and_fetch(x, out, inbox, how, team)
    elif otherwise is None:
        ct.assert_(share_x, DISAGREEMENT)
    else:
        stage_in_two_shots(x, out, inbox, otherwise, ct.int32(ballot[0]), team)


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

    All PEs get the same bits. For a small `x`, `algorithm` is "lamport". Else it is "direct" where
    `x` is the same part of one symmetric array on every PE, which is fastest if `out` is such an
    array too, and "multimem" or "two_shot" where it is not. "one_shot" must be named.
    """
    call = JointCall("all_reduce", team)
    mine = describe_terms(call, x, op)
    if algorithm is not None and algorithm not in ALGORITHMS:
        call.refuse(f"algorithm must be None or one of {ALGORITHMS}, not {algorithm!r}")
    if algorithm == "multimem" and op != "sum":
        call.refuse('algorithm="multimem" can only sum')
    is_new = out is None
    out, result = call.output(out, mine.shape, mine.dtype, may_be="x")
    size = math.prod(mine.shape) * element_bytes(mine.dtype)
    is_worth_asking = call.n_pes > 1 and size * call.n_pes > _joint_tilings.MOST_INDIRECT_BYTES
    if algorithm == "direct" or (algorithm is None and is_worth_asking):
        places = _place(call, mine), None if is_new else _place(call, result)
        _reduce_directly(call, mine, result, places, op, algorithm == "direct", max_sms)
    elif (algorithm := algorithm or choose_algorithm(call, mine, op)) in ("lamport", "one_shot"):
        exchange(call, mine, result, op, max_sms, scatters=False, is_small=algorithm == "lamport")
    else:
        _reduce_shares(call, mine, result, op, algorithm, max_sms)
    return call.result(out)


def choose_algorithm(call: JointCall, x: Array, op: str) -> str:
    size = math.prod(x.shape) * element_bytes(x.dtype)
    if _joint_tilings.is_small_reduction(size, call.n_pes):
        return "lamport"
    if _switch_can_add(call, x, op):
        return "multimem"
    # Between two PEs, one shot sends no more than two would.
    return "one_shot" if call.n_pes <= 2 else "two_shot"


def _switch_can_add(call: JointCall, x: Array, op: str) -> bool:
    return op == "sum" and x.dtype in (*HALVES, ct.float32) and call.has_switch


def _place(call: JointCall, array: Array) -> Place:
    """An array that must be packed first counts as plain."""
    is_flat = has_view(array, (math.prod(array.shape),))
    return call.place_of(array, call.team) if is_flat else None


def _blocks_and_slots(call: JointCall, jobs: int, max_sms: int | None) -> tuple[int, int]:
    """A second block on an SM costs more in fences than it hides."""
    most = _joint_tilings.EXCHANGE_BLOCKS
    blocks = call.blocks(min(jobs, most, call.workers if call.on_gpu else most), max_sms)
    return blocks, blocks * min(max(-(-jobs // blocks), 1), _joint_tilings.MOST_JOBS_IN_A_TURN)


def _reduce_shares(
    call: JointCall, x: Array, out: Array, op: str, algorithm: str, max_sms: int | None
) -> None:
    pes, length = call.n_pes, math.prod(x.shape)
    tile = _joint_tilings.share_tile(-(-length // pes), x.dtype, pes)
    blocks, slots = _blocks_and_slots(call, -(-length // (tile * pes)) + 1, max_sms)
    call.must_agree(x.shape, x.dtype, op, blocks, algorithm)
    source = reading(call, x, (length,))
    with writing(call, out, (length,)) as target:
        (inbox,) = call.buffers(((slots, pes + 1, tile), x.dtype))
        options = (op, tile, algorithm == "multimem"), call.signature, call.team
        call.launch((blocks,), two_shot_kernel, source, target, inbox, *options)


def _reduce_directly(
    call: JointCall,
    x: Array,
    out: Array,
    places: tuple[Place, Place],
    op: str,
    insists: bool,
    max_sms: int | None,
) -> None:
    """Only the kernel learns the others' places, so the grid and the buffers ignore them."""
    pes, length, in_switch = call.n_pes, math.prod(x.shape), _switch_can_add(call, x, op)
    if insists and length and places[0] is None:
        call.refuse(
            'algorithm="direct" needs an x that is symmetric, with evenly spaced elements',
            CommError,
        )
    tile = _joint_tilings.share_tile(-(-length // pes), x.dtype, pes)
    blocks, slots = _blocks_and_slots(call, -(-length // (pes * tile)), max_sms)
    piece = _joint_tilings.direct_tile(length, x.dtype, pes, blocks)
    call.must_agree(x.shape, x.dtype, op, blocks, insists)
    ways = (
        (places[0] is not None, places[1] is not None),
        (op, piece, in_switch),
        None if insists else (op, tile, in_switch),
    )
    source = reading(call, x, (length,))
    with writing(call, out, (length,)) as target:
        (inbox,) = call.buffers(((slots, pes + 1, max(tile, piece)), x.dtype))
        ballot = direct.ballot_of(call.signature, source, target, places)
        call.launch((blocks,), direct_kernel, source, target, inbox, ballot, *ways, call.team)
