"""Calls: the language's own functions run, and every other function is inlined."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import weakref
from types import CodeType, FunctionType, MethodType
from typing import Any

from tilewire._core import Builder
from tilewire._dtypes import DType
from tilewire._errors import TileSyntaxError, TileTypeError, UnsupportedCallError
from tilewire._frontend import elementwise, python_builtins
from tilewire._frontend.dataclass_methods import method_of
from tilewire._frontend.host import from_python
from tilewire._frontend.progress import Progress
from tilewire._frontend.scopes import Closure, Variables, find_global
from tilewire._frontend.source import parse_function
from tilewire._frontend.statements import ContextManager, Evaluator
from tilewire._frontend.syntax import Checker, Code
from tilewire._language.structure import Keywords, is_instance_of_dataclass
from tilewire._language.tracing import BUILTINS, TILE_FUNCTIONS, bind
from tilewire._language.values import Slice, describe

# Every function that `contextmanager` returns has this code.
_CONTEXT_MANAGER_CODE = contextlib.contextmanager(lambda: iter(())).__code__

# Reloading a module in a notebook gives its functions new code, so the key is checked against that.
_checked: weakref.WeakKeyDictionary[FunctionType, tuple[CodeType, Code]] = (
    weakref.WeakKeyDictionary()
)


class Inliner:
    def __init__(self, builder: Builder) -> None:
        self.progress = Progress(builder, self.call)

    def closure_for(self, function: FunctionType) -> Closure:
        compiled, code = _checked.get(function, (None, None))
        if code is None or compiled is not function.__code__:
            code = Code(parse_function(function), function.__code__.co_filename)
            site = self.progress.builder.call_site(os.fsencode(code.filename), code.name)
            locate = functools.partial(self.progress.locate, site)
            Checker(code, frozenset(), functools.partial(find_global, function), locate).check()
            _checked[function] = function.__code__, code
        positional = function.__code__.co_varnames[: function.__code__.co_argcount]
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        return Closure(code, function, defaults | (function.__kwdefaults__ or {}))

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(callee, MethodType):
            return self.call(callee.__func__, callee.__self__, *args, **kwargs)
        if isinstance(callee, Closure):
            return self._inline(callee, args, kwargs)
        if method := method_of(callee, "__call__"):
            return self.call(method, *args, **kwargs)
        if not callable(callee) or is_instance_of_dataclass(callee):
            raise TileTypeError(f"Cannot call {describe(callee)}")
        if isinstance(callee, functools.partial):
            given = from_python(Keywords(callee.keywords)) | kwargs
            return self.call(from_python(callee.func), *from_python(callee.args), *args, **given)
        if isinstance(callee, FunctionType) and callee in BUILTINS:
            elementwise.check_builtin(callee)
            return callee(*args, **kwargs)
        name = getattr(callee, "__name__", None) or str(callee)
        if meaning := _meaning_of(callee):
            return python_builtins.call_meaning(name, meaning, args, kwargs)
        if isinstance(callee, FunctionType):
            return self._call_function(callee, args, kwargs)
        if isinstance(callee, type) and hasattr(callee, "__dataclass_fields__"):
            return python_builtins.make_dataclass(callee, args, kwargs)
        raise UnsupportedCallError(
            f"A kernel cannot call {name}(); if its arguments are constants, put the call inside "
            "ct.static_eval(...)"
        )

    def _call_function(self, function: Any, args: tuple[Any, ...], kwargs: Variables) -> Any:
        if function in TILE_FUNCTIONS:
            if TILE_FUNCTIONS[function] is None:
                raise UnsupportedCallError(f"{function.__name__}() was declared with tile=False")
            return self.call(TILE_FUNCTIONS[function], *args, **kwargs)
        if function.__code__ is _CONTEXT_MANAGER_CODE:
            closure = self.closure_for(function.__wrapped__)
            return ContextManager(closure, _bind(closure, args, kwargs))
        return self._inline(self.closure_for(function), args, kwargs)

    def _inline(self, function: Closure, args: tuple[Any, ...], kwargs: Variables) -> Any:
        if function.code.yields:
            raise TileSyntaxError(
                f"{function.code.name}() is a generator, which a kernel can use only under "
                "@contextlib.contextmanager or ct.static_iter"
            )
        evaluator = Evaluator(self.progress, function, _bind(function, args, kwargs))
        with self.progress.inlining(function.code):
            return evaluator.run()


def _meaning_of(callee: Any) -> Any:
    if isinstance(callee, DType):
        return functools.partial(python_builtins.make_scalar, callee)
    if isinstance(callee, type) and issubclass(callee, enum.Enum):
        return functools.partial(python_builtins.make_member, callee)
    if callee is Slice:
        return Slice
    return python_builtins.MEANINGS.get(callee) if callee.__hash__ else None


def _bind(function: Closure, args: tuple[Any, ...], kwargs: Variables) -> Variables:
    signature = function.code.signature
    arguments = bind(function.code.name, signature, args, kwargs)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments[name] = Keywords(arguments.get(name, ()))
        elif parameter.kind is parameter.VAR_POSITIONAL:
            arguments.setdefault(name, ())
        elif name not in arguments:
            arguments[name] = from_python(function.defaults[name])
    return arguments
