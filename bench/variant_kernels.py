"""Variations on GEMM and attention as a user would write them: public calls only, and no tuning."""

import math

import tilewire as ct
from bench.kernels import ZERO, Int, grouped_tile
from tilewire import nvshmem

GROUP = 8
TK = 64
GELU_SCALE = math.sqrt(2 / math.pi)
LOG2_E = math.log2(math.e)


def my_tile(c: ct.Array, tm: int, tn: int) -> tuple[ct.Tile, ct.Tile]:
    return grouped_tile(ct.cdiv(c.shape[0], tm), ct.cdiv(c.shape[1], tn), GROUP)


def positions(index: ct.Tile, size: int) -> ct.Tile:
    return index * size + ct.arange(size, dtype=ct.int32)


@ct.kernel
def bias_gelu(a: ct.Array, b: ct.Array, bias: ct.Array, c: ct.Array, tm: Int, tn: Int) -> None:
    row, column = my_tile(c, tm, tn)
    total = ct.zeros((tm, tn), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        x = ct.load(a, (row, k), (tm, TK), padding_mode=ZERO)
        total = ct.mma(x, ct.load(b, (k, column), (TK, tn), padding_mode=ZERO), total)
    y = total + ct.load(bias, (column,), (tn,)).astype(ct.float32)[None, :]
    y = 0.5 * y * (1 + ct.tanh(GELU_SCALE * (y + 0.044715 * y * y * y)))
    ct.store(c, (row, column), y.astype(c.dtype))


@ct.kernel
def swiglu(a: ct.Array, gate: ct.Array, up: ct.Array, c: ct.Array, tm: Int, tn: Int) -> None:
    row, column = my_tile(c, tm, tn)
    gates = values = ct.zeros((tm, tn), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        x = ct.load(a, (row, k), (tm, TK), padding_mode=ZERO)
        gates = ct.mma(x, ct.load(gate, (k, column), (TK, tn), padding_mode=ZERO), gates)
        values = ct.mma(x, ct.load(up, (k, column), (TK, tn), padding_mode=ZERO), values)
    ct.store(c, (row, column), (gates / (1 + ct.exp(-gates)) * values).astype(c.dtype))


@ct.kernel
def low_rank_update(
    a: ct.Array, b: ct.Array, down: ct.Array, up: ct.Array, c: ct.Array, tm: Int, tn: Int
) -> None:
    """`a @ b + down @ up`, as with LoRA: a second, short loop adds to the same sums."""
    row, column = my_tile(c, tm, tn)
    total = ct.zeros((tm, tn), ct.float32)
    for left, right in ct.static_iter(((a, b), (down, up))):
        for k in range(ct.cdiv(left.shape[1], TK)):
            x = ct.load(left, (row, k), (tm, TK), padding_mode=ZERO)
            total = ct.mma(x, ct.load(right, (k, column), (TK, tn), padding_mode=ZERO), total)
    ct.store(c, (row, column), total.astype(c.dtype))


@ct.kernel
def gathered_rows(
    tokens: ct.Array,
    chosen: ct.Array,
    experts: ct.Array,
    weights: ct.Array,
    c: ct.Array,
    tm: Int,
    tn: Int,
) -> None:
    """Row i of `c` is token `chosen[i]` times the weights of expert `experts[i // tm]`."""
    row, column = my_tile(c, tm, tn)
    mine, expert = ct.load(chosen, (row,), (tm,)), ct.load(experts, (row,), ())
    total = ct.zeros((tm, tn), ct.float32)
    for k in range(ct.cdiv(tokens.shape[1], TK)):
        x = ct.gather(tokens, (mine[:, None], positions(k, TK)[None, :]))
        w = ct.load(weights, (expert, k, column), (1, TK, tn), padding_mode=ZERO)
        total = ct.mma(x, w.reshape((TK, tn)), total)
    ct.store(c, (row, column), total.astype(c.dtype))


@ct.kernel
def sliding_window(
    q: ct.Array, k: ct.Array, v: ct.Array, out: ct.Array, window: int, tile: Int, width: Int
) -> None:
    """Each query sees the `window` keys up to its own."""
    batch, head, i = ct.bid(2), ct.bid(1), ct.bid(0)
    shape, scale = (1, 1, tile, width), LOG2_E * width**-0.5
    queries = ct.load(q, (batch, head, i, 0), shape, padding_mode=ZERO).reshape((tile, width))
    highest, weight = ct.full((tile, 1), -1e30, ct.float32), ct.zeros((tile, 1), ct.float32)
    total = ct.zeros((tile, width), ct.float32)
    for j in range(max(i * tile - window + 1, 0) // tile, i + 1):
        keys = ct.load(k, (batch, head, j, 0), shape, padding_mode=ZERO).reshape((tile, width))
        scores = ct.mma(queries, keys.transpose(), ct.zeros((tile, tile), ct.float32))
        if j == i or (i - j + 1) * tile > window:
            age = positions(i, tile)[:, None] - positions(j, tile)[None, :]
            scores = ct.where((age >= 0) & (age < window), scores, -math.inf)
        higher = ct.maximum(highest, ct.max(scores, axis=1, keepdims=True) * scale)
        weights = ct.exp2(scores * scale - higher, flush_to_zero=True)
        fade = ct.exp2(highest - higher, flush_to_zero=True)
        values = ct.load(v, (batch, head, j, 0), shape, padding_mode=ZERO).reshape((tile, width))
        total = ct.mma(weights.astype(v.dtype), values, total * fade)
        highest, weight = higher, weight * fade + ct.sum(weights, axis=1, keepdims=True)
    ct.store(out, (batch, head, i, 0), (total / weight).astype(out.dtype).reshape(shape))


@ct.kernel(num_worker_warps=4)  # as NVSHMEM's calls need under cuTile
def gemm_behind_flags(
    shards: ct.Array, b: ct.Array, c: ct.Array, arrived: ct.Array, waits: ct.Constant[bool]
) -> None:
    """The consumer of an all-gather in NVSHMEM's calls: a tile waits for the shard of its rows."""
    shard, row = divmod(ct.bid(0), shards.shape[1] // 128)
    if waits:
        flag = arrived.slice(0, shard, shard + 1)
        nvshmem.signal_wait_until(flag, nvshmem.ComparisonType.CMP_EQ, 1)
    total = ct.zeros((128, 256), ct.float32)
    for k in range(ct.cdiv(b.shape[0], TK)):
        x = ct.load(shards, (shard, row, k), (1, 128, TK)).reshape((128, TK))
        total = ct.mma(x, ct.load(b, (k, ct.bid(1)), (TK, 256)), total)
    ct.store(c, (ct.bid(0), ct.bid(1)), total)
