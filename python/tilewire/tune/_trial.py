"""One configuration of a kernel, and the timing of its launches."""

from __future__ import annotations

import functools
import os
import platform
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tilewire import _core
from tilewire._interop import leaves_of, stream_handle
from tilewire._kernel import kernel as Kernel
from tilewire.comm import Team


@functools.cache
def _cpu_name() -> str:
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line for line in lines if "model name" in line), platform.machine())
    except OSError:
        return platform.machine()


class _HostTimer:
    def start(self) -> None:
        self._start = time.perf_counter()

    def stop(self) -> float:
        return (time.perf_counter() - self._start) * 1e6


class Timers:
    """The timers of one search, made when a trial first shows where it runs."""

    def __init__(self, stream: Any, flush_l2: bool) -> None:
        self.stream, self.flush_l2 = stream, bool(flush_l2)
        self._by_gpu: dict[int | None, _core.GpuTimer | _HostTimer] = {None: _HostTimer()}

    def on(self, gpu: int | None) -> _core.GpuTimer | _HostTimer:
        if gpu is not None and gpu not in self._by_gpu:
            self._by_gpu[gpu] = _core.GpuTimer(gpu, stream_handle(self.stream), self.flush_l2)
        return self._by_gpu[gpu]


class Trial:
    """Making one compiles the kernel, so that no launch's time holds a compile."""

    def __init__(
        self,
        kernel: Kernel,
        grid: tuple[int, ...],
        make_args: Callable[[], tuple[object, ...]],
        timers: Timers,
    ) -> None:
        self._kernel, self._grid, self._make_args, self._timers = kernel, grid, make_args, timers
        args = make_args()
        # A function shows in the kernel's code, and its `repr` differs from run to run.
        leaves = [leaf for leaf in leaves_of(args) if not isinstance(leaf, FunctionType)]
        if arrays := [leaf for leaf in leaves if isinstance(leaf, _core.Array)]:
            self._gpu = arrays[0]._gpu
        else:
            self._gpu = None if timers.stream is None else _core.current_gpu()
        _core.prepare(kernel, args, self._gpu)
        self._code = kernel._build_ir(kernel._describe(args), n_pes=_core.world_size())
        self._teams = [leaf for leaf in leaves if isinstance(leaf, Team)]
        self._args: tuple[object, ...] = ()
        self._sizes = [(x.shape, x.strides) if isinstance(x, _core.Array) else x for x in leaves]

    def refresh(self) -> None:
        """Makes the arguments of the next launch."""
        self._args = self._make_args()

    def launch(self) -> float:
        """Runs the kernel, and returns its microseconds."""
        args, self._args, timer = self._args, (), self._timers.on(self._gpu)
        timer.start()
        _core.launch(self._timers.stream, self._grid, self._kernel, args)
        return timer.stop()

    def teams(self, world: Team) -> set[Team]:
        """Those whose members must all make this trial's launches."""
        return {world if at is None else self._teams[at] for at in self._code.joined_teams()}

    def identity(self) -> str:
        """All that the time depends on, but for the arrays' contents."""
        kernel, code = self._kernel, self._code
        if self._gpu is None:
            machine: object = _cpu_name(), len(os.sched_getaffinity(0))
        else:
            gpu = _core.gpu_properties(self._gpu)
            machine = gpu.name, _core.nvrtc_version()[:2], self._timers.flush_l2
        options = sorted(item for item in os.environ.items() if item[0].startswith("TILEWIRE_"))
        return repr(
            (_core.version, machine, options, str(code), kernel._hints, self._grid, self._sizes)
        )
