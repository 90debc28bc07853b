"""What NVSHMEM's calls ask of their operands."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any

from tilewire._dtypes import DType, int32
from tilewire._language import expect, output, shapes
from tilewire._language.tracing import inlined
from tilewire._language.values import Array, Scalar, Tile, constant_of
from tilewire._language.whole_arrays import is_contiguous, run_of, size_of


def scalar(value: object, name: str, dtype: DType) -> Tile:
    """A number, an enum's member or a scalar tile, converted as C would."""
    if isinstance(value, enum.Enum):
        value = value.value
    if not isinstance(value, int | float | Tile) or getattr(value, "ndim", 0) != 0:
        expect.refuse(value, name, "a scalar")
    return shapes.astype(value, dtype)


def first_of(array: object, name: str) -> tuple[int, ...]:
    """The index of the element that a pointer to the array would point to."""
    return (0,) * expect.array(array, name).rank


def contiguous(array: Any, name: str, count: Scalar, start: Scalar = 0) -> Array:
    """`count` of its elements. NVSHMEM would run past the end, or into the gaps."""
    expect.array(array, name)
    output.assert_(is_contiguous(array), f"{name} is not contiguous")
    fits = (size_of(array) - start >= count) & (scalar(count, "count", size_of(array).dtype) >= 0)
    output.assert_(fits, f"{name} is too short for the transfer")
    return run_of(array, start, count)


def flattened(tile: Tile, name: str, count: Scalar) -> Tile:
    output.assert_(size_of(tile) >= count, f"{name} is too short for the transfer")
    return tile.reshape((math.prod(tile.shape),))


@inlined
def _switch(chosen: Tile, members: Any, action: Any, arguments: Any) -> Any:
    if len(members) == 1 or chosen == members[0].value:
        return action(members[0], *arguments)
    return _switch(chosen, members[1:], action, arguments)


def for_member(
    value: object, name: str, kind: type[enum.IntEnum], action: Callable[..., Any], *arguments: Any
) -> Any:
    """`action(member, *arguments)`, for a member that may be known only at run time."""
    chosen = scalar(value, name, int32)
    wanted = f"a {kind.__name__}"
    if isinstance(number := constant_of(chosen), int):
        if number not in list(kind):
            expect.refuse(number, name, wanted)
        return action(kind(number), *arguments)
    output.assert_(
        (chosen >= min(kind).value) & (chosen <= max(kind).value), f"{name} is not {wanted}"
    )
    return _switch(chosen, tuple(kind), action, arguments)
