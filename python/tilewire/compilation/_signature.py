"""A kernel's signature: its parameters' constraints and its symbol."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewire.compilation._arguments import constraints_of
from tilewire.compilation._constraints import (
    ArrayConstraint,
    ConstantConstraint,
    DataclassConstraint,
    ListConstraint,
    ParameterConstraint,
    TupleConstraint,
    as_constraint,
    walk,
)

if TYPE_CHECKING:
    from tilewire._kernel import kernel as Kernel


@dataclass(frozen=True)
class CallingConvention:
    """Which constraints a signature may hold, and how its symbol is spelled."""

    version: int

    def __post_init__(self) -> None:
        if self.version not in (1, 2, 3):
            raise ValueError(f"there are calling conventions 1 to 3, but no {self.version!r}")

    @staticmethod
    def cutile_python_v1() -> CallingConvention:
        return CallingConvention(1)

    @staticmethod
    def cutile_python_v2() -> CallingConvention:
        """Adds tuples and constant extents."""
        return CallingConvention(2)

    @staticmethod
    def cutile_python_v3() -> CallingConvention:
        """Adds dataclasses, and constants that are None, strings, enums' members or dtypes."""
        return CallingConvention(3)

    @staticmethod
    def from_code(code: str, /) -> CallingConvention:
        if code not in ("t1", "t2", "t3"):
            raise ValueError(f"the code of a calling convention is 't1' to 't3', not {code!r}")
        return CallingConvention(int(code[1]))

    @property
    def name(self) -> str:
        return f"cutile_python_v{self.version}"

    @property
    def code(self) -> str:
        return f"t{self.version}"


def _first_version_with(constraint: ParameterConstraint) -> tuple[int, str]:
    """And the feature that needs it."""
    match constraint:
        case TupleConstraint():
            return 2, "a tuple parameter"
        case ArrayConstraint() if set(constraint.shape_constant) - {None}:
            return 2, "shape_constant"
        case DataclassConstraint():
            return 3, "a dataclass parameter"
        case ConstantConstraint(value) if not constraint.is_number:
            return 3, f"the constant {value!r}"
    return 1, ""


def _check_version(constraints: Iterable[ParameterConstraint], version: int) -> None:
    for first, feature in map(_first_version_with, walk(constraints)):
        if first > version:
            raise ValueError(f"{feature} needs the calling convention cutile_python_v{first}")


def _check_alias_groups(constraints: Iterable[ParameterConstraint]) -> None:
    members: dict[str, list[type]] = defaultdict(list)
    for constraint in walk(constraints):
        if isinstance(constraint, ArrayConstraint | ListConstraint):
            for group in constraint.alias_groups:
                members[group].append(type(constraint))
    for group, kinds in members.items():
        if len(kinds) == 1:
            raise ValueError(f"alias group {group!r} has only one member: is it misspelt?")
        if len(set(kinds)) > 1:
            raise ValueError(f"alias group {group!r} holds both an array and a list's storage")


@dataclass(frozen=True, init=False)
class KernelSignature:
    """A constraint for each parameter. With no `symbol`, an export uses the mangled name."""

    parameters: tuple[ParameterConstraint, ...]
    calling_convention: CallingConvention
    symbol: str | None

    def __init__(
        self,
        parameters: Iterable[object],
        calling_convention: CallingConvention,
        symbol: str | None = None,
    ) -> None:
        if not isinstance(calling_convention, CallingConvention):
            raise TypeError(f"expected a CallingConvention, not {calling_convention!r}")
        if not isinstance(symbol, str | None):
            raise TypeError(f"symbol must be a string or None, not {symbol!r}")
        constraints = tuple(map(as_constraint, parameters))
        _check_version(constraints, calling_convention.version)
        _check_alias_groups(constraints)
        vars(self).update(
            parameters=constraints, calling_convention=calling_convention, symbol=symbol
        )

    def with_symbol(self, symbol: str | None) -> KernelSignature:
        return KernelSignature(self.parameters, self.calling_convention, symbol)

    def with_mangled_symbol(self, function_name: str) -> KernelSignature:
        from tilewire.compilation._mangling import mangle_kernel_name

        return self.with_symbol(mangle_kernel_name(function_name, self))

    @staticmethod
    def from_kernel_args(
        kernel: Kernel,
        kernel_args: Sequence[Any],
        calling_convention: CallingConvention,
        *,
        symbol: str | None = None,
    ) -> KernelSignature:
        """The signature that these arguments fit, with any alignment that they have by chance."""
        parameters = constraints_of(kernel, kernel_args, calling_convention.version >= 2)
        signature = KernelSignature(parameters, calling_convention, symbol)
        return signature if symbol else signature.with_mangled_symbol(kernel._function.__name__)
