"""Matrix products on every path that the CUDA back end has for them."""

import numpy as np
import pytest
from cuda_kernels import (
    ZERO,
    Int,
    attention,
    make_matmul,
    persistent_matmul,
    product,
    small_integers,
    tile_of_product,
)
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_allclose, assert_array_equal
from raw_cuda import aligned_copy

import tilewire as ct


@pytest.fixture(params=["native", "portable"])
def target(request, device, monkeypatch):
    """A device, and on a GPU also the path without TMA and WGMMA."""
    if request.param == "portable":
        if not device.is_gpu:
            pytest.skip("the CPU has one path")
        monkeypatch.setenv("TILEWIRE_PORTABLE", "1")
    return device


def fresh(kernel):
    """The kernel with nothing compiled yet, so that it sees the environment of this test."""
    return kernel.replace_hints()


def stored(values, major):
    return aligned_copy(values) if major == "row" else aligned_copy(values.T).T


def check_matmul(device, a, b, tile, c=None, kernel=None):
    if c is None:
        c = aligned_copy(np.full((len(a), b.shape[1]), 99, np.float32))
    grid = (ct.cdiv(c.shape[0], tile[0]), ct.cdiv(c.shape[1], tile[1]))
    device.run(grid, kernel or make_matmul(), a, b, c, *tile)
    assert_array_equal(c.astype(np.float64), product(a, b).astype(c.dtype).astype(np.float64))


def operands(m, n, k, dtype=np.float16, majors=("row", "row"), b_dtype=None):
    a, b = small_integers((m, k), dtype, 1), small_integers((k, n), b_dtype or dtype, 2)
    return stored(a, majors[0]), stored(b, majors[1])


# The arrays' dtypes, what the tiles are converted to, and the accumulator's.
DTYPES = {
    "f16": (np.float16, np.float16, None, ct.float32),
    "f16_into_f16": (np.float16, np.float16, None, ct.float16),
    "bf16": (bfloat16, bfloat16, None, ct.float32),
    "tf32": (np.float32, np.float32, ct.tfloat32, ct.float32),
    "f32": (np.float32, np.float32, None, ct.float32),
    "f32_as_bf16": (np.float32, np.float32, ct.bfloat16, ct.float32),
    "f64": (np.float64, np.float64, None, ct.float64),
    "e4m3": (float8_e4m3fn, float8_e4m3fn, None, ct.float32),
    "e5m2_into_f16": (float8_e5m2, float8_e5m2, None, ct.float16),
    "i8": (np.int8, np.int8, None, ct.int32),
    "u8_by_i8": (np.uint8, np.int8, None, ct.int32),
}


@pytest.mark.parametrize("majors", ["row row", "row column", "column row"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_major(target, dtype, majors):
    a_dtype, b_dtype, input_dtype, sum_dtype = DTYPES[dtype]
    a, b = operands(144, 80, 208, a_dtype, majors.split(), b_dtype)
    check_matmul(target, a, b, (64, 64, 64), kernel=make_matmul(input_dtype, sum_dtype))


TILES = [
    (1, 1, 1),
    (2, 4, 8),
    (1, 128, 64),
    (128, 1, 32),
    (16, 8, 16),
    (16, 16, 4),
    (16, 256, 32),
    (32, 32, 32),
    (64, 8, 16),
    (64, 32, 8),
    (64, 512, 32),
    (128, 128, 32),
    (128, 256, 64),
    (256, 128, 128),
    (256, 256, 64),
    (512, 16, 16),
]


@pytest.mark.parametrize("majors", ["row row", "column column"])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_tile_sizes(target, tile, majors):
    tm, tn, tk = tile
    check_matmul(target, *operands(tm + 8, tn + 8, 2 * tk + 8, majors=majors.split()), tile)


@pytest.mark.parametrize("out_dtype", [bfloat16, np.float32])
def test_ragged_extents(target, out_dtype):
    """Rows start on 16 bytes, so TMA can take them, but end anywhere; what lies beyond is NaN."""
    kernel = make_matmul()
    for m, n, k in [(1, 1, 1), (129, 131, 67), (5, 260, 600), (128, 128, 0)]:
        padded = [np.full((rows, 608), np.nan, bfloat16) for rows in (m + 1, k + 1)]
        a, b = aligned_copy(padded[0])[:m, :k], aligned_copy(padded[1])[:k, :n]
        a[...], b[...] = operands(m, n, k, bfloat16)
        whole = target.array(aligned_copy(np.full((m + 1, 608), 99, out_dtype)))
        c = target.view(whole, lambda x, m=m, n=n: x[:m, :n])
        grid = (ct.cdiv(m, 128), ct.cdiv(n, 128))
        target.launch(grid, kernel, target.array(a), target.array(b), c, 128, 128, 64)
        expected = np.full((m + 1, 608), 99, out_dtype)
        expected[:m, :n] = product(a, b)
        assert_array_equal(target.numpy(whole).astype(float), expected.astype(float))


AWKWARD = {
    "odd_row_length": lambda x: aligned_copy(np.pad(x, ((0, 0), (0, 1))))[:, :-1],
    "misaligned_start": lambda x: aligned_copy(np.pad(x, ((0, 0), (1, 7))))[:, 1:-7],
    "no_unit_stride": lambda x: aligned_copy(np.repeat(x, 2, 1))[:, ::2],
    "broadcast_rows": lambda x: np.broadcast_to(aligned_copy(x[0]), x.shape),
}


@pytest.mark.parametrize(
    ("which", "layout"),
    [
        (which, layout)
        for which in "abc"
        for layout in AWKWARD
        if which + layout != "cbroadcast_rows"
    ],
)
def test_arrays_that_tma_cannot_take(target, which, layout):
    arrays = dict(zip("ab", operands(136, 72, 200)), c=aligned_copy(np.zeros((136, 72), "f2")))
    arrays[which] = AWKWARD[layout](arrays[which])
    check_matmul(target, arrays["a"], arrays["b"], (128, 64, 64), arrays["c"])


@pytest.mark.parametrize("start", [0, 3, 8])
def test_a_slice_may_start_anywhere(target, start):
    @ct.kernel
    def sliced(a, b, c, start, stop):
        x = ct.load(a.slice(1, start, stop), (0, 0), (64, 64), padding_mode=ZERO)
        y = ct.load(b.slice(0, start, stop), (0, 0), (64, 64), padding_mode=ZERO)
        ct.store(c, (0, 0), ct.mma(x, y, ct.zeros((64, 64), ct.float32)))

    a, b = operands(64, 64, 128)
    c = aligned_copy(np.zeros((64, 64), np.float32))
    target.run((1,), sliced, a, b, c, start, 50)
    assert_array_equal(c, product(a[:, start:50], b[start:50]))


def test_many_more_blocks_than_ctas(target):
    check_matmul(target, *operands(1024, 1160, 72), (64, 64, 32))


def test_a_large_ragged_product(target):
    c = aligned_copy(np.zeros((1024, 520), bfloat16))
    check_matmul(target, *operands(1024, 520, 328, bfloat16), (128, 256, 64), c)


@pytest.mark.parametrize("k", [64, 200])
def test_a_persistent_loop_of_the_user(target, k):
    a, b = operands(520, 264, k)
    c = aligned_copy(np.zeros((520, 264), np.float16))
    target.run((2,), fresh(persistent_matmul), a, b, c, 128, 128, 64)
    assert_array_equal(c, product(a, b))


@pytest.mark.parametrize(
    "shape", [(1, 128, 64, 32), (2, 64, 64, 32), (4, 16, 8, 16), (8, 2, 2, 4)], ids=str
)
@pytest.mark.parametrize("shared_b", [False, True])
def test_batches(target, shape, shared_b):
    @ct.kernel
    def batched(a, b, c, batch: Int, b_batch: Int, m: Int, n: Int, k: Int):
        x, y = ct.load(a, (0, 0, 0), (batch, m, k)), ct.load(b, (0, 0, 0), (b_batch, k, n))
        ct.store(c, (0, 0, 0), ct.mma(x, y, ct.load(c, (0, 0, 0), (batch, m, n))))

    batch, m, n, k = shape
    a = aligned_copy(small_integers((batch, m, k), np.float16, 1))
    b = aligned_copy(small_integers((1 if shared_b else batch, k, n), np.float16, 2))
    c = aligned_copy(small_integers((batch, m, n), np.float32, 3))
    expected = c + product(a, b)
    target.run((1,), batched, a, b, c, batch, len(b), m, n, k)
    assert_array_equal(c, expected)


def test_operands_that_are_computed_and_used_twice(target):
    @ct.kernel
    def gram(a, c, sums):
        total, row_sums = ct.zeros((64, 64), ct.float32), ct.zeros((64,), ct.float32)
        for k in range(ct.num_tiles(a, 1, (64, 32))):
            x = ct.load(a, (0, k), (64, 32))
            total = ct.mma(x, ct.transpose(x + 1), total)
            total = ct.mma(x * 2, ct.transpose(x), total)
            row_sums += ct.sum(x.astype(ct.float32), 1)
        ct.store(c, (0, 0), ct.transpose(total))
        ct.store(sums, (0,), row_sums + ct.max(total, 0))

    a = aligned_copy(small_integers((64, 256), np.float16))
    c, sums = aligned_copy(np.zeros((64, 64), np.float32)), np.zeros(64, np.float32)
    target.run((1,), gram, a, c, sums)
    expected = product(a, a.T + 1) + product(a * 2, a.T)
    assert_array_equal(c, expected.T)
    assert_array_equal(sums, a.sum(1) + expected.max(0))


def test_loads_under_conditions_that_data_decide(target):
    @ct.kernel
    def sparse(a, b, steps, c):
        total = ct.zeros((64, 64), ct.float32)
        i = 0
        while True:
            k = ct.load(steps, (i,), ())
            i += 1
            if k == -2:
                break
            if k >= 0:
                total = ct.mma(ct.load(a, (0, k), (64, 32)), ct.load(b, (k, 0), (32, 64)), total)
        ct.store(c, (0, 0), total)

    a, b = operands(64, 64, 256)
    steps = np.array([3, -1, 0, 7, 7, -1, -1, 1, 2, 5, 4, -2, 6], np.int32)
    c = aligned_copy(np.zeros((64, 64), np.float32))
    target.run((1,), sparse, a, b, steps, c)
    uses = np.repeat([1, 1, 1, 1, 1, 1, 0, 2], 32)
    assert_array_equal(c, product(a * uses, b))


def test_a_product_reads_what_the_block_stored(target):
    @ct.kernel
    def powers(x, permutation):
        p = ct.load(permutation, (0, 0), (64, 64))
        for i in range(4):
            y = ct.mma(ct.load(x, (i, 0), (64, 64)), p, ct.zeros((64, 64), ct.float32))
            ct.store(x, (i + 1, 0), y.astype(x.dtype))

    x = aligned_copy(small_integers((320, 64), np.float16))
    first = x[:64].copy()
    target.run((1,), powers, x, aligned_copy(np.roll(np.eye(64, dtype=np.float16), 1, 1)))
    assert_array_equal(x, np.concatenate([np.roll(first, i, 1) for i in range(5)]))


def test_gathered_rows_and_atomic_results(target):
    @ct.kernel
    def routed(a, rows, b, c):
        picked = ct.load(rows, (0,), (64,))[:, None]
        columns = ct.arange(64, dtype=ct.int32)[None, :]
        x = ct.gather(a, (picked, ct.bid(0) * 64 + columns))
        y = ct.mma(x, ct.load(b, (ct.bid(0), 0), (64, 64)), ct.zeros((64, 64), ct.float32))
        ct.atomic_add(c, (picked, columns), y)

    a, b = operands(100, 64, 192)
    rows = np.random.default_rng(0).integers(0, 110, 64).astype(np.int32)
    c = aligned_copy(np.zeros((100, 64), np.float32))
    target.run((3,), routed, a, rows, b, c)
    assert_array_equal(c, product(a, b) * np.bincount(rows, minlength=110)[:100, None])


def test_a_list_of_products(target):
    @ct.kernel
    def grouped(a_list, b_list, c_list):
        for g in range(len(a_list)):
            a, b, c = a_list[g], b_list[g], c_list[g]
            for row in range(ct.bid(0), ct.cdiv(c.shape[0], 64), ct.num_blocks(0)):
                total = tile_of_product(a, b, row, 0, 64, 64, 32, None, ct.float32)
                ct.store(c, (row, 0), total)

    shapes = [(200, 64, 96), (8, 40, 8), (130, 56, 264)]
    a, b = map(list, zip(*(operands(*shape) for shape in shapes)))
    c = [aligned_copy(np.zeros(shape[:2], np.float32)) for shape in shapes]
    target.run((2,), grouped, a, b, c)
    for x, y, z in zip(a, b, c):
        assert_array_equal(z, product(x, y))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "tile", [(128, 128, 128), (64, 64, 64), (128, 32, 32), (16, 64, 64)], ids=str
)
def test_attention(target, tile, causal):
    length, width = 300, tile[2]
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, length, width)).astype(np.float16)
    out = aligned_copy(np.zeros_like(q))
    grid = (ct.cdiv(length, tile[0]), 2)
    target.run(grid, fresh(attention), *map(aligned_copy, (q, k, v)), out, *tile, causal)

    weights = np.exp(product(q, k.swapaxes(1, 2)) / np.sqrt(width))
    weights = np.tril(weights) if causal else weights
    assert_allclose(out, product(weights / weights.sum(2, keepdims=True), v), 3e-3, 3e-3)


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        ("f16", (128, 128, 1024)),
        ("f16", (4096, 16, 32)),
        ("f16", (512, 512, 16)),
        ("f16_into_f16", (256, 256, 32)),
        ("tf32", (128, 128, 256)),
        ("tf32", (64, 8, 8)),
        ("f32", (128, 128, 256)),
        ("f64", (16, 1024, 32)),
        ("e4m3", (128, 128, 512)),
        ("e4m3", (16, 16, 32)),
        ("e4m3", (64, 64, 16)),
        ("i8", (64, 512, 32)),
        ("i8", (16, 8, 256)),
    ],
    ids=str,
)
def test_products_at_the_limits_of_a_unit_or_of_shared_memory(target, dtype, tile):
    a_dtype, b_dtype, input_dtype, sum_dtype = DTYPES[dtype]
    a, b = operands(tile[0], tile[1], tile[2] + 16, a_dtype, ("row", "column"), b_dtype)
    check_matmul(target, a, b, tile, kernel=make_matmul(input_dtype, sum_dtype))


@pytest.mark.parametrize("tile", [(64, 8, 16), (64, 64, 32), (128, 256, 64), (16, 8, 16)], ids=str)
@pytest.mark.parametrize(
    "hints", [{"num_worker_warps": 4}, {"num_worker_warps": 8}, {"occupancy": 8}], ids=str
)
def test_hints_change_no_result(target, tile, hints):
    check_matmul(target, *operands(136, 72, 200), tile, kernel=make_matmul().replace_hints(**hints))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 1, 3), (0, 1, 3, 2), (3, 1, 2, 0)], ids=str)
def test_operands_cut_from_arrays_of_four_axes(target, order):
    @ct.kernel
    def folded(a, b, c):
        x = ct.load(a, (1, 0, 0, 0), (1, 8, 16, 32), padding_mode=ZERO).reshape((128, 32))
        y = ct.load(b, (0, 0, 0, 0), (2, 16, 1, 32), padding_mode=ZERO).reshape((32, 32))
        z = ct.mma(x, y, ct.zeros((128, 32), ct.float32))
        ct.store(c, (0, 0, 0, 0), z.astype(c.dtype).reshape((8, 1, 16, 32)))

    def laid_out(values):
        return aligned_copy(values.transpose(order)).transpose(np.argsort(order))

    a, b, c = (laid_out(small_integers((8, 16, 16, 32), np.float16, seed)) for seed in range(3))
    expected = c.copy()
    expected[:, 0] = product(a[1, :8], b[:2, :, 0].reshape(32, 32))
    target.run((1,), folded, a, b, c)
    assert_array_equal(c, expected)


def test_a_deep_fp8_product_of_transposed_tiles(target):
    @ct.kernel
    def deep(a, b, c):
        total = ct.zeros((64, 32), ct.float32)
        for k in range(ct.num_tiles(a, 1, (64, 512))):
            x = ct.load(a, (0, k), (64, 512), padding_mode=ZERO)
            y = ct.load(b, (0, k), (32, 512), padding_mode=ZERO)
            total = ct.mma(x, ct.transpose(y), total)
        ct.store(c, (0, 0), total)

    a, b = operands(64, 32, 7 * 512 + 144, float8_e4m3fn, ("row", "column"))
    c = aligned_copy(np.zeros((64, 32), np.float32))
    target.run((1,), deep, a, b.T, c)
    assert_array_equal(c, product(a, b))


@pytest.mark.parametrize("rows", [32, 64])
def test_tf32_operands_are_rounded_to_nearest_even(target, rows):
    """A product with the identity shows each operand as the tensor cores got it."""
    ties = 1 + np.arange(rows * 64).reshape(rows, 64) * 2.0**-12
    values = aligned_copy((ties * (-1) ** np.arange(64)).astype(np.float32))
    c = aligned_copy(np.zeros((rows, 64), np.float32))
    identity = stored(np.eye(64, dtype=np.float32), "column")
    target.run((1, 1), make_matmul(ct.tfloat32), values, identity, c, rows, 64, 32)
    assert_array_equal(c, values.astype(np.float16))  # which has as many digits


@ct.kernel
def stores_around_a_scatter(a, b, c, d, e):
    total = tile_of_product(a, b, ct.bid(0), 0, 128, 128, 64, None, ct.float32)
    rows = ct.bid(0) * 128 + ct.arange(128, dtype=ct.int32)[:, None]
    ct.store(c, (ct.bid(0), 0), total)
    ct.scatter(e, (rows, ct.arange(128, dtype=ct.int32)), total + 1)
    ct.store(d, (ct.bid(0), 0), (-total).astype(d.dtype))


def test_stores_and_scratch_share_the_same_buffers(gpu):
    blocks = 300 if gpu.name == "cuda" else 35
    a, b = operands(blocks * 128, 128, 64)
    c, d, e = (aligned_copy(np.zeros((len(a), 128), dtype)) for dtype in ("f4", "f2", "f4"))
    gpu.run((blocks,), stores_around_a_scatter, a, b, c, d, e)
    assert_array_equal([c, -d, e - 1], [product(a, b)] * 3)


@pytest.mark.parametrize(("warps", "alone", "with_product"), [(1, 32, 4), (32, 1024, 8)])
def test_worker_warps_are_kept_within_what_a_product_can_use(warps, alone, with_product):
    @ct.kernel(num_worker_warps=warps)
    def double(x):
        ct.store(x, 0, 2 * ct.load(x, 0, 1024))

    assert ct.inspect(double, (np.zeros(1024, np.float32),)).threads == alone
    args = *operands(64, 64, 64), np.zeros((64, 64), np.float32), 64, 64, 32
    hinted = (make_matmul().replace_hints(num_worker_warps=n) for n in (warps, with_product))
    assert len({ct.inspect(kernel, args).threads for kernel in hinted}) == 1


def test_a_loop_over_an_int64_range_is_pipelined(device):
    @ct.kernel
    def wide(a, b, c, tm: Int, tn: Int, tk: Int):
        total = ct.zeros((tm, tn), ct.float32)
        for k in range(ct.int64(ct.cdiv(a.shape[1], tk))):
            x = ct.load(a, (ct.bid(0), k), (tm, tk), padding_mode=ZERO)
            total = ct.mma(x, ct.load(b, (k, ct.bid(1)), (tk, tn), padding_mode=ZERO), total)
        ct.store(c, (ct.bid(0), ct.bid(1)), total)

    a, b = operands(136, 72, 200)
    check_matmul(device, a, b, (64, 64, 32), kernel=wide)
    if device.name != "host_gpu":
        code = ct.inspect(wide, (a, b, aligned_copy(np.zeros((136, 72), np.float32)), 64, 64, 32))
        assert code.remarks == () and "cp.async.bulk.tensor" in code.ptx
