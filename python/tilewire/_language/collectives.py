"""Collectives among the blocks of one id on every PE. Each takes a tile and gives a tile."""

from __future__ import annotations

from tilewire._language import expect
from tilewire._language.teams import WORLD, TeamOrWorld, team_operand
from tilewire._language.tracing import builder, builtin
from tilewire._language.values import Scalar, Tile, TileLike

_REDUCTIONS = {
    "sum": "add",
    "prod": "mul",
    "min": "min",
    "max": "max",
    "and": "and",
    "or": "or",
    "xor": "xor",
}


def _reduction(op: object) -> str:
    return _REDUCTIONS[expect.one_of(op, "op", tuple(_REDUCTIONS))]


@builtin
def pe_rows(*, team: TeamOrWorld = WORLD) -> int:
    """The extent of a tile's axis of PEs: `n_pes()` rounded up to a power of two."""
    return 1 << (builder().n_pes(team_operand(team)) - 1).bit_length()


@builtin
def arrive(*, team: TeamOrWorld = WORLD) -> None:
    """The first half of `barrier`: releases this block's accesses, and returns at once."""
    builder().arrive(team_operand(team))


@builtin
def await_arrivals(*, team: TeamOrWorld = WORLD) -> None:
    """The second half of `barrier`: waits for every PE's `arrive`, and acquires."""
    builder().await_arrivals(team_operand(team))


@builtin
def barrier(*, team: TeamOrWorld = WORLD) -> None:
    """Waits for the block of this id on every PE. Each then sees what all did before."""
    members = team_operand(team)
    builder().arrive(members)
    builder().await_arrivals(members)


@builtin
def all_reduce(tile: TileLike, op: str = "sum", *, team: TeamOrWorld = WORLD) -> Tile:
    """Combines every PE's tile. All get the same bits."""
    return Tile(builder().all_reduce(_reduction(op), expect.tile(tile, "tile"), team_operand(team)))


@builtin
def broadcast(tile: TileLike, root: Scalar, *, team: TeamOrWorld = WORLD) -> Tile:
    """The tile of PE `root`."""
    operands = expect.tile(tile, "tile"), expect.tile(root, "root")
    return Tile(builder().pe_broadcast(*operands, team_operand(team)))


@builtin
def all_gather(tile: TileLike, *, team: TeamOrWorld = WORLD) -> Tile:
    """Every PE's tile, along a new first axis of `pe_rows()`. Spare rows are zero."""
    return Tile(builder().all_gather(expect.tile(tile, "tile"), team_operand(team)))


@builtin
def reduce_scatter(tile: Tile, op: str = "sum", *, team: TeamOrWorld = WORLD) -> Tile:
    """Row `my_pe()` of the combined tiles, whose first axis has `pe_rows()`."""
    rows = expect.tile(tile, "tile")
    return Tile(builder().reduce_scatter(_reduction(op), rows, team_operand(team)))


@builtin
def all_to_all(tile: Tile, *, team: TeamOrWorld = WORLD) -> Tile:
    """Sends row p to PE p, and gives a tile whose row p came from PE p. Spare rows are zero."""
    return Tile(builder().all_to_all(expect.tile(tile, "tile"), team_operand(team)))
