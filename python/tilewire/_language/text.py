"""Strings that show run-time values, as f-strings, `str` and `repr` make them."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tilewire._dtypes import DType
from tilewire._errors import TileTypeError
from tilewire._language.tracing import current
from tilewire._language.values import Tile, constant_of, describe, operand_of

_FORMAT_SPEC = re.compile(
    r"(?P<align>[<>]?)(?P<sign>[-+ ]?)(?P<rest>#?\d*(?:\.\d+)?)(?P<kind>[doxXeEfFgG]?)"
)


@dataclass(frozen=True, eq=False)
class Field:
    """A number or a tile, and the C conversion that prints each element."""

    value: Any
    conversion: str


@dataclass(frozen=True, eq=False)
class Text:
    """A string that is not a constant. It can only be joined to others and printed."""

    parts: tuple[str | Field, ...]


def parts_of(text: str | Text) -> tuple[str | Field, ...]:
    return text.parts if isinstance(text, Text) else (text,)


def concatenate(texts: Iterable[str | Text], separator: str | Text = "") -> str | Text:
    between = parts_of(separator)
    parts = [part for text in texts for part in (*between, *parts_of(text))][len(between) :]
    strings = [part for part in parts if isinstance(part, str)]
    return "".join(strings) if len(strings) == len(parts) else Text(tuple(parts))


def _field(value: Any, spec: str) -> Text:
    match = _FORMAT_SPEC.fullmatch(spec)
    if match is None:
        raise TileTypeError(f"A kernel cannot print with the format {spec!r}")
    operand = operand_of(value)
    assert operand is not None
    kind = match["kind"] or ("f" if "float" in operand.dtype.name else "d")
    if kind == "d" and operand.dtype.name.startswith("uint"):
        kind = "u"
    flags = "-" * (match["align"] == "<") + match["sign"].strip("-")
    return Text((Field(value, f"%{flags}{match['rest']}{kind}"),))


def _own_method(value: object, name: str) -> FunctionType | None:
    """The method that the user wrote, as against one that `object` or `dataclass` gave."""
    method = getattr(type(value), name)
    return method if isinstance(method, FunctionType) and not is_generated(method) else None


def is_generated(method: Callable[..., Any]) -> bool:
    """Whether `dataclass` wrote `method`."""
    return getattr(method, "__wrapped__", method).__code__.co_filename == "<string>"


def _call_for_text(method: FunctionType, value: object) -> str | Text:
    text = current.get().call(method, value)
    if not isinstance(text, str | Text):
        raise TileTypeError(f"{method.__name__} must return a string, not {describe(text)}")
    return text


def _quote(text: Text) -> str | Text:
    # Numbers hold no quotes, so a placeholder can stand for each while Python chooses the quotes.
    mark = "\U0010fffd"
    quoted = repr("".join(part if isinstance(part, str) else mark for part in text.parts))
    first, *others = quoted.split(repr(mark)[1:-1])
    fields = [Text((part,)) for part in text.parts if isinstance(part, Field)]
    return concatenate([first, *(x for pair in zip(fields, others, strict=False) for x in pair)])


def to_repr(value: Any) -> str | Text:
    if isinstance(value, str | enum.Enum | DType | None):
        return repr(value)
    if isinstance(value, Text):
        return _quote(value)
    if isinstance(value, Tile | int | float):
        constant = constant_of(value)
        return str(int(constant)) if isinstance(constant, int) else _field(value, "")
    if isinstance(value, tuple):
        items = concatenate(map(to_repr, value), ", ")
        return concatenate(["(", items, ",)" if len(value) == 1 else ")"])
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        raise TileTypeError(f"A kernel cannot turn {describe(value)} into text")
    if method := _own_method(value, "__repr__"):
        return _call_for_text(method, value)
    name = type(value).__name__
    if type(value).__repr__ is object.__repr__:
        return f"<{name} object>"
    shown = [
        concatenate([f"{field.name}=", to_repr(getattr(value, field.name))])
        for field in dataclasses.fields(value)
        if field.repr
    ]
    return concatenate([f"{name}(", concatenate(shown, ", "), ")"])


def to_str(value: Any) -> str | Text:
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, str | Text):
        return value
    if dataclasses.is_dataclass(value) and (method := _own_method(value, "__str__")):
        return _call_for_text(method, value)
    return to_repr(value)


def to_formatted(value: Any, spec: str) -> str | Text:
    """`f"{value:spec}"`."""
    if dataclasses.is_dataclass(value) and _own_method(value, "__format__"):
        raise TileTypeError(f"A kernel cannot run {type(value).__name__}.__format__")
    if not spec:
        return to_str(value)
    if not isinstance(value, Tile | int | float):
        raise TileTypeError(f"The format {spec!r} is for numbers, not for {describe(value)}")
    return _field(value, spec)
