"""Workers in clusters of two, whose producers read a tile once where both need it."""

import numpy as np
import pytest
import raw_cuda
from cuda_kernels import attention, make_matmul, product, small_integers, tile_of_product
from raw_cuda import aligned_copy

import tilewire as ct

MULTICAST = "multicast::cluster"


def halves(*shapes):
    return [aligned_copy(small_integers(shape, np.float16, i)) for i, shape in enumerate(shapes)]


@ct.kernel(num_ctas=2)
def any_order(a, b, c, jobs):
    """A block's row of `jobs` gives its tile of `c`, and the part of K that it sums."""
    row, column, first, end = tuple(
        ct.load(jobs, (ct.bid(0), i), ()) for i in ct.static_iter(range(4))
    )
    total = ct.zeros((64, 128), ct.float32)
    for k in range(first, end):
        total = ct.mma(ct.load(a, (row, k), (64, 64)), ct.load(b, (k, column), (64, 128)), total)
    ct.store(c, (ct.bid(0), 0), total)


@pytest.mark.parametrize("blocks", [1, 2, 7, 301])
@pytest.mark.parametrize("loops", ["equal", "unequal"])
def test_partners_share_both_tiles_one_or_none(gpu, blocks, loops):
    a, b = halves((128, 512), (512, 256))
    jobs = np.random.default_rng(blocks).integers(0, [2, 2, 2, 9], (blocks, 4), np.int32)
    if loops == "equal":
        jobs[:, 2:] = 0, 8
    c = aligned_copy(np.full((blocks * 64, 128), np.nan, np.float32))
    gpu.run((blocks,), any_order, a, b, c, jobs)
    for tile, (row, column, first, end) in zip(np.split(c, blocks), jobs, strict=True):
        part = slice(64 * first, 64 * end)
        expected = product(np.split(a, 2)[row][:, part], np.hsplit(b, 2)[column][part])
        np.testing.assert_array_equal(tile, expected)


@ct.kernel(num_ctas=2)
def one_of_each_list(a, b, c):
    x, w = a[ct.bid(0) // 2], b[ct.bid(0) % len(b)]
    ct.store(c, (ct.bid(0), 0), tile_of_product(x, w, 0, 0, 64, 64, 64, None, ct.float32))


def test_equal_places_in_different_arrays_are_not_shared(gpu):
    """The second item of `b` starts where the first does, but is narrower."""
    a, (first, third) = halves(*[(64, 128)] * 3), halves((128, 64), (128, 64))
    whole = gpu.array(first)
    b = [whole, whole[:, :32], gpu.array(third)]
    c = gpu.array(aligned_copy(np.zeros((6 * 64, 64), np.float32)))
    gpu.launch((6,), one_of_each_list, list(map(gpu.array, a)), b, c)
    weights = first, first * (np.arange(64) < 32), third
    expected = [product(a[i // 2], weights[i % 3]) for i in range(6)]
    np.testing.assert_array_equal(gpu.numpy(c), np.concatenate(expected))


@pytest.mark.parametrize("k", [192, 200], ids=["whole lines", "straddling rows"])
def test_one_kernel_runs_with_and_without_clusters(gpu, k):
    a, b = halves((300, k), (k, 256))
    c = aligned_copy(np.zeros((300, 256), np.float32))
    gpu.run((3, 2), make_matmul(), a, b, c, 128, 128, 64)
    np.testing.assert_array_equal(c, product(a, b))


@ct.kernel(num_ctas=2)
def poll_then_multiply(a, b, c, flag):
    """Block 1 waits for block 0's product, and adds the flag that it saw to its own."""
    seen = 0
    for _ in range(100_000 * ct.bid(0)):
        if seen == 0:
            seen = ct.atomic_add(flag, 0, 0)
    ct.store(c, (ct.bid(0), 0), seen + tile_of_product(a, b, 0, 0, 64, 64, 64, None, ct.float32))
    ct.atomic_add(flag, 0, 1)


def test_a_block_that_polls_holds_up_no_partner(gpu):
    a, b = halves((64, 128), (128, 64))
    c = aligned_copy(np.zeros((128, 64), np.float32))
    gpu.run((2,), poll_then_multiply, a, b, c, np.zeros(1, np.int32))
    np.testing.assert_array_equal(c, np.concatenate([product(a, b), product(a, b) + 1]))


def test_large_tiles_in_loops_of_one_length_can_be_paired_unasked():
    raw_cuda.require_nvrtc()

    def is_paired(kernel, *args, arch="sm_90a"):
        return MULTICAST in ct.inspect(kernel, args, arch=arch).ptx

    matmul, matrices, heads = make_matmul(), halves(*[(256, 256)] * 3), halves(*[(1, 256, 64)] * 4)
    assert is_paired(matmul, *matrices, 128, 256, 64)
    assert not is_paired(matmul, *matrices, 128, 256, 64, arch="sm_90")
    assert not is_paired(matmul.replace_hints(num_ctas=1), *matrices, 128, 256, 64)
    assert not is_paired(matmul, *matrices, 64, 64, 64)
    assert is_paired(attention, *heads, 128, 128, 64, False)
    assert not is_paired(attention, *heads, 128, 128, 64, True)
