"""Finds two arrays that share memory, among too many to compare in pairs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewire._core import Array
from tilewire._strided_array import element_bytes
from tilewire.ops import _views


class _Footprint(NamedTuple):
    number: int
    array: Array
    low: int
    high: int


def find_overlap(inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[int, int] | None:
    """An output, and an earlier array that it overlaps. Both count through inputs, then outputs."""
    footprints = [
        _Footprint(number, array, *_views.byte_range(array))
        for number, array in enumerate([*inputs, *outputs])
        if 0 not in array.shape
    ]
    pending = [footprints]
    while pending:
        group = pending.pop()
        written = [each for each in group if each.number >= len(inputs)]
        if not written or len(group) == 1:
            continue
        splits = (_sweep(group, spans) for spans in _projections(group))
        if parts := next((parts for parts in splits if len(parts) > 1), None):
            pending += parts
            continue
        for output in written:
            for other in group:
                if other.number < output.number and _views.overlap(output.array, other.array):
                    return output.number, other.number
    return None


def _sweep(group: list[_Footprint], spans: list[tuple[int, int]]) -> list[list[_Footprint]]:
    """Splits the group wherever there is a gap between its members' spans."""
    parts: list[list[_Footprint]] = []
    reach = 0
    for (low, high), member in sorted(zip(spans, group, strict=True)):
        if not parts or low >= reach:
            parts.append([])
        parts[-1].append(member)
        reach = max(reach, high)
    return parts


def _projections(group: list[_Footprint]) -> Iterator[list[tuple[int, int]]]:
    """Spans for the members, in several ways. Two whose spans are apart share no memory."""
    yield [(each.low, each.high) for each in group]
    steps = sorted({step for each in group for _, step in _axes(each.array)}, reverse=True)
    # Each pitch folds away one more axis, and is at most half the one before.
    for pitch in dict.fromkeys(itertools.accumulate(steps, math.gcd)):
        yield list(_columns(group, pitch))


def _columns(group: list[_Footprint], pitch: int) -> Iterator[tuple[int, int]]:
    """Each member's span within a row of `pitch` bytes, for blocks of one wider array."""
    origin = min(each.low for each in group)
    for each in group:
        low = (each.low - origin) % pitch
        within = sum((extent - 1) * step for extent, step in _axes(each.array) if step % pitch)
        high = low + within + element_bytes(each.array.dtype)
        yield (low, high) if high <= pitch else (0, pitch)


def _axes(array: Array) -> list[tuple[int, int]]:
    """The extent, and the step in bytes, of each axis that moves the address."""
    width = element_bytes(array.dtype)
    axes = zip(array.shape, array.strides, strict=True)
    return [(extent, abs(stride) * width) for extent, stride in axes if extent > 1 and stride]
