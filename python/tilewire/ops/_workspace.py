"""The symmetric memory that all of a team's operations share. It only grows."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence

import tilewire as ct
from tilewire._core import Array
from tilewire._interop import row_major_strides
from tilewire._strided_array import element_bytes
from tilewire.comm import Team
from tilewire.ops._handshake import Handshake
from tilewire.ops._tiles import Shape
from tilewire.ops._tilings import power_of_two

Allocate = Callable[[Shape, ct.DType, bool], Array]

BUFFER_ALIGNMENT = 256
ROW_ALIGNMENT = 16  # what TMA and the widest loads need
# Growth is a collective allocation, so sizes that creep up should seldom cause one.
LEAST_BYTES = 1 << 20
MOST_SPARE_BYTES = 16 << 20
LEAST_FLAGS = 4096


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Workspace:
    def __init__(self) -> None:
        self._data: Array | None = None
        self._flags: Array | None = None
        self._counters: tuple[Array, Array] | None = None

    @property
    def size(self) -> int:
        """In bytes."""
        data, flags = (0 if each is None else each.shape[0] for each in (self._data, self._flags))
        return data + 4 * flags

    def buffers(self, layouts: Sequence[tuple[Shape, ct.DType]], allocate: Allocate) -> list[Array]:
        places, end = [], 0
        for shape, dtype in layouts:
            width = element_bytes(dtype)
            padded = *shape[:-1], _round_up(shape[-1], ROW_ALIGNMENT // width)
            places.append((end, dtype, shape, row_major_strides(padded)))
            end += _round_up(math.prod(padded) * width, BUFFER_ALIGNMENT)
        if self._data is None or self._data.shape[0] < end:
            size = max(LEAST_BYTES, min(power_of_two(end), _round_up(end, MOST_SPARE_BYTES)))
            self._data = None  # So that this allocation can reclaim it.
            self._data = allocate((size,), ct.uint8, False)
        start, gpu = self._data._address, self._data._gpu
        return [
            Array(start + at, dtype, shape, strides, gpu, False)
            for at, dtype, shape, strides in places
        ]

    def handshake(self, team: Team, signature: int, flags: int, allocate: Allocate) -> Handshake:
        if self._counters is None:
            self._counters = (
                allocate((1,), ct.int32, True),
                allocate((2, team.n_pes), ct.int32, True),
            )
        if self._flags is None or self._flags.shape[0] < flags:
            self._flags = allocate((power_of_two(max(flags, LEAST_FLAGS)),), ct.int32, False)
        return Handshake(team, signature, *self._counters, self._flags._view(0, (flags,), (1,)))


_workspaces: weakref.WeakKeyDictionary[Team, Workspace] = weakref.WeakKeyDictionary()


def workspace_of(team: Team) -> Workspace:
    return _workspaces.get(team) or _workspaces.setdefault(team, Workspace())
