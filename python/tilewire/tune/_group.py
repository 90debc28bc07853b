"""The PEs that search together, and how they come to the same times and the same failures."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from tilewire import _core
from tilewire._dtypes import float64
from tilewire.comm import CommError, PeerFailedError, SymmetricArray, Team, World

# By PE, why its last search compiled nothing. It then has no kernel to learn its partners from,
# and they miss it. Those in its process can say why.
_absences: weakref.WeakKeyDictionary[_core.World, dict[int, str]] = weakref.WeakKeyDictionary()


def note_absence(world: World, reason: str) -> None:
    """An empty `reason` says that this PE takes part."""
    _absences.setdefault(world._shared, {})[world.my_pe] = reason


def _buffer_in(team: Team) -> SymmetricArray:
    try:
        return team.empty(2, float64)
    except PeerFailedError:
        raise
    except CommError as error:
        absences = _absences.get(team.world._shared, {})
        for pe in team._members:
            if absences.get(pe):
                raise type(error)(f"The search failed on PE {pe}. {absences[pe]}") from error
        raise type(error)(
            f"{error}\nThe PEs that a kernel joins tune it together. Pass team= if only some take "
            "part, or if one may fail to compile every configuration"
        ) from error


class Group:
    """This PE, and all that its `teams` link it to. Making one is collective, as are its calls."""

    def __init__(self, teams: Iterable[Team]) -> None:
        # The order in which teams were made is the same on all of their members.
        self._teams = sorted((team for team in teams if team.n_pes > 1), key=lambda t: t._number)
        self._buffers = [_buffer_in(team) for team in self._teams]
        # Rows and then columns reach everyone, but a short last row takes a second round. Where
        # teams cross, each has a member of several, so one round tells that to all.
        self._rounds = 1
        most_teams, _ = self._highest(len(self._teams), 0)
        self._rounds = 2 if most_teams > 1 else 1

    def expect_equal(self, count: int) -> None:
        most, negated_least = self._highest(count, -count)
        if most != -negated_least:
            raise ValueError(
                "PEs that tune together need the same search space, but theirs have from "
                f"{-negated_least:.0f} to {most:.0f} configurations"
            )

    def slowest(self, step: Callable[[], float | None]) -> float:
        """The longest time that `step` returns on any PE. If it raises on one, this does on all."""
        try:
            elapsed_us = step() or 0
        except CommError:
            raise  # The world is dead, and the others will hear of that.
        except Exception as error:
            self.fail(error)
        elapsed_us, failed_pe = self._highest(elapsed_us, -1)
        if failed_pe >= 0:
            raise RuntimeError(f"The configuration failed on PE {failed_pe:.0f}")
        return elapsed_us

    def fail(self, error: Exception) -> NoReturn:
        """In place of this PE's next `slowest`."""
        if self._teams:
            self._highest(0, self._teams[0].world.my_pe)
        raise error

    def _highest(self, *values: float) -> Sequence[float]:
        from tilewire import ops  # Most programs that import `tune` never need it.

        for _ in range(self._rounds):
            for team, buffer in zip(self._teams, self._buffers, strict=True):
                buffer.copy_from(values)
                values = ops.all_reduce(buffer, "max", team=team, out=buffer).numpy().tolist()
        return values
