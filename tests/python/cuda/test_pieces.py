"""Tiles that exceed the registers run in pieces, unless the pieces depend on each other."""

import numpy as np
import pytest
import raw_cuda
from cuda_kernels import attention, product, small_integers

import tilewire as ct
from bench.variant_kernels import bias_gelu

SIZE = 256


def runs_in_pieces(kernel, arguments):
    raw_cuda.require_nvrtc()
    found = ct.inspect(kernel, arguments, arch="sm_90a")
    return any("in pieces" in remark.text for remark in found.remarks) and found.spilled_bytes == 0


def whole_product(a, b):
    x, y = ct.load(a, (0, 0), (SIZE, 32)), ct.load(b, (0, 0), (32, SIZE))
    return ct.mma(x, y, ct.zeros((SIZE, SIZE), ct.float32))


@ct.kernel
def in_place_under_a_mask(a, b, c):
    numbers = ct.arange(SIZE, dtype=ct.int32)
    old = ct.load(c, (0, 0), (SIZE, SIZE))
    ct.store(c, (0, 0), ct.where(numbers[:, None] >= numbers, whole_product(a, b), old))


@ct.kernel
def less_the_column_maxima(a, b, c):
    total = whole_product(a, b)
    ct.store(c, (0, 0), total - ct.max(total, 0, keepdims=True))


@ct.kernel
def plus_its_own_transpose(a, b, c):
    ct.store(c, (0, 0), whole_product(a, b) + ct.load(c, (0, 0), (SIZE, SIZE), order=(1, 0)))


@ct.kernel
def counts_its_runs(a, b, c):
    total = whole_product(a, b)
    ct.store(c, (0, 0), total + ct.atomic_add(c, (SIZE, 0), 1.0))


EXPECTED = {
    in_place_under_a_mask: lambda p, c: np.where(np.tri(SIZE, dtype=bool), p, c),
    less_the_column_maxima: lambda p, c: p - p.max(0),
    plus_its_own_transpose: lambda p, c: p + c.T,
    counts_its_runs: lambda p, c: p,
}


def arguments():
    a, b = small_integers((SIZE, 32), np.float16), small_integers((32, SIZE), np.float16, 1)
    c = small_integers((SIZE + 1, SIZE), np.float32, 2)
    c[SIZE] = 0
    return a, b, c


@pytest.mark.parametrize("kernel", [in_place_under_a_mask, less_the_column_maxima])
def test_independent_pieces_do_not_spill(kernel):
    assert runs_in_pieces(kernel, arguments())


def test_a_long_epilogue_does_not_cut_a_tile_that_fits():
    a = np.zeros((256, 256), np.float16)
    assert not runs_in_pieces(bias_gelu, (a, a, a[0], a.copy(), 128, 256))


@pytest.mark.parametrize("kernel", EXPECTED)
def test_results(device, kernel):
    a, b, c = arguments()
    expected = EXPECTED[kernel](product(a, b), c[:SIZE].copy())
    device.run((1,), kernel, a, b, c)
    np.testing.assert_array_equal(c[:SIZE], expected)
    assert c[SIZE, 0] == (kernel is counts_its_runs)


def attention_arguments(width):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 300, width)).astype(np.float16) for _ in range(3))
    return q, k, v, np.zeros_like(q), 256, 128, width, True


@pytest.mark.parametrize("width", [64, 128])  # At 64 the tiles' bytes would just fit.
def test_attention_is_cut_along_its_queries(width):
    assert runs_in_pieces(attention, attention_arguments(width))


@pytest.mark.parametrize("width", [64, 128])
def test_attention_in_pieces(device, width):
    arguments = q, k, v, out, *_ = attention_arguments(width)
    device.run((2, 1), attention, *arguments)
    weights = np.exp(product(q[0], k[0].T) * width**-0.5) * np.tri(300)
    expected = product(weights / weights.sum(1, keepdims=True), v[0])
    np.testing.assert_allclose(out[0], expected, atol=4e-3)
