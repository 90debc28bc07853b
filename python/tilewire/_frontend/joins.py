"""Where paths meet: after a branch, at the head of a loop, after a loop, and after a call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewire._core import Builder, Op, Operand, Region
from tilewire._errors import TileTypeError
from tilewire._frontend.scopes import Unusable, Variables
from tilewire._language.structure import leaves, map_leaves, rebuild, split
from tilewire._language.values import Array, ArrayList, Symbolic, Tile, describe

# Stands for a value on a path that does not go on to read it.
ABSENT = object()


@dataclass
class Exit:
    """A path that has reached the end of its region, which has no terminator yet."""

    jump: str  # "yield", "continue", "break" or "return"
    region: Region
    variables: Variables = field(default_factory=dict)
    value: Any = ABSENT


def _operand(leaf: object) -> Operand | None:
    """None for a leaf that exists only at compile time, such as a dtype or an enum's member."""
    if isinstance(leaf, Symbolic):
        return leaf._operand
    return Operand.literal(leaf) if type(leaf) in (bool, int, float) else None


def operands_in(value: Any) -> list[Operand]:
    return [operand for leaf in leaves(value) if (operand := _operand(leaf)) is not None]


def _like(leaf: object, operand: Operand) -> Symbolic:
    return type(leaf)(operand) if isinstance(leaf, Symbolic) else Tile(operand)


def replace_operands(value: Any, change: Callable[[Operand], Operand]) -> Any:
    def change_leaf(leaf: object) -> object:
        operand = _operand(leaf)
        return leaf if operand is None else _like(leaf, change(operand))

    return map_leaves(value, change_leaf)


def have_one_type(first: Any, second: Any) -> bool:
    if first is second:
        return True
    left, right = split(first), split(second)
    if left is not None and right is not None:
        return left[0] == right[0] and all(map(have_one_type, left[1], right[1]))
    x, y = _operand(first), _operand(second)
    if x is not None and y is not None:
        return x.can_merge(y)
    return type(first) is type(second) and bool(first == second)


def clash(subject: str, values: Sequence[Any]) -> Unusable | None:
    """Why one variable cannot hold all of `values`, if it cannot."""

    def show(value: Any) -> str:
        return describe(map_leaves(value, lambda x: _like(x, o) if (o := _operand(x)) else x))

    for value in values:
        if isinstance(value, Unusable):
            return value
    for other in values[1:]:
        if not have_one_type(values[0], other):
            return Unusable(
                f"The type of {subject} depends on the path taken: {show(values[0])} on one, and "
                f"{show(other)} on another"
            )
    return None


def _forget_axes(value: Any, forget: Callable[[Operand], Operand]) -> Any:
    """The same object, unless an array in it loses a constant extent or stride."""

    def change(leaf: object) -> object:
        if not isinstance(leaf, Array | ArrayList):
            return leaf
        changed = forget(leaf._operand)
        return leaf if changed.same_type(leaf._operand) else type(leaf)(changed)

    return map_leaves(value, change)


def with_common_axes(value: Any, others: Sequence[Any]) -> Any:
    """`value`, with only the constant extents and strides that all `others`, of its type, share."""
    arrays = ([x._operand for x in leaves(y) if isinstance(x, Array | ArrayList)] for y in others)
    columns = zip(*arrays, strict=True)
    return _forget_axes(
        value, lambda x: functools.reduce(Operand.with_common_axes, next(columns), x)
    )


def with_run_time_axes(value: Any) -> Any:
    return _forget_axes(value, Operand.with_run_time_axes)


def maybe_unset(name: str) -> Unusable:
    return Unusable(f"Undefined variable `{name}`: not every path to here assigns it")


class Junction:
    """Gives `op` a result for each run-time value that differs between its `exits`.

    The builder must stand after `op`.
    """

    def __init__(
        self, builder: Builder, op: Op, exits: Sequence[Exit], *, counted: bool = False
    ) -> None:
        self._builder = builder
        self._op = op
        self._exits = exits
        self._counted = counted  # A `for` must carry whatever it gives.
        self.operands: list[list[Operand | None]] = [[] for _ in exits]

    def merge(self, values: Sequence[Any], name: str = "") -> Any:
        """One value for `values`, which has an entry for each exit and no clash."""
        present = [value for value in values if value is not ABSENT]
        first = present[0]
        if split(first) is not None:
            rows = [None if (parts := split(value)) is None else parts[1] for value in values]
            count = next(len(row) for row in rows if row is not None)
            columns = ([ABSENT if row is None else row[i] for row in rows] for i in range(count))
            return rebuild(first, [self.merge(column, name) for column in columns])
        like = _operand(first)
        if like is None:
            return first
        operands = [_operand(value) for value in values]
        if self._builder.can_see(like) and all(like.same_value(x) for x in operands if x):
            return next((value for value in present if isinstance(value, Symbolic)), first)
        like = functools.reduce(Operand.with_common_axes, filter(None, operands))
        return _like(first, self.add_result(like, operands, name))

    def add_result(
        self, like: Operand, operands: Sequence[Operand | None], name: str = ""
    ) -> Operand:
        if self._counted:
            self._builder.carry(self._op, like)
        for passed, operand in zip(self.operands, operands, strict=True):
            passed.append(operand)
        result = self._builder.add_result(self._op, like)
        self._builder.suggest_name(result, name)
        return result

    def merge_values(self, subject: str) -> Any:
        """Merges the exits' own values, which must have one type."""
        values = [path.value for path in self._exits]
        if problem := clash(subject, [value for value in values if value is not ABSENT]):
            raise TileTypeError(problem.message)
        return self.merge(values)

    def merge_variables(self, names: Iterable[str]) -> Variables:
        """Merges `names` over the exits that do not return."""
        merged = {}
        for name in names:
            values = [
                ABSENT if path.jump == "return" else path.variables.get(name, maybe_unset(name))
                for path in self._exits
            ]
            problem = clash(f"`{name}`", [value for value in values if value is not ABSENT])
            merged[name] = problem or self.merge(values, name)
        return merged

    def close(self) -> None:
        for path, operands in zip(self._exits, self.operands, strict=True):
            jump = "break" if path.jump == "return" else path.jump
            self._builder.terminate(path.region, jump, operands)
