"""Collectives on arrays: pushes between two barriers. `count` is in elements, for each member."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

from tilewire._dtypes import DType, bfloat16, float16, float32, int32
from tilewire._language import arithmetic, comm, memory, output, shapes
from tilewire._language.tracing import builtin, inlined
from tilewire._language.values import Array, Scalar, Tile
from tilewire._language.whole_arrays import copy_run, run_of, size_of
from tilewire.nvshmem import _teams
from tilewire.nvshmem._operands import contiguous, flattened
from tilewire.nvshmem._teams import Members

REDUCTIONS: dict[str, Callable[..., Tile]] = {
    "sum": arithmetic.add,
    "prod": arithmetic.mul,
    "min": arithmetic.minimum,
    "max": arithmetic.maximum,
    "and": arithmetic.bitwise_and,
    "or": arithmetic.bitwise_or,
    "xor": arithmetic.bitwise_xor,
}

_TILE = 2048
_SHARE_MULTIPLE = 16  # elements, so that every member's share is as aligned as the array


@builtin
def _send(dst: Array, src: Array | Tile, start: Tile, count: Tile) -> None:
    """Fills `dst` with the `count` elements of `src` from `start` on."""
    if isinstance(src, Array):
        copy_run(dst, run_of(src, start, count), count)
    else:
        places = shapes.arange(src.shape[0], dtype=int32) - start
        memory.scatter(dst, places, shapes.bitcast(src, dst.dtype))


@inlined
def _push(
    members: Members, me: Tile, dst: Array, src: Array | Tile, count: Tile, step: Tile
) -> None:
    """Member r gets the elements from `r * step` on. Each PE starts with its neighbour."""
    start, stride, size = members
    for ahead in range(size):
        rank = (me + 1 + ahead) % size
        _send(comm.peer(dst, start + rank * stride), src, rank * step, count)


@inlined
def _push_if(is_root: Tile, *operands: Any) -> None:
    if is_root:
        _push(*operands)


def _source(src: Array | Tile, count: Scalar) -> Array | Tile:
    return flattened(src, "src", count) if isinstance(src, Tile) else contiguous(src, "src", count)


class _Collective:
    def __init__(self, team: object, name: str, dst: Array) -> None:
        self._team = team
        self._signature = zlib.crc32(f"{name} {dst.dtype.bitwidth}".encode()) >> 1
        self.members = _teams.members_of(team)
        self.size = self.members[2]
        self.me = arithmetic.maximum(_teams.team_my_pe(team), 0)

    def share_of(self, src: Array | Tile) -> Tile:
        return size_of(src) // arithmetic.maximum(self.size, 1)

    def begin(self, count: Tile) -> None:
        """After this every `dst` is free, every `src` is ready, and the members agree."""
        _teams.barrier(self._team, count + self._signature)

    def end(self) -> Tile:
        """Gives NVSHMEM's status of success."""
        _teams.barrier(self._team)
        return shapes.astype(0, int32)


def broadcast(
    team: object, dst: Array, src: Array | Tile, root: Tile, count: Tile | None = None
) -> Tile:
    call, length = _Collective(team, "broadcast", dst), size_of(src) if count is None else count
    is_member = ((root >= 0) & (root < call.size)) | arithmetic.equal(call.size, 0)
    output.assert_(is_member, "root is not a member of the team")
    call.begin(length * comm.n_pes() + root)
    operands = contiguous(dst, "dst", length), _source(src, length), length, length * 0
    _push_if(call.me == root, call.members, call.me, *operands)
    return call.end()


def _exchange(call: _Collective, dst: Array, src: Array | Tile, count: Tile, step: Tile) -> Tile:
    call.begin(count)
    mine = run_of(contiguous(dst, "dst", count * call.size), call.me * count, count)
    needed = arithmetic.maximum(step * call.size, count)
    _push(call.members, call.me, mine, _source(src, needed), count, step)
    return call.end()


def fcollect(team: object, dst: Array, src: Array | Tile, count: Tile | None = None) -> Tile:
    length = size_of(src) if count is None else count
    return _exchange(_Collective(team, "fcollect", dst), dst, src, length, length * 0)


def alltoall(team: object, dst: Array, src: Array | Tile, count: Tile | None = None) -> Tile:
    call = _Collective(team, "alltoall", dst)
    length = call.share_of(src) if count is None else count
    return _exchange(call, dst, src, length, length)


@builtin
def _accumulator_for(dtype: DType) -> DType:
    return float32 if dtype in (float16, bfloat16) else dtype


@inlined
def _reduce(members: Members, combine: Any, dst: Array, src: Array, to_all: bool) -> None:
    """Combines the members' `src` in order. One PE alone touches it, so `dst` may be `src`."""
    start, stride, size = members
    wide = _accumulator_for(src.dtype)
    for i in range(arithmetic.cdiv(src.shape[0] * min(size, 1), _TILE).astype(int32)):
        total = comm.get(src, (i,), (_TILE,), start).astype(wide)
        for rank in range(1, size):
            theirs = comm.get(src, (i,), (_TILE,), start + rank * stride)
            total = combine(total, theirs.astype(wide))
        if to_all:
            for rank in range(size):
                comm.put(dst, (i,), total.astype(dst.dtype), start + rank * stride)
        else:
            memory.store(dst, (i,), total.astype(dst.dtype))


def reduce(how: str, team: object, dst: Array, src: Array, count: Tile | None = None) -> Tile:
    call = _Collective(team, f"reduce {how} {dst.dtype}", dst)
    length = size_of(src) if count is None else count
    call.begin(length)
    unit = arithmetic.maximum(call.size, 1) * _SHARE_MULTIPLE
    share = arithmetic.cdiv(length, unit) * _SHARE_MULTIPLE
    first = call.me * share
    mine = arithmetic.maximum(arithmetic.minimum(share, length - first), 0)
    to = run_of(contiguous(dst, "dst", length), first, mine)
    _reduce(
        call.members, REDUCTIONS[how], to, run_of(contiguous(src, "src", length), first, mine), True
    )
    return call.end()


def reducescatter(
    how: str, team: object, dst: Array, src: Array, count: Tile | None = None
) -> Tile:
    call = _Collective(team, f"reducescatter {how} {dst.dtype}", dst)
    length = call.share_of(src) if count is None else count
    call.begin(length)
    mine = run_of(contiguous(src, "src", length * call.size), call.me * length, length)
    _reduce(call.members, REDUCTIONS[how], contiguous(dst, "dst", length), mine, False)
    return call.end()
