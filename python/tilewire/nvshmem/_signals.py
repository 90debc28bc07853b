"""Signals, waits and tests. Unlike `ct.comm`, NVSHMEM compares flags as plain integers."""

from __future__ import annotations

from typing import Any

from tilewire._dtypes import int32, int64, uint32, uint64
from tilewire._language import comm, expect, shapes
from tilewire._language.flag_sets import ask_flag, flag_set, indices_for
from tilewire._language.tracing import builtin
from tilewire._language.values import Array, Scalar, Tile
from tilewire._language.whole_arrays import size_of
from tilewire.nvshmem import _atomics
from tilewire.nvshmem._enums import ComparisonType, SignalOp
from tilewire.nvshmem._operands import contiguous, first_of, for_member, scalar


def _short_name(member: ComparisonType | SignalOp) -> str:
    return member.name.partition("_")[2].lower()


def _ordering_of(flags: Array) -> str:
    return "unsigned" if flags.dtype in (uint32, uint64) else "signed"


@builtin
def _signal(op: SignalOp, flag: Array, value: Tile, pe: Tile) -> None:
    comm.signal(flag, first_of(flag, "flag"), pe, value, _short_name(op))


def signal_op(flag: Array, value: Scalar, op: Any, pe: Tile) -> None:
    dtype = expect.array(flag, "flag").dtype
    for_member(op, "op", SignalOp, _signal, flag, scalar(value, "value", dtype), pe)


def signal_fetch(flag: Array) -> Tile:
    expect.array(flag, "flag")
    return _atomics.fetch(flag, comm.my_pe()).astype(uint64)


@builtin
def _ask(cmp: ComparisonType, waits: bool, flag: Array, value: Tile, ordering: str) -> Any:
    return ask_flag(flag, first_of(flag, "flag"), value, _short_name(cmp), ordering, waits)


def _ask_one(waits: bool, flag: Array, cmp: Any, value: Scalar, ordering: str = "") -> Tile:
    awaited = scalar(value, "value", expect.array(flag, "flag").dtype)
    operands = waits, flag, awaited, ordering or _ordering_of(flag)
    answer: Tile = for_member(cmp, "cmp", ComparisonType, _ask, *operands)
    return answer


def signal_wait_until(flag: Array, cmp: Any, value: Scalar) -> Tile:
    if expect.array(flag, "flag").dtype.bitwidth < 32:
        expect.refuse(flag, "flag", "an array of 32- or 64-bit integers")
    return _ask_one(True, flag, cmp, value, "unsigned").astype(uint64)


def wait_until(flag: Array, cmp: Any, value: Scalar) -> None:
    _ask_one(True, flag, cmp, value)


def test(flag: Array, cmp: Any, value: Scalar) -> Tile:
    return _ask_one(False, flag, cmp, value).astype(int32)


@builtin
def _ask_set(
    cmp: ComparisonType, method: str, flags: Array, value: Any, status: Any, indices: Any
) -> Any:
    asked = getattr(flag_set(flags, value, _short_name(cmp), status, _ordering_of(flags)), method)
    return asked() if indices is None else asked(indices_for(indices, flags))


def ask_set(
    method: str,
    flags: Array,
    status: Array | None,
    cmp: Any,
    value: Scalar | Array,
    indices: Array | None = None,
    count: Tile | None = None,
) -> Tile | None:
    """`method` is one of a `FlagSet`."""
    dtype = expect.array(flags, "flags").dtype
    length = size_of(flags) if count is None else count

    def vector(array: Array | None, name: str) -> Array | None:
        return None if array is None else contiguous(array, name, length)

    operands = (
        vector(flags, "flags"),
        vector(value, "value") if isinstance(value, Array) else scalar(value, "value", dtype),
        vector(status, "status"),
        vector(indices, "indices"),
    )
    answer = for_member(cmp, "cmp", ComparisonType, _ask_set, method, *operands)
    if answer is None:
        return None
    # An index of -1 becomes SIZE_MAX.
    return (
        shapes.astype(answer, int32)
        if "all" in method
        else shapes.astype(answer, int64).astype(uint64)
    )
