"""Parameters that a kernel takes beyond its signature, and whose values each launch works out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from tilewire._language.structure import split
from tilewire._language.values import Symbolic

# The place of an argument among nested tuples and dataclasses.
Path = tuple[int, ...]
Arguments = tuple[Any, ...]


class ImplicitParameters:
    def __init__(self) -> None:
        self.explicit: tuple[Any, ...] = ()  # as the kernel holds them
        self._declared: dict[Hashable, Any] = {}
        self._suppliers: list[Callable[[Arguments], Arguments]] = []

    def add(
        self, key: Hashable, declare: Callable[[], Any], supply: Callable[[Arguments], Arguments]
    ) -> Any:
        """`declare()` adds parameters, once for each key. A launch passes `supply(arguments)`."""
        if key not in self._declared:
            self._declared[key] = declare()
            self._suppliers.append(supply)
        return self._declared[key]

    def path_to(self, value: Symbolic) -> Path | None:
        """None unless `value` is an explicit parameter."""
        return _search(self.explicit, value)

    def supplier(self) -> Callable[[Arguments], Arguments] | None:
        """What gives all the implicit arguments for the explicit ones, if there are any."""
        suppliers = self._suppliers
        if not suppliers:
            return None
        return lambda arguments: tuple(x for supply in suppliers for x in supply(arguments))


def _search(within: Any, value: Symbolic) -> Path | None:
    if isinstance(within, Symbolic):
        return () if within._operand.same_value(value._operand) else None
    for i, item in enumerate(parts[1] if (parts := split(within)) else ()):
        if (path := _search(item, value)) is not None:
            return i, *path
    return None


def argument_at(arguments: Any, path: Path) -> Any:
    for i in path:
        is_tuple = isinstance(arguments, tuple)
        arguments = (
            arguments[i] if is_tuple else getattr(arguments, dataclasses.fields(arguments)[i].name)
        )
    return arguments
