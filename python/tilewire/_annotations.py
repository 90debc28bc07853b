"""Annotations for a kernel's parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args, get_origin

from tilewire._dtypes import DType, as_dtype, int32, int64

_T = TypeVar("_T")


@dataclass(frozen=True)
class ConstantAnnotation:
    """Marks a parameter whose value is compiled into the kernel."""


@dataclass(frozen=True)
class RestrictAnnotation:
    """Promises that the kernel's own signals and waits order the accesses through a parameter with
    those through any other that it overlaps. The compiler then treats it as lying apart."""


@dataclass(frozen=True)
class ScalarAnnotation:
    """Gives an integer parameter its dtype."""

    dtype: DType


@dataclass(frozen=True, kw_only=True)
class ArrayAnnotation:
    """Chooses an array's index dtype, and the axes whose extent or stride is compiled in."""

    index_dtype: DType = int32
    static_shape_dims: tuple[int, ...] = ()
    static_stride_dims: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        index_dtype = as_dtype(self.index_dtype)
        if index_dtype not in (int32, int64):
            raise ValueError(f"index_dtype must be int32 or int64, not {self.index_dtype!r}")
        object.__setattr__(self, "index_dtype", index_dtype)
        for field in ("static_shape_dims", "static_stride_dims"):
            axes = getattr(self, field)
            if not isinstance(axes, tuple | list) or any(type(axis) is not int for axis in axes):
                raise TypeError(f"{field} must be a tuple of integers, not {axes!r}")
            object.__setattr__(self, field, tuple(axes))


@dataclass(frozen=True, kw_only=True)
class ListAnnotation:
    """Annotates every array of a list. After construction `element` is an `ArrayAnnotation`."""

    element: Any

    def __post_init__(self) -> None:
        given = self.element
        metadata = get_args(given)[1:] if get_origin(given) is Annotated else (given,)
        found = [item for item in metadata if isinstance(item, ArrayAnnotation)]
        if len(found) != 1:
            raise TypeError(
                "element must be an ArrayAnnotation, or an Annotated type that holds exactly one, "
                f"not {given!r}"
            )
        object.__setattr__(self, "element", found[0])


Constant = Annotated[_T, ConstantAnnotation()]
IndexedWithInt64 = Annotated[Any, ArrayAnnotation(index_dtype=int64)]
Restrict = Annotated[_T, RestrictAnnotation()]
ScalarInt64 = Annotated[int, ScalarAnnotation(int64)]
