"""Runs the rows in a worker process, and starts another when a row kills it or hangs.

A fault in one kernel ruins a process's CUDA context, and would fail every row after it.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench import mode
from bench.groups import GROUPS
from bench.launchers import Launcher, launcher_for
from bench.report import Report
from bench.row import Unavailable

ROOT = Path(__file__).parents[1]
WORKER = [sys.executable, "-m", "bench.worker"]
MARK = "bench event: "
GRACE_S = 5


@dataclasses.dataclass(frozen=True)
class Job:
    groups: list[str]
    patterns: list[str]
    rehearses: bool
    only_lists: bool
    done: list[str] = dataclasses.field(default_factory=list)


class WorkerLost(Exception):
    """The worker ended early, or was silent for too long."""


def run(job: Job, report: Report, mpirun: Sequence[str], timeout_s: float) -> None:
    for place, in_a_row in itertools.groupby(job.groups, lambda name: GROUPS[name].place):
        names = list(in_a_row)
        for count in dict.fromkeys(count for name in names for count in GROUPS[name].processes):
            groups = [name for name in names if count in GROUPS[name].processes]
            part = dataclasses.replace(job, groups=groups, done=[])
            try:
                is_done = False
                while not is_done:
                    # Anew each time, since a client that was killed may have spoilt MPS's server.
                    with launcher_for(
                        place, count, mpirun, part.rehearses, part.only_lists
                    ) as launcher:
                        is_done = _attempt(part, report, launcher, timeout_s)
            except Unavailable as reason:
                for group in groups:
                    report.skip(group, str(reason))


def _attempt(job: Job, report: Report, launcher: Launcher, timeout_s: float) -> bool:
    """Starts one worker, and says whether it has finished the job."""
    command = [*launcher.command, *WORKER, json.dumps(dataclasses.asdict(job))]
    done_before, running = len(job.done), None
    with _started(command, launcher.variables, job.rehearses) as worker:
        try:
            for kind, *details in _events(worker, timeout_s):
                if kind == "begin":
                    running = details
                    job.done.append(details[1])
                elif kind == "add":
                    running = None
                if kind != "begin":
                    getattr(report, kind)(*details)
        except WorkerLost as error:
            if running:
                report.add(*running, {"error": str(error)})
            elif len(job.done) == done_before:
                report.add(job.groups[0], "starting a worker", {"error": str(error)})
                return True
            return False
    return True


@contextlib.contextmanager
def _started(
    command: list[str], variables: dict[str, str], rehearses: bool
) -> Iterator[subprocess.Popen[str]]:
    with tempfile.TemporaryDirectory() as triton_cache:
        environment = {
            # Partitions get the fences that separate GPUs would need.
            "TILEWIRE_SYSTEM_SCOPE": "1",
            # The driver reads this as it starts, which torch makes it do before any world exists.
            "CUDA_DEVICE_MAX_CONNECTIONS": "32",
            **os.environ,
            **variables,
            # Compile times are from cold.
            "TRITON_CACHE_DIR": triton_cache,
            "CUDA_CACHE_DISABLE": "1",
            mode.VARIABLE: str(int(rehearses)),
        }
        worker = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        try:
            yield worker
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(GRACE_S)
        finally:
            worker.terminate()  # A launcher then takes its processes with it.
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(GRACE_S)
            worker.kill()


def _events(worker: subprocess.Popen[str], timeout_s: float) -> Iterator[list[Any]]:
    events: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()

    def read() -> None:
        assert worker.stdout is not None
        with worker.stdout as lines:
            for line in lines:
                other, mark, event = line.partition(MARK)
                sys.stderr.write(other)
                if mark:
                    events.put(json.loads(event))
        events.put(["exit"])

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            event = events.get(timeout=timeout_s)
        except queue.Empty:
            worker.terminate()
            raise WorkerLost(f"no result within {timeout_s:g} s") from None
        if event == ["exit"]:
            raise WorkerLost(f"the process ended with status {worker.wait()}")
        if event == ["end"]:
            return
        yield event
