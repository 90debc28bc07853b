"""`ct.timeline`: records launches, saves the trace, and sums it up."""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilewire import _core
from tilewire._files import require_writable
from tilewire._timeline import trace_file
from tilewire._timeline.spans import CONSUMER, Span, exposed_waits, unpack
from tilewire.comm._launchers import find_place

_LINES_SHOWN = 8


class Timeline:
    """What `ct.timeline` gives. It is empty until its block has ended, and prints as a summary."""

    def __init__(self, spans: Sequence[Span] = (), dropped: int = 0) -> None:
        self._spans = spans
        self._dropped = dropped

    @property
    def worker_seconds(self) -> float:
        """The time that workers spent in blocks, summed over all of them."""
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
    destination = _Destination(Path(path).absolute()) if path is not None else None
    recorded = Timeline()
    _core.start_timeline()
    try:
        yield recorded
    finally:
        sources, rows, recorded._dropped = _core.stop_timeline()
        recorded._spans = unpack(sources, rows)
        if destination is not None:
            destination.save(recorded)


class _Destination:
    """Where this process's trace goes."""

    def __init__(self, path: Path) -> None:
        require_writable(path)
        place = find_place()
        self._path = self._own = path
        self._parts: list[Path] = []
        if place is not None and place.n_pes > 1:
            self._parts = [path.with_suffix(f".pe{pe}{path.suffix}") for pe in range(place.n_pes)]
            self._own = self._parts[place.pe]
            self._own.unlink(missing_ok=True)  # so that no peer merges that of an earlier job

    def save(self, recorded: Timeline) -> None:
        trace_file.write(self._own, recorded._spans, recorded._dropped)
        if self._parts:
            if not all(part.exists() for part in self._parts):
                return
            try:
                recorded = merge(self._path, self._parts)
                for part in self._parts:
                    part.unlink()
            except FileNotFoundError:
                return  # Another process has merged them meanwhile.
        print(f"Timeline written to {self._path}\n{recorded}", file=sys.stderr)


def merge(path: Path, parts: Sequence[Path]) -> Timeline:
    """Writes one trace of several, with the arrows between them."""
    contents = [trace_file.read(part) for part in parts]
    spans = [span for some, _ in contents for span in some]
    dropped = sum(count for _, count in contents)
    trace_file.write(path, spans, dropped)
    return Timeline(spans, dropped)


_whole_program: list[contextlib.ExitStack] = []


def record_if_asked() -> None:
    """Records until the process exits, if TILEWIRE_TRACE names a file."""
    path = os.environ.get("TILEWIRE_TRACE")
    if not path or _whole_program:
        return
    scopes = contextlib.ExitStack()
    scopes.enter_context(timeline(path))
    _whole_program.append(scopes)
    process = os.getpid()

    @atexit.register
    def save_unless_forked() -> None:
        if os.getpid() == process:
            scopes.close()
