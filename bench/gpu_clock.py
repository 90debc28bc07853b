"""Times work on the GPU, without the time that the host takes to enqueue it."""

from collections.abc import Callable, Sequence

import torch

FIRST_DELAY_CYCLES = 1 << 19
LONGEST_DELAY_CYCLES = 1 << 27

Lane = tuple[torch.cuda.Stream, Callable[[], object]]


def _mark(stream: torch.cuda.Stream) -> torch.cuda.Event:
    return stream.record_event(torch.cuda.Event(enable_timing=True))


class Stopwatch:
    """Starts an action on each of some streams at once, and gives the time of the slowest.

    A kernel that only idles holds the streams back. If it has ended before all is enqueued, the
    sample is taken again behind a longer one. `before` goes in front of that kernel.
    """

    def __init__(self, lanes: Sequence[Lane], before: Callable[[], object] = lambda: None) -> None:
        self._lanes = lanes
        self._before = before
        self._delay_cycles = FIRST_DELAY_CYCLES * len(lanes)

    def sample(self) -> float:
        while True:
            seconds, was_held = self._attempt()
            if was_held or self._delay_cycles >= LONGEST_DELAY_CYCLES:
                return seconds
            self._delay_cycles *= 2

    def _attempt(self) -> tuple[float, bool]:
        first = self._lanes[0][0]
        with torch.cuda.stream(first):
            self._before()
            torch.cuda._sleep(self._delay_cycles)
        gate = _mark(first)
        spans = []
        for stream, action in self._lanes:
            stream.wait_event(gate)
            start = _mark(stream)
            with torch.cuda.stream(stream):
                action()
            spans.append((start, _mark(stream)))
        was_held = not gate.query()
        for _, end in spans:
            end.synchronize()
        return max(start.elapsed_time(end) for start, end in spans) / 1e3, was_held
