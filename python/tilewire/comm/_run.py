"""`comm.run`: runs a program on each PE of this process, and reports how it ended."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NoReturn, SupportsIndex, TypeVar

from tilewire import _core
from tilewire._errors import CommError, PeerFailedError
from tilewire.comm import _launchers
from tilewire.comm._joining import join
from tilewire.comm._options import MAX_PES, read_options
from tilewire.comm._world import World, is_clean_exit, summarise

_T = TypeVar("_T")

_POLL_SECONDS = 0.05
# How long a PE has to notice that its world failed, before its Python code is interrupted.
_GRACE_SECONDS = 2.0


def run(
    main: Callable[..., _T],
    n_pes: int | None = None,
    device: str | None = None,
    args: Sequence[object] = (),
    timeout: float = 60.0,
    check: bool = False,
    seed: int | None = None,
) -> list[_T]:
    """Calls `main(world, *args)` once for each PE, each on a thread, and returns their results.

    `device` is "cpu", "cuda", or None for the GPU if there is one. On GPUs each PE gets its own if
    there are enough, and otherwise an equal share of one. `n_pes` defaults to the number of GPUs,
    and to no fewer than 2. `timeout` bounds each wait, in seconds. The first PE to raise stops
    them all, and its exception is raised here. `sys.exit(0)` ends only its own PE, and is raised
    here once all have ended well.

    `check` runs the PEs on the CPU under the checker, which raises `RaceError`. On the CPU a `seed`
    shuffles blocks and PEs and holds puts back, in the same way each time; on a GPU it delays them.

    Under torchrun, mpirun or srun this process is one PE instead, and the list has one result. It
    returns once every PE has, and raises `PeerFailedError` if another process raised.
    """
    options = read_options(device, timeout, check, seed)
    if _core.world_size():
        raise CommError("comm.run cannot be called by a PE")

    if (place := _launchers.find_place()) is not None:
        if n_pes not in (None, place.n_pes) and place.pe == 0:
            warnings.warn(
                f"n_pes={n_pes} is ignored: {place.launcher} started {place.n_pes} PEs",
                stacklevel=2,
            )
        with join(place, None, options) as (shared, pe):
            return _ProcessRun(shared, [pe], main, tuple(args)).results()

    if n_pes is None:
        n_pes = max(options.gpus, 2)
    if not isinstance(n_pes, SupportsIndex):
        raise TypeError(f"n_pes must be an integer, not {n_pes!r}")
    if not 1 <= n_pes <= MAX_PES:
        raise ValueError(f"n_pes must be from 1 to {MAX_PES}, not {n_pes}")
    shared = _core.make_world(options.gpus > 0, n_pes, options.timeout, options.check, options.seed)
    return _Run(shared, range(n_pes), main, tuple(args)).results()


def _end_child(error: BaseException | None) -> NoReturn:
    """A child that a PE has forked has no main thread, so it ends here as a program would."""
    status = 0 if error is None else error.code if isinstance(error, SystemExit) else 1
    try:
        if error is not None and not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
        elif isinstance(status, str):
            print(status, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status if isinstance(status, int) else status is not None)


class _Stopped(BaseException):
    """Interrupts a PE that stays in Python after its world has failed."""


class _Run(Generic[_T]):
    def __init__(
        self,
        shared: _core.World,
        pes: Sequence[int],
        main: Callable[..., _T],
        args: tuple[Any, ...],
    ) -> None:
        self._shared = shared
        self._pes = pes
        self._main = main
        self._args = args
        self._returned: dict[int, _T] = {}
        self._raised: dict[int, BaseException] = {}  # in the order of raising
        self._has_exited = False
        self._cancelled = False
        self._lock = threading.Lock()
        self._in_main: set[int] = set()  # identifiers of threads
        self._starts = threading.Semaphore(0)
        # Events, because an interrupted `Thread.join` may mark a running thread as ended.
        self._started: list[tuple[threading.Thread, threading.Event]] = []

    def results(self) -> list[_T]:
        try:
            for pe in self._pes:
                threading.Thread(
                    target=self._run_pe, args=(pe,), name=f"PE {pe}", daemon=True
                ).start()
            for _ in self._pes:
                self._starts.acquire()
            self._wait()
        except BaseException as error:
            self._cancel(error)
            raise
        self._shared.close()
        try:
            self._raise_first_failure()
        finally:
            self._raised.clear()  # A traceback holds this object, and the PEs' arrays.
        if self._has_exited:
            raise SystemExit(0)
        return [self._returned[pe] for pe in self._pes]

    def _cancel(self, cause: BaseException) -> None:
        with self._lock:
            self._cancelled = True
        self._stop_all(-1, f"comm.run was stopped by {type(cause).__name__}")
        self._wait()  # A second Ctrl-C leaves the PEs behind, and their world open.
        self._shared.close()
        self._raised.clear()

    def _stop_all(self, culprit: int, reason: str) -> None:
        self._shared.fail(culprit, reason)

    def _run_pe(self, pe: int) -> None:
        done = threading.Event()
        with self._lock:
            # The start of this thread may have been cut short, so it is awaited only from here on.
            if self._cancelled:
                return
            self._started.append((threading.current_thread(), done))
        self._starts.release()
        try:
            world = World(self._shared, self._shared.enter(pe), isinstance(self, _ProcessRun))
            with world._as_current(), self._interruptible():
                self._returned[pe] = self._call_main(world)
        except _Stopped:
            pass
        except BaseException as error:
            if is_clean_exit(error):
                self._has_exited = True
            else:
                self._raised[pe] = error
                self._stop_all(pe, summarise(error))
        finally:
            self._shared.leave(pe)
            done.set()

    def _call_main(self, world: World) -> _T:
        process = os.getpid()
        try:
            return self._main(world, *self._args)
        finally:
            if os.getpid() != process:
                _end_child(sys.exc_info()[1])

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        self._in_main.add(threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                self._in_main.discard(threading.get_ident())

    def _wait(self) -> None:
        stopping_since = None
        for thread, done in self._started:
            while not done.wait(_POLL_SECONDS):
                # A failed world alone is not enough: a PE may catch that error and carry on.
                if self._raised or self._cancelled:
                    stopping_since = stopping_since or time.monotonic()
                    if time.monotonic() - stopping_since > _GRACE_SECONDS:
                        self._interrupt()
            thread.join()

    def _interrupt(self) -> None:
        with self._lock:
            while self._in_main:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self._in_main.pop()), ctypes.py_object(_Stopped)
                )

    def _raise_first_failure(self) -> None:
        culprit = self._shared.failed_pe
        if culprit is None:
            return
        if self._shared.has_unreported_failure:
            self._shared.raise_failure(culprit)
        if culprit in self._raised:
            raise self._raised[culprit]
        # That PE has caught its error. What the others raised still counts.
        for error in self._raised.values():
            if not isinstance(error, PeerFailedError):
                raise error
        if self._raised:
            self._shared.raise_failure(culprit)


class _ProcessRun(_Run[_T]):
    """The one PE of this process, which sees no exception of the others but only its summary."""

    def _stop_all(self, culprit: int, reason: str) -> None:
        super()._stop_all(culprit, reason)
        _core.abandon(self._shared)

    def _raise_first_failure(self) -> None:
        (pe,) = self._pes
        if pe in self._raised:
            raise self._raised[pe]
        if _core.is_abandoned(self._shared) or self._shared.has_unreported_failure:
            self._shared.raise_failure(pe)
