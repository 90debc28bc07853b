"""What a search returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Config = TypeVar("Config")


@dataclass(frozen=True)
class Measurement(Generic[Config]):
    """The time of one launch. `error_margin_us` is half the mean's 95% confidence interval."""

    config: Config
    mean_us: float
    num_samples: int
    error_margin_us: float


@dataclass(frozen=True)
class TuningResult(Generic[Config]):
    """Both sequences follow the search space. A failure is (config, exception class, message)."""

    best: Measurement[Config]
    successes: Sequence[Measurement[Config]]
    failures: Sequence[tuple[Config, type[BaseException], str]]

    def summary(self, *, top_k: int = 10, bottom_k: int = 2) -> str:
        """A table of the fastest and the slowest configurations, and the first failures."""
        ranked = sorted(self.successes, key=lambda measurement: measurement.mean_us)
        rows = [
            f"{rank:>4} {each.mean_us:>12.1f} us +- {each.error_margin_us:<8.1f} {each.config}"
            for rank, each in enumerate(ranked, 1)
        ]
        if (hidden := len(rows) - top_k - bottom_k) > 0:
            rows[top_k : top_k + hidden] = [f"     ... {hidden} more"]
        counts = f"{len(self.successes)} succeeded, {len(self.failures)} failed"
        return "\n".join([counts, *rows, *describe_failures(self.failures[:top_k])])

    def __str__(self) -> str:
        return self.summary()


def describe_failures(failures: Sequence[tuple[object, type[BaseException], str]]) -> list[str]:
    return [
        f"  failed {config}: {kind.__name__}: " + message.partition("\n")[0]
        for config, kind, message in failures
    ]
