"""The trace on disk: the JSON of Chrome's tracing, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tilewire._files import replacing
from tilewire._timeline.spans import Recorded, Source, Span, releases, stalls

_VERSION = 1
_ROLE_NAMES = "", ", producer", ", sender", ", DMA"
# The tracks of the last two roles, which few kernels have, count from here.
_TRANSFER_TRACKS = 1 << 24
_Event = dict[str, Any]
_DETAILS = ("launch", "block", "peer", "allocation", "offset", "value", "seen")


def write(path: Path, recorded: Recorded, run: str | None = None) -> None:
    spans, dropped = recorded
    # Microseconds since 1970 are too large for a double to tell nanoseconds apart.
    origin = min((span.begin for span in spans), default=0)
    about = {"tilewire_trace": _VERSION, "origin_ns": origin, "dropped": dropped, "run": run}
    with replacing(path) as draft, draft.open("w", encoding="ascii") as file:
        file.write(f'{{"otherData": {json.dumps(about)}, "traceEvents": [')
        for number, event in enumerate(_events(spans, origin)):
            file.write(f"{',' if number else ''}\n{json.dumps(event)}")
        file.write("]}\n")


def _events(spans: Sequence[Span], origin: int) -> Iterator[_Event]:
    def at(span: Span, time: int) -> _Event:
        return {"pid": span.pe, "tid": _track(span), "ts": (time - origin) / 1000}

    def piece(span: Span, category: str) -> _Event:
        shape = {"ph": "X", "dur": (span.end - span.begin) / 1000, **at(span, span.begin)}
        return {"name": str(span.source), "cat": category, **shape}

    for pe in sorted({span.pe for span in spans}):
        yield {"ph": "M", "name": "process_name", "pid": pe, "args": {"name": f"PE {pe}"}}
    for (pe, track), span in {(span.pe, _track(span)): span for span in spans}.items():
        name = f"worker {span.worker}{_ROLE_NAMES[span.role]}"
        yield {"ph": "M", "name": "thread_name", "pid": pe, "tid": track, "args": {"name": name}}
    for span in spans:
        details = {field: getattr(span, field) for field in _DETAILS}
        details["parked_ns"] = span.begin - span.since
        yield {**piece(span, span.source.activity), "args": {**span.source._asdict(), **details}}
    for span in stalls(spans):
        yield piece(span, "stall")
    for number, (signal, wait) in enumerate(releases(spans)):
        arrow = {"name": "signal", "cat": "release", "id": number}
        yield {**arrow, "ph": "s", **at(signal, signal.begin)}
        yield {**arrow, "ph": "f", "bp": "e", **at(wait, max(wait.begin, wait.end - 1))}


def _track(span: Span) -> int:
    """From 1, since Perfetto takes thread 0 for the idle one."""
    return span.role // 2 * _TRANSFER_TRACKS + 2 * span.worker + span.role % 2 + 1


def is_of_run(path: Path, run: str) -> bool:
    try:
        with path.open("rb") as file:
            return f'"run": {json.dumps(run)}'.encode() in file.readline(4096)
    except OSError:
        return False


def read(path: Path) -> Recorded:
    try:
        trace = json.loads(path.read_bytes())
        about = trace["otherData"]
        version = about["tilewire_trace"]
        if version == _VERSION:
            events = [event for event in trace["traceEvents"] if "block" in event.get("args", ())]
            spans = [_span(event, about["origin_ns"]) for event in events]
            return Recorded(spans, int(about["dropped"]))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a whole trace of Tilewire's ({error!r})") from None
    raise ValueError(f"{path} has the trace format {version}, and this Tilewire reads {_VERSION}")


def _span(event: _Event, origin: int) -> Span:
    details = event["args"]
    begin = origin + round(event["ts"] * 1000)
    end = begin + round(event["dur"] * 1000)
    source = Source(*(details[field] for field in Source._fields))
    transfers, track = divmod(event["tid"] - 1, _TRANSFER_TRACKS)
    worker, role = track // 2, 2 * transfers + track % 2
    since = begin - details["parked_ns"]
    return Span(begin, end, since, source, event["pid"], worker, role, *map(details.get, _DETAILS))
