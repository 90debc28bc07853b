"""`ct.timeline`: records launches, saves the trace, and sums it up."""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilewire import _core
from tilewire._timeline import trace_file
from tilewire._timeline.destination import Destination
from tilewire._timeline.spans import CONSUMER, Recorded, Span, exposed_waits, united, unpack

_LINES_SHOWN = 8


class Timeline:
    """What `ct.timeline` gives. It is empty until its block has ended, and prints as a summary."""

    def __init__(self, spans: Sequence[Span] = (), dropped: int = 0) -> None:
        self._spans = spans
        self._dropped = dropped

    @property
    def worker_seconds(self) -> float:
        """The time that workers spent in blocks and at barriers, summed over all of them."""
        return sum(span.end - span.begin for span in self._spans if span.role == CONSUMER) / 1e9

    @property
    def exposed_seconds(self) -> dict[str, float]:
        """The part of that in which they only waited, for each line; the longest comes first."""
        times: collections.Counter[str] = collections.Counter()
        for span in exposed_waits(self._spans):
            times[str(span.source)] += span.end - span.begin
        return {line: time / 1e9 for line, time in times.most_common()}

    def __str__(self) -> str:
        if (total := self.worker_seconds) == 0:
            return "No kernel was recorded."
        exposed = self.exposed_seconds
        pes = len({span.pe for span in self._spans})
        lines = [
            f"Exposed waiting: {sum(exposed.values()) / total:.1%} of {total * 1e3:.3f} ms of "
            f"workers' time, on {pes} PE{'s' * (pes > 1)}",
            *(f"{time / total:8.1%}  {line}" for line, time in [*exposed.items()][:_LINES_SHOWN]),
        ]
        if self._dropped:
            lines.append(f"The recording was full, and lacks up to {self._dropped} spans.")
        return "\n".join(lines)


@contextlib.contextmanager
def timeline(path: str | os.PathLike[str] | None = None) -> Iterator[Timeline]:
    """Records every launch of the process, on either back end, while its block runs.

    With a `path` it then writes a Perfetto trace there and a summary to standard error, even if
    the block raised. Under a launcher each process writes a part, and the last one merges them.
    """
    destination = Destination(Path(path).absolute()) if path is not None else None
    shown = Timeline()
    with contextlib.ExitStack() as scopes:
        kept = scopes.enter_context(_whole_program[0].paused()) if _whole_program else []
        _core.start_timeline()
        try:
            yield shown
        finally:
            recorded = _stop()
            kept.append(recorded)
            shown._spans, shown._dropped = recorded
            if destination is not None:
                _save(destination, recorded)


def _stop() -> Recorded:
    sources, rows, dropped = _core.stop_timeline()
    return Recorded(unpack(sources, rows), dropped)


def _save(destination: Destination, recorded: Recorded) -> None:
    if (whole := destination.save(recorded)) is not None:
        print(f"Timeline written to {destination.path}\n{Timeline(*whole)}", file=sys.stderr)


def merge(path: Path, parts: Sequence[Path]) -> Timeline:
    """Writes one trace of several, with the arrows between them."""
    recorded = united([trace_file.read(part) for part in parts])
    trace_file.write(path, recorded)
    return Timeline(*recorded)


class _WholeProgram:
    """The recording that lasts until the process exits."""

    def __init__(self, path: Path) -> None:
        # Only when asked for, since it is slow to import.
        from multiprocessing import util

        self._run = name_run()
        self._destination = Destination(path, self._run)
        self._process: int | None = os.getpid()
        self._since = 0
        self._earlier: list[Recorded] = []
        self._is_paused = False
        _core.start_timeline()
        atexit.register(self._save)
        # The children that multiprocessing forks end with its finalizers, and without `atexit`.
        util.register_after_fork(self, _WholeProgram._go_on_in_child)
        util.Finalize(None, self._save, exitpriority=0)

    @contextlib.contextmanager
    def paused(self) -> Iterator[list[Recorded]]:
        """Makes way for the program's own timeline, which adds what it records to the list."""
        if self._is_paused:
            yield []
            return
        self._earlier.append(_stop())
        self._is_paused = True
        try:
            yield self._earlier
        finally:
            self._is_paused = False
            _core.start_timeline()

    def _go_on_in_child(self) -> None:
        from multiprocessing import util

        if self._process != os.getpid():
            self._process, self._since, self._earlier = os.getpid(), time.time_ns(), []
            self._destination = Destination(self._destination.path, self._run, may_be_a_pe=False)
        util.Finalize(None, self._save, exitpriority=0)

    def _save(self) -> None:
        if self._process != os.getpid():
            return
        self._process = None
        spans: list[Span] = []
        pieces = [*self._earlier, _stop()]
        for piece in pieces:
            first = 1 + max((span.launch for span in spans), default=-1)
            own = (span for span in piece.spans if span.begin >= self._since)
            spans += [span._replace(launch=first + span.launch) for span in own]
        try:
            _save(self._destination, Recorded(spans, sum(piece.dropped for piece in pieces)))
        except (OSError, ValueError) as error:
            print(f"tilewire: {error}", file=sys.stderr)


_whole_program: list[_WholeProgram] = []


def name_run() -> str:
    """The name by which this process and all its children know the trace that they share."""
    return os.environ.setdefault("TILEWIRE_TRACE_RUN", os.urandom(8).hex())


def record_if_asked() -> None:
    """Records until the process exits, if TILEWIRE_TRACE names a file."""
    path = os.environ.get("TILEWIRE_TRACE")
    if not path or _whole_program:
        return
    try:
        _whole_program.append(_WholeProgram(Path(path).absolute()))
    except ValueError as error:
        sys.exit(f"tilewire: {error}")
