"""What an exported kernel may assume of each parameter."""

from __future__ import annotations

import dataclasses
import enum
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilewire._dtypes import DType, int32, int64, uint32
from tilewire._interop import fields_of

ConstantValue = bool | int | float | str | enum.Enum | DType | None
_MAX_RANK = 32


def _check_dtype(dtype: object) -> None:
    if not isinstance(dtype, DType):
        raise TypeError(f"dtype must be a DType, such as ct.float32, not {dtype!r}")


def _integer(name: str, value: object, least: int | None) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


def _each_axis(name: str, given: object, ndim: int) -> Iterator[tuple[str, object]]:
    values = given if isinstance(given, Sequence) else [given] * ndim
    if len(values) != ndim:
        raise ValueError(f"{name} has {len(values)} entries, but the array has {ndim} axes")
    return ((f"{name}[{axis}]", value) for axis, value in enumerate(values))


def _optional_integers(
    name: str, given: object, ndim: int, least: int | None = None
) -> tuple[int | None, ...]:
    return tuple(
        None if value is None else _integer(entry, value, least)
        for entry, value in _each_axis(name, given, ndim)
    )


def _divisors(what: str, given: object, constants: Sequence[int | None]) -> tuple[int, ...]:
    """A divisor says nothing more of a constant, so there it is checked and dropped."""
    divisors = []
    entries = _each_axis(f"{what}_divisible_by", given, len(constants))
    for axis, (constant, (entry, value)) in enumerate(zip(constants, entries, strict=True)):
        divisor = _integer(entry, value, least=1)
        if constant is not None and constant % divisor:
            raise ValueError(f"{what}_constant[{axis}] is {constant}, not divisible by {divisor}")
        divisors.append(divisor if constant is None else 1)
    return tuple(divisors)


def _stride_bounds(given: object, strides: Sequence[int | None]) -> tuple[int | None, ...]:
    bounds = _optional_integers("stride_lower_bound_incl", given, len(strides))
    pairs = list(zip(strides, bounds, strict=True))
    for axis, (stride, bound) in enumerate(pairs):
        if stride is not None and bound is not None and stride < bound:
            raise ValueError(f"stride_constant[{axis}] is {stride}, below its lower bound {bound}")
    return tuple(bound if stride is None else None for stride, bound in pairs)


def _alias_groups(given: Iterable[str]) -> tuple[str, ...]:
    groups = tuple(given)
    if isinstance(given, str) or not all(isinstance(group, str) for group in groups):
        raise TypeError(f"alias_groups must be a sequence of strings, not {given!r}")
    if len(set(groups)) < len(groups):
        raise ValueError(f"alias_groups names a group twice: {groups}")
    return groups


@dataclass(frozen=True)
class ScalarConstraint:
    """A scalar that is passed at run time."""

    dtype: DType

    def __post_init__(self) -> None:
        _check_dtype(self.dtype)


@dataclass(frozen=True, init=False)
class ArrayConstraint:
    """An array, and what the caller promises of it. One value stands for every axis.

    Strides count elements, and `base_addr_divisible_by` bytes. Two parameters may overlap only if
    they share an alias group, and two elements of this array only if `may_alias_internally`.
    """

    dtype: DType
    ndim: int
    index_dtype: DType
    stride_lower_bound_incl: tuple[int | None, ...]
    alias_groups: tuple[str, ...]
    may_alias_internally: bool
    stride_constant: tuple[int | None, ...]
    shape_constant: tuple[int | None, ...]
    stride_divisible_by: tuple[int, ...]
    shape_divisible_by: tuple[int, ...]
    base_addr_divisible_by: int

    def __init__(
        self,
        dtype: DType,
        ndim: int,
        *,
        index_dtype: DType,
        stride_lower_bound_incl: Sequence[int | None] | int | None,
        alias_groups: Sequence[str],
        may_alias_internally: bool,
        stride_constant: Sequence[int | None] | None = None,
        shape_constant: Sequence[int | None] | None = None,
        stride_divisible_by: Sequence[int] | int = 1,
        shape_divisible_by: Sequence[int] | int = 1,
        base_addr_divisible_by: int = 1,
    ) -> None:
        _check_dtype(dtype)
        if _integer("ndim", ndim, least=0) > _MAX_RANK:
            raise ValueError(f"an array has at most {_MAX_RANK} axes, not {ndim}")
        if index_dtype not in (int32, uint32, int64):
            raise ValueError(f"index_dtype must be int32, uint32 or int64, not {index_dtype!r}")
        strides = _optional_integers("stride_constant", stride_constant, ndim)
        shape = _optional_integers("shape_constant", shape_constant, ndim, least=0)
        vars(self).update(
            dtype=dtype,
            ndim=ndim,
            index_dtype=index_dtype,
            stride_lower_bound_incl=_stride_bounds(stride_lower_bound_incl, strides),
            alias_groups=_alias_groups(alias_groups),
            may_alias_internally=bool(may_alias_internally),
            stride_constant=strides,
            shape_constant=shape,
            stride_divisible_by=_divisors("stride", stride_divisible_by, strides),
            shape_divisible_by=_divisors("shape", shape_divisible_by, shape),
            base_addr_divisible_by=_integer("base_addr_divisible_by", base_addr_divisible_by, 1),
        )


@dataclass(frozen=True, init=False)
class ListConstraint:
    """A list of arrays. `alias_groups` is of the list's own storage, not of the arrays."""

    element: ArrayConstraint
    alias_groups: tuple[str, ...]
    elements_may_alias: bool

    def __init__(
        self, element: ArrayConstraint, *, alias_groups: Sequence[str], elements_may_alias: bool
    ) -> None:
        if not isinstance(element, ArrayConstraint):
            raise TypeError(f"a list's element must be an ArrayConstraint, not {element!r}")
        vars(self).update(
            element=element,
            alias_groups=_alias_groups(alias_groups),
            elements_may_alias=bool(elements_may_alias),
        )


@dataclass(frozen=True, eq=False)
class ConstantConstraint:
    """The value of a parameter. It is compiled in, with or without a `Constant` annotation."""

    value: ConstantValue

    def __post_init__(self) -> None:
        if not isinstance(self.value, ConstantValue):
            raise TypeError(
                "a constant must be a bool, an int, a float, a string, None, an enum's member or "
                f"a DType, not {self.value!r}"
            )

    @property
    def is_number(self) -> bool:
        return isinstance(self.value, int | float) and not isinstance(self.value, enum.Enum)

    def _identity(self) -> tuple[object, object]:
        """1, 1.0 and True compile differently, as do 0.0 and -0.0; NaN equals itself."""
        value = self.value
        if self.is_number and isinstance(value, float):
            return float, struct.pack("d", value)
        return type(value), value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConstantConstraint) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


@dataclass(frozen=True, init=False)
class TupleConstraint:
    """A tuple, whose items are passed as if each were a parameter."""

    items: tuple[ParameterConstraint, ...]

    def __init__(self, items: Iterable[object]) -> None:
        vars(self).update(items=tuple(map(as_constraint, items)))


def _field_names(cls: object) -> list[str]:
    if not isinstance(cls, type) or not dataclasses.is_dataclass(cls):
        raise TypeError(f"cls must be a dataclass, not {cls!r}")
    return [field.name for field in dataclasses.fields(cls)]


@dataclass(frozen=True, init=False)
class DataclassConstraint:
    """A frozen dataclass, whose fields are passed in order, as if each were a parameter."""

    cls: type
    fields: tuple[ParameterConstraint, ...]

    def __init__(self, cls: type, fields: Iterable[object]) -> None:
        count, given = len(_field_names(cls)), tuple(map(as_constraint, fields))
        if len(given) != count:
            raise TypeError(f"{cls.__qualname__} has {count} fields, not {len(given)}")
        vars(self).update(cls=cls, fields=given)

    @staticmethod
    def create(cls: type, /, **fields: object) -> DataclassConstraint:
        """The same, with each field's constraint under its name."""
        names = _field_names(cls)
        if set(names) != set(fields):
            raise TypeError(f"{cls.__qualname__} has the fields {names}, not {list(fields)}")
        return DataclassConstraint(cls, map(fields.get, names))


@dataclass(frozen=True)
class MulticastArrayConstraint:
    """A `ct.MulticastArray`. The exported kernel takes it as an array at its multicast address."""

    array: ArrayConstraint

    def __post_init__(self) -> None:
        if not isinstance(self.array, ArrayConstraint):
            raise TypeError(f"array must be an ArrayConstraint, not {self.array!r}")


ParameterConstraint = (
    ScalarConstraint
    | ArrayConstraint
    | MulticastArrayConstraint
    | ListConstraint
    | TupleConstraint
    | DataclassConstraint
    | ConstantConstraint
)


def as_constraint(given: object) -> ParameterConstraint:
    """A constant, a tuple and a dataclass's instance are each short for their constraint."""
    if isinstance(given, ParameterConstraint):
        return given
    if isinstance(given, tuple):
        return TupleConstraint(given)
    if isinstance(given, ConstantValue):
        return ConstantConstraint(given)
    if dataclasses.is_dataclass(given) and not isinstance(given, type):
        return DataclassConstraint(type(given), fields_of(given))
    raise TypeError(f"expected a constraint, a constant, a tuple or a dataclass, not {given!r}")


def walk(constraints: Iterable[ParameterConstraint]) -> Iterator[ParameterConstraint]:
    """Each constraint, followed by those inside it."""
    for constraint in constraints:
        yield constraint
        if isinstance(constraint, TupleConstraint):
            yield from walk(constraint.items)
        elif isinstance(constraint, DataclassConstraint):
            yield from walk(constraint.fields)
        elif isinstance(constraint, ListConstraint):
            yield constraint.element
        elif isinstance(constraint, MulticastArrayConstraint):
            yield constraint.array
