"""The kernels of the halves of an expert layer.

A token crosses once to each PE that holds any of its experts, and comes back once from each, as
the weighted sum over those experts. Each way is one kernel, whose blocks read what another PE's
have just written, and so find it in L2.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import tilewire as ct
from tilewire.comm import Counters
from tilewire.ops._tiles import (
    ONCE,
    Int,
    largest,
    load,
    positions,
    ring_peer,
    store,
    sum_dtype,
)

# A block's tokens, the elements of a row in a tile, k rounded up, and the same for a PE's experts.
MoeTile = tuple[int, int, int, int]

# A block has one piece of a row in flight, so many must run at once.
many_resident = functools.partial(ct.kernel, num_worker_warps=4, occupancy=4)


@dataclass(frozen=True)
class Route:
    """The first three are (PE, token, choice), for the tokens of every PE."""

    experts: Any  # -1 for none
    weights: Any
    places: Any  # among the rows of its expert, if that is one of ours
    starts: Any  # each of our experts' first row; until those are known, its count of rows


def of_job(table: ct.Array, pe: Int, job: Int, tile: MoeTile) -> ct.Tile:
    """(token, choice), from a table of the route."""
    return load(table, (pe, job, 0), (tile[0], tile[2]))


def rows_of(route: Route, pe: Int, job: Int, me: Int, tile: MoeTile) -> ct.Tile:
    """For each choice of a job's tokens, its row here, or -1."""
    mine = of_job(route.experts, pe, job, tile) - me * route.starts.shape[0]
    start = ct.gather(route.starts, mine, padding_value=-1)
    return ct.where(start < 0, -1, start + of_job(route.places, pe, job, tile))


def numbered(is_wanted: ct.Tile, token: Int) -> tuple[ct.Tile, ct.Tile]:
    """Numbers one token's wanted choices from 1, and gives the others 0. Also counts them."""
    ones = ct.where(is_wanted & (positions(0, is_wanted.shape[0])[:, None] == token), 1, 0)
    return ones * ct.cumsum(ones, axis=1), ct.sum(ones)


def pick(values: ct.Tile, is_it: ct.Tile) -> ct.Tile:
    return ct.sum(ct.where(is_it, values, 0))


def stage(x: ct.Array, staged: ct.Array, token: Int, width: int) -> ct.Tile:
    """Copies a token, and gives its scale, which is 1 unless it is quantised on the way."""
    pieces, factor = range(ct.cdiv(x.shape[1], width)), ct.float32(1)
    if staged.dtype != x.dtype:
        highest = ct.float32(2.0**-100)  # A row of zeros must not be divided by zero.
        for j in pieces:
            highest = max(highest, ct.max(abs(load(x, (token, j), (width,)).astype(ct.float32))))
        factor = largest(staged.dtype) / highest
    for j in pieces:
        row = load(x, (token, j), (width,), latency=ONCE)
        store(staged, (token, j), row * factor if staged.dtype != x.dtype else row)
    scale: ct.Tile = 1 / factor
    return scale


@ct.kernel
def publish_kernel(
    ids: ct.Array, weights: ct.Array, route: Route, zeroed: Counters, tile: ct.Constant[MoeTile]
) -> None:
    """Tells every PE the choices of this one's tokens, and counts the rows of each expert here."""
    team, experts, job = zeroed.team, route.starts.shape[0], ct.bid(0)
    if ct.bid(0) == 0:
        ct.store(route.starts, (0,), ct.zeros(tile[3:], ct.int32))
        zeroed.add(0, team.my_pe)
    if route.experts.shape[1] == 0:
        return
    choices = positions(job, tile[0])[:, None], positions(0, tile[2])[None, :]
    chosen = ct.gather(ids, choices, padding_value=-1)
    is_valid = (chosen >= -1) & (chosen < team.n_pes * experts)
    ct.assert_(is_valid, "an expert id is neither -1 nor that of an expert on some PE")
    # A spare row of `all_gather` is zero, which must mean no expert.
    chosen = ct.comm.all_gather(chosen.astype(ct.int32) + 1, team=team) - 1
    shares = ct.comm.all_gather(ct.gather(weights, choices).astype(route.weights.dtype), team=team)
    zeroed.wait(0, 1)
    places = ct.atomic_add(
        route.starts, chosen - team.my_pe * experts, 1, memory_order=ct.MemoryOrder.RELAXED
    )
    store(route.experts, (0, job, 0), chosen)
    store(route.weights, (0, job, 0), shares)
    store(route.places, (0, job, 0), places)


@many_resident
def dispatch_kernel(
    x: ct.Array,
    staged: ct.Array,
    scales: tuple[ct.Array, ...],
    rows: ct.Array,
    row_scales: tuple[ct.Array, ...],
    offsets: ct.Array,
    places: tuple[ct.Array, ...],
    has_places: ct.Constant[bool],
    route: Route,
    arrived: Counters,
    lag: int,
    tile: ct.Constant[MoeTile],
) -> None:
    """Fetches the tokens that chose an expert here, as `rows` in the order of their experts."""
    team, jobs = arrived.team, route.experts.shape[1] // tile[0]
    has_starts = team.n_pes * jobs  # the last counter; the others are by PE and job
    if ct.bid(0) == 0:
        counts = load(route.starts, (0,), tile[3:])
        ct.assert_(ct.sum(counts) <= rows.shape[0], "more rows are routed to this PE than max_rows")
        store(offsets, (0,), ct.cumsum(counts))
        store(route.starts, (0,), ct.cumsum(counts) - counts)
        arrived.add(has_starts, team.my_pe)
    job, step = ct.divmod(ct.bid(0), team.n_pes)
    # Every member has published its route, so `staged` is free.
    if step == 0 and job < jobs:
        for token in range(job * tile[0], min((job + 1) * tile[0], x.shape[0])):
            scale = stage(x, staged, token, tile[1])
            if len(scales):
                ct.store(scales[0], (token,), scale)
        arrived.add(team.my_pe * jobs + job)
    job, pe = job - lag, ring_peer(step, team)
    if job < 0:
        return
    arrived.wait(has_starts, 1)
    targets = rows_of(route, pe, job, team.my_pe, tile)
    choices = pe, positions(job, tile[0])[:, None], positions(0, tile[2])[None, :]
    if has_places:
        given = ct.gather(places[0], choices)
        mine = of_job(route.experts, pe, job, tile) - team.my_pe * route.starts.shape[0]
        fits = (ct.gather(route.starts, mine) <= given) & (given < ct.gather(offsets, mine))
        misfits = ct.sum(ct.where((targets < 0) | fits, 0, 1))
        ct.assert_(misfits == 0, "places puts a choice outside the rows of its expert")
        moves = ct.where(targets < 0, 0, given - targets)
        store(route.places, (pe, job, 0), of_job(route.places, pe, job, tile) + moves)
        targets = targets + moves
    elif len(places):
        ct.scatter(places[0], choices, targets)
    arrived.wait(pe * jobs + job, 1)
    for token in range(job * tile[0], (job + 1) * tile[0]):
        numbers, count = numbered((targets >= 0) & (targets < rows.shape[0]), token % tile[0])
        if count == 0:
            continue
        factor = ct.comm.get(scales[0], (token,), (), pe, team=team) if len(scales) else 1
        if len(row_scales):
            ct.scatter(row_scales[0], targets, factor, mask=numbers > 0)
        for j in range(ct.cdiv(rows.shape[1], tile[1])):
            row = load(ct.comm.peer(staged, pe, team=team), (token, j), tile[1:2])
            if rows.dtype != staged.dtype:
                row = (row.astype(ct.float32) * factor).astype(rows.dtype)
            for i in range(1, count + 1):
                store(rows, (pick(targets, numbers == i), j), row, ONCE)


def slot_of(pe: Int, senders: ct.Tile, slots: Int, pes: int) -> ct.Tile:
    """Where `pe` puts its part of a token whose choices lie on `senders`, or -1 if it has none.

    With fewer slots than PEs, that is the number of the first choice that it holds.
    """
    choices = senders.shape[1]
    first = ct.min(ct.where(senders == pe, positions(0, choices)[None, :], choices))
    return ct.where(first == choices, -1, ct.where(slots < pes, first, pe))


@many_resident
def combine_kernel(
    rows: ct.Array,
    inbox: ct.Array,
    out: ct.Array,
    route: Route,
    arrived: Counters,
    lag: int,
    tile: ct.Constant[MoeTile],
) -> None:
    """Sends each token home, summed over its experts here. `inbox` is (slot, token, element)."""
    team, me = arrived.team, arrived.team.my_pe
    job, step = ct.divmod(ct.bid(0), team.n_pes)
    home = ring_peer(step + 1, team)
    job = job - lag if home == me else job
    if not 0 <= job < route.experts.shape[1] // tile[0]:
        return
    sources, weights = rows_of(route, home, job, me, tile), of_job(route.weights, home, job, tile)
    holders = of_job(route.experts, home, job, tile) // route.starts.shape[0]
    if home == me:
        arrived.wait(job, team.n_pes - 1)
    else:
        arrived.await_members()
    for token in range(job * tile[0], (job + 1) * tile[0]):
        numbers, count = numbered((sources >= 0) & (sources < rows.shape[0]), token % tile[0])
        if token >= out.shape[0] if home == me else count == 0:
            continue
        senders = ct.where(positions(job, tile[0])[:, None] == token, holders, -1)
        for j in range(ct.cdiv(rows.shape[1], tile[1])):
            total = ct.zeros(tile[1:2], sum_dtype(rows.dtype))
            for i in range(1, count + 1):
                row = load(rows, (pick(sources, numbers == i), j), tile[1:2], latency=ONCE)
                total = total + (row * pick(weights, numbers == i)).astype(total.dtype)
            if home != me:
                slot = slot_of(me, senders, inbox.shape[0], team.n_pes)
                store(ct.comm.peer(inbox, home, team=team), (slot, token, j), total)
                continue
            for pe in range(team.n_pes):
                slot = slot_of(pe, senders, inbox.shape[0], team.n_pes)
                if pe != me and slot >= 0:
                    theirs = load(inbox, (slot, token, j), tile[1:2], latency=ONCE)
                    total = total + theirs.astype(total.dtype)
            store(out, (token, j), total, ONCE)
    if home != me:
        arrived.add(job, home)
