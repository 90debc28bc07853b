"""What torchrun, mpirun and srun tell a process of its place in their job."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import struct


@dataclasses.dataclass(frozen=True)
class Place:
    launcher: str
    pe: int
    n_pes: int
    name: str | None
    """Of the job, if the launcher gives one and says that all of the job is on this machine."""


@dataclasses.dataclass(frozen=True)
class _Launcher:
    """Each field but the name holds names of environment variables."""

    name: str
    rank: str
    size: str
    marks: tuple[str, ...]  # without which the two above may be another launcher's
    local_size: str | None
    identity: tuple[str, ...]


TORCHRUN, OPEN_MPI, MPICH, SLURM = "torchrun", "openmpi", "mpich", "slurm"

# Launchers nest, as in `srun torchrun`. The innermost comes first.
_LAUNCHERS = (
    _Launcher(
        TORCHRUN,
        "RANK",
        "WORLD_SIZE",
        ("MASTER_ADDR", "MASTER_PORT"),
        "LOCAL_WORLD_SIZE",
        ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ),
    _Launcher(
        OPEN_MPI,
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        (),
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE", "PMIX_SERVER_URI2"),
    ),
    _Launcher(MPICH, "PMI_RANK", "PMI_SIZE", ("MPI_LOCALNRANKS",), "MPI_LOCALNRANKS", ()),
    _Launcher(
        SLURM, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", (), None, ("SLURM_JOB_ID", "SLURM_STEP_ID")
    ),
)


def find_place() -> Place | None:
    """None if no launcher started this process."""
    chosen = os.environ.get("TILEWIRE_LAUNCHER")
    names = [launcher.name for launcher in _LAUNCHERS]
    if chosen and chosen not in [*names, "none"]:
        raise ValueError(f"TILEWIRE_LAUNCHER is {chosen!r}; it must be none, {', '.join(names)}")
    for launcher in _LAUNCHERS:
        needed = [launcher.rank, launcher.size, *launcher.marks]
        missing = [variable for variable in needed if not os.environ.get(variable)]
        if chosen == launcher.name and missing:
            raise ValueError(f"TILEWIRE_LAUNCHER is {chosen!r}, but {missing[0]} is not set")
        if chosen in (None, "", launcher.name) and not missing:
            place = _read_place(launcher)
            # That is also how Slurm gives a user a shell, or a program a whole machine.
            return None if launcher.name == SLURM and place.n_pes == 1 else place
    return None


def _read_place(launcher: _Launcher) -> Place:
    pe, n_pes = _number(launcher.rank), _number(launcher.size)
    if pe >= n_pes:
        raise ValueError(f"{launcher.rank} is {pe}, but {launcher.size} is only {n_pes}")
    if launcher.local_size is None:
        on_one_machine = os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    else:
        on_one_machine = os.environ.get(launcher.local_size) == str(n_pes)
    identity = [os.environ[variable] for variable in launcher.identity if variable in os.environ]
    if launcher.name == MPICH:
        identity = _hydra_proxy()
    name = " ".join([launcher.name, *identity]) if on_one_machine and identity else None
    return Place(launcher.name, pe, n_pes, name)


def _number(variable: str) -> int:
    text = os.environ[variable]
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{variable} is {text!r}, but a launcher would have made it a number")
    return int(text)


def _hydra_proxy() -> list[str]:
    """MPICH names no job, but each has one process a machine at the other end of this socket."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as link:
            credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if process := struct.unpack("3i", credentials)[0]:
            return [str(process)]
    return []
