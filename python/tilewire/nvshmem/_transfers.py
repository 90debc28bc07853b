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


def _spaced(array: Array, name: str, stride: Scalar, count: Tile) -> Array:
    step = scalar(stride, f"{name}_stride", int64)
    output.assert_(step > 0, f"{name}_stride is not positive")
    span = arithmetic.maximum((count - 1) * step + 1, 0)
    return run_of(contiguous(array, name, span), 0, count, stride=step)


def _count_within(array: Array, name: str, stride: Scalar) -> Tile:
    step = arithmetic.maximum(scalar(stride, f"{name}_stride", int64), 1)
    return (size_of(array) + step - 1) // step


def iput(
    dst: Array,
    src: Array,
    dst_stride: Scalar,
    src_stride: Scalar,
    pe: Tile,
    count: Tile | None = None,
) -> None:
    length = _count_within(src, "src", src_stride) if count is None else count
    remote = comm.peer(_spaced(dst, "dst", dst_stride, length), pe)
    copy_in_tiles(remote, _spaced(src, "src", src_stride, length))


def iget(
    dst: Array,
    src: Array,
    dst_stride: Scalar,
    src_stride: Scalar,
    pe: Tile,
    count: Tile | None = None,
) -> Array:
    length = _count_within(dst, "dst", dst_stride) if count is None else count
    remote = comm.peer(_spaced(src, "src", src_stride, length), pe)
    copy_in_tiles(_spaced(dst, "dst", dst_stride, length), remote)
    return dst
