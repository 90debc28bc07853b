"""The all-reduce that reads the members' own arrays, and how they learn together that it can."""

from __future__ import annotations

from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire.ops._agreement import DISAGREEMENT
from tilewire.ops._call import Place
from tilewire.ops._exchange import combined, for_pieces
from tilewire.ops._tiles import Int, load, positions, store

# The op, the length of a piece, and whether the switch is to add.
How = tuple[str, int, bool]
# The signature, and four words for each of `x` and `out`. They are negative for a plain array.
Ballot = tuple[ct.ScalarInt64, ...]
PLAIN = (-1,) * 4


def ballot_of(signature: int, x: Array, out: Array, places: tuple[Place, Place]) -> tuple[int, ...]:
    """For flat arrays. One that is replaced in place can be read only by those who replace it."""
    is_in_place = int(places[0] == places[1])
    of_x, of_out = (
        PLAIN if place is None else (*place, array.strides[0], is_in_place)
        for array, place in zip((x, out), places, strict=True)
    )
    return signature, *of_x, *of_out


def compare(ballot: Ballot, team: Any) -> tuple[ct.Tile, ct.Tile]:
    """Whether all members have `x` at one place, and likewise `out`. It takes one trip."""
    word, mine = positions(0, 16), ct.zeros((16,), ct.int64)
    for i in ct.static_iter(range(len(ballot))):
        mine = ct.where(word == i, ballot[i], mine)
    # The largest of each word and of its negative, so that all members see a difference alike.
    signs = 1 - 2 * positions(0, 2)[:, None]
    differs = ct.sum(ct.comm.all_reduce(signs * mine[None, :], "max", team=team), 0) != 0
    found = ct.sum(ct.where(differs, 1 << word, 0))
    ct.assert_(found & 1 == 0, DISAGREEMENT)
    return found & 0b000011110 == 0, found & 0b111100000 == 0


def reduce_between_symmetric(x: ct.Array, out: ct.Array, how: How, team: Any) -> None:
    """Nothing needs staging: each byte is read once and written once."""
    ct.comm.barrier(team=team)
    for job in _jobs(x, how[1], team):
        piece = job * team.n_pes + team.my_pe
        if piece < ct.cdiv(x.shape[0], how[1]):
            store(ct.comm.multicast(out, team=team), (piece,), _combined(x, piece, how, team))
    ct.comm.barrier(team=team)


def reduce_and_fetch(x: ct.Array, out: ct.Array, outbox: ct.Array, how: How, team: Any) -> None:
    """For any `out`. `outbox` is (slot, turn, element), with 2 turns or more."""
    tile, pieces, slots = how[1], ct.cdiv(x.shape[0], how[1]), ct.int32(outbox.shape[0])
    me, pes, total = team.my_pe, team.n_pes, ct.int32(ct.cdiv(pieces, team.n_pes))

    def place(job: Int) -> tuple[Int, Int, int]:
        return job % slots, job // slots % 2, 0

    def fetch(job: Int, pe: Int, _: bool) -> ct.Tile:
        return load(ct.comm.peer(outbox, pe, team=team), place(job), (tile,), check_bounds=False)

    def keep(job: Int, pe: Int, result: ct.Tile, is_ragged: bool) -> None:
        store(out, (job * pes + pe,), result, check_bounds=is_ragged)

    ct.comm.barrier(team=team)
    for start in range(ct.bid(0), total, slots):
        jobs = range(start, min(start + slots, total), ct.num_blocks(0))
        for job in jobs:
            if job * pes + me < pieces:
                result = _combined(x, job * pes + me, how, team)
                store(outbox, place(job), result, check_bounds=False)
        ct.comm.barrier(team=team)
        for_pieces(jobs, (pieces, x.shape[0] // tile), fetch, keep, team)


def _jobs(x: ct.Array, tile: int, team: Any) -> range:
    """A job has a piece for each member."""
    return range(ct.bid(0), ct.int32(ct.cdiv(x.shape[0], tile * team.n_pes)), ct.num_blocks(0))


def _combined(x: ct.Array, piece: Int, how: How, team: Any) -> ct.Tile:
    """Without the switch it has the bits of every other algorithm."""
    op, tile, in_switch = how
    if in_switch:
        return load(ct.comm.multicast(x, team=team), (piece,), (tile,))

    def terms(is_ragged: bool) -> Any:
        return lambda pe: load(
            ct.comm.peer(x, pe, team=team), (piece,), (tile,), check_bounds=is_ragged
        )

    if piece < x.shape[0] // tile:
        return combined(terms(False), op, team, team.n_pes)
    return combined(terms(True), op, team)
