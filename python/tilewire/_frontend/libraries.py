"""Tells a program's own code from the libraries that it calls, which are too large to walk."""

from __future__ import annotations

import functools
import sys
from pathlib import PurePath
from types import FunctionType, ModuleType


def is_library(owner: FunctionType | ModuleType | type, root: FunctionType) -> bool:
    """Whether `owner` is installed code that has nothing to do with tiles or with `root`."""
    module = _module_of(owner)
    return _is_library(module) and _package_of(module) != _package_of(_module_of(root))


def _module_of(owner: FunctionType | ModuleType | type) -> str:
    if isinstance(owner, FunctionType):  # A decorator copies `__module__` to its wrapper.
        return str(owner.__globals__.get("__name__"))
    return owner.__name__ if isinstance(owner, ModuleType) else str(owner.__module__)


def _package_of(module: str) -> str:
    return module.partition(".")[0]


@functools.cache
def _is_library(module: str) -> bool:
    if _package_of(module) in sys.stdlib_module_names:
        return True
    variables = getattr(sys.modules.get(module), "__dict__", {})
    if {"site-packages", "dist-packages"}.isdisjoint(
        PurePath(variables.get("__file__") or "").parts
    ):
        return False
    return not any(value is sys.modules["tilewire"] for value in list(variables.values()))
