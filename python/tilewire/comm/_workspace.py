"""Symmetric memory that launches of any shape take in turn. It only grows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewire import _core
from tilewire._core import Array
from tilewire._dtypes import DType, int32, uint8
from tilewire._interop import row_major_strides
from tilewire._strided_array import element_bytes

Layout = tuple[tuple[int, ...], DType]
# Makes a symmetric array of a shape and a dtype, which may have to be zeroed.
Allocate = Callable[[tuple[int, ...], DType, bool], Array]

BUFFER_ALIGNMENT = 256
ROW_ALIGNMENT = 16  # what TMA and the widest loads need
# Growth is a collective allocation, so sizes that creep up should seldom cause one.
LEAST_BYTES = 1 << 20
MOST_SPARE_BYTES = 16 << 20
LEAST_STATE_WORDS = 4096


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class _Buffer(Array):
    """A part of a workspace, which keeps its memory after the workspace has outgrown it."""

    memory: Array


class Workspace:
    def __init__(self) -> None:
        self._data: Array | None = None
        self._state: Array | None = None

    @property
    def size(self) -> int:
        """In bytes."""
        data, words = (0 if each is None else each.shape[0] for each in (self._data, self._state))
        return data + 4 * words

    def buffers(self, layouts: Sequence[Layout], allocate: Allocate) -> list[Array]:
        places, end = [], 0
        for shape, dtype in layouts:
            width = element_bytes(dtype)
            padded = *shape[:-1], _round_up(shape[-1], ROW_ALIGNMENT // width)
            places.append((end, dtype, shape, row_major_strides(padded)))
            end += _round_up(math.prod(padded) * width, BUFFER_ALIGNMENT)
        if self._data is None or self._data.shape[0] < end:
            size = max(LEAST_BYTES, min(_power_of_two(end), _round_up(end, MOST_SPARE_BYTES)))
            self._data = None  # So that this allocation can reclaim it.
            self._data = allocate((size,), uint8, False)
        start, gpu = self._data._address, self._data._gpu
        buffers = [_Buffer(start + at, *layout, gpu, False) for at, *layout in places]  # type: ignore[arg-type, call-arg]
        for buffer in buffers:
            buffer.memory = self._data
        return list(buffers)

    def state(self, members: int, flags: int, allocate: Allocate) -> Array:
        """For a channel with so many flags."""
        words = _core.channel_state_words(members, flags)
        if self._state is None or self._state.shape[0] < words:
            self._state = allocate((_power_of_two(max(words, LEAST_STATE_WORDS)),), int32, True)
        return self._state
