"""Makes this process one PE of a world whose other PEs are processes too."""

from __future__ import annotations

import atexit
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from tilewire import _core
from tilewire._errors import TileUnsupportedFeatureError
from tilewire._interop import is_instance
from tilewire.comm import _launchers, _mpi_library, _store
from tilewire.comm._launchers import Place
from tilewire.comm._options import MAX_PES, Options


def place_in(group: Any) -> Place:
    """`group` is a torch process group or an mpi4py communicator."""
    if _is_communicator(group):
        if not group or group.Is_inter():
            raise ValueError("group must be an intracommunicator that holds this process")
        return Place("mpi4py", group.Get_rank(), group.Get_size(), None)
    if not is_instance(group, "torch.distributed", "ProcessGroup"):
        raise TypeError(
            "group must be an mpi4py communicator or a torch process group that holds this "
            f"process, not {group!r}"
        )
    return Place("torch.distributed", group.rank(), group.size(), None)


def _is_communicator(group: object) -> bool:
    return is_instance(group, "mpi4py.MPI", "Comm")


@contextlib.contextmanager
def join(
    place: Place, group: Any, options: Options, until_exit: bool = False
) -> Iterator[tuple[_core.World, int]]:
    """Collective: gives the world and this process's PE, which has yet to enter it.

    `group` is as for `place_in`, or a store of torch's that only these processes use, or None.
    """
    if place.n_pes > MAX_PES:
        raise TileUnsupportedFeatureError(
            f"A world has at most {MAX_PES} PEs, but this job has {place.n_pes} processes; pass "
            "smaller groups to comm.init"
        )
    on_gpu = options.gpus > 0
    options.require_supported_between_processes()
    job = _core.Job()
    job.pe, job.n_pes = place.pe, place.n_pes
    job.signature = f"Tilewire {_core.version} on {'cuda' if on_gpu else 'cpu'} for {job.n_pes} PEs"
    job.timeout_seconds = options.timeout
    job.lasts_until_exit = until_exit
    with contextlib.ExitStack() as scopes:
        _launchers.occupy_place()
        network = None
        if place.name is not None:
            job.name = _core.name_next_world(place.name)
        elif group is not None and not _is_communicator(group):
            network = scopes.enter_context(_store.network_over(_store.of_group(group), job))
        elif place.launcher == _launchers.TORCHRUN:
            store = _store.of_launcher(job.pe, options.timeout)
            network = scopes.enter_context(_store.network_over(store, job))
        else:
            _, library = _mpi_library.find(place.launcher)
            handle = None if group is None else sys.modules["mpi4py.MPI"]._handleof(group)
            network = _core.make_mpi_network(job, library, handle)
        yield _core.join_world(job, network, on_gpu, options.seed), job.pe


def uncaught_exception() -> BaseException | None:
    """For an exit handler: the exception that is ending the program, if one is."""
    is_interactive = hasattr(sys, "ps1")
    error: BaseException | None = getattr(sys, "last_value", None)
    # A test runner also leaves its last failure there, but not with the program's own frame first.
    traceback = error.__traceback__ if error is not None else None
    reached_the_top = traceback is not None and traceback.tb_frame.f_back is None
    return error if reached_the_top and not is_interactive else None


@atexit.register
def _finalize_mpi() -> None:
    # That would wait for the other processes, which may be waiting for this one.
    if uncaught_exception() is None:
        _core.finalize_mpi()
