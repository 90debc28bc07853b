"""Finds the MPI library that belongs to the job's launcher."""

from __future__ import annotations

import sys

from tilewire import _core


def find(launcher: str = "") -> tuple[str, str]:
    """Loads the library, and gives its name and path. This does not start MPI."""
    # Whatever mpi4py has loaded is this process's MPI, and the module depends on it.
    if (mpi4py := sys.modules.get("mpi4py.MPI")) is not None:
        return _core.load_mpi(str(mpi4py.__file__))
    return _core.find_mpi(launcher, sys.prefix)
