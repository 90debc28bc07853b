"""Loops whose lives do not overlap share one channel, and so each has all of its stages."""

import re

import numpy as np
import pytest
import raw_cuda
from cuda_kernels import product, small_integers

import tilewire as ct

ZERO = ct.PaddingMode.ZERO


def add_product(total, a, b, depth=64):
    rows, columns = total.shape
    for k in range(ct.cdiv(a.shape[1], depth)):
        x = ct.load(a, (ct.bid(0), k), (rows, depth), padding_mode=ZERO)
        total = ct.mma(x, ct.load(b, (k, 0), (depth, columns), padding_mode=ZERO), total)
    return total


def store_product(c, a, b, tile):
    ct.store(c, (ct.bid(0), 0), add_product(ct.zeros(tile, ct.float32), a, b).astype(c.dtype))


@ct.kernel
def in_sequence(a, b, c, tile: ct.Constant[tuple]):
    for i in ct.static_iter(range(3)):
        store_product(c[i], a[i], b[i], tile)


@ct.kernel
def in_branches(a, b, c, tile: ct.Constant[tuple]):
    if ct.bid(1) == 0:
        store_product(c[0], a[0], b[0], tile)
    elif ct.bid(1) == 1:
        store_product(c[1], a[1], b[1], tile)
    else:
        store_product(c[2], a[2], b[2], tile)


def factors(rows, columns, depths):
    rng = np.random.default_rng(0)
    a = tuple(rng.integers(-2, 3, (rows, k)).astype(np.float16) for k in depths)
    return a, tuple(rng.integers(-2, 3, (k, columns)).astype(np.float16) for k in depths)


def stages_of(found):
    """Of the channels that carry tiles."""
    channels = re.findall(r"= channel .*bytes=(\d+) .*stages=(\d+)", found.lowered_ir)
    return [int(stages) for size, stages in channels if int(size) > 8]


@pytest.mark.parametrize("kernel", [in_sequence, in_branches])
def test_three_gemm_loops_each_keep_four_stages_and_their_tma_stores(kernel):
    raw_cuda.require_nvrtc()
    c = tuple(np.zeros((3, 128, 256), np.float16))
    found = ct.inspect(kernel, (*factors(128, 256, [64] * 3), c, (128, 256)))
    assert stages_of(found) == [4]
    assert len(set(re.findall(r"tma_store (%\w+)", found.lowered_ir))) == 3
    assert found.remarks == ()


@pytest.mark.parametrize(("kernel", "grid"), [(in_sequence, (3,)), (in_branches, (3, 3))])
@pytest.mark.parametrize("hints", [{}, {"num_ctas": 2}], ids=["alone", "in clusters"])
def test_each_loop_gets_its_own_tiles(device, kernel, grid, hints):
    a, b = factors(192, 64, [7 * 64, 0, 2 * 64 + 8])
    c = tuple(np.full((3, 192, 64), np.nan, np.float16))
    device.run(grid, kernel.replace_hints(**hints), a, b, c, (64, 64))
    for i in range(3):
        np.testing.assert_array_equal(c[i], a[i] @ b[i])


def test_loops_with_unequal_stages_alternate_inside_an_outer_loop(device):
    @ct.kernel
    def kernel(a, b, c, rounds):
        total = ct.zeros((64, 64), ct.float32)
        for _ in range(rounds):
            total = add_product(add_product(total, a[0], b[0], 32), a[1], b[1], 128)
        ct.store(c, (ct.bid(0), 0), total)

    (a, b), c = factors(128, 64, [5 * 32, 2 * 128]), np.zeros((128, 64), np.float32)
    device.run((2,), kernel, a, b, c, 4)
    np.testing.assert_array_equal(c, 4 * (a[0] @ b[0] + a[1] @ b[1]))


def test_a_loop_inside_another_that_loads_has_a_channel_of_its_own():
    @ct.kernel
    def kernel(a, b, c):
        total = ct.zeros((64, 64), ct.float32)
        for k in range(a[0].shape[1] // 64):
            x, w = ct.load(a[0], (0, k), (64, 64)), ct.load(b[0], (k, 0), (64, 64))
            total = ct.mma(x, w, add_product(total, a[1], b[1]))
        ct.store(c, (0, 0), total)

    raw_cuda.require_nvrtc()
    found = ct.inspect(kernel, (*factors(64, 64, [64, 64]), np.zeros((64, 64), np.float32)))
    assert len(stages_of(found)) == 2


def test_a_small_loop_does_not_double_the_stage_of_a_large_one():
    @ct.kernel
    def kernel(a, b, c):
        total = add_product(ct.zeros((128, 128), ct.float32), a, b, 32)
        for k in range(a.shape[1] // 128):
            x, w = ct.load(a, (0, k), (128, 128)), ct.load(b, (k, 0), (128, 128))
            total = ct.mma(x, w, total * 0.5)
        ct.store(c, (0, 0), total)

    raw_cuda.require_nvrtc()
    (a,), (b,) = factors(128, 128, [256])
    found = ct.inspect(kernel, (a, b, np.zeros((128, 128), np.float32)))
    assert len(stages_of(found)) == 2


@pytest.mark.parametrize(("uses", "plan"), [(1, "in slices"), (2, "do not overlap other work")])
def test_a_plainer_plan_leaves_a_remark(uses, plan):
    @ct.kernel
    def kernel(a, b, c):
        total = ct.zeros((128, 128), ct.float32)
        for k in range(a.shape[1] // 256):
            x, w = ct.load(a, (0, k), (128, 256)), ct.load(b, (k, 0), (256, 128))
            for _ in ct.static_iter(range(uses)):
                total = ct.mma(x, w, total)
        ct.store(c, (0, 0), total)

    raw_cuda.require_nvrtc()
    (a,), (b,) = factors(128, 128, [256])
    found = ct.inspect(kernel, (a, b, np.zeros((128, 128), np.float32)))
    assert any(plan in remark.text for remark in found.remarks)


@ct.kernel
def small_product_before_a_sliced_one(a, b, c, d):
    large, small = ct.zeros((128, 128), ct.float32), ct.zeros((32, 32), ct.float32)
    for k in range(a.shape[1] // 256):
        small = ct.mma(ct.load(a, (0, k), (32, 64)), ct.load(b, (k, 0), (64, 32)), small)
        large = ct.mma(ct.load(a, (0, k), (128, 256)), ct.load(b, (k, 0), (256, 128)), large)
    ct.store(c, (0, 0), large)
    ct.store(d, (0, 0), small)


def test_a_release_does_not_overtake_the_last_iterations(device):
    a, b = small_integers((128, 1024), np.float16), small_integers((1024, 128), np.float16, 1)
    c, d = np.zeros((128, 128), np.float32), np.zeros((32, 32), np.float32)
    device.run((1,), small_product_before_a_sliced_one, a, b, c, d)
    np.testing.assert_array_equal(c, product(a, b))
    np.testing.assert_array_equal(d, product(a[:32, :256], b[:256, :32]))


@ct.kernel
def converted_tile_before_a_sliced_product(a, b, weights, c):
    total = ct.zeros((128, 128), ct.float32)
    for k in range(a.shape[1] // 256):
        narrow = ct.load(weights, (0, k), (128, 64)).astype(ct.float16)
        total = ct.mma(narrow, ct.load(b, (k, 0), (64, 128)), total)
        total = ct.mma(ct.load(a, (0, k), (128, 256)), ct.load(b, (k, 0), (256, 128)), total)
    ct.store(c, (0, 0), total)


def test_a_load_into_registers_does_not_free_a_stage_in_flight(device):
    a, b = small_integers((128, 1024), np.float16), small_integers((1024, 128), np.float16, 1)
    weights, c = small_integers((128, 256), np.int8, 2), np.zeros((128, 128), np.float32)
    device.run((1,), converted_tile_before_a_sliced_product, a, b, weights, c)
    np.testing.assert_array_equal(c, product(a, b) + product(weights, b[:256]))


@ct.kernel
def branch_behind_a_sliced_product(a, b, c, d):
    large, small = ct.zeros((128, 128), ct.float32), ct.zeros((32, 32), ct.float32)
    for k in range(a.shape[1] // 256):
        large = ct.mma(ct.load(a, (0, k), (128, 256)), ct.load(b, (k, 0), (256, 128)), large)
        if k > 0:
            small = ct.mma(ct.load(a, (0, k), (32, 64)), ct.load(b, (k, 0), (64, 32)), small)
    ct.store(c, (0, 0), large)
    ct.store(d, (0, 0), small)


def test_a_release_in_a_branch_does_not_overtake_a_deferred_one(device):
    a, b = small_integers((128, 1024), np.float16), small_integers((1024, 128), np.float16, 1)
    c, d = np.zeros((128, 128), np.float32), np.zeros((32, 32), np.float32)
    device.run((1,), branch_behind_a_sliced_product, a, b, c, d)
    np.testing.assert_array_equal(c, product(a, b))
    np.testing.assert_array_equal(d, product(a[:32, 64:256], b[64:256, :32]))
