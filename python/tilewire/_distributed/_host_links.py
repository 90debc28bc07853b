"""`isend` and `irecv` of CPU tensors.

A PE serves one call at a time, and a transfer may wait while the group's collectives go on. So each
pair of ranks that talks gets a world and a thread for each direction.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewire import ops
from tilewire._distributed._collectives import bytes_of, filling
from tilewire._distributed._host_queue import HostQueue, HostWork
from tilewire._distributed._members import Members
from tilewire.comm import CommError
from tilewire.comm._init import ProcessWorld

SENDER, RECEIVER = 0, 1


class Link:
    """One end of a direction. A message is its tag and size, and then its bytes."""

    def __init__(self, pair: Members, check_group: Callable[[], None]) -> None:
        self.queue = HostQueue()
        self.world: ProcessWorld | None = None  # from the first message on
        self._pair, self._check_group = pair, check_group
        self._lock = threading.Lock()  # guards the two below, which are by tag
        self._posted: dict[int, list[tuple[Tensor, HostWork]]] = collections.defaultdict(list)
        self._unexpected: dict[int, list[Tensor]] = collections.defaultdict(list)

    def send(self, tensor: Tensor, tag: int) -> HostWork:
        def job() -> None:
            with self._connected() as world:
                ops.send(torch.tensor([tag, tensor.nbytes]), RECEIVER, team=world)
                ops.send(bytes_of(tensor), RECEIVER, team=world)

        return self.queue.submit(job, [tensor])

    def recv(self, tensor: Tensor, tag: int) -> HostWork:
        work = HostWork([tensor])
        with self._lock:
            if (message := _take(self._unexpected, tag)) is None:
                self._posted[tag].append((tensor, work))
        if message is None:
            self.queue.put(self._serve_one)
        else:
            work.complete(functools.partial(self._deliver, message, tensor))
        return work

    def worlds(self) -> list[ProcessWorld]:
        return [] if self.world is None else [self.world]

    def _serve_one(self) -> None:
        """Takes messages until one ends a posted receive."""
        try:
            while True:
                with self._connected() as world:
                    tag, size = ops.recv(
                        torch.empty(2, dtype=torch.int64), SENDER, team=world
                    ).tolist()
                    message = ops.recv(torch.empty(size, dtype=torch.uint8), SENDER, team=world)
                with self._lock:
                    if (posted := _take(self._posted, tag)) is not None:
                        break
                    self._unexpected[tag].append(message)
        except Exception as error:
            with self._lock:
                _, work = _take(self._posted, next(iter(self._posted)))
            work.end(error)
        else:
            posted[1].complete(functools.partial(self._deliver, message, posted[0]))

    def _deliver(self, message: Tensor, tensor: Tensor) -> None:
        if len(message) != tensor.nbytes:
            raise dist.DistBackendError(
                f"tilewire: rank {self._pair.ranks[SENDER]} sent {len(message)} bytes, but the "
                f"tensor of recv has {tensor.nbytes}"
            )
        with filling(tensor) as target:
            target.copy_(message)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[ProcessWorld]:
        if self.world is None:
            self._pair.meet(self._check_group)
            self.world = self._pair.open_world("cpu")
        try:
            yield self.world
        except CommError as error:
            raise self._pair.explain(error, self.world) from error


def _take(by_tag: dict[int, list[Any]], tag: int) -> Any:
    """The oldest of that tag, or None."""
    if tag not in by_tag:
        return None
    return by_tag[tag].pop(0) if len(by_tag[tag]) > 1 else by_tag.pop(tag)[0]
