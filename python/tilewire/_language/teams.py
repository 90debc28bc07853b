"""Teams as a kernel holds them."""

from __future__ import annotations

import enum
from typing import TypeAlias

from tilewire._core import Operand
from tilewire._language import expect
from tilewire._language.tracing import ArgumentError, builder
from tilewire._language.values import Symbolic, Tile


class Team(Symbolic):
    """A kernel's parameter that was given a team, or the world."""

    __slots__ = ()

    @property
    def my_pe(self) -> Tile:
        """This PE's number within the team, as an int32 scalar."""
        return Tile(builder().my_pe(self._operand))

    @property
    def n_pes(self) -> int:
        """The number of members, as a compile-time constant."""
        return builder().n_pes(self._operand)

    def __repr__(self) -> str:
        return f"<{self._operand}>"


class _Default(enum.Enum):
    WORLD = enum.auto()

    def __repr__(self) -> str:
        return "the world"


WORLD = _Default.WORLD
TeamOrWorld: TypeAlias = "Team | _Default"


def team_operand(team: object) -> Operand | None:
    """What the builder takes for `team=`: None for the world."""
    if team is WORLD:
        return None
    if team is None:
        raise ArgumentError(
            "team", "It is None, as on a PE outside the team; leave it out to mean the world"
        )
    if not isinstance(team, Team):
        expect.refuse(team, "team", "a team that was passed to the kernel")
    return team._operand
