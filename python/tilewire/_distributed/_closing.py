"""Closes worlds on their queues' threads, so that ranks may destroy their groups in any order."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from tilewire import _core
from tilewire._distributed._host_queue import HostQueue
from tilewire.comm._init import ProcessWorld
from tilewire.comm._world import is_clean_exit, summarise

_closing: list[HostQueue] = []
os.register_at_fork(after_in_child=_closing.clear)


def close_after(
    queue: HostQueue, worlds: Callable[[], list[ProcessWorld]], error: BaseException | None
) -> None:
    """After the queue's jobs, which may yet make a world. The peers are told of `error` at once."""
    if error is not None and not is_clean_exit(error):
        for world in worlds():
            world._shared.fail(world.my_pe, summarise(error))
    queue.put(lambda: list(map(_close, worlds())))
    queue.stop()
    _closing[:] = [*filter(HostQueue.is_alive, _closing), queue]


def await_closed() -> None:
    while _closing:
        _closing.pop().join()


def _close(world: ProcessWorld) -> None:
    # This bounds the wait for the peers. Those of one machine need only the memory, which stays.
    if all(map(world._shared.is_neighbour, range(world.n_pes))):
        _core.abandon(world._shared)
    try:
        world.close()
    except Exception as error:
        # No call is left to raise what a GPU's last kernels reported.
        if world.device == "cuda" and world._shared.failed_pe == world.my_pe:
            print(f"tilewire: a process group has ended in an error: {error}", file=sys.stderr)
