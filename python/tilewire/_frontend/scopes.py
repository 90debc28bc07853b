"""Variables, and the functions that capture them."""

from __future__ import annotations

import builtins
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NoReturn

from tilewire._errors import TileError, TileStaticEvalError, TileSyntaxError, TileTypeError
from tilewire._frontend.syntax import Code, mentioned_names
from tilewire._language.structure import Composite, Keywords, map_children

Variables = dict[str, Any]


class Unusable:
    """What a variable holds when reading it is an error. Until then it does no harm."""

    def __init__(self, message: str, kind: type[TileError] = TileTypeError) -> None:
        self.message, self.kind = message, kind

    def fail(self) -> NoReturn:
        raise self.kind(self.message)


def undefined(name: str) -> Unusable:
    return Unusable(f"Undefined variable `{name}`", TileSyntaxError)


def find_global(function: FunctionType, name: str) -> Any:
    """What `name` means around a Python function: a closure cell, a global or a built-in."""
    if name in function.__code__.co_freevars and function.__closure__:
        try:
            return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
        except ValueError:
            return undefined(name)
    if name in function.__globals__:
        return function.__globals__[name]
    return getattr(builtins, name) if hasattr(builtins, name) else undefined(name)


@dataclass(eq=False)
class Scope:
    """The variables of one call, or of one comprehension."""

    names: Collection[str]
    variables: Variables
    parent: Scope | None
    finished: bool = False

    def owner_of(self, name: str) -> Scope | None:
        scope: Scope | None = self
        while scope is not None and name not in scope.names:
            scope = scope.parent
        return scope

    def read(self, name: str) -> Any:
        return self.variables[name] if name in self.variables else undefined(name)


@dataclass(eq=False)
class Closure(Composite):
    """A function as a kernel's value.

    While the function that defined it runs, it reads that one's variables through `parent`, and so
    sees later assignments. Once it is returned it holds their values, in `captured`, and can be
    merged with its twin from another branch like any other container.
    """

    code: Code
    origin: FunctionType  # The outermost Python function around it, which has the globals.
    defaults: Variables
    parent: Scope | None = None
    captured: Variables = field(default_factory=dict)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TileStaticEvalError(
            f"{self.code.name}() is defined inside the kernel, so Python cannot call it"
        )

    def split(self) -> tuple[object, Sequence[Any]]:
        children = [Keywords(self.defaults), Keywords(self.captured)]
        return (self.code, self.origin, self.parent), children

    def rebuild(self, children: Sequence[Any]) -> Closure:
        return Closure(self.code, self.origin, children[0], self.parent, children[1])

    def enclosing_scope(self) -> Scope | None:
        if not self.captured:
            return self.parent
        return Scope(self.captured, self.captured, self.parent, finished=True)


def detach(value: Any, leaving: Scope, pending: tuple[Closure, ...] = ()) -> Any:
    """Makes the closures in `value` hold what they read from `leaving`, as it is now."""
    if not isinstance(value, Closure):
        return map_children(value, lambda child: detach(child, leaving, pending))
    if value in pending:  # It calls itself.
        return value
    captured = dict(value.captured)
    scope = value.parent
    while scope is not None and (scope is leaving or scope.finished):
        for name in mentioned_names(value.code.node):
            if name in scope.names and name not in value.code.locals:
                captured.setdefault(name, scope.read(name))
        scope = scope.parent
    held = detach((Keywords(value.defaults), Keywords(captured)), leaving, (*pending, value))
    return Closure(value.code, value.origin, held[0], scope, held[1])
