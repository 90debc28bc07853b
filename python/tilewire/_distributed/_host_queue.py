"""Asynchronous calls on CPU tensors. A launch there blocks, so they need a thread."""

from __future__ import annotations

import datetime
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewire._distributed._untraced import untraced


@untraced
class HostWork(dist.Work):
    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self.timeout: datetime.timedelta | None = None  # of a `wait` that names none
        self._results = results
        self._error: Exception | None = None
        self._ended = threading.Event()
        self._future = torch.futures.Future()

    def complete(self, job: Callable[[], object]) -> None:
        """Runs `job`, and then the callbacks of the futures."""
        try:
            with torch.inference_mode():  # The tensors may have been made in it.
                job()
        except Exception as error:
            self.end(error)
        else:
            self.end()

    def end(self, error: Exception | None = None) -> None:
        self._error = error
        self._ended.set()
        self._future.set_result(None)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        timeout = timeout or self.timeout
        seconds = timeout.total_seconds() if timeout else None
        if not (self._ended.is_set() or self._ended.wait(seconds)):  # `is_set` takes no lock.
            raise dist.DistBackendError(f"tilewire: the call has not ended within {timeout}")
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def ends_within(self, seconds: float) -> bool:
        return self._ended.wait(seconds)

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> Any:
        # C++ callers, such as DDP, see an error only if a callback has raised it.
        return self._future.then(lambda _: self.result())


class HostQueue:
    """Runs jobs in order, on a thread of its own."""

    def __init__(self) -> None:
        self._jobs: queue.Queue[Callable[[], object] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name="Tilewire's queue", daemon=True)
        self._thread.start()

    def put(self, job: Callable[[], object]) -> None:
        """`job` must not raise."""
        if threading.current_thread() is self._thread:
            job()  # A future's callback, as in DDP's hooks, may call again and wait for that.
        else:
            self._jobs.put(job)

    def submit(self, job: Callable[[], object], results: list[Tensor]) -> HostWork:
        work = HostWork(results)
        self.put(lambda: work.complete(job))
        return work

    def drain(self) -> None:
        if threading.current_thread() is not self._thread:
            self._jobs.join()

    def is_idle(self) -> bool:
        return not self._jobs.unfinished_tasks

    def stop(self) -> None:
        """After the jobs that it has."""
        self._jobs.put(None)

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def join(self) -> None:
        self._thread.join()

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # It holds its tensors.
            self._jobs.task_done()
        self._jobs.task_done()
