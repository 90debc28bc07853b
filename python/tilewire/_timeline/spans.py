"""What a recording holds, and what follows from it: exposed waits, and which signal ended which."""

from __future__ import annotations

import bisect
import collections
import operator
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

CONSUMER, PRODUCER = 0, 1
_COMPARISONS = {name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "eq", "ne")}
# A wait that came this many signals late gets no arrow, which keeps the search linear.
_FURTHEST_LOOK_BACK = 256


class Source(NamedTuple):
    """The line that a span stands for. The fields of this and of `Span` are those of recorder.h."""

    activity: str
    kernel: str
    operation: str
    array: str
    how: str
    file: str
    line: int

    def __str__(self) -> str:
        if not self.kernel:
            return f"{self.operation} on the host"
        place = f"{os.path.basename(self.file)}:{self.line}"
        what = self.activity if self.activity in ("put", "get") else self.operation
        what = {"loop": "polling", "await_arrivals": "barrier"}.get(what, what)
        return " ".join(filter(None, [what, self.array, place]))


class Span(NamedTuple):
    begin: int
    end: int
    since: int
    source: Source
    pe: int
    worker: int
    role: int
    launch: int
    block: int
    peer: int
    allocation: int
    offset: int
    value: int
    seen: int

    @property
    def flag(self) -> tuple[int, int, int]:
        return self.peer, self.allocation, self.offset


class Recorded(NamedTuple):
    spans: Sequence[Span]
    dropped: int


def united(parts: Sequence[Recorded]) -> Recorded:
    """Of the PEs of one job, which agree on the numbers of their allocations."""
    spans = [span for part in parts for span in part.spans]
    return Recorded(spans, sum(part.dropped for part in parts))


def side_by_side(first: Recorded, second: Recorded) -> Recorded:
    """Of unrelated processes, which must share no track, launch or flag."""
    worker, launch, allocation = (
        1 + max((getattr(span, field) for span in first.spans), default=-1)
        for field in ("worker", "launch", "allocation")
    )
    moved = [
        span._replace(
            worker=worker + span.worker,
            launch=launch + span.launch,
            allocation=allocation + span.allocation if span.allocation >= 0 else -1,
        )
        for span in second.spans
    ]
    return united([first, Recorded(moved, second.dropped)])


def unpack(described: Iterable[Any], rows: bytes) -> list[Span]:
    sources = [Source._make([*words, os.fsdecode(file), line]) for *words, file, line in described]
    return [
        Span(begin, end, since, sources[source], *rest)
        for begin, end, since, source, *rest in struct.iter_unpack(f"{len(Span._fields)}q", rows)
    ]


def stalls(spans: Sequence[Span]) -> Iterator[Span]:
    """The parts of a producer's waits in which its consumers had come to the same block."""
    place = operator.attrgetter("pe", "launch", "worker", "block")
    waits = collections.defaultdict(list)
    for span in spans:
        if span.role == PRODUCER and span.source.activity == "wait":
            waits[place(span)].append(span)
    for work in spans:
        if work.role != CONSUMER or work.source.activity == "wait":
            continue
        own = waits.get(place(work), [])
        for i in range(bisect.bisect_right(own, work.begin, key=lambda one: one.end), len(own)):
            if own[i].begin >= work.end:
                break
            begin, end = max(own[i].begin, work.begin), min(own[i].end, work.end)
            yield own[i]._replace(begin=begin, end=end, role=CONSUMER)


def exposed_waits(spans: Sequence[Span]) -> list[Span]:
    """The time in which a worker's arithmetic stood still for another block."""
    own = [span for span in spans if span.role == CONSUMER and span.source.activity == "wait"]
    return [*own, *stalls(spans)]


def releases(spans: Sequence[Span]) -> Iterator[tuple[Span, Span]]:
    """Each wait, after the signal that made its flag pass or the last arrival at its barrier."""
    yield from _last_arrivals(spans)
    signals = collections.defaultdict(list)
    for span in sorted(spans, key=operator.attrgetter("begin")):
        if span.source.activity == "signal" and span.allocation >= 0:
            signals[span.flag].append(span)
    for wait in spans:
        if wait.source.activity == "wait" and wait.flag in signals:
            signal = _releaser(wait, signals[wait.flag])
            if signal is not None:
                yield signal, wait


def _last_arrivals(spans: Sequence[Span]) -> Iterator[tuple[Span, Span]]:
    """A block's nth barrier in a team is the nth of its peers. `value` and `seen` name the team."""
    arrivals: collections.Counter[tuple[int, tuple[int, ...]]] = collections.Counter()
    last: dict[tuple[int, ...], Span] = {}
    waits: list[tuple[tuple[int, ...], Span]] = []
    halves = [span for span in spans if span.source.operation in ("arrive", "await_arrivals")]
    for span in sorted(halves, key=operator.attrgetter("since")):
        arrives = span.source.activity == "signal"
        place = span.value, span.seen, span.block
        arrivals[span.pe, place] += arrives
        barrier: tuple[int, ...] = (*place, arrivals[span.pe, place])
        if arrives:
            last[barrier] = span
        else:
            waits.append((barrier, span))
    for barrier, wait in waits:
        arrival = last.get(barrier)
        if arrival is not None and arrival.pe != wait.pe and arrival.begin <= wait.end:
            yield arrival, wait


def _releaser(wait: Span, signals: Sequence[Span]) -> Span | None:
    """Takes the signals back from the value that the wait saw, until it would not have passed."""
    passes = _COMPARISONS[wait.source.how]
    lead = wait.seen - wait.value
    if abs(lead) >= 2**31:  # the flag has wrapped
        lead = (lead + 2**31) % 2**32 - 2**31
    count = bisect.bisect_right(signals, wait.end, key=lambda signal: signal.begin)
    for i in reversed(range(max(count - _FURTHEST_LOOK_BACK, 0), count)):
        if signals[i].source.how == "add":
            lead -= signals[i].value
        elif i > 0 and signals[i - 1].source.how != "add":
            lead = signals[i - 1].value - wait.value
        else:
            return signals[i]
        if not passes(lead, 0):
            return signals[i]
    return None
