"""What a GPU row compares: our call, its peers', and how a result is checked."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import tilewire as ct
from bench import tensors
from bench.row import Comparison, Row, summary_of
from bench.timing import Timing


@dataclasses.dataclass(eq=False)
class Contender:
    """`action` returns its result: a tensor, or a tuple of them."""

    name: str
    action: Callable[[], Any]
    target: float | None = None
    # For a yardstick, which computes something else and is not checked: our work over its own.
    scale: float | None = None
    result: Any = None
    error: str | None = None

    def __call__(self) -> None:
        self.result = self.action()

    def poison(self) -> None:
        for each in self.result if isinstance(self.result, tuple) else [self.result]:
            if isinstance(each, torch.Tensor) and self.scale is None:
                tensors.poison(each)


class Case:
    """A peer that fails loses only its own figure."""

    def __init__(
        self, ours: Callable[[], Any], check: Callable[[Any], None], *peers: Contender
    ) -> None:
        self.ours, self.peers = Contender("Tilewire", ours), peers
        self._check = check

    @property
    def contenders(self) -> list[Contender]:
        return [self.ours, *(peer for peer in self.peers if peer.error is None)]

    def warm_up(self, peer: Contender) -> None:
        try:
            peer()
        except ct.comm.CommError:
            raise
        except Exception as error:
            peer.error = summary_of(error)

    def check(self) -> None:
        self._check(self.ours.result)
        for peer in self.contenders[1:]:
            try:
                if peer.scale is None:
                    self._check(peer.result)
            except AssertionError as error:
                peer.error = summary_of(error)


def close_to(
    reference: Callable[[], torch.Tensor], tolerance: float = tensors.ROUNDING
) -> Callable[[torch.Tensor], None]:
    expected = functools.cache(reference)
    return lambda result: tensors.assert_close(result, expected(), tolerance)


def copy_of(size: int, target: float | None) -> Contender:
    """The yardstick for work that reads and writes twice `size` bytes in all."""
    source = tensors.noise(size // 4, dtype=torch.float32)
    action = functools.partial(tensors.copy, torch.empty_like(source), source)
    return Contender("a copy of as many bytes", action, target, scale=1)


def checked_row(cases: Sequence[Case], timings: Sequence[Timing], notes: dict[str, object]) -> Row:
    """`cases` has one for each PE, and `timings` one for each of their contenders."""
    timing_of = dict(zip(cases[0].contenders, timings, strict=True))
    for case in cases:
        case.check()
    comparisons = []
    for peers in zip(*(case.peers for case in cases), strict=True):
        first, error = peers[0], next((peer.error for peer in peers if peer.error), None)
        seconds = None if error else timing_of[first].median * (first.scale or 1)
        comparisons.append(Comparison(first.name, seconds, first.target, error))
    return Row(timings[0].median, comparisons, timings[0].note() | notes)
