"""Between constraints and what the front end is told of each argument."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from tilewire import _core
from tilewire._annotations import ArrayAnnotation
from tilewire._dtypes import DType, as_dtype, uint32
from tilewire._errors import TileUnsupportedFeatureError
from tilewire._frontend.arguments import (
    Argument,
    ArrayArgument,
    ConstantArgument,
    DataclassArgument,
    ListArgument,
    ScalarArgument,
    TupleArgument,
)
from tilewire._interop import fields_of
from tilewire._kernel import kernel as Kernel
from tilewire._language.multicast_stores import MulticastArray
from tilewire._signature import Rule, rule_for
from tilewire.compilation._aliasing import groups_of
from tilewire.compilation._constraints import (
    ArrayConstraint,
    ConstantConstraint,
    DataclassConstraint,
    ListConstraint,
    MulticastArrayConstraint,
    ParameterConstraint,
    ScalarConstraint,
    TupleConstraint,
    as_constraint,
    walk,
)

_ALIGNMENT = 16  # bytes of an address or a stride; elements of an extent


def _elements_in_alignment(dtype: DType) -> int:
    return _ALIGNMENT * 8 // max(dtype.bitwidth, 8)


def _array_constraint(
    argument: ArrayArgument, values: Sequence[object], groups: list[str], fix_extents: bool
) -> ArrayConstraint:
    """What all of `values` share."""
    arrays = [array for array in map(_core.read_array, values) if array is not None]
    axes = range(argument.rank)
    extents = [{array.shape[axis] for array in arrays} for axis in axes]

    shape, strides = argument.static_shape, argument.static_strides
    if not set(shape) - {None}:
        shape = tuple(1 if fix_extents and seen == {1} else None for seen in extents)
    if not set(strides) - {None}:
        strides = tuple(argument.unit_strides >> axis & 1 or None for axis in axes)
    step = _elements_in_alignment(argument.dtype)
    return ArrayConstraint(
        argument.dtype,
        argument.rank,
        index_dtype=argument.index_dtype,
        stride_lower_bound_incl=[
            0 if all(array.strides[axis] >= 0 for array in arrays) else None for axis in axes
        ],
        alias_groups=groups,
        may_alias_internally=any(map(_core.may_overlap_itself, arrays)),
        stride_constant=strides,
        shape_constant=shape,
        stride_divisible_by=[step if argument.aligned_strides >> axis & 1 else 1 for axis in axes],
        shape_divisible_by=[
            1 if any(extent % _ALIGNMENT for extent in seen) else _ALIGNMENT for seen in extents
        ],
        base_addr_divisible_by=_ALIGNMENT if argument.aligned else 1,
    )


def constraints_of(
    kernel: Kernel, values: Sequence[Any], fix_extents: bool
) -> list[ParameterConstraint]:
    """The constraints that `values` fit. With `fix_extents`, an extent of 1 is a constant."""
    descriptions = _core.describe(kernel, tuple(values))
    groups = groups_of(_core.find_aliasing(kernel, tuple(values), kernel._build_ir(descriptions)))

    def constrain(argument: Argument, value: Any) -> ParameterConstraint:
        match argument:
            case ConstantArgument(constant):
                return as_constraint(as_dtype(constant) or constant)
            case ScalarArgument(dtype):
                next(groups)
                return ScalarConstraint(dtype)
            case ArrayArgument():
                return _array_constraint(argument, [value], next(groups), fix_extents)
            case ListArgument(element):
                shared = _array_constraint(element, value, next(groups), fix_extents)
                return ListConstraint(shared, alias_groups=(), elements_may_alias=False)
            case TupleArgument(items):
                return TupleConstraint(map(constrain, items, value))
            case DataclassArgument(cls, fields):
                whole = DataclassConstraint(cls, map(constrain, fields, fields_of(value)))
                if cls is not MulticastArray:
                    return whole
                *_, own = (part for part in walk([whole]) if isinstance(part, ArrayConstraint))
                return MulticastArrayConstraint(own)
        raise TypeError(f"No calling convention can pass a {type(value).__name__}")

    return list(map(constrain, descriptions, values))


def _static_values(
    where: str, field: str, constants: tuple[int | None, ...], axes: tuple[int, ...]
) -> tuple[int | None, ...]:
    """Only the annotated axes are static, because that changes the array's type."""
    rank = len(constants)
    for axis in axes:
        if not -rank <= axis < rank or constants[axis] is None:
            raise ValueError(f"Axis {axis} of {where} is annotated as static, but has no {field}")
    static = {axis % rank for axis in axes}
    return tuple(value if axis in static else None for axis, value in enumerate(constants))


def _array_argument(where: str, array: ArrayConstraint, wanted: ArrayAnnotation) -> ArrayArgument:
    if array.index_dtype == uint32:
        raise TileUnsupportedFeatureError(f"The index dtype of {where} must be int32 or int64")
    unit_strides = aligned_strides = 0
    for axis, stride in enumerate(array.stride_constant):
        bound = array.stride_lower_bound_incl[axis]
        ascends = bound is not None and bound >= 0
        factor = array.stride_divisible_by[axis] * ascends if stride is None else stride
        unit_strides |= (stride == 1) << axis
        aligned_strides |= (
            factor > 0 and factor % _elements_in_alignment(array.dtype) == 0
        ) << axis
    return ArrayArgument(
        array.dtype,
        array.ndim,
        array.index_dtype,
        array.base_addr_divisible_by % _ALIGNMENT == 0,
        unit_strides,
        aligned_strides,
        _static_values(where, "shape_constant", array.shape_constant, wanted.static_shape_dims),
        _static_values(where, "stride_constant", array.stride_constant, wanted.static_stride_dims),
    )


def _argument(where: str, constraint: ParameterConstraint, rule: Rule) -> Argument:
    if isinstance(constraint, MulticastArrayConstraint):
        # The caller passes the multicast address itself.
        array = TupleArgument((_argument(where, constraint.array, rule),))
        return DataclassArgument(MulticastArray, (array, TupleArgument((ConstantArgument(0),) * 2)))
    if isinstance(constraint, TupleConstraint):
        items = constraint.items
        rules = (rule,) if rule.items is None else rule.items
        rules *= len(items) if rule.items is None or rule.repeats else 1
        if len(rules) != len(items):
            raise TypeError(f"{where} is annotated with {len(rules)} items, not {len(items)}")
        names = [f"{where}[{i}]" for i in range(len(items))]
        return TupleArgument(tuple(map(_argument, names, items, rules)))
    if isinstance(constraint, DataclassConstraint) and rule.items is None:
        names = [f"{where}.{field.name}" for field in dataclasses.fields(constraint.cls)]
        fields = map(_argument, names, constraint.fields, itertools.repeat(rule))
        return DataclassArgument(constraint.cls, tuple(fields))
    # A parameter with no annotation may be given a constant.
    takes_constant = rule.constant or rule == Rule()
    fits = takes_constant if isinstance(constraint, ConstantConstraint) else not rule.constant
    if rule.items is not None or not fits:
        needed = "a tuple" if rule.items is not None else "a constant" if rule.constant else None
        raise TypeError(
            f"{where} is annotated as {needed or 'a run-time value'}, "
            f"so it cannot have a {type(constraint).__name__}"
        )
    match constraint:
        case ConstantConstraint(value):
            return ConstantArgument(value)
        case ScalarConstraint(dtype):
            return ScalarArgument(dtype)
        case ListConstraint(element):
            return ListArgument(_array_argument(where, element, rule.list_element))
    assert isinstance(constraint, ArrayConstraint)
    return _array_argument(where, constraint, rule.array)


def arguments_for(
    kernel: Kernel, constraints: Sequence[ParameterConstraint]
) -> tuple[Argument, ...]:
    """Raises TypeError for constraints that contradict the kernel's annotations."""
    annotations = kernel._annotations
    if len(constraints) != len(annotations):
        raise TypeError(
            f"{kernel._function.__name__}() has {len(annotations)} parameters, "
            f"but the signature has {len(constraints)}"
        )
    return tuple(
        _argument(f'parameter "{name}"', constraint, rule_for(annotation))
        for (name, annotation), constraint in zip(annotations.items(), constraints, strict=True)
    )
