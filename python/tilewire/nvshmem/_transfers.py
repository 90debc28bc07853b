"""Puts and gets of contiguous elements, and of evenly spaced ones. `count` is in elements."""

from __future__ import annotations

from typing import Any

from tilewire._dtypes import int32, int64
from tilewire._enums import PaddingMode
from tilewire._language import arithmetic, comm, memory, output, shapes
from tilewire._language.values import Array, Scalar, Tile
from tilewire._language.whole_arrays import copy_in_tiles, copy_run, run_of, size_of
from tilewire.nvshmem import _signals
from tilewire.nvshmem._operands import contiguous, flattened, scalar


def put(dst: Array, src: Array | Tile, pe: Tile, count: Tile | None = None) -> None:
    length = size_of(src) if count is None else count
    remote = comm.peer(contiguous(dst, "dst", length), pe)
    if isinstance(src, Tile):
        memory.store(remote, (0,), shapes.bitcast(flattened(src, "src", length), dst.dtype))
    else:
        copy_run(remote, contiguous(src, "src", length), length)


def put_signal(
    dst: Array,
    src: Array | Tile,
    flag: Array,
    value: Scalar,
    op: Any,
    pe: Tile,
    count: Tile | None = None,
) -> None:
    put(dst, src, pe, count)
    _signals.signal_op(flag, value, op, pe)


def get(dst: Array | Tile, src: Array, pe: Tile, count: Tile | None = None) -> Array | Tile:
    length = size_of(dst) if count is None else count
    remote = comm.peer(contiguous(src, "src", length), pe)
    if isinstance(dst, Array):
        copy_run(contiguous(dst, "dst", length), remote, length)
        return dst
    old = flattened(dst, "dst", length)
    loaded = memory.load(remote, (0,), old.shape, padding_mode=PaddingMode.ZERO)
    new = shapes.bitcast(loaded, dst.dtype)
    if count is not None:
        new = arithmetic.where(shapes.arange(old.shape[0], dtype=int32) < count, new, old)
    return new.reshape(dst.shape)


def _step_and_span(name: str, stride: Scalar, count: Tile) -> tuple[Tile, Tile]:
    step = scalar(stride, f"{name}_stride", int64)
    output.assert_(step > 0, f"{name}_stride is not positive")
    return step, arithmetic.maximum((count - 1) * step + 1, 0)


def _spaced(array: Array, name: str, stride: Scalar, count: Tile) -> Array:
    step, span = _step_and_span(name, stride, count)
    return run_of(contiguous(array, name, span), 0, count, stride=step)


def _spaced_in_tile(tile: Tile, name: str, stride: Scalar, count: Tile) -> tuple[Tile, Tile]:
    """The flat tile, and each element's number in the transfer: `count` or more if it has none."""
    step, span = _step_and_span(name, stride, count)
    flat = flattened(tile, name, span)
    place, step = shapes.arange(flat.shape[0], dtype=int64), arithmetic.maximum(step, 1)
    return flat, arithmetic.where(place % step == 0, place // step, count)


def _count_within(local: Array | Tile, name: str, stride: Scalar) -> Tile:
    step = arithmetic.maximum(scalar(stride, f"{name}_stride", int64), 1)
    return (size_of(local) + step - 1) // step


def iput(
    dst: Array,
    src: Array | Tile,
    dst_stride: Scalar,
    src_stride: Scalar,
    pe: Tile,
    count: Tile | None = None,
) -> None:
    length = _count_within(src, "src", src_stride) if count is None else count
    remote = comm.peer(_spaced(dst, "dst", dst_stride, length), pe)
    if isinstance(src, Tile):
        flat, numbers = _spaced_in_tile(src, "src", src_stride, length)
        memory.scatter(remote, numbers, shapes.bitcast(flat, dst.dtype))
    else:
        copy_in_tiles(remote, _spaced(src, "src", src_stride, length))


def iget(
    dst: Array | Tile,
    src: Array,
    dst_stride: Scalar,
    src_stride: Scalar,
    pe: Tile,
    count: Tile | None = None,
) -> Array | Tile:
    length = _count_within(dst, "dst", dst_stride) if count is None else count
    remote = comm.peer(_spaced(src, "src", src_stride, length), pe)
    if isinstance(dst, Array):
        copy_in_tiles(_spaced(dst, "dst", dst_stride, length), remote)
        return dst
    old, numbers = _spaced_in_tile(dst, "dst", dst_stride, length)
    new = shapes.bitcast(memory.gather(remote, numbers), dst.dtype)
    return arithmetic.where(numbers < length, new, old).reshape(dst.shape)
