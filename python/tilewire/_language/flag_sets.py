"""Waits and tests for all, any or some of a 1-D array of flags."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from tilewire._core import FlagTest
from tilewire._dtypes import int16, int32, uint16
from tilewire._enums import MemoryOrder, MemoryScope
from tilewire._language import comm, expect, memory, shapes
from tilewire._language.tracing import builder, builtin, inlined
from tilewire._language.values import Array, Scalar, Tile


def _is_polled(flags: Array, ordering: str) -> bool:
    """NVSHMEM also waits on 16 bits, which no signal can change."""
    return ordering != "wrapping" and flags.dtype in (int16, uint16)


@builtin
def _passes(flags: Array, index: Any, value: Scalar, cmp: str) -> Tile:
    seen = memory.load(
        flags, index, (), memory_order=MemoryOrder.ACQUIRE, memory_scope=MemoryScope.SYS
    )
    passes: Tile = getattr(operator, cmp)(seen, value)
    return passes


@inlined
def _poll(flags: Array, index: Any, value: Scalar, cmp: str) -> None:
    while not _passes(flags, index, value, cmp):
        pass


def ask_flag(flags: Array, index: Any, value: Scalar, cmp: str, ordering: str, waits: bool) -> Any:
    """A test gives whether the flag passes, and a wait on 32 or 64 bits the value that it saw."""
    if _is_polled(flags, ordering):
        return (_poll if waits else _passes)(flags, index, shapes.astype(value, flags.dtype), cmp)
    ask = builder().wait if waits else builder().test
    operands = flags._operand, expect.tiles(index, "index"), expect.tile(value, "value")
    return Tile(ask(FlagTest(cmp, ordering), *operands))


@dataclass(frozen=True, eq=False)
class FlagSet:
    """Some flags, and what each must pass. The methods give int32 or bool scalars."""

    flags: Array
    value: Scalar | Array  # or one for each flag
    cmp: str
    ordering: str = "wrapping"
    skip: Array | None = None  # not zero for a flag that is left out

    @builtin
    def _count(self) -> Tile:
        return shapes.astype(self.flags.shape[0], int32)

    @builtin
    def _is_watched(self, i: Scalar) -> Tile | bool:
        return True if self.skip is None else memory.load(self.skip, (i,), ()) == 0

    @builtin
    def _ask(self, i: Scalar, waits: bool) -> Tile:
        value = memory.load(self.value, (i,), ()) if isinstance(self.value, Array) else self.value
        answer: Tile = ask_flag(self.flags, i, value, self.cmp, self.ordering, waits)
        return answer

    @builtin
    def _is_uniform(self) -> bool:
        is_alike = self.skip is None and not isinstance(self.value, Array)
        return is_alike and not _is_polled(self.flags, self.ordering)

    @builtin
    def _wait_any_of_all(self) -> Tile:
        test, value = FlagTest(self.cmp, self.ordering), expect.tile(self.value, "value")
        return Tile(builder().wait_any(test, self.flags._operand, value))

    @inlined
    def wait_all(self) -> None:
        for i in range(self._count()):
            if self._is_watched(i):
                self._ask(i, True)

    @inlined
    def test_all(self) -> Tile | bool:
        passed: Tile | bool = True
        for i in range(self._count()):
            if passed and self._is_watched(i):
                passed = self._ask(i, False)
        return passed

    @inlined
    def test_any(self) -> Tile | int:
        """The lowest index that passes, or -1."""
        found = -1
        for i in range(self._count()):
            if found < 0 and self._is_watched(i) and self._ask(i, False):
                found = i
        return found

    @inlined
    def wait_any(self) -> Tile | int:
        """-1 if there is no flag to wait for."""
        found: Tile | int = -1
        if self._is_uniform():
            if self._count() > 0:
                found = self._wait_any_of_all()
        else:
            watches: Tile | bool = False
            for i in range(self._count()):
                watches = watches or self._is_watched(i)
            while watches and found < 0:
                found = self.test_any()
        return found

    @inlined
    def test_some(self, indices: Array, known: Tile | int = -1) -> Tile | int:
        """Lists those that pass, and counts them. The flag `known` has been seen to."""
        count = 0
        for i in range(self._count()):
            if i == known or (self._is_watched(i) and self._ask(i, False)):
                memory.store(indices, (count,), shapes.astype(i, indices.dtype))
                count += 1
        return count

    @inlined
    def wait_some(self, indices: Array) -> Tile | int:
        return self.test_some(indices, self.wait_any())


def _vector(array: object, name: str, like: Array | None = None) -> Array:
    if not isinstance(array, Array) or array.ndim != 1:
        expect.refuse(array, name, "a 1-D array")
    if like is not None:
        is_enough = shapes.astype(array.shape[0], int32) >= shapes.astype(like.shape[0], int32)
        builder().assert_that(is_enough._operand, f"{name} is shorter than the flags")
    return array


def flag_set(
    flags: Array, value: Scalar | Array, cmp: str, skip: Array | None, ordering: str = "wrapping"
) -> FlagSet:
    _vector(flags, "flags")
    return FlagSet(
        flags,
        _vector(value, "value", flags) if isinstance(value, Array) else value,
        comm.comparison(cmp),
        ordering,
        None if skip is None else _vector(skip, "skip", flags),
    )


def indices_for(indices: object, flags: Array) -> Array:
    return _vector(indices, "indices", flags)


@builtin
def wait_all(
    flags: Array, value: Scalar | Array, cmp: str = "ge", *, skip: Array | None = None
) -> None:
    """Waits until each of the 1-D `flags` has passed. `value` may be an array with one for each.

    Those whose entry in `skip` is not zero are left out.
    """
    flag_set(flags, value, cmp, skip).wait_all()


@builtin
def wait_some(
    flags: Array,
    indices: Array,
    value: Scalar | Array,
    cmp: str = "ge",
    *,
    skip: Array | None = None,
) -> Tile:
    """Waits until a flag passes, lists all that do in `indices`, and gives their number.

    That is 0 only if `skip` leaves none to wait for. The rest is as in `wait_all`.
    """
    flags_and_tests = flag_set(flags, value, cmp, skip)
    return shapes.astype(flags_and_tests.wait_some(indices_for(indices, flags)), int32)


@builtin
def test_all(
    flags: Array, value: Scalar | Array, cmp: str = "ge", *, skip: Array | None = None
) -> Tile | bool:
    """Whether `wait_all` would return at once. It acquires through each flag that passes."""
    return flag_set(flags, value, cmp, skip).test_all()


@builtin
def test_some(
    flags: Array,
    indices: Array,
    value: Scalar | Array,
    cmp: str = "ge",
    *,
    skip: Array | None = None,
) -> Tile:
    """As `wait_some`, but it does not wait."""
    flags_and_tests = flag_set(flags, value, cmp, skip)
    return shapes.astype(flags_and_tests.test_some(indices_for(indices, flags)), int32)


for _function in test_all, test_some:  # pytest would collect them where they are imported
    vars(_function)["__test__"] = False
