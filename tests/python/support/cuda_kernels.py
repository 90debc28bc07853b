"""Kernels and inputs that the tests of the CUDA back end share."""

import numpy as np

import tilewire as ct

ZERO = ct.PaddingMode.ZERO
Int = ct.Constant[int]


def small_integers(shape, dtype, seed=0):
    """Every dtype holds them, and no order of summing their products rounds."""
    low = 0 if np.dtype(dtype).kind == "u" else -2
    return np.random.default_rng(seed).integers(low, 3, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def tile_of_product(a, b, row, column, tm, tn, tk, input_dtype, sum_dtype):
    total = ct.zeros((tm, tn), sum_dtype)
    for k in range(ct.cdiv(a.shape[1], tk)):
        x = ct.load(a, (row, k), (tm, tk), padding_mode=ZERO)
        y = ct.load(b, (k, column), (tk, tn), padding_mode=ZERO)
        if input_dtype is not None:
            x, y = x.astype(input_dtype), y.astype(input_dtype)
        total = ct.mma(x, y, total)
    return total


def make_matmul(input_dtype=None, sum_dtype=ct.float32):
    @ct.kernel
    def matmul(a, b, c, tm: Int, tn: Int, tk: Int):
        row, column = ct.bid(0), ct.bid(1)
        total = tile_of_product(a, b, row, column, tm, tn, tk, input_dtype, sum_dtype)
        ct.store(c, (row, column), total.astype(c.dtype))

    return matmul


@ct.kernel
def persistent_matmul(a, b, c, tm: Int, tn: Int, tk: Int):
    columns = ct.cdiv(c.shape[1], tn)
    for tile in range(ct.bid(0), ct.cdiv(c.shape[0], tm) * columns, ct.num_blocks(0)):
        row, column = tile // columns, tile % columns
        total = tile_of_product(a, b, row, column, tm, tn, tk, None, ct.float32)
        ct.store(c, (row, column), total.astype(c.dtype))


@ct.kernel
def attention(q, k, v, out, tm: Int, tn: Int, width: Int, causal: ct.Constant[bool]):
    """The arrays are (head, position, width)."""
    block, head = ct.bid(0), ct.bid(1)
    queries = ct.load(q, (head, block, 0), (1, tm, width), padding_mode=ZERO).reshape((tm, width))
    rows = block * tm + ct.arange(tm, dtype=ct.int32)[:, None]
    peak = ct.full((tm, 1), -np.inf, ct.float32)
    mass = ct.zeros((tm, 1), ct.float32)
    total = ct.zeros((tm, width), ct.float32)
    length = min(k.shape[1], (block + 1) * tm) if causal else k.shape[1]
    for j in range(ct.cdiv(length, tn)):
        keys = ct.load(k, (head, 0, j), (1, width, tn), order=(0, 2, 1), padding_mode=ZERO)
        scores = ct.mma(queries, keys.reshape((width, tn)), ct.zeros((tm, tn), ct.float32))
        columns = j * tn + ct.arange(tn, dtype=ct.int32)[None, :]
        visible = columns < length
        if causal:
            visible = visible & (columns <= rows)
        scores = ct.where(visible, scores * width**-0.5, -np.inf)
        new_peak = ct.maximum(peak, ct.max(scores, 1, keepdims=True))
        weights, decay = ct.exp(scores - new_peak), ct.exp(peak - new_peak)
        mass = mass * decay + ct.sum(weights, 1, keepdims=True)
        values = ct.load(v, (head, j, 0), (1, tn, width), padding_mode=ZERO)
        total = ct.mma(weights.astype(v.dtype), values.reshape((tn, width)), total * decay)
        peak = new_peak
    ct.store(out, (head, block, 0), (total / mass).astype(out.dtype).reshape((1, tm, width)))


@ct.kernel
def product_plus_parts(a, b, parts, c):
    total = ct.zeros((128, 256), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 64)):
        total = ct.mma(ct.load(a, (0, k), (128, 64)), ct.load(b, (k, 0), (64, 256)), total)
    for i in range(parts.shape[0]):
        total += ct.load(parts, (i, 0, 0), (1, 128, 256)).reshape((128, 256)).astype(ct.float32)
    ct.store(c, (0, 0), total.astype(c.dtype))
