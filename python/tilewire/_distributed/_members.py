"""The processes of a group: how they come to share a world, and how its errors name them."""

from __future__ import annotations

import dataclasses
import datetime
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from tilewire.comm import CommError, CommTimeoutError, World, _store
from tilewire.comm._groups import world_over
from tilewire.comm._init import ProcessWorld

SECONDS_BETWEEN_LOOKS = 0.005


def _arrivals() -> str:
    return f"{_store.attempt()}/arrivals"


@dataclasses.dataclass(frozen=True)
class Members:
    store: Any
    rank: int  # within the group
    ranks: list[int]  # of the members, in the job
    timeout: datetime.timedelta

    def pair(self, sender: int, receiver: int) -> Members:
        store = dist.PrefixStore(f"{sender} to {receiver}/", self.store)
        ranks = [self.ranks[sender], self.ranks[receiver]]
        return Members(store, int(self.rank == receiver), ranks, self.timeout)

    def meet(self, check: Callable[[], None] | None) -> None:
        """Waits for all to call this, which `check` can end by raising. A world's start cannot.

        Without `check` it only counts this member.
        """
        key, size = _arrivals(), len(self.ranks)
        # An earlier group of this name may have counted here.
        everyone = -(-self.store.add(key, 1) // size) * size
        deadline = time.monotonic() + self.timeout.total_seconds()
        while check is not None and self.store.add(key, 0) < everyone:
            check()
            if time.monotonic() > deadline:
                raise dist.DistBackendError(
                    f"tilewire: ranks {self.ranks} did not all call within {self.timeout}"
                )
            time.sleep(SECONDS_BETWEEN_LOOKS)

    def is_awaited(self) -> bool:
        """Whether some members have called `meet`, and the others not yet."""
        return bool(self.store.add(_arrivals(), 0) % len(self.ranks))

    def open_world(self, device: str, gpu: int | None = None) -> ProcessWorld:
        seconds = self.timeout.total_seconds()
        return world_over(self.store, self.rank, len(self.ranks), device, gpu, seconds)

    def explain(self, error: CommError, world: World) -> Exception:
        """The error in torch's terms, where a world's would give only a place in the group."""
        culprit = world._shared.failed_pe
        is_peer = culprit is not None and culprit >= 0 and culprit != self.rank
        blame = (
            f"rank {self.ranks[culprit]} has failed. " if culprit is not None and is_peer else ""
        )
        if isinstance(error, CommTimeoutError):
            blame = f"the group's timeout of {self.timeout} has passed. "
        explained: Exception = dist.DistBackendError(
            f"tilewire: {blame}In the group whose PEs are ranks {self.ranks}: {error}"
        )
        explained.__cause__ = error
        return explained
