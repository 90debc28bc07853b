"""Atomic updates. They index like `gather`, act element by element, and give the old values."""

from __future__ import annotations

from tilewire._enums import MemoryOrder, MemoryScope
from tilewire._language import expect
from tilewire._language.tracing import builder, builtin
from tilewire._language.values import Array, Index, Tile, TileLike


def update_elements(
    how: str,
    array: object,
    indices: object,
    update: object,
    check_bounds: object,
    order: object,
    scope: object,
    mask: object = None,
) -> Tile:
    elements = expect.elements(array, indices, mask)
    access = expect.access(check_bounds=check_bounds, memory_order=order, memory_scope=scope)
    return Tile(builder().atomic(how, elements, expect.tile(update, "update"), access))


def swap_elements(
    array: object,
    indices: object,
    expected: object,
    desired: object,
    check_bounds: object,
    order: object,
    scope: object,
    mask: object = None,
) -> Tile:
    elements = expect.elements(array, indices, mask)
    values = expect.tile(expected, "expected"), expect.tile(desired, "desired")
    access = expect.access(check_bounds=check_bounds, memory_order=order, memory_scope=scope)
    return Tile(builder().atomic_cas(elements, *values, access))


@builtin
def atomic_cas(
    array: Array,
    indices: Index,
    expected: TileLike,
    desired: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Replaces each element that has the bits of `expected` with `desired`."""
    return swap_elements(
        array, indices, expected, desired, check_bounds, memory_order, memory_scope
    )


@builtin
def atomic_xchg(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Replaces each element with `update`."""
    return update_elements("set", array, indices, update, check_bounds, memory_order, memory_scope)


@builtin
def atomic_add(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Adds `update` to each element."""
    return update_elements("add", array, indices, update, check_bounds, memory_order, memory_scope)


@builtin
def atomic_max(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Raises each integer to at least `update`."""
    return update_elements("max", array, indices, update, check_bounds, memory_order, memory_scope)


@builtin
def atomic_min(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Lowers each integer to at most `update`."""
    return update_elements("min", array, indices, update, check_bounds, memory_order, memory_scope)


@builtin
def atomic_and(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Sets each integer to `old & update`."""
    return update_elements("and", array, indices, update, check_bounds, memory_order, memory_scope)


@builtin
def atomic_or(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Sets each integer to `old | update`."""
    return update_elements("or", array, indices, update, check_bounds, memory_order, memory_scope)


@builtin
def atomic_xor(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Sets each integer to `old ^ update`."""
    return update_elements("xor", array, indices, update, check_bounds, memory_order, memory_scope)
