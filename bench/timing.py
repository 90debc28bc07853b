"""Takes interleaved samples of several contenders."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from bench import mode

T = TypeVar("T")

FEWEST_ROUNDS = 5


class Timing(NamedTuple):
    median: float
    spread: float  # from the first quartile to the third, over the median

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, (high - low) / median)

    def note(self) -> dict[str, object]:
        return {"spread": f"{self.spread:.1%}"}


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def interleaved(
    measure: Callable[[T], float],
    contenders: Sequence[T],
    rounds: int,
    budget_s: float = float("inf"),
) -> list[Timing]:
    """Clocks drift with heat, so the samples are interleaved. The first round is a warm-up."""
    for contender in contenders:
        measure(contender)
    deadline = time.perf_counter() + budget_s
    samples: list[list[float]] = []
    while len(samples) < mode.counted(rounds):
        samples.append([measure(contender) for contender in contenders])
        if len(samples) >= FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
    return [Timing.of(each) for each in zip(*samples, strict=True)]
