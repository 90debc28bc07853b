"""A signature's alias groups: from example arrays, and as the compiler takes them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import combinations, product

from tilewire import _core
from tilewire.compilation._constraints import (
    ArrayConstraint,
    ConstantConstraint,
    ListConstraint,
    ParameterConstraint,
    TupleConstraint,
)


def groups_of(parameters: Sequence[Sequence[_core.Array]]) -> list[list[str]]:
    """For each parameter, given as its arrays: a group for each other one that it overlaps."""
    groups: list[list[str]] = [[] for _ in parameters]
    for i, j in combinations(range(len(parameters)), 2):
        if any(_core.may_overlap(a, b) for a, b in product(parameters[i], parameters[j])):
            groups[i].append(f"{i} and {j}")
            groups[j].append(f"{i} and {j}")
    return groups


def _groups_by_parameter(constraints: Iterable[ParameterConstraint]) -> Iterator[set[Hashable]]:
    for constraint in constraints:
        array = constraint.element if isinstance(constraint, ListConstraint) else constraint
        if isinstance(array, TupleConstraint):
            yield from _groups_by_parameter(array.items)
        elif isinstance(array, ArrayConstraint):
            own = [object()] if array.may_alias_internally else []
            yield {*array.alias_groups, *own}
        elif not isinstance(array, ConstantConstraint):
            yield set()


def aliasing_of(constraints: Iterable[ParameterConstraint]) -> list[_core.Alias]:
    """The compiler puts a parameter in one group at most, so groups that share one are merged."""
    parameters = list(_groups_by_parameter(constraints))
    merged: list[set[Hashable]] = []
    for names in filter(None, parameters):
        apart = [group for group in merged if not group & names]
        merged = [*apart, names.union(*(group for group in merged if group & names))]
    numbers = {name: number for number, group in enumerate(merged, 1) for name in group}
    aliasing = [
        _core.Alias(max(map(numbers.__getitem__, names), default=0)) for names in parameters
    ]
    return aliasing if merged else []
