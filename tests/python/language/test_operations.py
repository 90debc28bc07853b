"""The operations that the builder composes from simpler ones, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import tilewire as ct


def numbers(*shape):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(np.float32)


def apply(device, function, result, *arrays):
    """Stores `function` of the whole arrays, as tiles, into an array like `result`."""
    shapes = tuple(array.shape for array in arrays)

    @ct.kernel
    def kernel(out, inputs):
        tiles = tuple(
            ct.load(x, ct.static_eval((0,) * x.ndim), shape)
            for x, shape in ct.static_iter(zip(inputs, shapes))
        )
        ct.store(out, ct.static_eval((0,) * out.ndim), function(*tiles))

    out = np.zeros_like(result)
    device.run((1,), kernel, out, arrays)
    np.testing.assert_array_equal(out, result)


def test_comparisons_and_shifts_by_name(device):
    functions = (
        ct.greater,
        ct.greater_equal,
        ct.less,
        ct.less_equal,
        ct.not_equal,
        ct.bitwise_lshift,
        ct.bitwise_rshift,
    )

    @ct.kernel
    def kernel(x, y, out):
        left, right = ct.load(x, 0, 4), ct.load(y, 0, 4)
        for row, function in ct.static_iter(enumerate(functions)):
            ct.store(out, (row, 0), ct.expand_dims(function(left, right), 0).astype(ct.int32))

    x, y, out = np.int32([-9, 2, 7, 0]), np.int32([1, 2, 2, 5]), np.full((7, 4), 99, np.int32)
    device.run((1,), kernel, x, y, out)
    np.testing.assert_array_equal(out, [x > y, x >= y, x < y, x <= y, x != y, x << y, x >> y])


def test_running_products_from_the_end(device):
    x = np.float32([[2, -3, 4, 5], [1, 0, 7, -2]])
    apply(
        device, lambda t: ct.cumprod(t, 1, reverse=True), x[:, ::-1].cumprod(1)[:, ::-1].copy(), x
    )


def test_ensure_constant_refuses_a_value_of_the_launch():
    @ct.kernel
    def kernel(out, constant: ct.Constant[bool], n):
        ct.store(out, 0, ct.ensure_constant(3 + 4 if constant else n))

    out = np.zeros(1, np.int32)
    ct.launch(None, (1,), kernel, (out, True, 5))
    assert out.tolist() == [7]
    with pytest.raises(ct.TileStaticAssertionError, match="not a compile-time constant"):
        ct.launch(None, (1,), kernel, (out, False, 5))


@pytest.mark.parametrize("axis", [None, (), 1, (2, 0), (-1, 1)])
def test_sum_over_axes(device, axis):
    x = numbers(2, 4, 8)
    apply(device, lambda t: ct.sum(t, axis, keepdims=True), x.sum(axis, keepdims=True), x)


@pytest.mark.parametrize(
    ("function", "propagate", "expected"),
    [(ct.argmax, False, [1, 2, 0]), (ct.argmin, False, [0, 3, 0]), (ct.argmax, True, [1, 0, 0])],
)
def test_arg_reductions_with_ties_and_nans(device, function, propagate, expected):
    nan = np.nan
    x = np.float32([[1, 5, 5, 1], [nan, nan, 3, -np.inf], [nan] * 4, [0, 0, 0, 0]])
    apply(device, lambda t: function(t, 1, propagate_nan=propagate), np.int32([*expected, 0]), x)


def test_scan_of_pairs(device):
    def compose(scale, offset, next_scale, next_offset):
        return scale * next_scale, offset * next_scale + next_offset

    scales, offsets = np.float32([2, 3, -1, 2]), np.float32([1, 0, 4, 5])
    scanned = lambda a, b: ct.scan((a, b), 0, compose, (1, 0))[1]
    apply(device, scanned, np.float32([1, 3, 1, 7]), scales, offsets)


@pytest.mark.parametrize(
    ("left", "right"), [((4,), (4, 2)), ((2, 4), (4,)), ((2, 2, 4), (4, 8)), ((4,), (2, 4, 2))]
)
def test_matmul_follows_numpy(device, left, right):
    x, y = numbers(*left), numbers(*right)
    apply(device, ct.matmul, x @ y, x, y)


def test_mma_scaled(device):
    def product(x, x_scale, y, y_scale):
        x_scale = ct.bitcast(x_scale, ct.float8_e8m0fnu)
        y_scale = ct.bitcast(y_scale, ct.float8_e8m0fnu)
        return ct.mma_scaled(x, x_scale, y, y_scale, ct.ones((2, 4), ct.float32))

    x, y = numbers(2, 64), numbers(64, 4)
    x_power, y_power = np.array([[0, 1], [2, -1]]), np.array([[0, 1, 2, 3], [-2, 0, 0, 1]])
    expected = 1 + (x * 2.0 ** x_power.repeat(32, 1)) @ (y * 2.0 ** y_power.repeat(32, 0))
    x, y = x.astype(ml_dtypes.float8_e4m3fn), y.astype(ml_dtypes.float8_e4m3fn)
    apply(
        device,
        product,
        np.float32(expected),
        x,
        np.uint8(x_power + 127),
        y,
        np.uint8(y_power + 127),
    )


def test_relaxed_accesses_keep_their_order_across_arrays(device):
    """If a store sank below the loop, or its load rose out of it, both blocks would wait."""

    @ct.kernel(cooperative=True)
    def handshake(first, second):
        relaxed = ct.MemoryOrder.RELAXED, ct.MemoryScope.DEVICE
        mine, other = (first, second) if ct.bid(0) == 0 else (second, first)
        ct.store(mine, 0, ct.ones(4, ct.int32), memory_order=relaxed[0], memory_scope=relaxed[1])
        while ct.min(ct.load(other, 0, 4, memory_order=relaxed[0], memory_scope=relaxed[1])) == 0:
            pass
        ct.store(mine, 1, ct.full(4, 2, ct.int32))

    first, second = np.zeros(8, np.int32), np.zeros(8, np.int32)
    device.run((2,), handshake, first, second)
    assert first.tolist() == second.tolist() == [1] * 4 + [2] * 4


@pytest.mark.parametrize("warps", [1, 32])
def test_any_number_of_worker_warps_gives_the_same(device, warps):
    @ct.kernel(num_worker_warps=warps)
    def centre(x):
        tile = ct.load(x, (0, 0), (16, 128))
        ct.store(x, (0, 0), tile - ct.max(tile, 0, keepdims=True))

    x = np.random.default_rng(0).integers(0, 99, (16, 128)).astype(np.int32)
    expected = x - x.max(0)
    device.run((1,), centre, x)
    np.testing.assert_array_equal(x, expected)
