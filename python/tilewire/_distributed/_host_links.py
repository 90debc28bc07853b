"""Carries the CPU tensors that one rank sends to another.

A PE serves one call at a time, and a transfer may wait while the group's collectives go on. So each
pair of ranks that talks gets a world and a thread for each direction.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import tilewire as ct
from tilewire import ops
from tilewire._distributed._collectives import bytes_of
from tilewire._distributed._host_queue import HostQueue
from tilewire._distributed._members import Members
from tilewire.comm import CommError
from tilewire.comm._init import ProcessWorld

SENDER, RECEIVER = 0, 1


@ct.kernel
def announce_kernel(announced: ct.Array, team: Any) -> None:
    ct.atomic_add(ct.comm.peer(announced, RECEIVER, team=team), (0,), 1)


class Link:
    """One end of a direction. A message is its tag and size, and then its bytes.

    Only the jobs of `queue` may call the methods that move or look for messages.
    """

    def __init__(self, pair: Members, check_group: Callable[[], None]) -> None:
        self.queue = HostQueue()
        self._world: ProcessWorld | None = None  # from the first message on
        self._pair, self._check_group = pair, check_group
        self._announced: Any = None  # how many messages the sender has begun, at the receiver
        self._taken = 0

    def send(self, tensor: Tensor, tag: int) -> None:
        data = bytes_of(tensor)
        with self._connected() as world:
            ct.launch(0, (1,), announce_kernel, (self._announced, world))
            ops.send(torch.tensor([tag, len(data)]), RECEIVER, team=world)
            ops.send(data, RECEIVER, team=world)

    def recv(self) -> tuple[int, Tensor]:
        """The next message's tag and bytes."""
        with self._connected() as world:
            tag, size = ops.recv(torch.empty(2, dtype=torch.int64), SENDER, team=world).tolist()
            data = ops.recv(torch.empty(size, dtype=torch.uint8), SENDER, team=world)
        self._taken += 1
        return tag, data

    def has_message(self) -> bool:
        """Whether one is under way. Nothing can call off a `recv` that waits for one in vain."""
        if self._world is None:
            return self._pair.is_awaited()
        with self._connected():
            return bool(self._announced.numpy()[0] > self._taken)

    def worlds(self) -> list[ProcessWorld]:
        return [] if self._world is None else [self._world]

    @contextlib.contextmanager
    def _connected(self) -> Iterator[ProcessWorld]:
        if self._world is None:
            self._pair.meet(self._check_group)
        world = self._world = self._world or self._pair.open_world("cpu")
        try:
            if self._announced is None:
                self._announced = world.zeros(1, ct.int64)
            yield world
        except CommError as error:
            raise self._pair.explain(error, world) from error
