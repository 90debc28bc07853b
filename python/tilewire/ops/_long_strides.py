"""Strides past int32. Only a launch that has one pays for 64-bit indices, which rule out TMA."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Annotated, Any

import tilewire as ct
from tilewire._core import Array
from tilewire._interop import fields_of

INT32 = range(-(1 << 31), 1 << 31)


def arrays_in(argument: Any) -> Iterator[Array]:
    if isinstance(argument, Array):
        yield argument
    elif isinstance(argument, tuple | list):
        for item in argument:
            yield from arrays_in(item)
    elif dataclasses.is_dataclass(argument):
        yield from arrays_in(fields_of(argument))


def has_long_stride(argument: Any) -> bool:
    return any(stride not in INT32 for array in arrays_in(argument) for stride in array.strides)


@functools.cache
def indexed_with_int64(kernel: ct.kernel, chosen: tuple[bool, ...]) -> ct.kernel:
    """`kernel`, with int64 indices for the arrays in the `chosen` parameters."""
    twin, wide = kernel.replace_hints(), ct.ArrayAnnotation(index_dtype=ct.int64)
    twin._annotations = {
        name: Annotated[annotation, wide] if is_chosen else annotation
        for (name, annotation), is_chosen in zip(kernel._annotations.items(), chosen, strict=True)
    }
    return twin
