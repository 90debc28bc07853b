"""The PEs that search together, and how they come to the same times and the same failures."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from tilewire import _core
from tilewire._dtypes import float64
from tilewire.comm import CommError, Team

# The operations of the IR that join a team, that reach a peer's memory, and that wait on a flag.
_COLLECTIVES = {
    "arrive",
    "all_reduce",
    "pe_broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
}
_REMOTE = {"peer", "multicast"}
_WAITS = {"wait", "wait_any", "test"}

_TEAM_PARAMETER = re.compile(r"^ *(%\S+): team<\d+>,$", re.MULTILINE)
_OPERATION = re.compile(r"^ *(?:%.*? = )?(\w+)(.*)", re.MULTILINE)


def teams_joined_by(code: _core.Kernel, given: Sequence[Team], world: Team) -> set[Team]:
    """The teams whose members must all launch this kernel, of the world and those `given` to it.

    A kernel that puts or gets, but waits for nothing, needs no partner.
    """
    text = str(code)
    teams = dict(zip(_TEAM_PARAMETER.findall(text), given, strict=True))
    operations = _OPERATION.findall(text)
    waits = any(name in _WAITS for name, _ in operations)
    return {
        next((teams[word] for word in rest.replace(",", " ").split() if word in teams), world)
        for name, rest in operations
        if name in _COLLECTIVES or (waits and name in _REMOTE)
    }


class Group:
    """This PE, and all that its `teams` link it to. Making one is collective, as are its calls."""

    def __init__(self, teams: Iterable[Team]) -> None:
        # The order in which teams were made is the same on all of their members.
        self._teams = sorted((team for team in teams if team.n_pes > 1), key=lambda t: t._number)
        self._buffers = [team.empty(2, float64) for team in self._teams]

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

        # Rows and then columns reach everyone, but a short last row takes a second round.
        for _ in range(2):
            for team, buffer in zip(self._teams, self._buffers, strict=True):
                buffer.copy_from(values)
                values = ops.all_reduce(buffer, "max", team=team, out=buffer).numpy().tolist()
        return values
