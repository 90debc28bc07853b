"""What a launch passes for a team that a kernel names by its handle: its PEs, and its flags."""

from __future__ import annotations

import sys
import weakref

from tilewire import _core
from tilewire._dtypes import int64
from tilewire._errors import CommError
from tilewire.comm import SymmetricArray, Team, _world
from tilewire.nvshmem._enums import Teams

_PREDEFINED = Teams.TEAM_WORLD, Teams.TEAM_SHARED, Teams.TEAM_NODE

_flags: weakref.WeakKeyDictionary[Team, SymmetricArray] = weakref.WeakKeyDictionary()


def _nvshmem_world() -> _core.NvshmemWorld:
    world = _core.nvshmem_world()
    assert world is not None, "the launch is in some world"
    return world


def _is_live(handle: int) -> bool:
    """NVSHMEM crashes on the handle of no team, and only nvshmem4py lists those that exist."""
    made = getattr(sys.modules.get("nvshmem.core"), "Teams", {})
    return handle in (*_PREDEFINED, Teams.TEAM_SAME_MYPE_NODE, *made.values())


def _pes_of(team: int | Team) -> list[int]:
    if isinstance(team, Team):
        return list(team._members)
    if team == Teams.TEAM_INVALID:
        return []
    if (world := _world.current()) is None:
        pes = _nvshmem_world().members_of(team) if _is_live(team) else []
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


def flags_of(team: int | Team) -> tuple[_core.Array, ...]:
    """For each PE: the last arrival that this PE has sent to it, and the last that it has had.

    The first call for a team of Tilewire's is collective, and so is the first for any handle.
    """
    world = _world.current()
    if world is None:
        assert not isinstance(team, Team)
        job = _nvshmem_world()
        start, row_bytes = job.team_flags(max(team, 0)), 8 * job.n_pes
        layout = int64, (job.n_pes,), (1,), job.gpu, False
        return _core.Array(start, *layout), _core.Array(start + row_bytes, *layout)
    owner, row = (team, 0) if isinstance(team, Team) else (world, max(team, 0))
    if owner not in _flags:
        _flags[owner] = owner.zeros((len(_PREDEFINED), 2, world.n_pes), int64)
    return _flags[owner][row, 0], _flags[owner][row, 1]
