"""What a row reports, and how two contenders are timed on the host's clock."""

import dataclasses
import statistics
import time


@dataclasses.dataclass
class Row:
    peer: str
    ours_s: float
    peer_s: float
    notes: dict = dataclasses.field(default_factory=dict)

    def with_rate(self, unit, work):
        """Adds ours and the peer's `work` a second."""
        self.notes[unit] = f"{work / self.ours_s:.4g} / {work / self.peer_s:.4g}"
        return self


def seconds_of(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians_in_turns(measure, contenders, rounds):
    """Clocks drift with heat, so the contenders take turns. The first round is a warm-up."""
    samples = [[measure(contender) for contender in contenders] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]
