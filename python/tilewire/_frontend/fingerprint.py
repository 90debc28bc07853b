"""A digest of all that a function would compile to: its code, and every value that it can read.

Two functions with one digest compile alike, so a `lambda` that is made anew for each launch finds
its kernel, and one whose global has changed does not.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import pickle
from collections.abc import Iterator
from contextvars import ContextVar
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from tilewire._dtypes import DType
from tilewire._frontend.libraries import is_library
from tilewire._frontend.scopes import find_global
from tilewire._frontend.versions import nested_code
from tilewire._language.tracing import BUILTINS

# A variable from outside a function, and the attributes that follow it, as in `config.gelu.slope`.
_Path = tuple[str, ...]

# The methods that run without being named.
_IMPLICIT = "__call__", "__getattr__", "__getitem__", "__init__", "__post_init__"


def fingerprint(function: FunctionType) -> tuple[bytes, list[object]]:
    """The digest, and the objects whose addresses it holds. It is valid while those live."""
    digest = hashlib.blake2b(digest_size=16)
    walk = _Walk(SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
    walk.run(function)
    return digest.digest(), walk.addressed


class _Walk(pickle.Pickler):
    """Pickle gives the state of whatever `static_eval` might look into, exactly and with cycles.

    What it would save by name alone, the functions, modules and classes, is followed here.
    """

    def run(self, function: FunctionType) -> None:
        self.addressed: list[object] = []
        self._functions = [function]
        # Modules and classes that are used as values: any name in the code may be their attribute.
        self._namespaces: list[tuple[Any, set[str]]] = []
        self._names = set(_IMPLICIT)
        done = 0
        while True:
            if done < len(self._functions):
                self.dump(self._read_by(self._functions[done]))
                done += 1
            elif attributes := list(self._new_attributes()):
                self.dump(attributes)
            else:
                return

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        reduced = self._reduce(value)
        return reduced if isinstance(reduced, tuple) else (tuple, (reduced,))

    def _reduce(self, value: Any) -> tuple[Any, ...] | list[object]:
        """Pickle's own recipe, or a list that stands for the value."""
        if isinstance(value, FunctionType) and value not in BUILTINS:
            if value not in self._functions:
                self._functions.append(value)
            return ["function", self._functions.index(value)]
        if isinstance(value, MethodType):
            return ["method", value.__func__, value.__self__]
        if isinstance(value, MappingProxyType):
            return ["mapping", dict(value)]
        if isinstance(value, ContextVar):
            return ["context variable", self._address(value), value.get(None)]
        if isinstance(value, property):
            return ["property", value.fget]
        if isinstance(value, staticmethod | classmethod):
            return [type(value).__name__, value.__func__]
        if isinstance(value, ModuleType | type):
            owners = value.__mro__[:-1] if isinstance(value, type) else [value]
            root = self._functions[0]
            self._namespaces += [(owner, set()) for owner in owners if not is_library(owner, root)]
        elif not isinstance(value, FunctionType | DType):
            try:
                if isinstance(recipe := value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), tuple):
                    return recipe
            except Exception:
                pass  # It shows no state, as a lock or a file does not.
        return ["object", self._address(value)]

    def _address(self, value: object) -> int:
        self.addressed.append(value)
        return id(value)

    def _read_by(self, function: FunctionType) -> list[object]:
        paths, names = _outside_reads(function.__code__)
        if is_library(function, self._functions[0]):
            # Its cells may hold one of the program's functions, as a decorator's do.
            paths = [(name,) for name in function.__code__.co_freevars]
        else:
            self._names |= names
        values = [_follow(function, path) for path in paths]
        return [
            self._address(function.__code__),
            function.__defaults__,
            function.__kwdefaults__,
            vars(function),
            values,
        ]

    def _new_attributes(self) -> Iterator[tuple[int, str, object]]:
        for owner, seen in self._namespaces:
            for name in sorted(vars(owner).keys() & self._names - seen):
                seen.add(name)
                yield id(owner), name, vars(owner)[name]


def _follow(function: FunctionType, path: _Path) -> object:
    value = find_global(function, path[0])
    for name in path[1:]:
        try:
            value = getattr(value, name)
        except Exception:
            break  # The read is in dead code, or is of a property that only a kernel can run.
    return value


@functools.lru_cache(maxsize=1024)
def _outside_reads(code: CodeType) -> tuple[list[_Path], set[str]]:
    """The paths that start at a global or a closure cell, and all that may name an attribute."""
    paths: list[list[str]] = []
    names: set[str] = set()
    for each in nested_code(code):
        names.update(each.co_names, (text for text in each.co_consts if isinstance(text, str)))
        path: list[str] = []
        for step in dis.get_instructions(each):
            is_cell = step.opname == "LOAD_DEREF" and step.argval in code.co_freevars
            if is_cell or step.opname == "LOAD_GLOBAL":
                paths.append(path := [step.argval])
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                path = []
    return list(dict.fromkeys(map(tuple, paths))), names
