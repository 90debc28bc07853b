"""Turns the arguments of the language's functions into what the builder takes."""

from __future__ import annotations

import enum
from typing import Any, NoReturn, TypeVar

from tilewire import _core
from tilewire._core import Operand
from tilewire._dtypes import DType, as_dtype
from tilewire._enums import MemoryOrder, MemoryScope, PaddingMode, RoundingMode
from tilewire._errors import TileTypeError
from tilewire._language.tracing import ArgumentError
from tilewire._language.values import Array, Tile, constant_of, describe

_Enum = TypeVar("_Enum", bound=enum.Enum)

_ROUNDINGS = {
    RoundingMode.RN: "standard",
    RoundingMode.RZ: "zero",
    RoundingMode.RM: "down",
    RoundingMode.RP: "up",
    RoundingMode.RA: "away",
    RoundingMode.FULL: "full",
    RoundingMode.APPROX: "approx",
}
_SCOPES = {
    MemoryScope.NONE: "none",
    MemoryScope.BLOCK: "block",
    MemoryScope.DEVICE: "device",
    MemoryScope.SYS: "system",
}


def refuse(value: object, name: str, wanted: str) -> NoReturn:
    hint = ""
    if "constant" in wanted and any(isinstance(constant_of(x), Tile) for x in _items(value)):
        hint = "; a parameter becomes a constant with the annotation ct.Constant"
    raise ArgumentError(name, f"Expected {wanted}, but got {describe(value)}{hint}")


def _items(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and -(2**63) <= value < 2**63


def tile(value: object, name: str) -> Operand:
    if isinstance(value, Tile):
        return value._operand
    if not isinstance(value, int | float):
        refuse(value, name, "a tile or a scalar")
    return Operand.literal(value)


def tiles(value: object, name: str) -> list[Operand]:
    """A tuple of tiles, or one tile that stands for a tuple of one."""
    return [tile(item, name) for item in _items(value)]


def array(value: object, name: str = "array") -> Operand:
    if not isinstance(value, Array):
        refuse(value, name, "an array")
    return value._operand


def integer(value: object, name: str) -> int:
    constant = constant_of(value)
    if not _is_integer(constant):
        refuse(value, name, "a constant integer")
    return int(constant)


def optional_integer(value: object, name: str) -> int | None:
    return None if value is None else integer(value, name)


def integers(value: object, name: str) -> list[int]:
    """A constant tuple of integers, or one integer that stands for a tuple of one."""
    constants = [constant_of(item) for item in _items(value)]
    if not all(map(_is_integer, constants)):
        refuse(value, name, "a tuple of constant integers")
    return list(map(int, constants))


def shape(value: object, name: str = "shape") -> list[int]:
    extents = integers(value, name)
    try:
        _core.check_shape(extents)
    except TileTypeError as error:
        raise ArgumentError(name, error.message) from None
    return extents


def boolean(value: object, name: str) -> bool:
    constant = constant_of(value)
    if not isinstance(constant, bool):
        refuse(value, name, "a constant bool")
    return constant


def string(value: object, name: str) -> str:
    if not isinstance(value, str):
        refuse(value, name, "a constant string")
    return printable(value)


def printable(text: str) -> str:
    """`text` without what a C string in UTF-8 cannot hold."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace").decode()


def one_of(value: object, name: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        refuse(value, name, f"one of {', '.join(map(repr, choices))}")
    return value


def dtype(value: object, name: str = "dtype") -> DType:
    found = as_dtype(value)
    if found is None:
        refuse(value, name, "a dtype")
    return found


def member(value: object, name: str, kind: type[_Enum]) -> _Enum:
    """A member of `kind`, which may be given by its name."""
    if isinstance(value, str) and value in kind.__members__:
        return kind[value]
    if not isinstance(value, kind):
        refuse(value, name, f"a {kind.__name__}, or one of the names {', '.join(kind.__members__)}")
    return value


def rounding(value: object) -> str | None:
    if value is None:
        return None
    mode = member(value, "rounding_mode", RoundingMode)
    if mode not in _ROUNDINGS:
        raise ArgumentError("rounding_mode", f"{mode} does not apply to this operation")
    return _ROUNDINGS[mode]


def float_options(
    rounding_mode: object = None, flush_to_zero: object = False, propagate_nan: object = False
) -> _core.FloatOptions:
    return _core.FloatOptions(
        rounding(rounding_mode),
        boolean(flush_to_zero, "flush_to_zero"),
        boolean(propagate_nan, "propagate_nan"),
    )


def tiling(source: Operand, tile_shape: list[int], order: object) -> _core.Tiling:
    if isinstance(order, str):
        reverse = one_of(order, "order", ("C", "F")) == "F"
        return _core.Tiling(tile_shape, list(reversed(range(source.rank))) if reverse else None)
    return _core.Tiling(tile_shape, integers(order, "order"))


def access(
    *,
    padding_mode: object = PaddingMode.UNDETERMINED,
    check_bounds: object = True,
    latency: object = None,
    allow_tma: object = None,
    memory_order: object = MemoryOrder.WEAK,
    memory_scope: object = MemoryScope.NONE,
) -> _core.Access:
    padding = member(padding_mode, "padding_mode", PaddingMode)
    scope = member(memory_scope, "memory_scope", MemoryScope)
    if scope not in _SCOPES:
        raise ArgumentError("memory_scope", f"Tiles have no {scope}; use MemoryScope.DEVICE")
    return _core.Access(
        "any" if padding is PaddingMode.UNDETERMINED else padding.value,
        boolean(check_bounds, "check_bounds"),
        optional_integer(latency, "latency"),
        allow_tma is None or boolean(allow_tma, "allow_tma"),
        member(memory_order, "memory_order", MemoryOrder).value,
        _SCOPES[scope],
    )


def elements(source: object, indices: object, mask: object = None) -> _core.Elements:
    active = None if mask is None else tile(mask, "mask")
    return _core.Elements(array(source), tiles(indices, "indices"), active)
