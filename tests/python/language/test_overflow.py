"""Where integers overflow: typed constants refuse, `wrapping_*` wraps, and `mma` saturates."""

import operator

import numpy as np
import pytest
from kernel_checks import ir_of, map_over, refusal, result_of
from numpy_tiles import saturating_mma

import tilewire as ct

INT32 = np.iinfo(np.int32)


@pytest.mark.parametrize("dtype", [ct.int8, ct.uint8, ct.int64, ct.uint64], ids=str)
@pytest.mark.parametrize("name", ["add", "sub", "mul"])
def test_typed_constants_are_exact_or_refused_unless_they_wrap(name, dtype):
    exact, wrapping = getattr(operator, name), getattr(ct, f"wrapping_{name}")
    info = np.iinfo(dtype.name)
    least, most = int(info.min), int(info.max)
    for x in least, 1, most:
        for y in least, 0, 2, most:
            value = exact(x, y)
            wrapped = (value - least) % 2**info.bits + least
            assert result_of(lambda: wrapping(dtype(x), y)) == wrapped
            if wrapped == value:
                assert result_of(lambda: exact(dtype(x), y)) == value
            else:
                refusal(lambda: exact(dtype(x), y), ct.TileValueError, f"overflows {dtype}")


@pytest.mark.parametrize(
    ("kernel", "kind", "text"),
    [
        (lambda: ct.int8(-128) // -1, ct.TileValueError, "overflows int8"),
        (lambda: ct.cdiv(ct.int8(-128), -1), ct.TileValueError, "overflows int8"),
        (lambda: ct.int8(12) ** 2, ct.TileValueError, "overflows int8"),
        (lambda: ct.int64(3) ** 10**9, ct.TileValueError, "overflows int64"),
        (lambda: -ct.int8(-128), ct.TileValueError, "overflows int8"),
        (lambda: -ct.uint32(3), ct.TileValueError, "overflows uint32"),
        (lambda: ct.int32(3) << 32, ct.TileValueError, "shifted by 32"),
        (lambda: 3 >> ct.int8(8), ct.TileValueError, "shifted by 8"),
        (lambda: ct.int8(128.0), ct.TileValueError, "does not fit int8"),
        (lambda: ct.float32(-1).astype(ct.uint8), ct.TileValueError, "does not fit uint8"),
        (lambda: ct.int32(float("nan")), ct.TileValueError, "does not fit int32"),
        (lambda: ct.wrapping_add(1, 2), ct.TileTypeError, "needs a width"),
        (lambda: ct.wrapping_add(ct.bid(0), ct.int64(1)), ct.TileTypeError, "of one dtype"),
        (lambda: ct.wrapping_sub(ct.bid(0), True), ct.TileTypeError, "needs integers"),
        (lambda: ct.wrapping_mul(1.0, ct.bid(0)), ct.TileTypeError, "needs integers"),
    ],
)
def test_refused(kernel, kind, text):
    refusal(kernel, kind, text)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (lambda: ct.int8(-2) ** 7, -128),
        (lambda: ct.int8(-128) % -1, 0),
        (lambda: ct.int32(3) << 31, INT32.min),
        (lambda: ct.uint64(2**63 + 1) << 63, 2**63),
        (lambda: ct.int32(300).astype(ct.int8), 44),
        (lambda: ct.full((), 300.0, ct.int8), 44),
        (lambda: abs(ct.int8(-128)), -128),
        (lambda: ct.negative(ct.uint8(1)), 255),
        (lambda: ct.int8(-128.9), -128),
        (lambda: ct.uint8(-0.5), 0),
        (lambda: ct.wrapping_sub(1000, ct.int8(2)), -26),
    ],
)
def test_constants_that_fit_or_still_wrap(expression, expected):
    assert result_of(expression) == expected


def test_a_constant_tile_index_wraps_as_a_run_time_one_does():
    assert "load" in ir_of(lambda x: ct.store(x, 0, ct.load(x, 2**30, 8)))


def test_wrapping_at_run_time(device):
    def mix(n):
        row = ct.wrapping_mul(ct.arange(4, dtype=ct.uint8), n)
        return ct.sum(ct.wrapping_sub(ct.wrapping_add(row, -1), 1000))

    inputs = [0, 1, 200, 255]
    assert map_over(device, mix, inputs, np.uint8) == [(6 * n - 4004) % 256 for n in inputs]


@pytest.mark.parametrize(
    "shape", [(64, 32, 128), (16, 8, 64), (2, 4, 64), (4, 2, 8), (1, 1, 1)], ids=str
)
def test_integer_products_saturate_after_every_32(device, shape):
    """On WGMMA, on mma.sync and on neither."""
    m, n, k = shape

    @ct.kernel
    def accumulate(a, b, c):
        a, b = ct.load(a, (0, 0), (m, k)), ct.load(b, (0, 0), (k, n))
        ct.store(c, (0, 0), ct.mma(a, b, ct.load(c, (0, 0), (m, n))))

    random = np.random.default_rng(k)
    a, b = (random.integers(-128, 128, x).astype(np.int8) for x in ((m, k), (k, n)))
    c = random.choice([INT32.min + 5, 0, INT32.max - 5], (m, n)).astype(np.int32)
    a[0], b[:, 0], c[0, 0] = 100, 100, INT32.max - 5
    expected = saturating_mma(a, b, c)
    device.run((1,), accumulate, a, b, c)
    np.testing.assert_array_equal(c, expected)
    assert c[0, 0] == INT32.max
