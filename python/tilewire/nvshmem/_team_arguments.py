"""What a launch passes for a team that a kernel names by its handle: its PEs, and its flags."""

from __future__ import annotations

import weakref

from tilewire import _core
from tilewire._dtypes import int32
from tilewire._errors import CommError
from tilewire.comm import SymmetricArray, Team, _world
from tilewire.nvshmem._enums import Teams

_PREDEFINED = Teams.TEAM_WORLD, Teams.TEAM_SHARED, Teams.TEAM_NODE

_flags: weakref.WeakKeyDictionary[Team, SymmetricArray] = weakref.WeakKeyDictionary()


def _nvshmem_world() -> _core.NvshmemWorld:
    world = _core.nvshmem_world()
    assert world is not None, "the launch is in some world"
    return world


def _pes_of(team: int | Team) -> list[int]:
    if isinstance(team, Team):
        return list(team._members)
    if team == Teams.TEAM_INVALID:
        return []
    if (world := _world.current()) is None:
        pes = _nvshmem_world().members_of(team)
    elif team in _PREDEFINED:
        is_near = world._shared.is_neighbour
        pes = [pe for pe in range(world.n_pes) if team == Teams.TEAM_WORLD or is_near(pe)]
    else:
        pes = []
    if not pes:
        raise CommError(
            f"No team has the handle {team}; in a world of Tilewire's, pass the team itself"
        )
    return pes


def members_of(team: int | Team) -> tuple[int, int, int]:
    """The first PE, the stride and the size, which is 0 for a PE outside the team."""
    pes = _pes_of(team)
    start, stride = pes[0] if pes else 0, pes[1] - pes[0] if len(pes) > 1 else 1
    if pes != list(range(start, start + stride * len(pes), stride)):
        raise CommError(f"The PEs of team {team} are not evenly spaced: {pes}")
    return start, stride, len(pes)


def flags_of(team: int | Team) -> _core.Array:
    """How many arrivals this PE has sent to each PE, and below that how many it has had from each.

    The first call for a team of Tilewire's is collective, and so is the first for any handle.
    """
    world = _world.current()
    if world is None:
        assert not isinstance(team, Team)
        job = _nvshmem_world()
        layout = (2, job.n_pes), (job.n_pes, 1)
        return _core.Array(job.team_flags(max(team, 0)), int32, *layout, job.gpu, False)
    owner, row = (team, 0) if isinstance(team, Team) else (world, max(team, 0))
    if owner not in _flags:
        _flags[owner] = owner.zeros((len(_PREDEFINED), 2, world.n_pes), int32)
    return _flags[owner][row]
