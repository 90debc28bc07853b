"""Finds the MPI library that belongs to the job's launcher."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from tilewire import _core
from tilewire.comm._launchers import MPICH, OPEN_MPI

_FILES = {OPEN_MPI: ["libmpi.so.40"], MPICH: ["libmpi.so.12", "libmpich.so.12"]}


def find(launcher: str | None = None) -> tuple[str, str]:
    """Loads the library, and gives its name and path. This does not start MPI."""
    # Whatever mpi4py has loaded is this process's MPI, and the module depends on it.
    if (mpi4py := sys.modules.get("mpi4py.MPI")) is not None:
        return _core.load_mpi(str(mpi4py.__file__))
    if chosen := os.environ.get("TILEWIRE_LIBMPI"):
        return _core.load_mpi(chosen)
    files = _FILES.get(launcher or "") or [file for each in _FILES.values() for file in each]
    refusals = []
    for path in _candidates(files):
        try:
            return _core.load_mpi(path)
        except RuntimeError as error:
            refusals.append(str(error))
    raise RuntimeError(
        "A job on several machines needs Open MPI or MPICH, unless torchrun starts it: install "
        f"one, or name its library in TILEWIRE_LIBMPI ({refusals[0]})"
    )


def _candidates(files: list[str]) -> Iterator[str]:
    """Those beside `mpiexec` and beside Python, and then those on the library path."""
    launcher = shutil.which("mpiexec")
    for prefix in [*([Path(launcher).resolve().parents[1]] if launcher else []), Path(sys.prefix)]:
        paths = [prefix / folder / file for folder in ("lib", "lib64") for file in files]
        yield from (str(path) for path in paths if path.exists())
    yield from files
