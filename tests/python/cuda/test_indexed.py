"""Gathers, scatters and atomics with contiguous indices, and gathered rows that feed products."""

import re

import numpy as np
import pytest
import raw_cuda
from cuda_kernels import ZERO, Int, product, small_integers
from ml_dtypes import bfloat16
from raw_cuda import aligned_copy

import tilewire as ct

SIZE = 2048


def steps(size):
    return ct.arange(size, dtype=ct.int32)


# Each gives the indices of block `b` from `i`, which counts from 0, and a run-time number.
CONTIGUOUS = {
    "plain": lambda i, b, n: b * SIZE + i,
    "any_start": lambda i, b, n: b * SIZE + i - n,
    "wide": lambda i, b, n: b.astype(ct.int64) * SIZE + i.astype(ct.int64),
    "rows": lambda i, b, n: (b * 32 + i // 64) * (61 + n) + i % 64,
    "transposed": lambda i, b, n: b * SIZE + i.reshape((32, 64)).transpose().reshape((SIZE,)),
}
SCATTERED = {
    "strided": lambda i, b, n: (b * SIZE + i) * 2,
    "reversed": lambda i, b, n: b * SIZE + 2 * SIZE - i,
    "rotated": lambda i, b, n: b * SIZE + (i + n) % SIZE,
}


def make_move(indices):
    @ct.kernel
    def move(x, gathered, scattered, n, limit):
        i = indices(steps(SIZE), ct.bid(0), n)
        tile = ct.gather(x, i, mask=i != limit, padding_value=7)
        ct.store(gathered, (ct.bid(0),), tile)
        ct.scatter(scattered, i, tile, mask=i < limit)

    return move


@pytest.mark.parametrize("name", [*CONTIGUOUS, *SCATTERED])
def test_indices_move_the_same_elements_as_on_the_cpu(gpu, name):
    move = make_move((CONTIGUOUS | SCATTERED)[name])
    dtype = np.int8 if name == "rows" else np.float16
    # The arrays' ends, the masks and the run-time numbers each cut some vectors.
    for n, length, limit in [(3, 3 * SIZE - 5, SIZE + 3), (16, 3 * SIZE, 4 * SIZE), (19, 5, -1)]:
        x = aligned_copy(np.random.default_rng(n).integers(-99, 99, length).astype(dtype))
        actual, expected = (
            [aligned_copy(np.zeros(size, dtype)) for size in (3 * SIZE, length)] for _ in range(2)
        )
        ct.launch(None, (3,), move, (x, *expected, n, limit))
        gpu.run((3,), move, x, *actual, n, limit)
        np.testing.assert_array_equal(actual[0], expected[0])
        np.testing.assert_array_equal(actual[1], expected[1])


@pytest.mark.parametrize("name", [*CONTIGUOUS, *SCATTERED])
def test_contiguous_indices_move_16_bytes_at_a_time(name):
    raw_cuda.require_nvrtc()
    x = aligned_copy(np.zeros(SIZE, np.float16))
    arguments = x, x.copy()[1:], aligned_copy(x), 0, 0
    ptx = ct.inspect(make_move((CONTIGUOUS | SCATTERED)[name]), arguments, arch="sm_90a").ptx
    for instruction in ["ld", "st"]:
        assert bool(re.search(rf"{instruction}\.global\S*\.v4", ptx)) == (name in CONTIGUOUS)


@ct.kernel
def add_rows(x, rows, out):
    tile = ct.load(x, (ct.bid(0), 0), (32, 64), padding_mode=ZERO)
    targets = ct.load(rows, (ct.bid(0),), (32,))
    indices = targets[:, None], steps(64)[None, :]
    ct.atomic_add(out, indices, tile, memory_order=ct.MemoryOrder.RELAXED)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_additions_of_neighbours(gpu, dtype):
    x = aligned_copy(small_integers((96, 64), dtype))
    rows = np.random.default_rng(0).integers(-1, 9, 96, np.int32)
    for width in [64, 61]:
        out = aligned_copy(np.zeros((8, 64), dtype))
        gpu.run((3,), add_rows, x, rows, out[:, :width])
        expected = (rows == np.arange(8)[:, None]) @ x.astype(np.float32) * (np.arange(64) < width)
        np.testing.assert_array_equal(out.astype(np.float32), expected)


def test_additions_of_neighbours_are_vectors():
    raw_cuda.require_nvrtc()
    x = aligned_copy(np.zeros((32, 64), np.float32))
    compiled = ct.inspect(add_rows, (x, np.zeros(32, np.int32), aligned_copy(x)), arch="sm_90a")
    assert re.search(r"red\.\S*add\.v4\.f32", compiled.ptx)


@ct.kernel
def expert(tokens, weights, out, slots, tm: Int, tn: Int):
    """Slot s holds token s // 2. Slots past the end of `out` are padding."""
    mine = ct.gather(slots, ct.bid(0) * tm + steps(tm))
    total = ct.zeros((tm, tn), ct.float32)
    for k in range(ct.cdiv(tokens.shape[1], 64)):
        x = ct.gather(tokens, ((mine // 2)[:, None], (k * 64 + steps(64))[None, :]))
        total = ct.mma(x, ct.load(weights, (k, 0), (64, tn), padding_mode=ZERO), total)
    ct.scatter(out, (mine[:, None], steps(tn)[None, :]), total.astype(out.dtype))


def expert_arguments(tm, tn):
    tokens = aligned_copy(small_integers((150, 304), np.float16))[:, :301]
    weights = aligned_copy(small_integers((301, tn), np.float16, 1))
    slots = np.random.default_rng(2).permutation(384).astype(np.int32)
    return tokens, weights, aligned_copy(np.zeros((300, tn), np.float16)), slots, tm, tn


@pytest.mark.parametrize(
    ("tm", "tn", "portable"), [(128, 128, False), (64, 64, False), (16, 32, False), (64, 64, True)]
)
def test_gathered_rows_feed_a_product(gpu, tm, tn, portable, monkeypatch):
    monkeypatch.setenv("TILEWIRE_PORTABLE", str(int(portable)))
    tokens, weights, out, *_ = arguments = expert_arguments(tm, tn)
    gpu.run((384 // tm,), ct.kernel(expert._function), *arguments)
    np.testing.assert_array_equal(out, product(tokens, weights).repeat(2, 0))


def test_gathered_rows_are_pipelined():
    raw_cuda.require_nvrtc()
    compiled = ct.inspect(expert, expert_arguments(128, 256), arch="sm_90a")
    assert "cp.async.cg" in compiled.ptx and "wgmma.wait_group.sync.aligned 1" in compiled.ptx
    assert re.search(r"st\.global\S*\.v4", compiled.ptx)
    assert not compiled.remarks


def test_a_remark_says_why_a_gather_is_not_pipelined():
    @ct.kernel
    def shifted(a, b, c, shift):
        x = ct.gather(a, (steps(64)[:, None], (shift + steps(64))[None, :]))
        ct.store(c, (0, 0), ct.mma(x, ct.load(b, (0, 0), (64, 64)), ct.zeros((64, 64), ct.float32)))

    raw_cuda.require_nvrtc()
    a, b, c = (aligned_copy(np.zeros((64, 64), t)) for t in [np.float16, np.float16, np.float32])
    remarks = "\n".join(map(str, ct.inspect(shifted, (a, b, c, 1), arch="sm_90a").remarks))
    assert "no pipeline: its rows are not known to start at multiples of 16 bytes" in remarks
