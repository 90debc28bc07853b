"""The device library's conversions and elementwise operations, against exact references."""

import functools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import raw_cuda
from numpy.testing import assert_allclose, assert_array_equal
from raw_cuda import run, source_of, upload

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = {
    f"{kind[0]}{bits}": np.dtype(f"{kind}{bits}")
    for kind in ("int", "uint")
    for bits in (8, 16, 32, 64)
}
ARITHMETIC_FLOATS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "float": np.float32,
    "double": np.float64,
}
NARROW_FLOATS = ("f16", "bf16", "tf32", "e4m3", "e5m2", "e8m0", "e5m3", "e2m1")
DIRECTIONS = ("standard", "zero", "down", "up", "away")


def evaluate(gpu, type_name, expressions, x, y=None, z=None):
    """The bits of each expression of x, y and z, a row each."""
    operands = np.stack([x, x if y is None else y, x if z is None else z])
    out = upload(gpu, np.zeros((len(expressions), len(x)), np.uint64))
    source = source_of("elementwise", TYPE=type_name, EXPRESSIONS=", ".join(expressions))
    run(gpu, source, upload(gpu, operands), out, len(x))
    return gpu.numpy(out)


def typed(bits, dtype):
    return bits.astype(f"u{np.dtype(dtype).itemsize}").view(dtype)


def assert_same_floats(actual, expected, what):
    """Equal with the signs of zeros; all NaNs are alike."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert_array_equal(actual, expected, what)
    assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]), what)


@functools.cache
def values_of(name):
    """A narrow float's value for every pattern; tf32's are shifted down by 13 bits."""
    if name == "tf32":
        return (np.arange(1 << 19, dtype=np.uint32) << 13).view(np.float32).astype(np.float64)
    if name == "e5m3":
        exponent, fraction = np.divmod(np.arange(255), 8)
        finite = np.ldexp(fraction / 8 + (exponent > 0), np.maximum(exponent, 1) - 15)
        return np.append(finite, np.nan)
    dtype = ARITHMETIC_FLOATS.get(name) or {
        "e4m3": ml_dtypes.float8_e4m3fn,
        "e5m2": ml_dtypes.float8_e5m2,
        "e8m0": ml_dtypes.float8_e8m0fnu,
        "e2m1": ml_dtypes.float4_e2m1fn,
    }.get(name)
    return typed(np.arange(1 << ml_dtypes.finfo(dtype).bits), dtype).astype(np.float64)


def decode(bits, name):
    return values_of(name)[bits >> np.uint64(13 if name == "tf32" else 0)]


def magnitudes_of(name):
    values = values_of(name)
    return values[np.isfinite(values) & ~np.signbit(values)]


def round_by_search(x, name, direction):
    """Picks one of the two neighbours of each x among all the format's values."""
    finite = magnitudes_of(name)
    overflow = np.inf if np.isinf(values_of(name)).any() else finite[-1]
    steps = np.append(finite, 2 * finite[-1] - finite[-2])
    negative = np.signbit(x) & (name not in ("e8m0", "e5m3"))
    size = np.maximum(np.abs(x), finite[0])
    below = np.minimum(np.searchsorted(steps, size, "right") - 1, len(finite) - 1)
    middle = (steps[below] + steps[below + 1]) / 2
    odd = (below % 2 == 1) | (name == "e8m0")  # whose significand is always 1
    outward = (size > steps[below]) & {
        "standard": (size > middle) | (size == middle) & odd,
        "away": size >= middle,
        "zero": False,
        "down": negative,
        "up": ~negative,
    }[direction]
    result = np.where(np.isinf(x), overflow, np.append(finite, overflow)[below + outward])
    result = np.where(negative, -result, result)
    return np.where(np.isnan(x), finite[-1] if name == "e2m1" else np.nan, result)


def hard_cases(name, dtype):
    """Values of the format and the midpoints between them, each with its neighbours in `dtype`."""
    finite = magnitudes_of(name)
    points = np.concatenate([finite, finite + np.append(*[np.diff(finite)] * 2)[: len(finite)] / 2])
    points = np.concatenate([points[:20], points[:: len(points) // 300 + 1], points[-20:]])
    last = finite[-1] + (finite[-1] - finite[-2]) / 2
    points = np.append(points, [0, last, finite[-1], 1e-44, 3e38, 1e300, np.inf, np.nan]).astype(
        dtype
    )
    around = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    return np.concatenate([around, -around])


def narrowings(name):
    return [f"convert<{name}, Round::{direction}>(x)" for direction in DIRECTIONS] + [
        f"second_of_pair<{name}>(x, y)"
    ]


@pytest.mark.parametrize("source", ["float", "double"])
@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_narrowing_rounds_once(gpu, name, source):
    x = hard_cases(name, ARITHMETIC_FLOATS[source])
    results = evaluate(gpu, source, narrowings(name), x, x[::-1])
    for bits, direction in zip(results, [*DIRECTIONS, "standard"]):
        expected = round_by_search(x.astype(np.float64), name, direction)
        assert_same_floats(decode(bits, name), expected, direction)


@pytest.mark.parametrize("name", NARROW_FLOATS)
def test_widening_is_exact(gpu, name):
    values = values_of(name)
    patterns = np.arange(len(values))[:: 9 if name == "tf32" else 1]
    storage = np.uint32 if name == "tf32" else np.uint16 if len(values) > 256 else np.uint8
    x = (patterns << (13 if name == "tf32" else 0)).astype(storage)
    floats, bools = evaluate(gpu, name, ["convert<float>(x)", "convert<bool>(x)"], x)
    assert_same_floats(typed(floats, np.float32), values[patterns], name)
    assert_array_equal(bools, values[patterns] != 0)


@pytest.mark.parametrize("source", ["float", "double"])
def test_floats_become_integers_toward_zero_and_saturate(gpu, source):
    sizes = [0, 0.9, 1.5, 127.9, 200, 7e4, 2**31, 2**32, 2**63, 2**64, 1e30, np.inf, np.nan]
    x = np.array(sizes + [-size for size in sizes], ARITHMETIC_FLOATS[source])
    results = evaluate(gpu, source, [f"convert<{name}>(x)" for name in INTEGERS], x)
    for bits, dtype in zip(results, INTEGERS.values()):
        limits = np.iinfo(dtype if dtype.itemsize >= 4 else np.int32)
        clamped = [int(min(max(v, limits.min), limits.max)) if v == v else 0 for v in x.tolist()]
        assert bits.tolist() == [v % 256**dtype.itemsize for v in clamped], dtype


def test_wide_integers_round_once(gpu):
    tie = 2**60 + 2**52
    x = np.array([tie, tie + 1, -tie - 1, -tie, 2**30 + 2**22 + 1, -(2**63), 70000], np.int64)
    bf16, f16 = evaluate(gpu, "i64", ["convert<bf16>(x)", "convert<f16>(x)"], x)
    up = 2**60 + 2**53
    assert decode(bf16, "bf16").tolist() == [
        2**60,
        up,
        -up,
        -(2**60),
        2**30 + 2**23,
        -(2**63),
        70144,
    ]
    assert_array_equal(decode(f16, "f16"), np.sign(x) * np.inf)


INTEGER_OPERATIONS = {
    "neg(x)": lambda x, y: -x,
    "abs(x)": lambda x, y: abs(x),
    "bit_not(x)": lambda x, y: ~x,
    "add(x, y)": lambda x, y: x + y,
    "sub(x, y)": lambda x, y: x - y,
    "mul(x, y)": lambda x, y: x * y,
    "floordiv(x, y)": lambda x, y: x // y,
    "ceildiv(x, y)": lambda x, y: -(-x // y),
    "mod(x, y)": lambda x, y: x % y,
    "floordiv(x, TYPE(8))": lambda x, y: x // 8,
    "mod(x, TYPE(6))": lambda x, y: x % 6,
    "min(x, y)": min,
    "max(x, y)": max,
    "bit_xor(x, y)": lambda x, y: x ^ y,
    "shl(x, TYPE(y & 7))": lambda x, y: x << y % 8,
    "shr(x, TYPE(y & 7))": lambda x, y: x >> y % 8,
    "lt(x, y)": lambda x, y: x < y,
}


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_operations_wrap(gpu, name):
    dtype = INTEGERS[name]
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = [least, least + 1, -64, -7, -2, -1, 0, 1, 2, 7, 21, 64, greatest - 1, greatest]
    x, y = (
        a.ravel() for a in np.meshgrid(*[np.array([e for e in edges if e >= least], dtype)] * 2)
    )
    results = evaluate(gpu, name, [f"op::{call}" for call in INTEGER_OPERATIONS], x, y)
    defined = y != 0  # a zero divisor only has to leave the launch alive
    for bits, (call, reference) in zip(results, INTEGER_OPERATIONS.items()):
        expected = map(reference, x[defined].tolist(), y[defined].tolist())
        assert bits[defined].tolist() == [v % 256**dtype.itemsize for v in expected], call


def floor_mod(x, y):
    rest = np.fmod(x, y)
    rest = np.where(rest == 0, np.copysign(rest, y), rest)
    return np.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


EXACT_OPERATIONS = {
    "neg(x)": lambda x, y: -x,
    "abs(x)": lambda x, y: np.abs(x),
    "floor(x)": lambda x, y: np.floor(x),
    "ceil(x)": lambda x, y: np.ceil(x),
    "sqrt(x)": lambda x, y: np.sqrt(x),
    "add(x, y)": np.add,
    "sub(x, y)": np.subtract,
    "mul(x, y)": np.multiply,
    "div(x, y)": np.divide,
    "mod(x, y)": floor_mod,
    "min(x, y)": lambda x, y: np.where(
        (x == y) & np.signbit(x), x, np.where(x == y, y, np.fmin(x, y))
    ),
    "max<false, true>(x, y)": lambda x, y: np.where(
        x == y, np.where(np.signbit(x), y, x), np.maximum(x, y)
    ),
}
ROUNDED_OPERATIONS = {
    **{
        f"{name}(x)": lambda x, y, name=name: getattr(np, name)(x)
        for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    "rsqrt(x)": lambda x, y: 1 / np.sqrt(x),
    "pow(x, y)": np.power,
    "powi(x, -3)": lambda x, y: x**-3,
    "atan2(x, y)": np.arctan2,
    "fma(x, y, z)": lambda x, y: x * y + x,
}


@pytest.mark.parametrize("name", ARITHMETIC_FLOATS)
def test_float_operations(gpu, name):
    dtype = ARITHMETIC_FLOATS[name]
    values = [0, -0.0, 1, -3, np.inf, -np.inf, np.nan, *np.random.default_rng(0).normal(0, 2, 25)]
    x, y = (a.ravel() for a in np.meshgrid(*[np.array(values).astype(dtype)] * 2))
    operations = EXACT_OPERATIONS | ROUNDED_OPERATIONS
    results = evaluate(gpu, name, [f"op::{call}" for call in operations], x, y)
    epsilon = float(ml_dtypes.finfo(dtype).eps)
    for bits, (call, reference) in zip(results, operations.items()):
        actual = typed(bits, dtype).astype(np.float64)
        expected = reference(x.astype(np.float64), y.astype(np.float64))
        expected = expected.astype(dtype).astype(np.float64)
        if call in EXACT_OPERATIONS:
            assert_same_floats(actual, expected, call)
        else:
            assert_allclose(actual, expected, 6 * epsilon, 6 * epsilon, err_msg=call)


@pytest.mark.parametrize("name", ARITHMETIC_FLOATS)
def test_directed_rounding_brackets_the_exact_result(gpu, name):
    dtype = ARITHMETIC_FLOATS[name]
    x, y, z = np.random.default_rng(0).normal(0, 3, (3, 64)).astype(dtype)
    exact = {
        "add<{}>(x, y)": lambda x, y, z: x + y,
        "sub<{}>(x, y)": lambda x, y, z: x - y,
        "mul<{}>(x, y)": lambda x, y, z: x * y,
        "div<{}>(x, y)": lambda x, y, z: x / y,
        "fma<{}>(x, y, z)": lambda x, y, z: x * y + z,
    }
    calls = [f"op::{call.format(f'Round::{d}')}" for call in exact for d in ("down", "up", "zero")]
    results = typed(evaluate(gpu, name, calls, x, y, z), dtype).reshape(len(exact), 3, -1)
    for (down, up, zero), (call, reference) in zip(results, exact.items()):
        for i in range(len(x)):
            value = reference(*(Fraction(float(operand[i])) for operand in (x, y, z)))
            assert float(down[i]) <= value <= float(up[i]), call
            next_up = np.nextafter(down[i], dtype(math.inf))
            assert up[i] == (down[i] if float(down[i]) == value else next_up), call
            assert zero[i] == (up[i] if value < 0 else down[i]), call


APPROXIMATIONS = {
    "exp<Round::approx>(x)": lambda x, y: np.exp(x),
    "tanh<Round::approx>(x)": lambda x, y: np.tanh(x),
    "sqrt<Round::approx, true>(x)": lambda x, y: np.sqrt(x),
    "div<Round::approx>(x, y)": np.divide,
    "div<Round::full, true>(x, y)": np.divide,
}


def test_approximations_are_close(gpu):
    x, y = np.random.default_rng(0).uniform(0.1, 9, (2, 256)).astype(np.float32)
    results = evaluate(gpu, "float", [f"op::{call}" for call in APPROXIMATIONS], x, y)
    for bits, (call, reference) in zip(results, APPROXIMATIONS.items()):
        assert_allclose(typed(bits, np.float32), reference(x, y), 1e-3, err_msg=call)


def test_flush_to_zero(gpu):
    x, y = np.array([[-1e-40, 1e-30, -130], [2, 1e-10, 1e-40]], np.float32)
    calls = ["mul<Round::standard, true>(x, y)", "mul(x, y)", "max<true>(x, y)", "exp2<true>(x)"]
    results = typed(evaluate(gpu, "float", [f"op::{call}" for call in calls], x, y), np.float32)
    assert_same_floats(results, [[-0.0, 0, -0.0], x * y, [2, y[1], 0], [1, 1, 0]], "flushed")


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_120"])
def test_the_library_compiles_for_real_targets(arch):
    raw_cuda.require_nvrtc()
    conversions = [call for name in NARROW_FLOATS for call in narrowings(name)]
    conversions += [f"convert<float>(convert<{name}>(x))" for name in [*NARROW_FLOATS, *INTEGERS]]
    floats = [f"op::{call}" for call in EXACT_OPERATIONS | ROUNDED_OPERATIONS]
    for name, calls in {
        "float": conversions + floats + [f"op::{call}" for call in APPROXIMATIONS],
        "bf16": floats,
        "i64": [f"op::{call}" for call in INTEGER_OPERATIONS],
    }.items():
        source = source_of("elementwise", TYPE=name, EXPRESSIONS=", ".join(calls))
        assert raw_cuda.compile_cuda(source, arch).startswith(b"\x7fELF")
