"""The border with ordinary Python: globals and `static_eval`, in and out."""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from tilewire._core import Operand
from tilewire._dtypes import as_dtype
from tilewire._errors import (
    StaticException,
    TileError,
    TileStaticEvalError,
    TileTypeError,
    python_frames,
)
from tilewire._frontend.scopes import Scope, Unusable, find_global
from tilewire._frontend.syntax import mentioned_names
from tilewire._interop import is_numpy_scalar
from tilewire._language.structure import (
    Composite,
    is_instance_of_dataclass,
    map_children,
    map_leaves,
    split,
)
from tilewire._language.tracing import builder, current
from tilewire._language.values import Symbolic, Tile, constant_of
from tilewire._language.views import Layout


@dataclass(frozen=True, eq=False)
class Range:
    """A `range` whose bounds may be run-time scalars."""

    start: Any
    stop: Any
    step: Any

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop, self.step))


def check_dataclass(cls: type) -> None:
    def refuse(problem: str) -> None:
        raise TileTypeError(f"A kernel cannot use the dataclass {cls.__name__}: {problem}")

    if "__dataclass_params__" not in vars(cls):
        refuse("it derives from a dataclass, but has no @dataclass of its own")
    if not vars(cls)["__dataclass_params__"].frozen:
        refuse("it needs frozen=True")
    if any(
        "__new__" in vars(base)
        for base in cls.__mro__
        if base.__module__ not in ("builtins", "typing")
    ):
        refuse("it has a __new__ of its own")
    for field in dataclasses.fields(cls):
        if not field.init:
            refuse(f"its field {field.name} has init=False")
        if field.default_factory is not dataclasses.MISSING:
            refuse(f"its field {field.name} has a default_factory")


def from_python(value: Any) -> Any:
    """A Python object as a kernel's value."""
    if value is None or type(value) in (bool, float, str, FunctionType, ModuleType):
        return value
    if (
        isinstance(value, Symbolic | Composite | Layout | enum.Enum)
        or value is ...
        or value is NotImplemented
    ):
        return value
    if (dtype := as_dtype(value)) is not None:
        return dtype
    if is_numpy_scalar(value) and (dtype := as_dtype(value.dtype)):
        return Tile(builder().astype(Operand.literal(value.item()), dtype))
    for kind in (int, float, str):
        if isinstance(value, kind):
            return kind(value) if kind is str else Operand.literal(kind(value)).constant
    if isinstance(value, range):
        return Range(value.start, value.stop, value.step)
    if is_instance_of_dataclass(value):
        check_dataclass(type(value))
    if isinstance(value, MethodType) and isinstance(value.__self__, type):
        return value
    if isinstance(value, BuiltinMethodType) and value.__qualname__ == "str.join":
        return MethodType(str.join, value.__self__)
    if split(value) is not None:
        return map_children(value, from_python)
    if isinstance(value, ModuleType) or callable(value):
        return value
    advice = (
        "pass an array as an argument"
        if hasattr(value, "shape")
        else "use a tuple or a frozen dataclass, or read it under ct.static_eval"
    )
    raise TileTypeError(f"A {type(value).__name__} cannot be a constant of a kernel; {advice}")


def to_python(value: Any) -> Any:
    return map_leaves(value, constant_of)


def name_and_text(error: BaseException) -> str:
    text = error.message if isinstance(error, TileError) else str(error)
    return type(error).__name__ + (text and f": {text}")


class StaticExpression:
    """An argument of `static_eval` or of another `static_*` function, which Python evaluates."""

    def __init__(self, caller: str, node: ast.expr, scope: Scope, origin: FunctionType) -> None:
        self._caller = caller
        self._code, names = _compile(node, origin.__code__.co_filename)
        self._namespace: dict[str, Any] = {}
        self._unusable: dict[str | None, Unusable] = {}
        for name in names:
            owner = scope.owner_of(name)
            value = find_global(origin, name) if owner is None else to_python(owner.read(name))
            if not isinstance(value, Unusable):
                self._namespace[name] = value
            elif owner is not None:
                self._unusable[name] = value

    def evaluate(self, finish: Callable[[Any], Any] = lambda value: value) -> Any:
        """`finish` runs on the result under the same rules."""
        with self._running():
            return finish(eval(self._code, self._namespace))

    @contextmanager
    def _running(self) -> Iterator[None]:
        trace = current.get()
        trace.static = self._caller
        try:
            yield
        except TileStaticEvalError as error:
            error.python_frames = python_frames(error, self._caller)
            raise
        except Exception as error:
            if isinstance(error, NameError) and error.name in self._unusable:
                self._unusable[error.name].fail()
            raised = StaticException(f"{self._caller}() raised {name_and_text(error)}")
            raised.python_frames = python_frames(error, self._caller)
            raise raised from error
        finally:
            trace.static = None


@functools.lru_cache(maxsize=1024)
def _compile(node: ast.expr, filename: str) -> tuple[Any, list[str]]:
    return compile(ast.Expression(node), filename, "eval"), mentioned_names(node)
