"""Accesses to one element. None releases, so `fence` and `quiet` keep their meaning."""

from __future__ import annotations

from typing import Any

from tilewire._enums import MemoryOrder, MemoryScope
from tilewire._language import atomics, comm, memory, output
from tilewire._language.values import Array, Scalar, Tile
from tilewire._language.whole_arrays import size_of
from tilewire.nvshmem._operands import first_of, scalar


def _element(array: Array, name: str, pe: Tile) -> tuple[Array, Any]:
    index = first_of(array, name)
    output.assert_(size_of(array) > 0, f"{name} is empty")
    return comm.peer(array, pe), index


def fetch(dst: Array, pe: Tile) -> Tile:
    return memory.load(
        *_element(dst, "dst", pe),
        (),
        memory_order=MemoryOrder.ACQUIRE,
        memory_scope=MemoryScope.SYS,
    )


def g(src: Array, pe: Tile) -> Tile:
    first_of(src, "src")
    return fetch(src, pe)


def p(dst: Array, value: Scalar, pe: Tile) -> None:
    memory.store(
        *_element(dst, "dst", pe),
        scalar(value, "value", dst.dtype),
        memory_order=MemoryOrder.RELAXED,
        memory_scope=MemoryScope.SYS,
    )


def update(how: str, fetches: bool, dst: Array, pe: Tile, value: Scalar = 1) -> Tile | None:
    order = MemoryOrder.ACQUIRE if fetches else MemoryOrder.RELAXED
    array, index = _element(dst, "dst", pe)
    operand = scalar(value, "value", dst.dtype)
    old = atomics.update_elements(how, array, index, operand, True, order, MemoryScope.SYS)
    return old if fetches else None


def compare_swap(dst: Array, cond: Scalar, value: Scalar, pe: Tile) -> Tile:
    array, index = _element(dst, "dst", pe)
    values = scalar(cond, "cond", dst.dtype), scalar(value, "value", dst.dtype)
    return atomics.swap_elements(array, index, *values, True, MemoryOrder.ACQUIRE, MemoryScope.SYS)
