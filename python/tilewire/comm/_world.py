"""One PE's handle on its world."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from tilewire import _core, _kernel
from tilewire._dtypes import uint8
from tilewire._errors import CommError
from tilewire.comm._link import Link, nvlink_for
from tilewire.comm._streams import LIBRARIES, Stream, point_library
from tilewire.comm._team import Team

# Not a subclass with a default: the torch.compile of PyTorch 2.11 would read the class's value.
_this_thread = threading.local()
# At most one: the first world of processes that a thread has made its own, while that lasts.
_of_process: list[World] = []
os.register_at_fork(after_in_child=lambda: vars(_this_thread).clear())
os.register_at_fork(after_in_child=_of_process.clear)


def current() -> World | None:
    """The world of the PE that the calling thread is, if it is one."""
    return getattr(_this_thread, "world", None)


def implied() -> World | None:
    """The world of an operation that names no team. Autograd's threads have none of their own."""
    return current() or (_of_process[0] if _of_process else None)


def is_clean_exit(error: BaseException | None) -> bool:
    """A PE that calls `sys.exit(0)` has ended as if it had returned."""
    return isinstance(error, SystemExit) and error.code in (None, 0)


def summarise(error: BaseException) -> str:
    """What the other PEs are told of an exception."""
    summary = f"{type(error).__name__}: {getattr(error, 'message', error)}"
    return summary.encode(errors="replace").decode()


class World(Team):
    """What `comm.run` gives each PE: the team of all PEs."""

    def __init__(self, shared: _core.World, everyone: _core.Team, is_process: bool) -> None:
        super().__init__(None, everyone)
        self._shared = shared
        self._pe = everyone.pe
        self._is_process = is_process  # or else one of this process's threads
        self._is_open = True
        self._gpu = shared.gpu(self._pe)
        self._stream = None if self._gpu is None else Stream(shared.stream(self._pe))
        self._unimported: tuple[str, ...] = ()  # libraries that have yet to be given the stream
        self._library_scopes = contextlib.ExitStack()
        self._counts_traffic = False
        self._link: Link | None = None
        self._link_clocks: _core.Array | None = None

    @property
    def world(self) -> World:
        return self

    @property
    def stream(self) -> Stream | None:
        """The stream to launch on; None on the CPU."""
        # A program may import torch inside its `main`, and work with it before it launches.
        for name in self._unimported:
            if name in sys.modules and current() is self:
                self._point_libraries(is_late=True)
        return self._stream

    @property
    def transport(self) -> str:
        """How this PE reaches its peers' memory, such as "peer access" or "VMM handles"."""
        return self._shared.transport(self._pe)

    def prepare(self, kernel: _kernel.kernel, args: tuple[object, ...]) -> int:
        """Compiles and loads a kernel, and returns how many of its blocks can be resident."""
        return _core.prepare(kernel, args, self._gpu, self._own())

    def synchronize(self) -> None:
        """Waits for all that this PE has launched, and raises what its kernels reported."""
        self._shared.synchronize(self._own_pe())

    @contextlib.contextmanager
    def count_traffic(self) -> Iterator[_core.Traffic]:
        """Counts the bytes that this PE's launches move to and from each other PE, on the CPU.

        The result has `sent`, `fetched` and `signalled`, each a list by PE.
        """
        if self._gpu is not None:
            raise CommError('Only PEs on the CPU count their traffic; use device="cpu"')
        if self._counts_traffic:
            raise CommError(f"PE {self._pe} is counting its traffic already")
        traffic = _core.Traffic(self.n_pes)
        _core.count_traffic(self._shared, self._own_pe(), traffic)
        self._counts_traffic = True
        try:
            yield traffic
        finally:
            self._counts_traffic = False
            _core.count_traffic(self._shared, self._pe, None)

    @contextlib.contextmanager
    def emulate_link(self, link: Link | None = None) -> Iterator[Link]:
        """Collective, for PEs that share a GPU: launches inside it communicate as over `link`.

        By default that is an H100's NVLink, scaled to the PE's share of the SMs.
        """
        pe = self._own_pe()
        if self._gpu is None or self.transport == "NVSHMEM" or not self._shared.is_on_one_gpu(pe):
            raise CommError("Only PEs that share one GPU, and map its memory, can emulate a link")
        if link is not None and not isinstance(link, Link):
            raise TypeError(f"emulate_link needs a ct.comm.Link or None, not {link!r}")
        if self._link_clocks is None:
            self._link_clocks = self.zeros(self._shared.link_clock_bytes, uint8)
        outer, inner = self._link, link or nvlink_for(self._shared.smallest_sm_count(pe))
        self._use_link(inner)
        try:
            yield inner
        finally:
            self._use_link(outer)

    def _use_link(self, link: Link | None) -> None:
        self._link = link
        if link is None:
            return self._shared.emulate_link(self._pe, None)
        latency_ns, ns_per_byte = round(link.latency * 1e9), 1e9 / link.bandwidth
        return self._shared.emulate_link(self._pe, self._link_clocks, latency_ns, ns_per_byte)

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        _this_thread.world = self
        if self._is_process and not _of_process:
            _of_process.append(self)
        try:
            with self._library_scopes:
                if self._gpu is not None and _core.uses_system_driver():
                    self._unimported = tuple(LIBRARIES)
                    self._point_libraries(is_late=False)
                yield
        finally:
            self._is_open = False
            if current() is self:
                _this_thread.world = None
            if self in _of_process:
                _of_process.clear()

    def _point_libraries(self, is_late: bool) -> None:
        assert self._gpu is not None and self._stream is not None
        imported = [name for name in self._unimported if sys.modules.get(name) is not None]
        self._unimported = tuple(name for name in self._unimported if name not in imported)
        for name in imported:
            scope = point_library(name, self._gpu, self._stream, is_late)
            self._library_scopes.enter_context(scope)

    def _own_pe(self) -> int:
        own = current()
        if own is self:
            return self._pe
        if own is not None and own._shared is self._shared:
            raise CommError(f"PE {own._pe} cannot use the world or a team of PE {self._pe}")
        if not self._is_open or self._shared.closed:
            raise CommError(
                f"PE {self._pe}: a world and its teams can only be used by their own PE's process, "
                "inside comm.run or after comm.init, until the world has ended"
            )
        return self._pe

    def __repr__(self) -> str:
        return f"World(my_pe={self.my_pe}, n_pes={self.n_pes}, device={self.device!r})"
