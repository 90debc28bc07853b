"""The values that hold other values, taken apart and put together in one way."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any


class Keywords(dict[str, Any]):
    """What `**kwargs` holds: the only dictionary that a kernel can have."""


class Composite:
    """A base for the front end's own containers."""

    def split(self) -> tuple[object, Sequence[Any]]:
        """What two values must share to meet after a branch, and the values inside."""
        raise NotImplementedError

    def rebuild(self, children: Sequence[Any]) -> Composite:
        raise NotImplementedError


def is_instance_of_dataclass(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def instantiate(cls: type, values: Sequence[Any]) -> Any:
    """A dataclass instance with these field values, made without running the user's code."""
    instance: Any = object.__new__(cls)
    for field, value in zip(dataclasses.fields(cls), values, strict=True):
        object.__setattr__(instance, field.name, value)
    return instance


def split(value: Any) -> tuple[object, Sequence[Any]] | None:
    """See `Composite.split`. None for a leaf."""
    if isinstance(value, tuple):
        return (type(value), len(value)), value
    if isinstance(value, Composite):
        return value.split()
    if isinstance(value, Keywords):
        return (Keywords, *value), list(value.values())
    if isinstance(value, MethodType):
        return value.__func__, [value.__self__]
    if isinstance(value, slice):
        return slice, [value.start, value.stop, value.step]
    if is_instance_of_dataclass(value):
        return type(value), [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def rebuild(like: Any, children: Sequence[Any]) -> Any:
    """The inverse of `split`."""
    if isinstance(like, tuple):
        return tuple.__new__(type(like), children)
    if isinstance(like, Composite):
        return like.rebuild(children)
    if isinstance(like, Keywords):
        return Keywords(zip(like, children, strict=True))
    if isinstance(like, MethodType):
        return MethodType(like.__func__, *children)
    if isinstance(like, slice):
        return slice(*children)
    return instantiate(type(like), children)


def map_children(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to what it holds; the same object if nothing changed."""
    parts = split(value)
    if parts is None:
        return value
    children = [change(child) for child in parts[1]]
    unchanged = all(new is old for new, old in zip(children, parts[1], strict=True))
    return value if unchanged else rebuild(value, children)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if split(value) is None:
        return change(value)
    return map_children(value, lambda child: map_leaves(child, change))


def leaves(value: Any) -> Iterator[Any]:
    parts = split(value)
    if parts is None:
        yield value
    else:
        for child in parts[1]:
            yield from leaves(child)
