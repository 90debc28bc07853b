"""Printing, and checks at run time."""

from __future__ import annotations

from tilewire._language import expect
from tilewire._language.text import Field, concatenate, parts_of, to_str
from tilewire._language.tracing import builder, builtin
from tilewire._language.values import TileLike


@builtin
def printf(format: str, *args: TileLike) -> None:
    """Prints with a C format. A tile prints as nested lists of converted elements."""
    builder().print(expect.string(format, "format"), expect.tiles(args, "args"))


@builtin
def print(*args: object, sep: str = " ", end: str = "\n") -> None:
    """Prints tiles, constants, tuples, dataclasses and f-strings to the standard output."""
    line = concatenate(map(to_str, args), expect.string(sep, "sep"))
    parts = (*parts_of(line), expect.string(end, "end"))
    pattern = "".join(
        part.conversion if isinstance(part, Field) else part.replace("%", "%%") for part in parts
    )
    values = tuple(part.value for part in parts if isinstance(part, Field))
    builder().print(expect.printable(pattern), expect.tiles(values, "args"))


@builtin
def assert_(cond: TileLike, /, message: str | None = None) -> None:
    """Prints `message` and fails the launch unless every element of `cond` is true."""
    text = "" if message is None else expect.string(message, "message")
    builder().assert_that(expect.tile(cond, "cond"), text)
