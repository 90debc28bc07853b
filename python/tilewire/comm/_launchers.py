"""What torchrun, mpirun and srun tell a process of its place in their job."""

from __future__ import annotations

import dataclasses
import os

from tilewire import _core


@dataclasses.dataclass(frozen=True)
class Place:
    launcher: str
    pe: int
    n_pes: int
    name: str | None
    """Of the job, if the launcher gives one and says that all of the job is on this machine."""


TORCHRUN = "torchrun"


def find_place() -> Place | None:
    """None if no launcher started this process."""
    found = _core.find_launcher()
    return None if found is None else Place(*found)


def occupy_place() -> None:
    """Keeps this process's children from taking its place in the job."""
    name, value = _core.occupy_launchers_place()
    os.environ[name] = value  # Python's copy of the environment does not follow C's.
