"""The special methods of a kernel's dataclasses: those the user wrote, and generated ones."""

from __future__ import annotations

import dataclasses
from types import FunctionType, MethodType
from typing import Any

from tilewire._language.structure import is_instance_of_dataclass
from tilewire._language.text import is_generated
from tilewire._language.tracing import current


def method_of(value: Any, name: str) -> MethodType | None:
    """A special method that a dataclass defines."""
    function = getattr(type(value), name, None) if is_instance_of_dataclass(value) else None
    return MethodType(function, value) if isinstance(function, FunctionType) else None


def call_operator(name: str, x: Any, y: Any) -> Any:
    """Asks `x.__name__` and then `y.__rname__`. Gives NotImplemented if neither answers."""
    name = name.rstrip("_")
    for method, other in (method_of(x, f"__{name}__"), y), (method_of(y, f"__r{name}__"), x):
        result = NotImplemented if method is None else current.get().call(method, other)
        if result is not NotImplemented:
            break
    return result


def compared_fields(value: Any, name: str) -> list[str] | None:
    """The fields that the comparison `name` looks at, if `dataclass` generated it."""
    method = method_of(value, name)
    if method is None or not is_generated(method.__func__):
        return None
    owner = next(cls for cls in type(value).__mro__ if name in vars(cls))
    return [field.name for field in dataclasses.fields(owner) if field.compare]
