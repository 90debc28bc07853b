"""Copies of whole arrays, whose lengths are known only at run time."""

from __future__ import annotations

from typing import Any

from tilewire._dtypes import int32, int64
from tilewire._enums import PaddingMode
from tilewire._errors import TileTypeError
from tilewire._language import arithmetic, comm, expect, memory, output, shapes
from tilewire._language.teams import WORLD, TeamOrWorld
from tilewire._language.tracing import builder, builtin, current, inlined
from tilewire._language.values import Array, Index, Scalar, Tile, describe
from tilewire._strided_array import element_bytes

_VECTOR_BYTES = 16
# One block has a tile's loads in flight together, so its speed is this much a round trip.
_ALIGNED_TILE_BYTES = 32 << 10
# The time to compile grows with a thread's elements.
_MOST_ALIGNED_ELEMENTS = 8 << 10
_UNALIGNED_ELEMENTS = 2048
_STRIDED_TILE = 32, 128


@builtin
def size_of(operand: Array | Tile) -> Tile:
    """The number of elements, as an int64."""
    size = shapes.astype(1, int64)
    for extent in operand.shape:
        size = size * shapes.astype(extent, int64)
    return size


@builtin
def is_contiguous(array: Array) -> Tile:
    """Whether its elements lie in row-major order, with no gap."""
    packed, holds = shapes.astype(1, int64), arithmetic.equal(shapes.astype(0, int32), 0)
    for extent, stride in reversed(list(zip(array.shape, array.strides, strict=True))):
        holds = holds & (arithmetic.equal(packed, stride) | arithmetic.equal(extent, 1))
        packed = packed * shapes.astype(extent, int64)
    return holds | (packed == 0)


@builtin
def run_of(
    array: Array, start: Scalar, count: Scalar, *, stride: Scalar = 1, aligned: bool = False
) -> Array:
    """`count` elements of the array's memory, from the one at offset `start`."""
    first, length, step = (shapes.astype(number, int64) for number in (start, count, stride))
    memory_behind = Array(builder().raw_memory(array._operand))
    rest = memory_behind.slice(0, first, first + length)._operand
    return Array(builder().strided_view(rest, [length._operand], [step._operand], aligned))


@builtin
def _misalignment(array: Array) -> Tile:
    return Tile(builder().misalignment(array._operand))


@inlined
def copy_in_tiles(dst: Array, src: Array, elements: int = _UNALIGNED_ELEMENTS) -> None:
    """For 1-D arrays of one length and width."""
    for i in range(arithmetic.cdiv(src.shape[0], elements).astype(int32)):
        memory.store(dst, (i,), shapes.bitcast(memory.load(src, (i,), (elements,)), dst.dtype))


@inlined
def copy_run(dst: Array, src: Array, count: Tile) -> None:
    """Copies the first `count` elements of memory, 16 bytes at a time if both are offset alike."""
    width = element_bytes(src.dtype)
    lead = _misalignment(src)
    head = arithmetic.where(
        lead == _misalignment(dst), arithmetic.minimum(-lead % _VECTOR_BYTES // width, count), count
    )
    copy_in_tiles(run_of(dst, 0, head), run_of(src, 0, head))
    copy_in_tiles(
        run_of(dst, head, count - head, aligned=True),
        run_of(src, head, count - head, aligned=True),
        min(_ALIGNED_TILE_BYTES // width, _MOST_ALIGNED_ELEMENTS),
    )


@builtin
def _strided_tile(rank: int) -> tuple[int, ...]:
    return (_UNALIGNED_ELEMENTS,) if rank == 1 else ((1,) * rank + _STRIDED_TILE)[2:][-rank:]


@inlined
def _copy_strided(dst: Array, src: Array, shape: Any, index: Any) -> None:
    axis = len(index)
    if axis == src.ndim:
        memory.store(dst, index, memory.load(src, index, shape, padding_mode=PaddingMode.ZERO))
    else:
        for i in range(memory.num_tiles(src, axis, shape).astype(int32)):
            _copy_strided(dst, src, shape, (*index, i))


@inlined
def _copy_alike(dst: Array, src: Array) -> None:
    if src.ndim == 0 or is_contiguous(src) & is_contiguous(dst):
        copy_run(dst, src, size_of(src))
    else:
        _copy_strided(dst, src, _strided_tile(src.ndim), ())


@builtin
def copy_array(dst: Array, src: Array, *, rows: Array | None = None) -> None:
    """Copies all of `src` to `dst`, which has its shape and dtype. Either may be a peer's copy.

    Of matrices it copies only the `rows` that a 1-D array of int32 names, if that is given.
    """
    expect.array(dst, "dst")
    expect.array(src, "src")
    if (dst.dtype, dst.ndim) != (src.dtype, src.ndim):
        raise TileTypeError(
            f"dst and src need one dtype and rank, but are {describe(dst)} and {describe(src)}"
        )
    for axis, extents in enumerate(zip(dst.shape, src.shape, strict=True)):
        output.assert_(arithmetic.equal(*extents), f"dst and src differ along axis {axis}")
    ends = dst._operand, src._operand
    is_plain = src.ndim > 0 and not any(x.is_multicast for x in ends)
    if rows is not None:
        builder().copy_array(*ends, expect.array(rows, "rows"))
    elif is_plain and current.get().is_in_transfer:
        builder().copy_array(*ends, None)
    else:
        _copy_alike(dst, src)


@builtin
def put_array(
    dst: Array,
    src: Array,
    pe: Scalar,
    *,
    signal: tuple[Array, Index] | None = None,
    team: TeamOrWorld = WORLD,
) -> None:
    """Copies all of `src` to that PE's copy of `dst`. `signal` is as in `put`."""
    expect.array(dst, "dst")
    copy_array(comm.peer(dst, pe, team=team), src)
    comm.signal_if_given(signal, pe, team)


@builtin
def get_array(dst: Array, src: Array, pe: Scalar, *, team: TeamOrWorld = WORLD) -> None:
    """Copies all of that PE's copy of `src` to `dst`."""
    expect.array(src, "src")
    copy_array(dst, comm.peer(src, pe, team=team))
