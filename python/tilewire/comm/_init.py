"""`comm.init`: the world of a program that is already one process for each PE."""

from __future__ import annotations

import atexit
import contextlib
import secrets
import sys

from tilewire import _core
from tilewire._errors import CommError
from tilewire.comm import _launchers
from tilewire.comm._joining import join, place_in, uncaught_exception
from tilewire.comm._options import Options, read_options
from tilewire.comm._world import World, current, is_clean_exit, summarise


def init(
    device: str | None = None,
    group: object = None,
    timeout: float = 60.0,
    check: bool = False,
    seed: int | None = None,
) -> ProcessWorld:
    """Collective: makes this process a PE, until it exits or the world is closed.

    The world becomes that of the calling thread, unless the thread has one already.

    The PEs are the processes of `group`, a torch process group or an mpi4py communicator; or else
    those that torchrun, mpirun or srun started; or else this one alone. The other arguments are as
    in `comm.run`. `check`, and a `seed` on the CPU, are refused: they need all PEs in one process.
    """
    options = read_options(device, timeout, check, seed)
    own = current()
    if own is not None and not own._is_process:
        raise CommError("comm.init cannot be called by a PE that is one thread of comm.run")
    place = place_in(group) if group is not None else _launchers.find_place()
    place = place or _launchers.Place("none", 0, 1, secrets.token_hex())
    world = open_world(place, group, options, for_this_thread=own is None)
    atexit.register(world._close_at_exit)
    return world


def open_world(
    place: _launchers.Place, group: object, options: Options, for_this_thread: bool = False
) -> ProcessWorld:
    """Collective. The caller must close the result before the process exits."""
    with contextlib.ExitStack() as scopes:
        shared, pe = scopes.enter_context(join(place, group, options, until_exit=True))
        scopes.callback(shared.close)
        scopes.callback(shared.leave, pe)
        try:
            enter = shared.enter if for_this_thread else shared.enter_detached
            world = ProcessWorld(shared, enter(pe), for_this_thread)
            if for_this_thread:
                _finish_earlier_work(world)
                scopes.enter_context(world._as_current())
        except BaseException as error:
            _abandon(shared, pe, error)
            raise
        world._scopes = scopes.pop_all()
    return world


def _finish_earlier_work(world: World) -> None:
    """The PE's stream is about to become torch's, and follows no other."""
    torch = sys.modules.get("torch")
    if world.stream is not None and torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize(world._gpu)


def _abandon(shared: _core.World, pe: int, error: BaseException) -> None:
    shared.fail(pe, summarise(error))
    _core.abandon(shared)


class ProcessWorld(World):
    """What `comm.init` gives. It is a context manager, which closes it."""

    def __init__(self, shared: _core.World, everyone: _core.Team, has_thread: bool) -> None:
        super().__init__(shared, everyone, is_process=True)
        self._has_thread = has_thread
        self._scopes = contextlib.ExitStack()

    def close(self) -> None:
        """Collective: waits for every PE to close, and raises if one failed instead."""
        self.__exit__(None, None, None)

    def __enter__(self) -> ProcessWorld:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not self._shared.closed:
            if self._has_thread and current() is not self:
                raise CommError(
                    f"PE {self._pe}: a thread's own world must be closed by that thread"
                )
            self._leave(None if is_clean_exit(error) else error)

    def _close_at_exit(self) -> None:
        if not self._shared.closed:  # as it is to the child of a fork
            self._leave(uncaught_exception())

    def _leave(self, error: BaseException | None) -> None:
        atexit.unregister(self._close_at_exit)
        if error is not None:
            _abandon(self._shared, self._pe, error)
        self._scopes.close()
        has_failed = _core.is_abandoned(self._shared) or self._shared.has_unreported_failure
        if has_failed and error is None:
            self._shared.raise_failure(self._pe)
