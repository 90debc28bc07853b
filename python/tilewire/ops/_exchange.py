"""`all_gather`, `reduce_scatter` and `all_to_all`, and the one-step forms of `all_reduce`.

They are one exchange with two choices. A PE sends the same `x` to all, or row p of it to PE p. It
keeps what arrives as the rows of `out`, or combines that with `op`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._language.teams import WORLD
from tilewire._strided_array import element_bytes
from tilewire.ops import _joint_tilings
from tilewire.ops._agreement import check_agreement
from tilewire.ops._call import FLOATS, INTEGERS
from tilewire.ops._joint_call import JointCall
from tilewire.ops._reshaping import reading, writing
from tilewire.ops._tiles import Index, Int, load, ring_peer, store, sum_dtype
from tilewire.ops._uneven_exchange import exchange_unevenly

Long = ct.IndexedWithInt64
OPS = {
    "sum": ct.add,
    "prod": ct.mul,
    "min": functools.partial(ct.minimum, propagate_nan=True),
    "max": functools.partial(ct.maximum, propagate_nan=True),
    "avg": ct.add,
    "and": ct.bitwise_and,
    "or": ct.bitwise_or,
    "xor": ct.bitwise_xor,
}
DTYPES_OF_OP = {"avg": FLOATS, "and": INTEGERS, "or": INTEGERS, "xor": INTEGERS}


def my_first_job(signature: int, team: Any) -> ct.Tile:
    """Jobs are dealt round the blocks. Block 0 checks the call, and comes last in the deal."""
    if ct.bid(0) == 0:
        check_agreement(signature, team)
    return (ct.bid(0) - 1) % ct.num_blocks(0)


def my_jobs(count: Int, signature: int, team: Any) -> range:
    return range(my_first_job(signature, team), ct.int32(count), ct.num_blocks(0))


def for_pieces(
    jobs: range,
    counts: tuple[Int, Int | None],
    fetch: Callable[[Int, Int, bool], ct.Tile],
    use: Callable[[Int, Int, ct.Tile, bool], None],
    team: Any,
) -> None:
    """Calls `use(job, pe, fetch(job, pe, is_ragged), is_ragged)`, for each job and member.

    A job has a piece for each. `counts` is that of the pieces, and of those that no edge cuts, if
    known. With no branch for an edge between them, the loads of several are in flight together.
    """
    me, pes, together = team.my_pe, team.n_pes, min(team.n_pes, _joint_tilings.PIECES_IN_FLIGHT)
    for job in jobs:
        if counts[1] is not None and (job + 1) * pes <= counts[1]:
            for first in range(0, pes, together):
                members = tuple((me + first + i) % pes for i in ct.static_iter(range(together)))
                tiles = tuple(fetch(job, pe, False) for pe in ct.static_iter(members))
                for i in ct.static_iter(range(together)):
                    if pes % together == 0 or first + i < pes:
                        use(job, members[i], tiles[i], False)
        else:
            for step in range(pes):
                pe = ring_peer(step, team)
                if job * pes + pe < counts[0]:
                    use(job, pe, fetch(job, pe, True), True)


def combined(term: Callable[[Int], ct.Tile], op: str, team: Any, together: int = 1) -> ct.Tile:
    """Each member's `term`, combined in order as `ct.comm.all_reduce` does.

    The first so many are loaded `together`.
    """
    combine: Any = ct.static_eval(OPS[op])
    terms = tuple(term(pe) for pe in ct.static_iter(range(min(together, team.n_pes))))
    total = terms[0].astype(sum_dtype(terms[0].dtype))
    for each in ct.static_iter(terms[1:]):
        total = combine(total, each.astype(total.dtype))
    for pe in range(len(terms), team.n_pes):
        total = combine(total, term(pe).astype(total.dtype))
    if op == "avg":
        total = total / team.n_pes
    return total.astype(terms[0].dtype)  # Integers wrap, where `store` would saturate them.


def rows_of(inbox: ct.Array, at: Index, tile: int, is_ragged: bool = True) -> Any:
    """For `combined`: the members' rows of `inbox[at]`."""
    return lambda pe: load(inbox, (*at, pe, 0), (tile,), check_bounds=is_ragged)


@ct.kernel
def small_exchange_kernel(
    x: Long,
    out: Long,
    op: ct.Constant[str | None],
    tile: ct.Constant[int],
    signature: int,
    team: Any,
) -> None:
    """The tile collectives need no fence, so the data takes one trip and nothing else does."""
    for job in my_jobs(ct.cdiv(x.shape[-1], tile), signature, team):
        rows = ct.comm.pe_rows(team=team)
        mine = load(x, (job,), (tile,)) if x.ndim == 1 else load(x, (0, job), (rows, tile))
        if op is None:
            move = ct.comm.all_gather if x.ndim == 1 else ct.comm.all_to_all
            store(out, (0, job), move(mine, team=team))
        else:
            reduce = ct.comm.all_reduce if x.ndim == 1 else ct.comm.reduce_scatter
            if op == "avg":  # A sum in 16 bits could overflow where the mean does not.
                total = reduce(mine.astype(sum_dtype(x.dtype)), "sum", team=team)
                store(out, (job,), total / team.n_pes)
            else:
                store(out, (job,), reduce(mine, op, team=team))


@ct.kernel
def exchange_kernel(
    x: Long,
    out: Long,
    inbox: ct.Array,
    op: ct.Constant[str | None],
    tile: ct.Constant[int],
    signature: int,
    team: Any,
) -> None:
    """`inbox` is (block, turn, sender, tile): small enough for L2, whatever the size of `x`."""
    jobs = my_jobs(ct.cdiv(x.shape[-1], tile), signature, team)
    ct.comm.barrier(team=team)
    for job in jobs:
        slot = ct.bid(0), job // ct.num_blocks(0) % 2
        if x.ndim == 1:
            store(
                ct.comm.multicast(inbox, team=team),
                (*slot, team.my_pe, 0),
                load(x, (job,), (tile,)),
            )
        else:
            for step in range(team.n_pes):
                pe = ring_peer(step, team)
                theirs = ct.comm.peer(inbox, pe, team=team)
                store(theirs, (*slot, team.my_pe, 0), load(x, (pe, job), (tile,)))
        ct.comm.barrier(team=team)
        if op is not None:
            store(out, (job,), combined(rows_of(inbox, slot, tile), op, team))
        else:
            for sender in range(team.n_pes):
                store(out, (sender, job), load(inbox, (*slot, sender, 0), (tile,)))


def all_gather(x: Any, *, team: Any = WORLD, max_sms: int | None = None, out: Any = None) -> Any:
    """Every PE's `x`, joined along the first axis."""
    call = JointCall("all_gather", team)
    mine = call.input("x", x)
    if not mine.shape:
        call.refuse("x needs at least one axis")
    out, result = call.output(out, (call.n_pes * mine.shape[0], *mine.shape[1:]), mine.dtype)
    exchange(call, mine, result, None, max_sms, scatters=False)
    return call.result(out)


def reduce_scatter(
    x: Any, op: str = "sum", *, team: Any = WORLD, max_sms: int | None = None, out: Any = None
) -> Any:
    """This PE's part of `all_reduce(x, op)`, split evenly along the first axis."""
    call = JointCall("reduce_scatter", team)
    mine = describe_terms(call, x, op)
    out, result = call.output(out, (call.share_of("x", mine), *mine.shape[1:]), mine.dtype)
    exchange(call, mine, result, op, max_sms, scatters=True)
    return call.result(out)


def all_to_all(
    x: Any,
    counts: Any = None,
    *,
    team: Any = WORLD,
    max_sms: int | None = None,
    out: Any = None,
) -> Any:
    """Splits `x` along the first axis, sends part p to PE p, and joins what arrives, in order.

    The parts are equal, or have `counts[p]` rows; `counts` stays on the device. The result is then
    paired with the counts that arrived, and its rows past their sum are not written. Without `out`
    it has room for `len(x)` rows from each PE.
    """
    call = JointCall("all_to_all", team)
    mine = call.input("x", x)
    if counts is not None:
        return exchange_unevenly(call, mine, counts, max_sms, out)
    call.share_of("x", mine)
    out, result = call.output(out, mine.shape, mine.dtype)
    exchange(call, mine, result, None, max_sms, scatters=True)
    return call.result(out)


def describe_terms(call: JointCall, x: Any, op: str) -> Array:
    if not isinstance(op, str) or op not in OPS:
        call.refuse(f"op must be one of {tuple(OPS)}, not {op!r}")
    return call.input("x", x, DTYPES_OF_OP.get(op, (*FLOATS, *INTEGERS)))


def exchange(
    call: JointCall,
    x: Array,
    out: Array,
    op: str | None,
    max_sms: int | None,
    *,
    scatters: bool,
    is_small: bool | None = None,
) -> None:
    pes, length = call.n_pes, math.prod(x.shape) // (call.n_pes if scatters else 1)
    if is_small is None:
        is_small = _joint_tilings.is_small_exchange(length * element_bytes(x.dtype), pes)
    if is_small and op and not scatters:
        tile = _joint_tilings.reduced_tile(length, x.dtype)
    elif is_small:
        tile = _joint_tilings.small_exchange_tile(length, x.dtype, pes)
    else:
        tile = _joint_tilings.exchange_tile(length, x.dtype, pes)
    jobs = -(-length // tile)
    blocks = call.blocks(min(jobs + 1, _joint_tilings.EXCHANGE_BLOCKS), max_sms)
    call.must_agree(x.shape, x.dtype, op, blocks, is_small)
    source = reading(call, x, (pes, length) if scatters else (length,))
    with writing(call, out, (length,) if op else (pes, length)) as target:
        options = op, tile, call.signature, call.team
        if is_small:
            call.launch((blocks,), small_exchange_kernel, source, target, *options)
        else:
            (inbox,) = call.buffers(((blocks, 1 + (jobs > blocks), pes, tile), x.dtype))
            call.launch((blocks,), exchange_kernel, source, target, inbox, *options)
