"""CTAs take a GEMM's blocks in a swizzled order, and still run each exactly once."""

import numpy as np
import pytest
import raw_cuda
from cuda_kernels import attention, product, small_integers, tile_of_product

import tilewire as ct


def add_tile(a, b, c, row, column):
    total = tile_of_product(a, b, row, column, 16, 16, 16, None, ct.float32)
    where = ct.bid(2), row, column
    ct.store(c, where, ct.load(c, where, (1, 16, 16)) + total.reshape((1, 16, 16)))


@ct.kernel
def on_two_axes(a, b, c):
    add_tile(a, b, c, ct.bid(0), ct.bid(1))


@ct.kernel
def on_one_axis(a, b, c):
    columns = ct.cdiv(b.shape[1], 16)
    add_tile(a, b, c, ct.bid(0) // columns, ct.bid(0) % columns)


def arguments(rows, columns):
    a, b = (
        small_integers((16 * rows, 32), np.float16),
        small_integers((32, 16 * columns), np.float16),
    )
    return a, b, np.zeros((2, 16 * rows, 16 * columns), np.float32)


def is_swizzled(kernel, arguments):
    raw_cuda.require_nvrtc()
    return "enter_block %block" not in ct.inspect(kernel, arguments, arch="sm_90a").lowered_ir


@pytest.mark.parametrize("kernel", [on_two_axes, on_one_axis])
def test_a_gemm_is_swizzled(kernel):
    assert is_swizzled(kernel, arguments(2, 2))


def test_attention_keeps_the_blocks_of_a_head_together():
    q = np.zeros((2, 128, 64), np.float16)
    assert not is_swizzled(attention, (q, q, q, q.copy(), 64, 64, 64, False))


def test_two_axes(device):
    a, b, c = arguments(37, 5)
    device.run((37, 5, 2), on_two_axes, a, b, c)
    np.testing.assert_array_equal(c, [product(a, b)] * 2)


def test_one_axis_with_an_incomplete_last_row(device):
    a, b, c = arguments(5, 37)
    device.run((5 * 37 - 7, 1, 2), on_one_axis, a, b, c)
    expected = product(a, b)
    expected[-16:, -7 * 16 :] = 0
    np.testing.assert_array_equal(c, [expected] * 2)
