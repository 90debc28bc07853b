"""Asynchronous calls on CUDA tensors, with NCCL's rules for streams."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewire._distributed._untraced import untraced
from tilewire.comm import World


@untraced
class CudaWork(dist.Work):
    """All that is on `stream` so far."""

    def __init__(self, stream: Any, results: list[Tensor]) -> None:
        super().__init__()
        self._stream, self._results, self._event = stream, results, stream.record_event()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Makes the current stream wait, and not the host."""
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Any:
        future = torch.futures.Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._results)
        return future


def _as_stored(tensor: Tensor) -> Tensor:
    """A view that is not lazily conjugated or negated, which most methods resolve with a kernel."""
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return torch._neg_view(tensor) if tensor.is_neg() else tensor


class CudaStreams:
    def __init__(self) -> None:
        self._streams: dict[Hashable, Any] = {}

    def submit(
        self,
        job: Callable[[], object],
        results: list[Tensor],
        inputs: list[Tensor],
        lane: Hashable = None,
    ) -> CudaWork:
        """Runs `job` on the stream of `lane`, after what is on the current stream."""
        tensors = *results, *inputs
        if (stream := self._streams.get(lane)) is None:
            # At a high priority, so that its peers do not wait for this rank's GEMMs.
            stream = self._streams[lane] = torch.cuda.Stream(tensors[0].device, priority=-1)
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            job()
        for tensor in tensors:
            _as_stored(tensor).record_stream(stream)
        return CudaWork(stream, results)

    def synchronize(self, world: World) -> None:
        """Waits for the current stream and the collectives, but for no `isend` or `irecv`."""
        current = torch.cuda.current_stream(world._gpu)
        current.wait_stream(self._streams.get(None, current))
        current.synchronize()
        world._shared.raise_failure(world.my_pe)
