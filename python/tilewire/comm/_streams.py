"""A PE's CUDA stream, and how it becomes the current one of torch and CuPy."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any


class Stream(int):
    """The handle of a PE's CUDA stream, under the names that other libraries look for too."""

    @property
    def cuda_stream(self) -> int:
        return int(self)

    ptr = cuda_stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


def point_library(name: str, gpu: int, stream: Stream, is_late: bool) -> contextlib.ExitStack:
    """Points the calling thread's torch or CuPy at a GPU and stream, until the result is closed.

    If that `is_late`, the PE may have worked with the library: the stream follows what it has put
    on the default one, and does not replace another that it has chosen.
    """
    library = importlib.import_module(name)  # This waits if another PE is still importing it.
    with contextlib.ExitStack() as scopes:
        for scope in LIBRARIES[name](library, gpu, stream, is_late):
            scopes.enter_context(scope)
        return scopes.pop_all()


def _scopes_of_torch(torch: Any, gpu: int, stream: Stream, is_late: bool) -> Iterator[Any]:
    if not torch.cuda.is_available() or (is_late and torch.cuda.current_stream().cuda_stream):
        return
    yield torch.cuda.device(gpu)
    theirs = torch.cuda.ExternalStream(int(stream), gpu)
    if is_late:
        theirs.wait_stream(torch.cuda.current_stream())
    yield torch.cuda.stream(theirs)


def _scopes_of_cupy(cupy: Any, gpu: int, stream: Stream, is_late: bool) -> Iterator[Any]:
    if is_late and cupy.cuda.get_current_stream().ptr:
        return
    yield cupy.cuda.Device(gpu)
    wrap = getattr(cupy.cuda.Stream, "from_external", None)
    theirs = (wrap or cupy.cuda.ExternalStream)(stream)
    if is_late:
        theirs.wait_event(cupy.cuda.get_current_stream().record())
    yield theirs


LIBRARIES = {"torch": _scopes_of_torch, "cupy": _scopes_of_cupy}
