"""The kernel that is being compiled, and the functions that exist only inside one."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from tilewire._core import Builder
from tilewire._errors import StaticException, TileTypeError

if TYPE_CHECKING:
    from tilewire._language.implicit import ImplicitParameters

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass
class Trace:
    """What the language's functions need from the front end."""

    builder: Builder
    # Inlines a call of any callable that a kernel can hold.
    call: Callable[..., Any]
    # The same for one of our own, whose operations take the line of the user's call.
    call_in_place: Callable[..., Any]
    implicit: ImplicitParameters
    n_pes: int  # 0 outside a world
    # The name of the `static_*` function whose argument Python is evaluating, if any.
    static: str | None = None
    is_in_transfer: bool = False


current: ContextVar[Trace] = ContextVar("tilewire_trace")

# The front end calls these directly, where it would read any other function's source.
BUILTINS: set[object] = set()

# From what `function` returns to the code that kernels run, or None if they may not.
TILE_FUNCTIONS: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


class ArgumentError(TileTypeError):
    """An argument of the wrong type. The function that was called completes the message."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


def builder() -> Builder:
    trace = current.get(None)
    if trace is None:
        raise RuntimeError("Tiles and arrays can only be used inside the kernel that made them")
    return trace.builder


def bind(
    name: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments that a call gives, by parameter."""
    try:
        return dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise TileTypeError(f"Invalid call of {name}(): {error}") from None


def _wrap(function: Callable[_P, _R], *, static_too: bool) -> Callable[_P, _R]:
    name = function.__name__

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        trace = current.get(None)
        if trace is None:
            raise RuntimeError(f"{name}() can only be called inside a kernel")
        if trace.static is not None and not static_too:
            raise StaticException(f"{name}() cannot be called inside {trace.static}()")
        try:
            return function(*args, **kwargs)
        except ArgumentError as error:
            message = f'Invalid argument "{error.name}" of {name}(): {error.message}'
            raise TileTypeError(message) from None
        except TypeError:
            bind(name, inspect.signature(function), args, kwargs)
            raise

    BUILTINS.add(checked)
    return checked


def builtin(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Declares a function of the tile language."""
    return _wrap(function, static_too=False)


def arithmetic_builtin(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Declares one that `static_eval` may call too."""
    return _wrap(function, static_too=True)


def inlined(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Declares one that is written as kernel code, for its run-time branches and loops."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        result: _R = current.get().call_in_place(function, *args, **kwargs)
        return result

    BUILTINS.add(call)
    return call


@overload
def function(func: Callable[_P, _R], /) -> Callable[_P, _R]: ...
@overload
def function(
    func: None = None, /, *, host: bool = False, tile: bool = True
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...
@overload
def function(func: Callable[_P, _R], /, *, host: bool, tile: bool = True) -> Callable[_P, _R]: ...
def function(
    func: Callable[..., Any] | None = None, /, *, host: bool = False, tile: bool = True
) -> Any:
    """Says where a function may be called: from kernels (`tile`), and from Python (`host`).

    A kernel can call any plain Python function, so the decorator is optional.
    """
    if func is None:
        return functools.partial(function, host=host, tile=tile)

    @functools.wraps(func)
    def on_host(*args: Any, **kwargs: Any) -> Any:
        if not host:
            raise RuntimeError(
                f"{func.__name__}() can only be called inside a kernel; "
                "declare it with @ct.function(host=True) to call it from Python too"
            )
        return func(*args, **kwargs)

    TILE_FUNCTIONS[on_host] = func if tile else None
    return on_host
