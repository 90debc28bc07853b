"""Promotion, loose constants and folding."""

import math
import operator

import numpy as np
import pytest
from kernel_checks import ir_of, map_over, refusal, result_of

import tilewire as ct


def tile(dtype):
    return ct.ones(4, dtype)


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        (lambda: tile(ct.int8) + 1, ct.int8),
        (lambda: tile(ct.int8) + 0.5, ct.float32),
        (lambda: tile(ct.int8) + ct.int16(1), ct.int16),
        (lambda: tile(ct.int8) / 1000, ct.float32),
        (lambda: tile(ct.int64) / tile(ct.int64), ct.float32),
        (lambda: tile(ct.int64) + tile(ct.float16), ct.float16),
        (lambda: tile(ct.float16) * 2.5, ct.float16),
        (lambda: tile(ct.float16) ** tile(ct.int32), ct.float16),
        (lambda: tile(ct.bfloat16) + tile(ct.float64), ct.float64),
        (lambda: tile(ct.bool_) + 1, ct.int32),
        (lambda: -tile(ct.bool_), ct.int32),
        (lambda: ~tile(ct.bool_), ct.bool_),
        (lambda: tile(ct.int32) << tile(ct.int64), ct.int64),
        (lambda: tile(np.float16) + np.float32(1), ct.float32),
        (lambda: ct.sum(tile(ct.int8)), ct.int8),
        (lambda: ct.sum(tile(ct.bool_)), ct.int32),
        (lambda: ct.exp(tile(ct.int64)), ct.float32),
        (lambda: tile(ct.int8) @ tile(ct.int8), ct.int8),
        (lambda: ct.where(tile(ct.int8), tile(ct.float8_e5m2), 0), ct.float8_e5m2),
        (lambda: tile(ct.int8) + (7 if ct.bid(0) == 0 else 3 + 4), ct.int8),
        (lambda: tile(ct.int8) + (7 if ct.bid(0) == 0 else 8), ct.int32),
        (lambda: bool(ct.bid(0)), ct.bool_),
        (lambda: tile(ct.bool_) + 2**31, ct.int64),
        (lambda: tile(ct.bool_) + 2**63, ct.uint64),
    ],
)
def test_result_dtype(expression, dtype):
    assert result_of(expression).dtype == dtype


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (lambda: ct.int8(200), -56),
        (lambda: ct.int32(-2.9), -2),
        (lambda: ct.float16(0.2) * 3, float(np.float16(0.2) * np.float16(3))),
        (lambda: ct.float32(2**60 + 2**36 + 1), 2.0**60 + 2.0**37),
        (lambda: ct.cdiv(-7, 2), -3),
        (lambda: ct.float32("-inf"), -math.inf),
        (lambda: ct.bitwise_not(1 == 2), True),
        (lambda: 2**-1, 0.5),
        (lambda: 1 // 0.1, 9.0),
        (lambda: True & False, False),
        (lambda: 2**63 + 1 > 2**63, True),
        (lambda: max(float("nan"), 1.0), 1.0),
        (lambda: str(12) + f"{(1, 'a')}", "12(1, 'a')"),
        (lambda: ", ".join(("a", "b")) + "-".join(()) + str.join("", ("c",)), "a, bc"),
        (lambda: (bool(None), bool("a"), 1 if () else 2), (False, True, 2)),
        (lambda: tile(ct.int8)[:].shape + tile(ct.int8)[...].shape, (4, 4)),
    ],
)
def test_constant(expression, expected):
    value = result_of(expression)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod lt eq and_ xor rshift".split())
def test_loose_constants_fold_as_python_does(name):
    function = getattr(operator, name)
    numbers = [-7, -2, 3, 2**31] + ([] if name in ("and_", "xor", "rshift") else [-2.5, 0.75])
    for x in numbers:
        for y in numbers if name != "rshift" else [0, 1, 70]:
            value, expected = result_of(lambda: function(x, y)), function(x, y)
            assert (value, type(value)) == (expected, type(expected)), (x, y)


@pytest.mark.parametrize(
    ("kernel", "kind", "text"),
    [
        (lambda: tile(ct.int32) + tile(ct.uint32), ct.TileTypeError, "no common dtype"),
        (lambda: tile(ct.float16) + tile(ct.bfloat16), ct.TileTypeError, "no common dtype"),
        (lambda: tile(ct.int32) & tile(ct.int64), ct.TileTypeError, "needs one dtype"),
        (lambda: tile(ct.bool_) + tile(ct.bool_), ct.TileTypeError, "Booleans have no add"),
        (lambda: tile(ct.tfloat32) * 2, ct.TileTypeError, "has no arithmetic"),
        (lambda: tile(ct.int8) + ct.ones(2, ct.int8), ct.TileTypeError, "(4,) and (2,)"),
        (lambda: tile(ct.int8) + 200, ct.TileValueError, "200 does not fit int8"),
        (lambda: 2**64 - 1, ct.TileValueError, "does not fit any"),
        (lambda: 3**10**9, ct.TileValueError, "does not fit any"),
        (lambda: 1 << 10**9, ct.TileValueError, "does not fit any"),
        (lambda: ~(1 == 1), ct.TileTypeError, "use `not`"),
        (lambda: tile(ct.int8)[1:], ct.TileTypeError, "can only add axes"),
        (lambda: 1 % 0, ct.TileValueError, "by zero"),
        (lambda: ct.int32(math.inf), ct.TileValueError, "does not fit int32"),
        (lambda: bool(ct.ones(1, ct.int8)), ct.TileTypeError, "needs a scalar"),
        (lambda: bool((ct.bid(0),)), ct.TileTypeError, "a scalar or a constant"),
        (lambda: ",".join(("a", 1)), ct.TileTypeError, "a tuple of strings"),
        (lambda x: ct.load(x, 0, 4, padding_mode="zero"), ct.TileTypeError, "ZERO, NEG_ZERO"),
        (lambda x: ct.store(x, 0, tile(ct.int64)), ct.TileTypeError, "from int64 to int32"),
        (lambda x: ct.store(x, 0, 1.0), ct.TileTypeError, "from float32 to int32"),
        (lambda x: ct.load(x, 0, 4, latency=11), ct.TileValueError, "from 1 to 10"),
        (lambda x: ct.load(x, 0, 4, padding_mode=ct.PaddingMode.NAN), ct.TileTypeError, "no nan"),
        (lambda: int(ct.bid(0)), ct.TileTypeError, "needs a constant"),
    ],
)
def test_refused(kernel, kind, text):
    refusal(kernel, kind, text)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("divisor", [2, -2])
@pytest.mark.parametrize("function", [operator.floordiv, operator.mod, ct.cdiv])
def test_division_rounds_as_python_does(device, function, divisor, dtype):
    inputs = [-7, -4, 0, 7]
    results = map_over(device, lambda n: function(n, divisor), inputs, dtype)
    assert results == [function(n, divisor) for n in inputs]


def test_integer_power(device):
    assert map_over(device, lambda n: n**5 + n**2 + n**0, [-3, 0, 2]) == [-233, 1, 37]


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_zero_remainder_has_the_sign_of_the_divisor(device, dtype):
    results = map_over(device, lambda n: n % (n * -0.5), [4, -4], dtype)
    results += [result_of(lambda: 4.0 % -2.0), result_of(lambda: ct.float32(-4) % 2)]
    assert list(map(repr, results)) == ["-0.0", "0.0"] * 2


def test_enums_are_given_by_name():
    def make(padding, order, scope, rounding):
        def kernel(x):
            t = ct.load(x, 0, 4, padding_mode=padding).astype(ct.float32)
            t = ct.add(t, t, rounding_mode=rounding).astype(ct.int32)
            ct.store(x, 0, t, memory_order=order, memory_scope=scope)

        return ir_of(kernel)

    members = ct.PaddingMode.ZERO, ct.MemoryOrder.RELEASE, ct.MemoryScope.SYS, ct.RoundingMode.RZ
    assert make(*(member.name for member in members)) == make(*members)


def test_run_time_strings_are_joined(capfd):
    @ct.kernel
    def show(n):
        print(f"<{n}>".join(("a", f"{n + 1}", "c")))

    ct.launch(None, (1,), show, (4,))
    assert capfd.readouterr().out == "a<4>5<4>c\n"
