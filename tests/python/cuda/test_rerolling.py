"""A long unrolled run is compiled as a loop."""

import math

import numpy as np
import pytest
import raw_cuda

import tilewire as ct


@ct.kernel
def top_k(x, values, places, rest, k: ct.Constant[int], squares: ct.Constant[bool]):
    tile, columns = ct.load(x, (0, 0), (4, 2048)), ct.arange(2048, dtype=ct.int32)[None, :]
    for j in ct.static_iter(range(k)):
        place = ct.argmax(tile, 1, keepdims=True)
        ct.store(values, (0, j), ct.max(tile, 1, keepdims=True))
        ct.store(places, (0, j * j if squares else 2 * j + 1), place)
        tile = ct.where(columns == place, -math.inf, tile)
    ct.store(rest, (0, 0), tile)


def arguments(k, squares=False):
    x = np.random.default_rng(0).permutation(4 * 2048).reshape(4, 2048).astype(np.float32)
    return x, np.zeros((4, k), np.float32), np.zeros((4, k * k), np.int32), x * 0, k, squares


def test_the_code_does_not_grow_with_the_repetitions():
    raw_cuda.require_nvrtc()
    few, many = (len(ct.inspect(top_k, arguments(k)).source) for k in (64, 256))
    assert many < 1.1 * few


@pytest.mark.parametrize("squares", [False, True], ids=["rerolled", "constants that do not count"])
def test_results(gpu, squares):
    x, values, places, rest, k, _ = given = arguments(16, squares)
    gpu.run((1,), top_k, *given)
    order, steps = np.argsort(-x, 1)[:, :k], np.arange(k)
    np.testing.assert_array_equal(places[:, steps**2 if squares else 2 * steps + 1], order)
    np.testing.assert_array_equal(values, np.take_along_axis(x, order, 1))
    np.testing.assert_array_equal(rest, np.where(x >= values[:, -1:], -np.inf, x))


@ct.kernel
def unrolled_on_one_line(a, b, c):
    total = ct.zeros((128, 128), ct.float32)
    for k in ct.static_iter(range(128)):
        total = ct.mma(ct.load(a, (0, k), (128, 64)), ct.load(b, (k, 0), (64, 128)), total)
    ct.store(c, (0, 0), total)


@ct.kernel
def unrolled_on_three_lines(a, b, c):
    total = ct.zeros((128, 128), ct.float32)
    for k in ct.static_iter(range(128)):
        x = ct.load(a, (0, k), (128, 64))
        y = ct.load(b, (k, 0), (64, 128))
        total = ct.mma(x, y, total)
    ct.store(c, (0, 0), total)


@pytest.mark.parametrize("kernel", [unrolled_on_one_line, unrolled_on_three_lines])
def test_a_rerolled_gemm_keeps_its_pipeline(kernel):
    raw_cuda.require_nvrtc()
    a, b = np.zeros((128, 8192), np.float16), np.zeros((8192, 128), np.float16)
    found = ct.inspect(kernel, (a, b, np.zeros((128, 128), np.float32)), arch="sm_90a")
    assert [remark.text for remark in found.remarks] == []
