"""A small kernel for each form that takes a pass of its own to be fast."""

from collections.abc import Callable

import tilewire as ct
from bench.kernels import ZERO, Int

Prepare = ct.Constant[Callable[[ct.Tile], ct.Tile]]


def as_loaded(tile: ct.Tile) -> ct.Tile:
    return tile


def as_tfloat32(tile: ct.Tile) -> ct.Tile:
    return tile.astype(ct.tfloat32)


def bits_as_bfloat16(tile: ct.Tile) -> ct.Tile:
    return ct.bitcast(tile, ct.bfloat16)


@ct.kernel
def grid_matmul(
    a: ct.Array, b: ct.Array, c: ct.Array, tm: Int, tn: Int, tk: Int, prepare: Prepare
) -> None:
    """A block for each tile, in the grid's own order."""
    row, column = ct.bid(0), ct.bid(1)
    total = ct.zeros((tm, tn), ct.float32)
    for k in range(ct.cdiv(a.shape[1], tk)):
        x = prepare(ct.load(a, (row, k), (tm, tk), padding_mode=ZERO))
        total = ct.mma(x, prepare(ct.load(b, (k, column), (tk, tn), padding_mode=ZERO)), total)
    ct.store(c, (row, column), total.astype(c.dtype))


@ct.kernel
def moving_matmul(a: ct.Array, b: ct.Array, c: ct.Array, tm: Int, tn: Int, tk: Int) -> None:
    """In Triton's style: it gathers by tiles of indices, which the loop moves along."""
    rows = (ct.bid(0) * tm + ct.arange(tm, dtype=ct.int32))[:, None]
    columns = (ct.bid(1) * tn + ct.arange(tn, dtype=ct.int32))[None, :]
    depths = ct.arange(tk, dtype=ct.int32)
    total = ct.zeros((tm, tn), ct.float32)
    for _ in range(ct.cdiv(a.shape[1], tk)):
        x = ct.gather(a, (rows, depths[None, :]))
        total = ct.mma(x, ct.gather(b, (depths[:, None], columns)), total)
        depths += tk
    ct.scatter(c, (rows, columns), total.astype(c.dtype))


@ct.kernel
def split_matmul(a: ct.Array, b: ct.Array, c: ct.Array, tm: Int, tn: Int, tk: Int) -> None:
    """Split-K, whose parts meet in `c` by atomics."""
    row, column, steps = ct.bid(0), ct.bid(1), ct.cdiv(a.shape[1], tk * ct.num_blocks(2))
    total = ct.zeros((tm, tn), ct.float32)
    for k in range(steps):
        at = ct.bid(2) * steps + k
        x = ct.load(a, (row, at), (tm, tk), padding_mode=ZERO)
        total = ct.mma(x, ct.load(b, (at, column), (tk, tn), padding_mode=ZERO), total)
    c.tiled_view((tm, tn)).atomic_store_add((row, column), total)


@ct.kernel
def weigh_rows(weights: ct.Array, rows: ct.Array, out: ct.Array, count: Int, width: Int) -> None:
    """Like the merge of attention's splits: a product that is too narrow for the tensor cores."""
    at = ct.bid(0), 0, 0
    left = ct.load(weights, at, (1, 1, count)).reshape((1, count))
    right = ct.load(rows, at, (1, count, width)).reshape((count, width))
    total = ct.mma(left, right, ct.zeros((1, width), ct.float32))
    ct.store(out, at, total.reshape((1, 1, width)))


@ct.kernel
def wide_attention(
    q: ct.Array, k: ct.Array, v: ct.Array, out: ct.Array, heads: Int, keys: Int, width: Int
) -> None:
    """Decoding with a latent cache: a few heads share keys and values that are each 512 wide."""
    attend(q, k, v, out, (heads, keys, width), False)


@ct.kernel
def tall_attention(q: ct.Array, k: ct.Array, v: ct.Array, out: ct.Array) -> None:
    """Its tiles fit the registers by their bytes, but not with all that a thread holds beside."""
    attend(q, k, v, out, (256, 128, 64), True)


def attend(
    q: ct.Array, k: ct.Array, v: ct.Array, out: ct.Array, tile: tuple[int, int, int], causal: bool
) -> None:
    heads, keys, width = tile
    batch = ct.bid(0)
    queries = ct.load(q, (batch, 0, 0), (1, heads, width)).reshape((heads, width))
    peak = ct.full((heads, 1), -float("inf"), ct.float32)
    mass = ct.zeros((heads, 1), ct.float32)
    total = ct.zeros((heads, width), ct.float32)
    for j in range(k.shape[1] // keys):
        rows = ct.load(k, (batch, j, 0), (1, keys, width)).reshape((keys, width))
        scores = ct.mma(queries, ct.transpose(rows), ct.zeros((heads, keys), ct.float32))
        scores *= width**-0.5
        if causal:
            last = k.shape[1] - heads + ct.arange(heads, dtype=ct.int32)[:, None]
            is_seen = j * keys + ct.arange(keys, dtype=ct.int32) <= last
            scores = ct.where(is_seen, scores, -float("inf"))
        higher = ct.maximum(peak, ct.max(scores, 1, keepdims=True))
        weights, decay = ct.exp(scores - higher), ct.exp(peak - higher)
        mass = mass * decay + ct.sum(weights, 1, keepdims=True)
        values = ct.load(v, (batch, j, 0), (1, keys, width)).reshape((keys, width))
        total = ct.mma(weights.astype(v.dtype), values, total * decay)
        peak = higher
    ct.store(out, (batch, 0, 0), (total / mass).astype(out.dtype).reshape((1, heads, width)))


@ct.kernel
def persistent_rms_norm(x: ct.Array, y: ct.Array, rows: Int, width: Int) -> None:
    """One block for each SM, so only its own loads ahead can hide the memory's latency."""
    for i in range(ct.bid(0), ct.cdiv(x.shape[0], rows), ct.num_blocks(0)):
        tile = ct.load(x, (i, 0), (rows, width), padding_mode=ZERO).astype(ct.float32)
        scale = ct.rsqrt(ct.sum(tile * tile, 1, keepdims=True) / width + 1e-5)
        ct.store(y, (i, 0), (tile * scale).astype(y.dtype))


@ct.kernel
def rotate(q: ct.Array, k: ct.Array, sines: ct.Array, out: ct.Array, width: Int) -> None:
    """Like a rotary embedding: five small loads and four stores, so latency is all that counts."""
    token = ct.bid(0)
    sine = ct.load(sines, (token, 0), (1, width)).reshape((1, 1, width))
    for i, x in ct.static_iter(enumerate((q, k))):
        real = ct.load(x, (token, 0, 0), (1, 1, width))
        imaginary = ct.load(x, (token, 1, 0), (1, 1, width))
        ct.store(out, (token, 2 * i, 0), real - imaginary * sine)
        ct.store(out, (token, 2 * i + 1, 0), imaginary + real * sine)


@ct.kernel
def count_one_by_one(words: ct.Array, counts: ct.Array) -> None:
    """Like the sorting of tokens by expert: each step reads what the last one stored."""
    ct.scatter(counts, ct.arange(32, dtype=ct.int32), 0)
    for i in range(words.shape[0]):
        word = ct.gather(words, i)
        ct.scatter(counts, word, ct.gather(counts, word) + 1)
