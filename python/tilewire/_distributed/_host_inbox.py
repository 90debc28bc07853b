"""Matches the messages that reach a rank with its receives of CPU tensors, by sender and tag."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor

from tilewire._distributed._collectives import filling
from tilewire._distributed._host_queue import HostWork
from tilewire._distributed._untraced import untraced

_T = TypeVar("_T")


class Message(NamedTuple):
    sender: int
    tag: int
    data: Tensor  # bytes


@untraced
class Receive(HostWork):
    """Without a `sender` it takes any rank's message."""

    def __init__(self, tensor: Tensor, sender: int | None, tag: int) -> None:
        super().__init__([tensor])
        self.tensor, self.sender, self.tag = tensor, sender, tag

    def takes(self, message: Message) -> bool:
        return self.tag == message.tag and self.sender in (None, message.sender)

    def _source_rank(self) -> int | None:
        self.wait()
        return self.sender

    source_rank = _source_rank


class Inbox:
    """Of those that match, the oldest message and the oldest receive go first."""

    def __init__(self, ranks: list[int]) -> None:
        self._ranks = ranks
        self._lock = threading.Lock()  # guards the two below
        self._posted: list[Receive] = []
        self._unexpected: list[Message] = []

    def post(self, receive: Receive) -> None:
        with self._lock:
            if (message := _pop_first(self._unexpected, receive.takes)) is None:
                self._posted.append(receive)
                return
        receive.complete(functools.partial(self._fill, receive, message))

    def deliver(self, message: Message) -> None:
        with self._lock:
            if (receive := _pop_first(self._posted, lambda x: x.takes(message))) is None:
                self._unexpected.append(message)
                return
        receive.complete(functools.partial(self._fill, receive, message))

    def fail(self, receive: Receive, error: Exception) -> None:
        """Unless a message has reached it."""
        with self._lock:
            if receive not in self._posted:
                return
            self._posted.remove(receive)
        receive.end(error)

    def _fill(self, receive: Receive, message: Message) -> None:
        receive.sender = message.sender
        if len(message.data) != receive.tensor.nbytes:
            raise dist.DistBackendError(
                f"tilewire: rank {self._ranks[message.sender]} sent {len(message.data)} bytes, "
                f"but the tensor of recv has {receive.tensor.nbytes}"
            )
        with filling(receive.tensor) as target:
            target.copy_(message.data)


def _pop_first(items: list[_T], matches: Callable[[_T], bool]) -> _T | None:
    place = next((i for i, x in enumerate(items) if matches(x)), None)
    return None if place is None else items.pop(place)
