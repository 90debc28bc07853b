"""`isend` and `irecv` of CPU tensors: which links a call needs, and on which thread it waits."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from tilewire._distributed._closing import close_after
from tilewire._distributed._collectives import bytes_of
from tilewire._distributed._host_inbox import Inbox, Message, Receive
from tilewire._distributed._host_links import Link
from tilewire._distributed._host_queue import HostQueue, HostWork
from tilewire._distributed._members import SECONDS_BETWEEN_LOOKS, Members


class HostTransfers:
    def __init__(self, members: Members, check_group: Callable[[], None]) -> None:
        self._members, self._check_group = members, check_group
        self._inbox = Inbox(members.ranks)
        self._links: dict[tuple[int, int], Link] = {}
        # The receives that no one link serves, with their deadlines.
        self._watched: dict[Receive, float] = {}
        self._watcher: HostQueue | None = None

    def send(self, tensor: Tensor, rank: int, tag: int) -> HostWork:
        if rank != self._members.rank:
            link = self._link(self._members.rank, rank)
            return link.queue.submit(functools.partial(link.send, tensor, tag), [tensor])
        work = HostWork([tensor])
        work.complete(lambda: self._inbox.deliver(Message(rank, tag, bytes_of(tensor).clone())))
        return work

    def recv(self, tensor: Tensor, rank: int | None, tag: int) -> HostWork:
        """Without `rank`, from any."""
        self._inbox.post(receive := Receive(tensor, rank, tag))
        if receive.is_completed():
            return receive
        me = self._members.rank
        if rank is not None and rank != me:
            job = functools.partial(self._take, receive, rank, lambda: True)
            self._link(rank, me).queue.put(job)
            return receive
        for other in self._others() if rank is None else ():
            self._link(other, me)
        self._watched[receive] = time.monotonic() + self._members.timeout.total_seconds()
        self._watcher = self._watcher or HostQueue()
        self._watcher.put(self._watch)
        return receive

    def close(self, error: BaseException | None) -> None:
        if self._watcher is not None:
            close_after(self._watcher, list, error)
        for link in self._links.values():
            close_after(link.queue, link.worlds, error)

    def _others(self) -> list[int]:
        return [rank for rank in range(len(self._members.ranks)) if rank != self._members.rank]

    def _link(self, sender: int, receiver: int) -> Link:
        if (sender, receiver) not in self._links:
            pair = self._members.pair(sender, receiver)
            self._links[sender, receiver] = Link(pair, self._check_group)
        return self._links[sender, receiver]

    def _take(self, receive: Receive, sender: int, goes_on: Callable[[], bool]) -> None:
        """On the link's thread: takes its messages until one ends `receive`."""
        link = self._links[sender, self._members.rank]
        try:
            while not receive.is_completed() and goes_on():
                self._inbox.deliver(Message(sender, *link.recv()))
        except Exception as error:
            self._inbox.fail(receive, error)

    def _watch(self) -> None:
        while watched := self._watched.copy():
            for receive, deadline in watched.items():
                if receive.is_completed():
                    self._watched.pop(receive, None)
                    continue
                try:
                    self._look_for(receive, deadline)
                except Exception as error:
                    self._inbox.fail(receive, error)
            next(iter(watched)).ends_within(SECONDS_BETWEEN_LOOKS)

    def _look_for(self, receive: Receive, deadline: float) -> None:
        """Has each link look for messages. One that is busy hands its own to the inbox anyway."""
        self._check_group()
        if time.monotonic() > deadline:
            raise dist.DistBackendError(
                f"tilewire: no message with tag {receive.tag} has come within "
                f"{self._members.timeout}"
            )
        for sender in self._others() if receive.sender is None else ():
            link = self._links[sender, self._members.rank]
            if link.queue.is_idle():
                link.queue.put(functools.partial(self._take, receive, sender, link.has_message))
