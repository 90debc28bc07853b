"""NVSHMEM's teams and barriers.

`ct.comm` compiles a team's size in, and joins the blocks of one id. Here a team is a handle that
may be known only at launch, and any one block of each PE may come to its barrier.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from tilewire._dtypes import int32, int64
from tilewire._enums import MemoryOrder, MemoryScope
from tilewire._language import arithmetic, comm, expect, memory, output, shapes
from tilewire._language.implicit import argument_at
from tilewire._language.teams import Team
from tilewire._language.tracing import builder, current, inlined
from tilewire._language.values import Array, Scalar, Symbolic, Tile, constant_of
from tilewire.nvshmem import _team_arguments
from tilewire.nvshmem._enums import Teams
from tilewire.nvshmem._operands import scalar

# The first PE, the stride and the size.
Members = tuple[Any, Any, Any]

# A round number, so that a wait's message shows the count of barriers.
_SIGNATURES = 1_000_000


def _handle(team: object) -> object:
    return team.value if isinstance(team, enum.Enum) else constant_of(team)


def _implicit(
    team: object, what: str, declare: Callable[[], Any], supply: Callable[[Any], tuple[Any, ...]]
) -> Any:
    """Parameters that `declare` adds, and for which a launch passes `supply(the team)`."""
    comm.n_pes()  # Outside a world this raises, before the kernel has such parameters.
    implicit, handle = current.get().implicit, _handle(team)
    if type(handle) is int:
        return implicit.add((what, handle), declare, lambda _: supply(handle))
    is_team = isinstance(team, Team) or (isinstance(team, Tile) and team.dtype in (int32, int64))
    path = implicit.path_to(team) if isinstance(team, Symbolic) and is_team else None
    if path is None:
        expect.refuse(team, "team", "one of Teams, or a team that was passed to the kernel")
    return implicit.add((what, path), declare, lambda given: supply(argument_at(given, path)))


def members_of(team: object) -> Members:
    if type(handle := _handle(team)) is int and handle == Teams.TEAM_WORLD:
        return 0, 1, comm.n_pes()

    def declare() -> tuple[Tile, ...]:
        names = "team_start", "team_stride", "team_size"
        return tuple(Tile(builder().add_scalar(name, int32)) for name in names)

    members: Members = _implicit(team, "members", declare, _team_arguments.members_of)
    return members


def _flags_of(team: object) -> tuple[Array, ...]:
    def declare() -> tuple[Array, ...]:
        # The names are those of a race between two blocks, and of a wait for a PE that never comes.
        names, facts = ("one_block_calls_a_barrier", "barrier_of_pe"), (False, 1, 0, (), (), False)
        return tuple(Array(builder().add_array(x, False, int64, 1, int32, *facts)) for x in names)

    flags: tuple[Array, ...] = _implicit(team, "flags", declare, _team_arguments.flags_of)
    return flags


def rank_of(pe: Scalar, members: Members) -> Tile:
    """-1 for a PE outside."""
    start, stride, size = members
    distance = shapes.astype(pe, int32) - start
    rank = distance // stride
    return arithmetic.where((distance % stride == 0) & (rank >= 0) & (rank < size), rank, -1)


def team_my_pe(team: object) -> Tile:
    return rank_of(comm.my_pe(), members_of(team))


def team_n_pes(team: object) -> Tile:
    size = shapes.astype(members_of(team)[2], int32)
    return arithmetic.where(size > 0, size, -1)


def team_translate_pe(src_team: object, pe: Tile, dst_team: object) -> Tile:
    start, stride, size = members_of(src_team)
    rank = rank_of(start + pe * stride, members_of(dst_team))
    return arithmetic.where((pe >= 0) & (pe < size), rank, -1)


@inlined
def _meet(members: Members, sent: Array, received: Array, signature: Tile) -> None:
    """An arrival holds a count, and in its low bits the signature of the call.

    Each pair of PEs counts for itself, so that a handle may pass to a team of other PEs.
    """
    start, stride, size = members
    me = comm.my_pe()
    comm.quiet()
    for rank in range(size):
        pe = start + rank * stride
        if pe != me:
            count = memory.load(sent, (pe,), ()) + _SIGNATURES
            memory.store(sent, (pe,), count)
            memory.store(
                comm.peer(received, pe),
                (me,),
                count + signature,
                memory_order=MemoryOrder.RELAXED,
                memory_scope=MemoryScope.SYS,
            )
    for rank in range(size):
        pe = start + rank * stride
        if pe != me:
            count = memory.load(sent, (pe,), ())
            lead = comm.wait(received, (pe,), count) - count
            # A PE that has gone on to the next barrier has compared the two itself.
            agrees = (lead == signature) | (lead >= _SIGNATURES)
            output.assert_(agrees, "the PEs differ in this collective, its dtype, root or count")


def barrier(team: object = Teams.TEAM_WORLD, signature: Scalar = 0) -> None:
    sent, received = _flags_of(team)
    _meet(members_of(team), sent, received, shapes.astype(signature, int64) % _SIGNATURES)


def multicast_array(team: object, local: Array) -> Array:
    expect.array(local, "local")
    if isinstance(team, Team):
        return comm.multicast(local, team=team)
    is_world = scalar(members_of(team)[2], "team", int32) == comm.n_pes()
    output.assert_(is_world, "a multicast view by a team's handle needs a team of all the PEs")
    return comm.multicast(local)
