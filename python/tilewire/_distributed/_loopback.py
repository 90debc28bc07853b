"""A rank's `isend` and `irecv` of CUDA tensors to itself, as in a ring of one rank.

As with NCCL they match in order, and both must be posted before either is waited for.
"""

from __future__ import annotations

import collections
import datetime
import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tilewire._distributed import _transfers as transfers
from tilewire._distributed._untraced import untraced

Submit = Callable[[Callable[[], object], list[Tensor], list[Tensor]], Any]


@untraced
class _End(dist.Work):
    """Stands for the copy, which begins when the other end is posted."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor
        self.copy: Any = None

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return bool(self._matched().wait(timeout))

    def is_completed(self) -> bool:
        return self.copy is not None and bool(self.copy.is_completed())

    def get_future(self) -> Any:
        return self._matched().get_future()

    def _matched(self) -> Any:
        if self.copy is None:
            raise dist.DistBackendError(
                "tilewire: a rank that sends a CUDA tensor to itself must post both the isend and "
                "the irecv before it waits for either"
            )
        return self.copy


class Loopback:
    def __init__(self, submit: Submit) -> None:
        self._submit = submit
        self._sends: collections.deque[_End] = collections.deque()
        self._receives: collections.deque[_End] = collections.deque()

    def post(self, tensor: Tensor, sends: bool) -> Any:
        (self._sends if sends else self._receives).append(end := _End(tensor))
        if self._sends and self._receives:
            self._match(self._sends.popleft(), self._receives.popleft())
        else:  # The copy must follow this end's stream too, which may not be the other's.
            self._submit(lambda: None, [], [tensor])
        return end

    def _match(self, send: _End, receive: _End) -> None:
        source, target = send.tensor, receive.tensor
        if source.nbytes != target.nbytes:
            raise dist.DistBackendError(
                f"tilewire: this rank sent itself {source.nbytes} bytes, but the tensor of recv "
                f"has {target.nbytes}"
            )
        job = functools.partial(transfers.copy, source, target)
        send.copy = receive.copy = self._submit(job, [target], [source])
