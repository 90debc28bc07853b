"""A function means in a kernel what it means to Python."""

import contextlib
import dataclasses
import functools
import operator

import numpy as np
import pytest
from kernel_checks import ir_of, map_over, refusal

import tilewire as ct


def guards_in_a_row(n):
    if n < 0:
        return -1
    if n == 0:
        return 0
    doubled = n * 2
    if doubled > 10:
        return doubled
    return n


def return_from_inner_branch(n):
    total = 1
    if n > 2:
        total += n
        if n % 2 == 0:
            return -total
        total *= 3
    return total + 100


def return_from_inner_branch_at_the_end(n):
    if n > 2:
        n += 5
        if n % 2 == 0:
            return 0
    return n


def both_sides_return(n):
    if n > 3:
        if n > 6:
            return 1
        else:
            return 2
    return 3


def return_from_nested_loops(n):
    i = 0
    while i < 4:
        j = 0
        while j < 4:
            if i * j == n:
                return 10 * i + j
            j += 1
        i += 1
    return -1


def return_from_while_inside_for(n):
    count = 0
    for i in range(n):
        count += 1
        while i > 4:
            return count * 100
    return count


def break_and_continue(n):
    total = 0
    for i in range(1, 20, 2):
        if i % 3 == 0:
            continue
        if i > n:
            break
        total += i
    return total


def every_path_jumps(n):
    while True:
        if n % 4 == 0:
            found = n
            break
        else:
            n += 1
            continue
    return found


def swap_in_loop(n):
    a, b = 0, 1
    for _ in range(n):
        a, b = b, a + b
    return a


def variable_reused_with_another_type(n):
    scratch = 0.5
    total = 0
    for i in range(n):
        scratch = i * 2
        total += scratch
    return total


def short_circuits(n):
    return 1 if (n != 0 and 12 // n > 2) or not -2 < n < 8 else 0


def closure_sees_later_assignment(n):
    read = lambda: offset * 2
    offset = n
    first = read()
    if n > 3:
        offset = 50
    return first + read()


def closures_meet_after_return(n):
    def choose(k):
        def add(x):
            return x + k

        if k > 4:
            k = k * 10
            return add
        k = -k
        return add

    return choose(n)(1)


def recursive_closure(n):
    def make():
        def power(k):
            return 1 if k == 0 else n * power(k - 1)

        return power

    return make()(3)


@dataclasses.dataclass(frozen=True)
class Span:
    start: int
    length: int = 2

    @property
    def stop(self):
        return self.start + self.length

    def grown(self):
        return dataclasses.replace(self, length=self.length + 1)


def dataclass_in_loop(n):
    span = Span(n)
    while span.stop < 7:
        span = span.grown()
    return span.length


def tuples_and_keywords(n):
    def spread(first, *rest, scale=1, **others):
        return (first + rest[-1] + len(rest)) * scale + others.get("bias", 0)

    return spread(*(n, 2), 3, scale=2, bias=7) + (1 if (n, 1) in ((2, 1), (5, 1)) else 0)


subtract_from_nine = functools.partial(operator.sub, 9)


def through_partial(n):
    return subtract_from_nine(n)


@pytest.mark.parametrize(
    "function",
    [
        guards_in_a_row, return_from_inner_branch, return_from_inner_branch_at_the_end,
        both_sides_return, return_from_nested_loops, return_from_while_inside_for,
        break_and_continue, every_path_jumps, swap_in_loop, variable_reused_with_another_type,
        short_circuits, closure_sees_later_assignment, closures_meet_after_return,
        recursive_closure, dataclass_in_loop, tuples_and_keywords, through_partial,
    ],
    ids=lambda function: function.__name__,
)  # fmt: skip
def test_agrees_with_python(device, function):
    inputs = range(-3, 11)
    assert map_over(device, function, inputs) == [function(n) for n in inputs]


@pytest.mark.parametrize(
    "function", [guards_in_a_row, return_from_inner_branch_at_the_end, both_sides_return]
)
def test_early_returns_become_branches(function):
    assert " loop " not in ir_of(lambda x: ct.scatter(x, 0, function(ct.bid(0))))


def test_constant_control_flow_emits_none():
    def kernel(x):
        while True:
            size = guards_in_a_row(2)
            break
        for i in ct.static_iter(range(size)):
            if i == 1:
                ct.store(x, 0, ct.zeros(size, ct.int32))

    operations = ir_of(kernel).partition("\n}")[0].split()
    assert operations.count("store") == 1
    assert not {"if", "loop", "for"} & set(operations)


def test_a_loop_carries_only_what_it_assigns():
    def kernel(x):
        step, total = ct.bid(0), 0
        for i in range(5):
            total += step
        ct.scatter(x, 0, total)

    [header] = [line for line in ir_of(kernel).splitlines() if " for " in line]
    assert "%total" in header and "%step" not in header


def test_context_managers_clean_up_on_every_path(device):
    def log(x, value):
        ct.scatter(x, ct.atomic_add(x, 0, 1) + 1, value)

    @contextlib.contextmanager
    def bracket(x, mark):
        log(x, mark)
        yield mark + 1
        mark = -mark
        log(x, mark)

    @ct.kernel
    def kernel(x):
        with bracket(x, 10):
            i = 0
            while True:
                i += 1
                with bracket(x, i) as inner:
                    if i == 1:
                        continue
                    if i == 3:
                        return
                    log(x, inner * 100)

    x = np.zeros(10, np.int32)
    device.run((1,), kernel, x)
    assert x.tolist() == [9, 10, 1, -1, 2, 300, -2, 3, -3, -10]


def test_arrays_swap_in_a_loop(device):
    @ct.kernel
    def kernel(a, b, steps):
        for _ in range(steps):
            ct.store(b, 0, ct.load(a, 0, 4) + 1)
            a, b = b, a

    a, b = np.zeros(4, np.int32), np.zeros(4, np.int32)
    device.run((1,), kernel, a, b, 3)
    assert (a.tolist(), b.tolist()) == ([2] * 4, [3] * 4)


def test_a_clash_matters_only_when_read():
    def kernel(x, read):
        if ct.bid(0) == 0:
            value = 1
        else:
            value = 1.5
        if read:
            ct.scatter(x, 0, value)

    assert "scatter" not in ir_of(lambda x: kernel(x, False))
    refusal(lambda x: kernel(x, True), ct.TileTypeError, "Tile[int32,()] on one, and Tile[float32")


def test_an_accumulator_must_keep_its_type():
    def kernel(x):
        total = 0
        for i in range(4):
            total += ct.ones(4, ct.float32)

    refusal(kernel, ct.TileTypeError, "The type of `total` depends on the path taken")


def test_a_variable_from_a_loop_body_may_be_unset():
    def kernel(x):
        for i in range(x.shape[0]):
            last = i
        ct.scatter(x, 0, last)

    refusal(kernel, ct.TileTypeError, "Undefined variable `last`")


def test_deep_recursion_on_constants(device):
    def count(n, depth):
        if depth == 0:
            return n
        return count(n, depth - 1) + 1

    assert map_over(device, lambda n: count(n, 900), [5]) == [905]


def test_a_range_is_as_wide_as_its_widest_bound(device):
    def total(n):
        found = ct.int64(0)
        for i in range(2**40 - 1, 2**40 + n, 2):
            found += i
        for j in range(ct.int8(3)):
            ct.static_assert(j.dtype == ct.int32)
        return found

    expected = [sum(range(2**40 - 1, 2**40 + n, 2)) for n in (-1, 0, 5)]
    assert map_over(device, total, [-1, 0, 5], np.int64) == expected


def test_a_wide_counter_changes_the_type_of_a_narrow_sum():
    def kernel():
        total = 0
        for i in range(ct.int64(4)):
            total = total + i

    refusal(kernel, ct.TileTypeError, "The type of `total` depends on the path")


def test_a_kernel_returns_from_inside_for(device):
    @ct.kernel
    def count_to_block(x):
        for i in range(3):
            if i == ct.bid(0):
                return
            ct.scatter(x, ct.bid(0), i + 1)
        ct.scatter(x, ct.bid(0), -1)

    x = np.zeros(4, np.int32)
    device.run((4,), count_to_block, x)
    assert x.tolist() == [0, 1, 2, -1]


def test_what_follows_a_jump_is_not_parsed(device):
    def function(n):
        for i in range(4):
            if i < n:
                continue
                del n
            n += 10
            break
            assert [n]
        return n
        raise ValueError({n})

    assert map_over(device, function, [0, 4]) == [10, 4]
