"""A signature's alias groups: from the compiler's aliasing, and back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import repeat

from tilewire import _core
from tilewire.compilation._constraints import (
    ArrayConstraint,
    ConstantConstraint,
    DataclassConstraint,
    ListConstraint,
    MulticastArrayConstraint,
    ParameterConstraint,
    TupleConstraint,
)


def groups_of(aliasing: Sequence[_core.Alias]) -> Iterator[list[str]]:
    """For each parameter in turn. One that overlaps only itself needs no group in a signature."""
    sizes = Counter(alias.group for alias in aliasing)
    for alias in aliasing:
        yield [str(alias.group)] if alias.group and sizes[alias.group] > 1 else []
    yield from repeat([])


def _groups_by_parameter(constraints: Iterable[ParameterConstraint]) -> Iterator[set[Hashable]]:
    for constraint in constraints:
        array = constraint.element if isinstance(constraint, ListConstraint) else constraint
        if isinstance(array, TupleConstraint):
            yield from _groups_by_parameter(array.items)
        elif isinstance(array, DataclassConstraint):
            yield from _groups_by_parameter(array.fields)
        elif isinstance(array, MulticastArrayConstraint):
            yield from _groups_by_parameter([array.array])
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
