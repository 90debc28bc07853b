"""The host's side of channels: their buffers and flags, for one launch's shapes."""

from __future__ import annotations

import functools
import operator
import zlib
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from tilewire import _core
from tilewire._core import Array
from tilewire._dtypes import DType
from tilewire._language.channels import Counters, Gathered, Queue, ScatteredSum
from tilewire._strided_array import element_bytes
from tilewire.comm._workspace import Allocate, Layout, Workspace

if TYPE_CHECKING:
    from tilewire.comm._team import Team

MOST_ROWS = MOST_FLAGS = 2**29
# A flag counts the elements that have been stored in 128 rows.
WIDEST_STORED = 2**24 - 1


@functools.lru_cache(4096)
def checksum(*values: Hashable) -> int:
    """An int32 by which kernels can tell whether the members agree on `values`."""
    return zlib.crc32(repr(values).encode()) >> 1


def at_least(least: int, name: str, value: Any) -> int:
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def _at_most(most: int, what: str, number: int) -> int:
    if number > most:
        raise ValueError(f"A channel has at most {most} {what}, and this would have {number}")
    return number


class ChannelMaker:
    """Lays channels out in a workspace. The members must also agree on `tag`."""

    def __init__(self, team: Team, workspace: Workspace, allocate: Allocate, tag: int = 0) -> None:
        self._team, self._workspace, self._allocate, self._tag = team, workspace, allocate, tag

    def gathered(self, shard: Any) -> Gathered:
        if (own := _core.read_array(shard)) is None:
            raise TypeError(f"gathered needs an array, or a shape and a dtype, not {shard!r}")
        if len(own.shape) != 2:
            raise ValueError(f"gathered needs a matrix, but the shard's shape is {own.shape}")
        (rows, width), pes, world = own.shape, self._team.n_pes, self._team.world
        workers = world._shared.smallest_sm_count(world.my_pe)
        piece = _core.gathered_piece(rows, width * element_bytes(own.dtype), pes, workers)
        return self._gathered((pes * rows, width), own.dtype, (shard,), piece)

    def gathered_from_blocks(self, shape: tuple[int, int], dtype: DType) -> Gathered:
        _at_most(WIDEST_STORED, "columns that blocks store", shape[1])
        return self._gathered(shape, dtype, (), 0)

    def scattered_sum(
        self, shape: tuple[int, int], dtype: DType, tile: tuple[int, int], round_rows: int | None
    ) -> ScatteredSum:
        rows, columns = (-(-extent // size) for extent, size in zip(shape, tile, strict=True))
        in_a_round = max(rows if round_rows is None else min(-(-round_rows // tile[0]), rows), 1)
        layout = (self._team.n_pes - 1, *shape), dtype
        end, (buffer,) = self._lay_out([layout], rows * columns, "sum", tile, in_a_round)
        return ScatteredSum(*end, buffer, *tile, in_a_round)

    def queue(
        self, arrays: Sequence[Layout], slots: int, writers: int, readers: int, shift: int
    ) -> Queue:
        counts = writers, readers, shift % self._team.n_pes
        layouts = [((slots, *shape), dtype) for shape, dtype in arrays]
        end, buffers = self._lay_out(layouts, 2 * slots, "queue", counts)
        return Queue(*end, tuple(buffers), *counts)

    def counters(self, count: int) -> Counters:
        return Counters(*self._end(count, "counters", count), count)

    def _gathered(
        self, shape: tuple[int, int], dtype: DType, shard: tuple[Any, ...], piece: int
    ) -> Gathered:
        flags = _core.gathered_flags(_at_most(MOST_ROWS, "rows", shape[0]))
        end, (buffer,) = self._lay_out([(shape, dtype)], flags, "gathered", len(shard))
        return Gathered(*end, buffer, shard, piece)

    def _lay_out(
        self, layouts: Sequence[Layout], flags: int, *agreed: Hashable
    ) -> tuple[tuple[Team, Array, int], list[Array]]:
        end = self._end(flags, *layouts, *agreed)
        return end, self._workspace.buffers(layouts, self._allocate)

    def _end(self, flags: int, *agreed: Hashable) -> tuple[Team, Array, int]:
        flags = _at_most(MOST_FLAGS, "flags", flags)
        state = self._workspace.state(self._team.n_pes, flags, self._allocate)
        return self._team, state, checksum(self._tag, *agreed)
