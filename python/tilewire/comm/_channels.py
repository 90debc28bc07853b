"""Makes channels of the buffers and flags that `src/runtime/channels/` lays out."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from tilewire import _core
from tilewire._core import Array, Workspace
from tilewire._dtypes import DType
from tilewire._language.channels import Counters, Gathered, Queue, ScatteredSum

if TYPE_CHECKING:
    from tilewire.comm._team import Team

Shape = Sequence[int]
# Makes a symmetric array of a shape and a dtype, which may have to be zeroed.
Allocate = Callable[[tuple[int, ...], DType, bool], Array]


@functools.lru_cache(4096)
def checksum(*values: Hashable) -> int:
    """An int32 by which kernels can tell whether the members agree on `values`."""
    return zlib.crc32(repr(values).encode()) >> 1


class ChannelMaker:
    """Lays channels out in a workspace. The members must also agree on `tag`."""

    def __init__(self, team: Team, workspace: Workspace, allocate: Allocate, tag: int = 0) -> None:
        self._team, self._maker = team, _core.ChannelMaker(team._own(), workspace, allocate, tag)

    def gathered(self, shard: Any) -> Gathered:
        if (own := _core.read_array(shard)) is None:
            raise TypeError(f"gathered needs an array, or a shape and a dtype, not {shard!r}")
        state, signature, (buffer,), (piece,) = self._maker.gathered(own)
        return Gathered(self._team, state, signature, buffer, (shard,), piece)

    def gathered_from_blocks(self, shape: Shape, dtype: DType) -> Gathered:
        state, signature, (buffer,), (piece,) = self._maker.gathered_from_blocks(shape, dtype)
        return Gathered(self._team, state, signature, buffer, (), piece)

    def scattered_sum(
        self, shape: Shape, dtype: DType, tile: Shape, round_rows: int | None
    ) -> ScatteredSum:
        fields = self._maker.scattered_sum(shape, dtype, tile, round_rows)
        state, signature, (buffer,), numbers = fields
        return ScatteredSum(self._team, state, signature, buffer, *numbers)

    def queue(
        self,
        arrays: Sequence[tuple[Shape, DType]],
        slots: int,
        writers: int,
        readers: int,
        shift: int,
    ) -> Queue:
        state, signature, buffers, numbers = self._maker.queue(
            arrays, slots, writers, readers, shift
        )
        return Queue(self._team, state, signature, tuple(buffers), *numbers)

    def counters(self, count: int) -> Counters:
        state, signature, _, numbers = self._maker.counters(count)
        return Counters(self._team, state, signature, *numbers)
