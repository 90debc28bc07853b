"""A PE's CUDA stream, and how it becomes the current one of torch and CuPy."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any

from tilewire import _core


class Stream(int):
    """The handle of a PE's CUDA stream, under the names that other libraries look for too."""

    @property
    def cuda_stream(self) -> int:
        return int(self)

    ptr = cuda_stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


class CurrentStream(contextlib.ExitStack):
    """Points the calling thread's libraries at a PE's GPU and stream, until it is closed."""

    def __init__(self, gpu: int, stream: Stream) -> None:
        super().__init__()
        self._gpu, self._stream = gpu, stream
        self._unpointed = {"torch": self._point_torch, "cupy": self._point_cupy}
        if not _core.uses_system_driver():
            self._unpointed.clear()

    def point_imported(self, is_late: bool) -> None:
        """Takes in the libraries that have been imported since the last call.

        If that `is_late`, the PE may have worked with them: the stream follows what it has put on
        their default stream, and does not replace another that it has chosen.
        """
        for name in self._unpointed:
            if sys.modules.get(name) is not None:
                # This waits if another PE is still importing it.
                self._unpointed.pop(name)(importlib.import_module(name), is_late)
                return self.point_imported(is_late)
        return None

    def _point_torch(self, torch: Any, is_late: bool) -> None:
        if not torch.cuda.is_available() or (is_late and torch.cuda.current_stream().cuda_stream):
            return
        self.enter_context(torch.cuda.device(self._gpu))
        stream = torch.cuda.ExternalStream(int(self._stream), self._gpu)
        if is_late:
            stream.wait_stream(torch.cuda.current_stream())
        self.enter_context(torch.cuda.stream(stream))

    def _point_cupy(self, cupy: Any, is_late: bool) -> None:
        if is_late and cupy.cuda.get_current_stream().ptr:
            return
        self.enter_context(cupy.cuda.Device(self._gpu))
        wrap = getattr(cupy.cuda.Stream, "from_external", None)
        stream = (wrap or cupy.cuda.ExternalStream)(self._stream)
        if is_late:
            stream.wait_event(cupy.cuda.get_current_stream().record())
        self.enter_context(stream)
