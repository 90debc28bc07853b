"""What the front end is told of each argument: all that a compiled kernel depends on."""

from __future__ import annotations

from dataclasses import dataclass

from tilewire._dtypes import DType, int32


@dataclass(frozen=True, eq=False)
class ConstantArgument:
    """A value that is compiled in. It is no parameter of the IR."""

    value: object

    def _identity(self) -> tuple[type, str]:
        """1, 1.0 and True compile differently, as do 0.0 and -0.0; NaN equals itself."""
        return type(self.value), repr(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConstantArgument) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


@dataclass(frozen=True)
class ScalarArgument:
    dtype: DType


@dataclass(frozen=True)
class ArrayArgument:
    dtype: DType
    rank: int
    index_dtype: DType = int32
    # The next three are `ir::ArrayFacts`. Bit k of a mask is axis k.
    aligned: bool = False
    unit_strides: int = 0
    aligned_strides: int = 0
    # Empty, or an entry for each axis: the value that is compiled in, or None.
    static_shape: tuple[int | None, ...] = ()
    static_strides: tuple[int | None, ...] = ()
    restrict: bool = False


@dataclass(frozen=True)
class ListArgument:
    element: ArrayArgument


@dataclass(frozen=True)
class TeamArgument:
    members: int


@dataclass(frozen=True)
class TupleArgument:
    items: tuple[Argument, ...]


@dataclass(frozen=True)
class DataclassArgument:
    cls: type
    fields: tuple[Argument, ...]  # In the order of `dataclasses.fields`.


Argument = (
    DataclassArgument
    | ConstantArgument
    | ScalarArgument
    | ArrayArgument
    | ListArgument
    | TeamArgument
    | TupleArgument
)
