"""What a row reports."""

import dataclasses


class Unavailable(Exception):
    """A row or a group cannot run here, for the reason given."""


@dataclasses.dataclass
class Comparison:
    """A peer's time for our amount of work, or else its error."""

    peer: str
    seconds: float | None = None
    target: float | None = None  # the least that the peer's time over ours should be
    error: str | None = None


@dataclasses.dataclass
class Row:
    seconds: float
    comparisons: list[Comparison]
    notes: dict[str, object] = dataclasses.field(default_factory=dict)
    # The rows of a family also have a target for the geometric mean of their lowest ratios.
    family: tuple[str, float] | None = None

    def per(self, rounds: int) -> "Row":
        """For times that were taken of so many rounds together."""
        for each in self, *self.comparisons:
            each.seconds = each.seconds and each.seconds / rounds
        return self

    def with_rate(self, unit: str, work: float) -> "Row":
        self.notes = {unit: float(f"{work / self.seconds:.4g}"), **self.notes}
        return self


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip()
