"""What a product does with its sums: the epilogue, and the conversion to the result's dtype."""

import numpy as np
import pytest
from kernel_checks import underlined
from ops_checks import BF16, E5M2, assert_exact, cases, integers, on_each_pe, wide

import tilewire as ct
from tilewire import ops

EDGES = [0, 0.49999997, 0.5, 1.5, 1.996, 2.5, 126.5, 127.5, 200, 254.5, 255.5, 2**22 + 0.5]
EDGES += [2**23 - 0.5, 2**23 + 1, 2**24 - 1, 2**31 - 128, 2**31 - 1.5, 2**31, 1e30, np.inf, np.nan]
VALUES = np.array([*EDGES, *np.negative(EDGES)])


def nearest(values, dtype):
    limits = np.iinfo(dtype)
    return np.clip(np.rint(np.nan_to_num(wide(values))), limits.min, limits.max)


@pytest.mark.parametrize(
    ("source", "dtype"),
    cases(
        [(np.float32, np.int8), (np.float32, np.int32)],
        [(np.float32, np.uint8), (np.float64, np.int8), (np.float64, np.int32)],
    ),
)
def test_an_integer_result_is_rounded_and_saturates(device, source, dtype):
    a, b = np.ones((1, 1), source), VALUES[None].astype(source)
    c = ops.matmul(device.array(a), device.array(b), scale_a=1.0, out_dtype=dtype)
    assert_exact(c, nearest(b, dtype), dtype)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
@pytest.mark.parametrize("returned", [np.int8, np.uint8, np.int32, np.uint32, np.int64, BF16, bool])
def test_whatever_an_epilogue_returns_saturates(returned, dtype):
    values = np.array([[0, 1, -1, 100, -200, 300, 2**31, -(2**40)]]).astype(returned)
    ones = np.ones((1, 8), np.int8)
    options = {"epilogue": lambda tile, x: x, "epilogue_args": [values], "out_dtype": dtype}
    assert_exact(ops.matmul(ones[:, :1], ones, **options), nearest(values, dtype), dtype)


def test_an_8_bit_float_with_an_infinity_saturates_too():
    b = np.float32([[1e6, -1e6, 3, np.nan]])
    c = ops.matmul(np.ones((1, 1), np.float32), b, out_dtype=E5M2)
    assert_exact(c, np.array([[57344, -57344, 3, np.nan]]), E5M2)


def test_groups_saturate():
    a, b = integers(1, 9, 64, dtype=np.int8), integers(2, 1, 64, 8, dtype=np.int8)
    of_a, of_b = np.full(9, 4.5, np.float32), np.ones((1, 8), np.float32)
    expected = nearest(wide(a) @ wide(b[0]) * 4.5, np.int8)
    c = ops.grouped_matmul(a, b, np.int32([9]), scale_a=of_a, scale_b=of_b, out_dtype=np.int8)
    assert_exact(c, expected, np.int8)
    [c] = ops.grouped_matmul([a], [b[0]], scale_a=[of_a], scale_b=[of_b], out_dtype=np.int8)
    assert_exact(c, expected, np.int8)


@pytest.mark.parametrize("rows", [4, 260])
@pytest.mark.parametrize(
    "name", ["all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"]
)
def test_the_fused_products_saturate(name, rows):
    a, b = integers(1, 2, rows, 64, dtype=np.int8), integers(2, 2, 64, 8, dtype=np.int8)

    def main(world):
        return getattr(ops, name)(a[world.my_pe], b[world.my_pe], scale_a=4.5, out_dtype=np.int8)

    total = wide(np.concatenate(a)) @ b[0] if name == "all_gather_matmul" else (wide(a) @ b).sum(0)
    total = total[: rows // 2] if name == "matmul_reduce_scatter" else total
    assert_exact(ct.comm.run(main, 2, "cpu")[0], nearest(4.5 * total, np.int8), np.int8)


@pytest.mark.parametrize("rows", cases([4], [260]))
@pytest.mark.parametrize("fused", [ops.matmul_all_reduce, ops.matmul_reduce_scatter])
@pytest.mark.parametrize(
    ("source", "value", "dtype"),
    cases(
        [(np.float16, 64, np.float16)],
        [(np.int8, 64, np.float16), (np.float64, 2.0**80, np.float32)],
    ),
)
def test_a_sum_over_pes_does_not_overflow_before_its_epilogue(
    device, fused, rows, source, value, dtype
):
    a, b = np.full((2, rows, 16), value, source), np.full((2, 16, 16), value, source)

    def main(_, a, b):
        return fused(a, b, epilogue=lambda x: x / value / value, out_dtype=dtype)

    for result in on_each_pe(device, main, a, b):
        assert_exact(result, np.full(result.shape, 32), dtype)


def row_mean(tile):
    return ct.sum(tile, axis=1, keepdims=True) / 16


@pytest.mark.parametrize(
    ("epilogue", "culprit"),
    [
        (lambda x: x - ct.max(x), "ct.max(x)"),
        (lambda x: x - row_mean(x), "ct.sum(tile, axis=1, keepdims=True)"),
        (lambda x: ct.cumsum(x, 1), "ct.cumsum(x, 1)"),
        (lambda x: x.transpose(), "x.transpose()"),
        (lambda x: x @ x, "x @ x"),
        (lambda x: x + x.extract((0, 0), (1, 1)), "x.extract((0, 0), (1, 1))"),
        (lambda x: x + ct.arange(16, dtype=x.dtype), "ct.arange(16, dtype=x.dtype)"),
        (lambda x: x + ct.bid(0), "ct.bid(0)"),
    ],
)
def test_an_epilogue_that_depends_on_the_tiling_is_refused(epilogue, culprit):
    a = integers(1, 16, 16)
    with pytest.raises(ct.TileTypeError, match="is not elementwise") as caught:
        ops.matmul(a, a, epilogue=epilogue)
    assert underlined(caught.value) == culprit


@pytest.mark.parametrize(
    ("epilogue", "culprit"),
    [
        (lambda x: x / x.shape[1], "x / x.shape[1]"),
        (lambda x: x * (x.shape[0] / x.shape[1]), "x * (x.shape[0] / x.shape[1])"),
        (lambda x: ct.full(x.shape, x.shape[0], x.dtype), "ct.full(x.shape, x.shape[0], x.dtype)"),
        (lambda x: ct.exp(x) if x.shape[1] < 512 else ct.sin(x), "ct.exp(x)"),
        (lambda x: (x + 1, x + 2)[x.shape[1] > 4], None),
        (lambda x: x.reshape((-1, 16)).reshape(x.shape), "x.reshape((-1, 16))"),
    ],
)
def test_an_epilogue_that_depends_on_the_shape_of_its_tile_is_refused(epilogue, culprit):
    a = integers(1, 16, 16)
    with pytest.raises(ct.TileTypeError, match=r"shape.*but an epilogue must") as caught:
        ops.matmul(a, a, epilogue=epilogue)
    assert caught.value.loc.filename == __file__
    assert culprit is None or underlined(caught.value) == culprit


def test_an_elementwise_epilogue_may_make_tiles_and_branch():
    def epilogue(tile, bias, gain):
        biased = tile + ct.broadcast_to(bias, tile.shape).astype(tile.dtype)
        return max(biased, ct.zeros(tile.shape, tile.dtype)) if gain > 0 else abs(biased)

    a, bias = integers(1, 16, 16), integers(2, 16)
    c = ops.matmul(a, a, epilogue=epilogue, epilogue_args=(bias, 1))
    assert_exact(c, np.maximum(a @ a + bias, 0), np.float32)
