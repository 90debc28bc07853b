"""A dataclass's operators, comparisons and length."""

import dataclasses
import operator

import pytest
from kernel_checks import map_over, refusal, result_of

import tilewire as ct

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@dataclasses.dataclass(frozen=True, order=True)
class Pair:
    first: object
    second: object
    note: object = dataclasses.field(default=0, compare=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Box:
    value: object

    def __sub__(self, other):
        return NotImplemented if ct.static_eval(isinstance(other, Box)) else self.value - other

    def __rsub__(self, other):
        return 1000 + self.value

    def __mul__(self, other):
        return NotImplemented

    def __neg__(self):
        return self

    def __eq__(self, other):
        return self.value == other

    def __len__(self):
        return self.value


@dataclasses.dataclass(frozen=True, eq=False)
class Plain:
    value: object


@pytest.mark.parametrize(
    "name", "add sub mul matmul truediv floordiv mod pow lshift rshift and_ or_ xor divmod".split()
)
def test_each_operator_has_a_method_and_a_reflected_one(name):
    def forward(self, other):
        return "forward"

    def reflected(self, other):
        return "reflected"

    methods = {f"__{name.rstrip('_')}__": forward, f"__r{name.rstrip('_')}__": reflected}
    value = dataclasses.make_dataclass("Value", [], namespace=methods, frozen=True)()
    apply = getattr(operator, name, divmod)
    assert result_of(lambda: apply(value, value)) == "forward"
    assert result_of(lambda: apply(ct.ones(4, ct.int32), value)) == "reflected"


def own_methods(n):
    box = Box(n)
    box -= 2
    equal = (1 if Box(n) == 3 else 0) + (2 if Box(n) != 4 else 0)
    return box + (Box(0) - Box(n)) * 10 + equal * 100_000 + len(Box(n))


def generated_comparisons(n):
    x, y = Pair(n // 3, Pair(7, n % 3), n), Pair(1, Pair(7, 1))
    bits = 64 if x in (Pair(0, Pair(7, 2)), y) else 0
    for i, compare in ct.static_iter(enumerate(COMPARISONS)):
        bits += 1 << i if compare(x, y) else 0
    return bits


@pytest.mark.parametrize("function", [own_methods, generated_comparisons])
def test_agrees_with_python(device, function):
    expected = {
        own_methods: lambda n: 12 * n + 9998 + 100_000 * ((n == 3) + 2 * (n != 4)),
        generated_comparisons: generated_comparisons,
    }[function]
    assert map_over(device, function, range(9)) == list(map(expected, range(9)))


@pytest.mark.parametrize("compare", COMPARISONS)
def test_constant_fields_give_a_constant(compare):
    assert result_of(lambda: compare(Pair(1, "b"), Pair(1, "a"))) is compare("b", "a")
    assert result_of(lambda: compare(Pair(1, ct.bid(0)), Pair(2, 0))) is compare(1, 2)
    assert result_of(lambda: compare(Pair(1, 2), Plain(1))) is False


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (lambda: Box(1) * Box(2), "* does not apply to a Box and a Box"),
        (lambda: Box(1) < Box(2), "< does not apply"),
        (lambda: -Box(1), "Expected a tile or a scalar"),
        (lambda: Plain(1) == Plain(1), "Cannot compare"),
        (lambda: Plain(1) != 1, "Cannot compare"),
        (lambda: Pair(ct.ones(2, ct.int8), 1) == Pair(1, 1), "Cannot compare"),
        (lambda: len(Plain(1)), "a dataclass with __len__"),
        (lambda: len(Box(1.0)), "must return an integer scalar"),
        (lambda: len(Box(True)), "must return an integer scalar"),
        (lambda: len(Box(ct.ones(1, ct.int32))), "must return an integer scalar"),
    ],
)
def test_refused(kernel, text):
    refusal(kernel, ct.TileTypeError, text)
