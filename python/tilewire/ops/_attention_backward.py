"""`attention_backward`, as in FlashAttention: the weights are computed again from the log-sum-exp.

A block owns a tile of keys, and loops over the queries that see them, in every head that shares
them. Its scores are transposed, so that they feed the gradients of the keys and the values from
registers. A fifth product gives these keys' part of the queries' gradient, which it adds in memory.
The order of those additions varies, so the deterministic form leaves them to a kernel whose blocks
own queries, at the price of two more products.
"""

from __future__ import annotations

import math
from typing import Any

import tilewire as ct
from tilewire.comm import _world
from tilewire.ops import _attention, _reshaping, _tilings
from tilewire.ops._call import Call
from tilewire.ops._online_softmax import AttentionTile
from tilewire.ops._tiles import LOG2_E, Index, load, positions, store
from tilewire.scheduler import swizzle

Pair = tuple[ct.Array, ct.Array]
MIXED_BLOCKS = 256  # two waves
LINE = 32  # sums in a row of TMA's boxes


@ct.kernel
def statistics_kernel(
    grad: ct.Array,
    out: ct.Array,
    lse: ct.Array,
    grad_lse: tuple[ct.Array, ...],
    statistics: Pair,
    query_sums: tuple[ct.Array, ...],
    tile: ct.Constant[tuple[int, int, int]],
    line: ct.Constant[int],
) -> None:
    """For each query, what to subtract from its scores, and from the gradients of its weights."""
    at, (rows, key_width, value_width) = (ct.bid(2), ct.bid(1), ct.bid(0)), tile
    gradients = load(grad, (*at, 0), (rows, value_width)).astype(ct.float32)
    mean = ct.sum(gradients * load(out, (*at, 0), (rows, value_width)).astype(ct.float32), axis=1)
    if len(grad_lse):
        mean = mean - load(grad_lse[0], at, (rows,))
    # No key has any weight for a query that saw none, or for one past the last.
    shift = load(lse, at, (rows,), ct.PaddingMode.NEG_INF) * LOG2_E
    store(statistics[0], at, ct.where(shift == -math.inf, math.inf, shift))
    store(statistics[1], at, mean)
    if len(query_sums):
        store(query_sums[0], (*at, 0, 0), ct.zeros((rows * key_width // line, line), ct.float32))


def in_register_order(tile: ct.Tile, line: int) -> ct.Tile:
    """The same elements, with the four that a thread holds of each 16 x 8 block side by side.

    The tensor cores' sums then go to memory in whole cache lines, with no exchange between threads.
    """
    rows, columns = tile.shape
    blocks = tile.reshape((rows // 16, 2, 8, columns // 8, 4, 2))
    return blocks.permute((3, 0, 2, 4, 1, 5)).reshape((-1, line))


def in_row_order(elements: ct.Tile, rows: int, columns: int) -> ct.Tile:
    blocks = elements.reshape((columns // 8, rows // 16, 8, 4, 2, 2))
    return blocks.permute((1, 4, 2, 0, 3, 5)).reshape((rows, columns))


def statistic(array: ct.Array, at: Index, queries: int) -> ct.Tile:
    """The array is whole tiles, which spares the loop a mask."""
    return ct.load(array, at, (1, 1, queries), check_bounds=False).reshape((1, queries))


def weights_of(scores: ct.Tile, scale: float, shift: ct.Tile) -> ct.Tile:
    """The bound keeps the rounding of a huge `shift` from making a weight infinite."""
    exponent = ct.minimum(scores * scale - shift, 0, propagate_nan=True)
    return ct.exp2(exponent, flush_to_zero=True)


def is_seen(queries: ct.Tile, keys: ct.Tile, q: ct.Array, k: ct.Array, causal: bool) -> ct.Tile:
    last = queries + (k.shape[2] - q.shape[2]) if causal else k.shape[2] - 1
    return keys <= ct.where(queries < q.shape[2], last, -1)


@ct.kernel
def key_gradients_kernel(
    grad: ct.Array,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    statistics: Pair,
    query_sums: tuple[ct.Array, ...],
    grad_k: ct.Array,
    grad_v: ct.Array,
    scale: float,
    tile: ct.Constant[AttentionTile],
    causal: ct.Constant[bool],
    line: ct.Constant[int],
) -> None:
    """`scale` includes log2(e). `query_sums` holds one array to add to, or none."""
    tq, tk, key_width, value_width = tile
    # Under a mask the first keys take longest. So those of several heads go first, and the launch
    # ends with short blocks.
    number, tiles = ct.bid(1) * ct.num_blocks(0) + ct.bid(0), ct.num_blocks(0)
    head, j = swizzle(
        number, ct.num_blocks(1), tiles, ct.cdiv(MIXED_BLOCKS, tiles) if causal else 1
    )
    batch, head, j = mine = ct.bid(2), head, j
    group, lead = q.shape[1] // k.shape[1], k.shape[2] - q.shape[2]
    first = max(j * tk - lead, 0) // tq if causal else 0
    count = ct.cdiv(q.shape[2], tq) - first

    keys, values = load(k, (*mine, 0), (tk, key_width)), load(v, (*mine, 0), (tk, value_width))
    of_keys = ct.zeros((tk, key_width), ct.float32)
    of_values = ct.zeros((tk, value_width), ct.float32)
    for step in range(group * count):
        i = first + step % count
        at = batch, head * group + step // count, i
        queries = load(q, (*at, 0), (tq, key_width))
        scores = ct.mma(keys, queries.transpose(), ct.zeros((tk, tq), ct.float32))
        seen_by_all = i * tq + lead + 1 if causal else k.shape[2]
        if (j + 1) * tk > seen_by_all or (i + 1) * tq > q.shape[2]:
            seen = is_seen(positions(i, tq)[None, :], positions(j, tk)[:, None], q, k, causal)
            scores = ct.where(seen, scores, -math.inf)
        # Rounded at once, they take half the registers.
        weights = weights_of(scores, scale, statistic(statistics[0], at, tq)).astype(q.dtype)
        gradients = load(grad, (*at, 0), (tq, value_width))
        of_weights = ct.mma(values, gradients.transpose(), ct.zeros((tk, tq), ct.float32))
        # In this order, each stretch of arithmetic and the additions have a product beside them.
        of_values = ct.mma(weights, gradients, of_values)
        centred = of_weights - statistic(statistics[1], at, tq)
        of_scores = (weights.astype(ct.float32) * centred).astype(q.dtype)
        if len(query_sums):
            part = ct.mma(of_scores.transpose(), keys, ct.zeros((tq, key_width), ct.float32))
        of_keys = ct.mma(of_scores, queries, of_keys)
        if len(query_sums):
            lines = in_register_order(part, line)
            places = *at, positions(0, lines.shape[0])[:, None], positions(0, line)
            ct.atomic_add(
                query_sums[0],
                places,
                lines,
                check_bounds=False,
                memory_order=ct.MemoryOrder.RELAXED,
            )
    store(grad_k, (*mine, 0), of_keys * (scale / LOG2_E))
    store(grad_v, (*mine, 0), of_values)


@ct.kernel
def scale_sums_kernel(
    query_sums: ct.Array,
    grad_q: ct.Array,
    scale: float,
    tile: ct.Constant[tuple[int, int]],
    line: ct.Constant[int],
) -> None:
    at = ct.bid(2), ct.bid(1), ct.bid(0), 0
    sums = in_row_order(load(query_sums, (*at, 0), (tile[0] * tile[1] // line, line)), *tile)
    store(grad_q, at, sums * (scale / LOG2_E))


@ct.kernel
def query_gradients_kernel(
    grad: ct.Array,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    statistics: Pair,
    grad_q: ct.Array,
    scale: float,
    tile: ct.Constant[AttentionTile],
    causal: ct.Constant[bool],
) -> None:
    tq, tk, key_width, value_width = tile
    batch, head, i = mine = ct.bid(2), ct.bid(1), ct.num_blocks(0) - 1 - ct.bid(0)
    theirs, length = (batch, head // (q.shape[1] // k.shape[1])), k.shape[2]
    seen_by_all = i * tq + length - q.shape[2] + 1 if causal else length
    seen_by_any = min(seen_by_all + tq - 1, length)

    queries = load(q, (*mine, 0), (tq, key_width))
    gradients = load(grad, (*mine, 0), (tq, value_width))
    shift, mean = tuple(load(each, mine, (tq,))[:, None] for each in ct.static_iter(statistics))
    total = ct.zeros((tq, key_width), ct.float32)
    for j in range(ct.cdiv(seen_by_any, tk)):
        keys = load(k, (*theirs, j, 0), (tk, key_width))
        scores = ct.mma(queries, keys.transpose(), ct.zeros((tq, tk), ct.float32))
        if (j + 1) * tk > seen_by_all:
            seen = is_seen(positions(i, tq)[:, None], positions(j, tk)[None, :], q, k, causal)
            scores = ct.where(seen, scores, -math.inf)
        weights = weights_of(scores, scale, shift)
        values = load(v, (*theirs, j, 0), (tk, value_width))
        of_weights = ct.mma(gradients, values.transpose(), ct.zeros((tq, tk), ct.float32))
        total = ct.mma((weights * (of_weights - mean)).astype(q.dtype), keys, total)
    store(grad_q, (*mine, 0), total * (scale / LOG2_E))


def attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    result: Any,
    lse: Any,
    causal: bool = False,
    *,
    scale: float | None = None,
    grad_lse: Any = None,
    deterministic: bool = False,
    out: Any = None,
) -> Any:
    """The gradients of `q`, `k` and `v`, given `grad`, which is that of attention's `result`.

    `result` and `lse` are what `attention` returned for the same arguments, and `grad_lse` is the
    gradient of `lse`, if it has one. On a GPU the rounding of the queries' gradient varies from run
    to run, unless `deterministic`. `out` holds three arrays, of which any may be None.
    """
    call = Call("attention_backward")
    queries, keys, values = heads = _attention.describe_heads(call, q, k, v)
    causal = _attention.is_causal(call, causal)
    _attention.expect_a_key_for_each_query(call, queries, keys, causal)
    factor, rows = _attention.scale_of(call, scale, queries), queries.shape[:3]
    shape = *rows, values.shape[3]
    gradients = call.input_like("grad", grad, shape, queries.dtype)
    forward = (
        call.input_like("result", result, shape, queries.dtype),
        call.input_like("lse", lse, rows, ct.float32),
        () if grad_lse is None else (call.input_like("grad_lse", grad_lse, rows, ct.float32),),
    )
    results, (grad_q, grad_k, grad_v) = call.outputs(out, heads)
    if call.on_gpu:  # Autograd's gradient of a sum has strides of zero, which no pipeline takes.
        (gradients,), _ = _reshaping.with_aligned_rows(call, [gradients], 1 << 62)

    widths = _attention.tile_widths(queries, values)
    of_keys, of_queries = _tilings.attention_backward_tiles(call.sm, queries.dtype, max(widths))
    adds = call.on_gpu and not deterministic
    height, tiles = of_keys[0], -(-rows[2] // of_keys[0])
    statistics = tuple(call.temporary((*rows[:2], tiles * height), ct.float32) for _ in range(2))
    line = LINE if _adds_in_lines(causal, max(widths)) else height * widths[0]
    lines = *rows[:2], tiles, height * widths[0] // line, line
    sums = (call.temporary(lines, ct.float32),) if adds else ()
    args: tuple[Any, ...] = gradients, *forward, statistics, sums, (height, *widths), line
    call.launch(_grid(rows, height), statistics_kernel, *args)

    args = statistics, sums, grad_k, grad_v, factor, (*of_keys, *widths), causal, line
    call.launch(_grid(keys.shape, of_keys[1]), key_gradients_kernel, gradients, *heads, *args)
    if adds:
        call.launch(
            _grid(rows, height), scale_sums_kernel, *sums, grad_q, factor, (height, widths[0]), line
        )
    else:
        args = statistics, grad_q, factor, (*of_queries, *widths), causal
        call.launch(_grid(rows, of_queries[0]), query_gradients_kernel, gradients, *heads, *args)
    return tuple(map(call.result, results))


def _adds_in_lines(causal: bool, width: int) -> bool:
    """TMA takes sums that lie in lines, unless other GPUs might add to them too.

    Threads that have the registers add faster to one long run, and with no mask beat TMA.
    """
    world = _world.current()
    return width > 128 or (causal and (world is None or world.n_pes == 1))


def _grid(shape: tuple[int, ...], rows: int) -> tuple[int, int, int]:
    return -(-shape[2] // rows), shape[1], shape[0]
