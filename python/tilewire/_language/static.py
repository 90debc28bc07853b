"""Python at compile time. The front end recognises the `static_*` functions by name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn, TypeVar

from tilewire._errors import TileStaticAssertionError, TileSyntaxError
from tilewire._language.structure import leaves
from tilewire._language.tracing import builtin
from tilewire._language.values import Symbolic, constant_of, describe

_T = TypeVar("_T")
_Exception = TypeVar("_Exception", bound=BaseException)


def refuse_indirect_call(name: str) -> NoReturn:
    raise TileSyntaxError(f"{name}() must be called by its own name, as in ct.{name}(...)")


@builtin
def static_eval(expr: _T, /) -> _T:
    """Has Python itself evaluate `expr` while the kernel compiles.

    Constants appear as Python values. Tiles and arrays appear as stand-ins with `dtype`, `shape`
    and arithmetic.
    """
    refuse_indirect_call("static_eval")


@builtin
def static_assert(condition: bool, message: object = None, /) -> None:
    """Stops the compilation unless `condition` holds. Both are evaluated as by `static_eval`."""
    refuse_indirect_call("static_assert")


def static_iter(iterable: Iterable[_T]) -> Iterable[_T]:
    """Unrolls a `for` loop or a tuple comprehension over what `static_eval` gives.

    Outside a kernel it returns `iterable`.
    """
    return iterable


def static_exception(exc: _Exception, /) -> _Exception:
    """`raise ct.static_exception(exc)` stops the compilation with a `StaticException`.

    That happens wherever the compiler reaches it, so also under a run-time `if`. `exc` is evaluated
    as by `static_eval`. Outside a kernel it returns `exc`.
    """
    return exc


@builtin
def ensure_constant(value: _T, /) -> _T:
    """Gives `value`, and stops the compilation unless it is a constant."""
    if any(isinstance(constant_of(leaf), Symbolic) for leaf in leaves(value)):
        raise TileStaticAssertionError(
            f"Static assertion failed: {describe(value)} is not a compile-time constant"
        )
    return value
