"""The exceptions, and how they show the user's source."""

from __future__ import annotations

import builtins
import contextlib
import linecache
import os
import sys
import traceback
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

_TAB_WIDTH = 4
_MAX_FRAMES_SHOWN = 24


@dataclass(frozen=True, eq=False, repr=False)
class Location:
    """A span of source. Lines count from 1; columns are UTF-8 byte offsets from 0."""

    filename: str
    function: str
    line: int
    col: int
    last_line: int
    end_col: int
    call_site: Location | None = None

    def __repr__(self) -> str:
        return f"{self.filename}:{self.line}:{self.col}"

    def frames(self) -> list[Location]:
        """This span and the calls that led to it, outermost first."""
        chain = [self]
        while (caller := chain[-1].call_site) is not None:
            chain.append(caller)
        return chain[::-1]


def _display_width(text: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text.expandtabs(_TAB_WIDTH)
        if not unicodedata.combining(character)
    )


def _format_frame(frame: Location) -> str:
    source = linecache.getline(frame.filename, frame.line).rstrip("\r\n").lstrip("\ufeff")
    one_line = frame.last_line <= frame.line

    def width_before(offset: int) -> int:
        if not source:
            return offset
        return _display_width(source.encode(errors="replace")[:offset].decode(errors="ignore"))

    start = width_before(frame.col)
    stop = max(start + 1, width_before(frame.end_col) if one_line else _display_width(source))
    lines = f"line {frame.line}" if one_line else f"lines {frame.line}--{frame.last_line}"
    columns = f"col {start + 1}" if stop == start + 1 else f"col {start + 1}-{stop}"
    heading = f'    "{frame.filename}", {lines}, {columns}, in {frame.function}:\n'
    if not source:
        return heading
    text = source.expandtabs(_TAB_WIDTH)
    margin = len(text) - len(text.lstrip())
    carets = " " * (start - margin) + "^" * (stop - start)
    return f"{heading}        {text.strip()}\n        {carets}\n"


def _format_frames(frames: Sequence[Location]) -> str:
    if len(frames) <= _MAX_FRAMES_SHOWN:
        return "".join(map(_format_frame, frames))
    half = _MAX_FRAMES_SHOWN // 2
    gap = f"    ... {len(frames) - 2 * half} more calls ...\n"
    return "".join([*map(_format_frame, frames[:half]), gap, *map(_format_frame, frames[-half:])])


def format_location(location: Location | None) -> str:
    return "Unknown location" if location is None else _format_frames(location.frames())


def python_frames(error: BaseException, caller: str) -> tuple[Location, ...]:
    """The user's frames that `error` came through, from the expression of the function `caller`."""

    def locate(frame: traceback.FrameSummary) -> Location:
        line = frame.lineno or 0
        whole = len(linecache.getline(frame.filename, line).rstrip().encode(errors="replace"))
        # Python has the last three from 3.11 on.
        col = getattr(frame, "colno", None)
        return Location(
            frame.filename,
            f"{caller}()" if frame.name == "<module>" else f"{frame.name}, under {caller}()",
            line,
            whole - len((frame.line or "").encode(errors="replace")) if col is None else col,
            getattr(frame, "end_lineno", None) or line,
            getattr(frame, "end_colno", None) or whole,
        )

    ours = os.path.dirname(__file__) + os.sep, contextlib.__file__
    frames = traceback.extract_tb(error.__traceback__)
    return tuple(locate(frame) for frame in frames if not frame.filename.startswith(ours))


def users_line() -> tuple[bytes, str, int]:
    """The file, function and line from which this thread has called the package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "tilewire":
        frame = frame.f_back
    return os.fsencode(frame.f_code.co_filename), frame.f_code.co_name, frame.f_lineno


class TileError(Exception):
    """The base of every error in a kernel. `loc` is where in the source it arose."""

    def __init__(self, message: str, loc: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.loc = loc

    def __str__(self) -> str:
        return f"{self.message}\n{format_location(self.loc)}"


class UnsupportedSyntaxError(TileError):
    """The kernel uses Python syntax outside the tile language."""


class TypeCheckingError(TileError):
    """An operand or argument has the wrong type, dtype or shape."""


class InvalidValueError(TileError):
    """A compile-time value is out of range."""


class RecursionLimitError(TileError):
    """Calls nest too deeply to be inlined."""


class UnsupportedFeatureError(TileError):
    """The kernel passes a stated limit, or needs something that the target lacks."""


class StaticEvalError(TileError):
    """An expression under `static_eval`, `static_assert` or `static_iter` failed."""

    # Those inside the expression, outermost first. `loc` is the expression's place in the kernel.
    python_frames: tuple[Location, ...] = ()

    def __str__(self) -> str:
        return super().__str__() + _format_frames(self.python_frames)


class StaticException(StaticEvalError):
    """The kernel raises a `static_exception`, or Python raised inside a `static_eval`."""


class StaticAssertionError(TileError):
    """`static_assert` or `ensure_constant` did not hold."""


class UnsupportedCallError(TileError):
    """The kernel calls something that has no Python source and no tile meaning."""


class InternalError(TileError):
    """A fault in Tilewire itself."""


class CompilerExecutionError(InternalError):
    """The GPU compiler refused the generated code."""


class CompilerTimeoutError(InternalError):
    """The GPU compiler ran past `compiler_timeout`."""


TileSyntaxError = UnsupportedSyntaxError
TileTypeError = TypeCheckingError
TileValueError = InvalidValueError
TileRecursionError = RecursionLimitError
TileUnsupportedFeatureError = UnsupportedFeatureError
TileStaticEvalError = StaticEvalError
TileStaticAssertionError = StaticAssertionError
TileInternalError = InternalError
TileCompilerExecutionError = CompilerExecutionError
TileCompilerTimeoutError = CompilerTimeoutError


class CommError(TileError):
    """The base of every error in communication between PEs."""

    def __str__(self) -> str:
        # Many arise on the host, where the traceback already says where.
        return self.message if self.loc is None else super().__str__()


class CommTimeoutError(CommError):
    """A wait or a collective outlasted the world's timeout."""


class PeerFailedError(CommError):
    """Another PE failed, so this one was stopped."""


class DeadlockError(CommError):
    """Every PE is blocked or has finished, so no wait can end."""


class UnreachableError(CommError):
    """A world cannot start, since no transport joins its GPUs. Every PE raises this."""


class RaceError(CommError):
    """The checker found accesses that nothing orders, or one to memory that it must not touch."""


def make_error(class_name: str, message: str, location: Location | None) -> Exception:
    """The exception for a C++ `tilewire::Error`: one of the classes above, or a built-in one."""
    if class_name in globals():
        own: type[TileError] = globals()[class_name]
        return own(message, location)
    built_in: type[Exception] = getattr(builtins, class_name)
    return built_in(message if location is None else f"{message}\n{format_location(location)}")
