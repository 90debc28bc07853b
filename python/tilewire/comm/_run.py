"""`comm.run`: PEs as threads of this process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from tilewire import _core
from tilewire._errors import CommError, PeerFailedError, TileUnsupportedFeatureError
from tilewire.comm._world import World

_T = TypeVar("_T")

_MAX_PES = 64
_LONGEST_TIMEOUT = 1e9  # seconds; its nanoseconds fit 64 bits
_LAUNCHER_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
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
) -> list[_T]:
    """Calls `main(world, *args)` once for each PE, each on a thread, and returns their results.

    `device` is "cpu", "cuda", or None for the GPU if there is one. On GPUs each PE gets its own if
    there are enough, and otherwise an equal share of one. `n_pes` defaults to the number of GPUs,
    and to no fewer than 2. `timeout` bounds each wait, in seconds. The first PE to raise stops
    them all, and its exception is raised here.
    """
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f'device must be "cpu", "cuda" or None, not {device!r}')
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if check:
        raise TileUnsupportedFeatureError("check=True needs a race checker, which Tilewire lacks")
    if _core.current_world()[0]:
        raise CommError("comm.run cannot be called by a PE")

    gpus = 0 if device == "cpu" else _count_gpus(required=device == "cuda")
    if n_pes is None:
        _refuse_launchers()
        n_pes = max(gpus, 2)
    if not 1 <= n_pes <= _MAX_PES:
        raise ValueError(f"n_pes must be from 1 to {_MAX_PES}, not {n_pes}")
    shared = _core.make_world(gpus > 0, n_pes, min(timeout, _LONGEST_TIMEOUT))
    return _Run(shared, main, tuple(args)).results()


def _count_gpus(required: bool) -> int:
    # Streams share this many hardware queues, and a kernel that spins stalls its whole queue. The
    # driver reads the variable once, as it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    try:
        return _core.gpu_count()
    except RuntimeError:
        if required:
            raise
        return 0


def _refuse_launchers() -> None:
    for variable in _LAUNCHER_SIZES:
        if os.environ.get(variable, "1") not in ("", "1"):
            raise TileUnsupportedFeatureError(
                f"{variable} says that this is one of several processes, but a world cannot span "
                "processes; give n_pes to start PEs inside this one"
            )


@contextlib.contextmanager
def _as_current_stream(world: World) -> Iterator[None]:
    """Points torch and CuPy, where they are loaded, at the PE's GPU and stream."""
    with contextlib.ExitStack() as scopes:
        if world.stream is not None and _core.uses_system_driver():
            if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_available():
                scopes.enter_context(torch.cuda.device(world._gpu))
                stream = torch.cuda.ExternalStream(int(world.stream), world._gpu)
                scopes.enter_context(torch.cuda.stream(stream))
            if (cupy := sys.modules.get("cupy")) is not None:
                scopes.enter_context(cupy.cuda.Device(world._gpu))
                wrap = getattr(cupy.cuda.Stream, "from_external", None) or cupy.cuda.ExternalStream
                scopes.enter_context(wrap(world.stream))
        yield


class _Stopped(BaseException):
    """Interrupts a PE that stays in Python after its world has failed."""


class _Run(Generic[_T]):
    def __init__(self, shared: _core.World, main: Callable[..., _T], args: tuple[Any, ...]) -> None:
        self._shared = shared
        self._main = main
        self._args = args
        self._returned: dict[int, _T] = {}
        self._raised: dict[int, BaseException] = {}  # in the order of raising
        self._cancelled = False
        self._lock = threading.Lock()
        self._in_main: set[int] = set()  # identifiers of threads
        self._starts = threading.Semaphore(0)
        # Events, because an interrupted `Thread.join` may mark a running thread as ended.
        self._started: list[tuple[threading.Thread, threading.Event]] = []

    def results(self) -> list[_T]:
        try:
            for pe in range(self._shared.n_pes):
                threading.Thread(
                    target=self._run_pe, args=(pe,), name=f"PE {pe}", daemon=True
                ).start()
            for _ in range(self._shared.n_pes):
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
        return [self._returned[pe] for pe in range(self._shared.n_pes)]

    def _cancel(self, cause: BaseException) -> None:
        with self._lock:
            self._cancelled = True
        self._shared.fail(-1, f"comm.run was stopped by {type(cause).__name__}")
        self._wait()  # A second Ctrl-C leaves the PEs behind, and their world open.
        self._shared.close()
        self._raised.clear()

    def _run_pe(self, pe: int) -> None:
        done = threading.Event()
        with self._lock:
            # The start of this thread may have been cut short, so it is awaited only from here on.
            if self._cancelled:
                return
            self._started.append((threading.current_thread(), done))
        self._starts.release()
        try:
            world = World(self._shared, self._shared.enter(pe))
            with world._as_current(), _as_current_stream(world), self._interruptible():
                self._returned[pe] = self._main(world, *self._args)
        except _Stopped:
            pass
        except BaseException as error:
            self._raised[pe] = error
            summary = f"{type(error).__name__}: {getattr(error, 'message', error)}"
            self._shared.fail(pe, summary.encode(errors="replace").decode())
        finally:
            self._shared.leave(pe)
            done.set()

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
