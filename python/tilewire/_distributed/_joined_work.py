"""One `Work` that stands for several calls, as `_coalescing_manager` returns."""

from __future__ import annotations

import datetime
from typing import Any

import torch
import torch.distributed as dist

from tilewire._distributed._untraced import untraced


@untraced
class JoinedWork(dist.Work):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[Any] = []

    def wait(self, timeout: datetime.timedelta = datetime.timedelta(0)) -> bool:
        return all(part.wait(timeout) for part in self.parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self.parts)

    def get_future(self) -> Any:
        futures = [part.get_future() for part in self.parts]
        joined = torch.futures.collect_all(futures)
        return joined.then(lambda _: [x for future in futures for x in future.wait()])
