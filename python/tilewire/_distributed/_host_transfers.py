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
        self._watcher: HostQueue | None = None  # of the receives that no one link serves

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
        others = [other for other in range(len(self._members.ranks)) if other != me]
        links = {other: self._link(other, me) for other in others if rank is None}
        self._watcher = self._watcher or HostQueue()
        self._watcher.put(functools.partial(self._watch, receive, links))
        return receive

    def close(self, error: BaseException | None) -> None:
        if self._watcher is not None:
            close_after(self._watcher, list, error)
        for link in self._links.values():
            close_after(link.queue, link.worlds, error)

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

    def _watch(self, receive: Receive, links: dict[int, Link]) -> None:
        """Has each link look for messages. One that is busy hands its own to the inbox anyway."""
        timeout = self._members.timeout
        deadline = time.monotonic() + timeout.total_seconds()
        try:
            while not receive.is_completed():
                self._check_group()
                if time.monotonic() > deadline:
                    raise dist.DistBackendError(
                        f"tilewire: no message with tag {receive.tag} has come within {timeout}"
                    )
                for sender, link in links.items():
                    if link.queue.is_idle():
                        job = functools.partial(self._take, receive, sender, link.has_message)
                        link.queue.put(job)
                receive.ends_within(SECONDS_BETWEEN_LOOKS)
        except Exception as error:
            self._inbox.fail(receive, error)
