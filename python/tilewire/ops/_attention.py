"""`attention`."""

from __future__ import annotations

import math
from typing import Any, SupportsFloat

import tilewire as ct
from tilewire import _core
from tilewire._core import Array
from tilewire.ops import _tilings, _views
from tilewire.ops._call import HALVES, Call
from tilewire.ops._tiles import LOG2_E, Index, load, positions, store

# A tile's queries and keys, and the widths of a key and of a value.
AttentionTile = tuple[int, int, int, int]

FLOAT32_MAX = 3.4028234663852886e38
# So that the scale, times log2(e), is a normal float32.
LEAST_SCALE, MOST_SCALE = 1e-37, 1e38


def exact_enough(scale: float, highest: ct.Tile, dtype: ct.DType) -> ct.Tile:
    """For each row, what to multiply its scores by: `scale`, unless its `highest` is huge.

    A weight's exponent takes one FMA, `score * scale - round(highest * scale)`. That rounding is a
    common factor of the row's weights, which cancels until it leaves the range of `dtype`. By then
    neighbouring floats are so far apart that only the highest score has any weight. So such a row
    takes the power of two that brings `highest` to that size, with which the product is exact.
    """
    size = 27 if dtype == ct.float16 else 29  # as a power of two; the factor is up to 2^8 or 2^32
    # Inverting the bits of the exponent e gives 1 - e.
    power = (~ct.bitcast(highest, ct.uint32) & 0x7F800000) + ((size - 1) << 23)
    # Positive floats order as their bits do.
    return ct.bitcast(ct.minimum(power, ct.bitcast(scale, ct.uint32)), ct.float32)


def rounded_product(x: ct.Tile, y: ct.Tile) -> ct.Tile:
    """The option keeps it out of an FMA, so that equal maxima give equal shifts."""
    return ct.mul(x, y, flush_to_zero=True)


def attend_tile(
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    out: ct.Array,
    lse: tuple[ct.Array, ...],
    at: Index,
    scale: float,
    tile: AttentionTile,
    causal: bool,
) -> None:
    """Attends from the queries `at` (batch, head, tile). `scale` includes log2(e)."""
    tq, tk, key_width, value_width = tile
    head, length = (at[0], at[1] // (q.shape[1] // k.shape[1])), k.shape[2]
    # Under the mask, query i of the tile sees the first `reach + i` keys.
    reach = at[2] * tq + length - q.shape[2] + 1
    seen_by_all = min(reach, length) if causal else length
    seen_by_any = min(reach + tq - 1, length) if causal else length

    queries = load(q, (*at, 0), (tq, key_width))
    # A finite start gives a score of -inf no weight, even before any other has been seen.
    highest, weight = ct.full((tq, 1), -FLOAT32_MAX, ct.float32), ct.zeros((tq, 1), ct.float32)
    total = ct.zeros((tq, value_width), ct.float32)
    for j in range(ct.cdiv(seen_by_any, tk)):
        keys = load(k, (*head, j, 0), (tk, key_width))
        scores = ct.mma(queries, keys.transpose(), ct.zeros((tq, tk), ct.float32))
        if (j + 1) * tk > seen_by_all:
            seen = min(reach + positions(0, tq)[:, None], length) if causal else length
            scores = ct.where(positions(j, tk)[None, :] < seen, scores, -math.inf)
        higher = ct.maximum(highest, ct.max(scores, axis=1, keepdims=True))
        rate = exact_enough(scale, higher, v.dtype)
        shift = rounded_product(higher, rate)
        weights = ct.exp2(scores * rate - shift, flush_to_zero=True)
        fade = ct.exp2(rounded_product(highest, rate) - shift, flush_to_zero=True)
        values = load(v, (*head, j, 0), (tk, value_width))
        total = ct.mma(weights.astype(v.dtype), values, total * fade)
        highest, weight = higher, weight * fade + ct.sum(weights, axis=1, keepdims=True)

    store(out, (*at, 0), total * ct.where(weight == 0, 0, 1 / weight))
    if len(lse):
        rate = exact_enough(scale, highest, v.dtype)
        logarithm = (rounded_product(highest, rate) + ct.log2(weight)) / LOG2_E
        store(lse[0], at, (logarithm * (scale / rate)).reshape((-1,)))


@ct.kernel
def attention_kernel(
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    out: ct.Array,
    lse: tuple[ct.Array, ...],
    scale: float,
    tile: ct.Constant[AttentionTile],
    causal: ct.Constant[bool],
) -> None:
    # The last queries see the most keys, so they go first.
    at = ct.bid(2), ct.bid(1), ct.num_blocks(0) - 1 - ct.bid(0)
    attend_tile(q, k, v, out, lse, at, scale, tile, causal)


def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """`softmax(q @ k.T * scale) @ v`, for arrays of (batch, head, position, width).

    `k` and `v` may have fewer heads, each of which then serves some neighbouring heads of `q`.
    The causal mask is aligned at the end: the last query sees every key. `scale` defaults to
    `width ** -0.5`. With `return_lse`, the result is paired with the log-sum-exp of each query's
    scores, of (batch, head, position).
    """
    call = Call("attention")
    queries, keys, values = describe_heads(call, q, k, v)
    if causal and keys.shape[2] < queries.shape[2]:
        call.refuse(
            f"a causal mask leaves some of the {queries.shape[2]} queries with none of the "
            f"{keys.shape[2]} keys"
        )
    factor = scale_of(call, scale, queries)
    results, filled = describe_results(call, queries, values, out, return_lse)
    if queries.shape[2] == 1:
        # In decoding, the heads that share keys become the rows of one tile.
        causal = False
        queries, *filled = (_heads_as_rows(each, keys.shape[1]) for each in (queries, *filled))
    tile = choose_tile(call, queries, values)
    batch, heads, length, _ = queries.shape
    arrays = queries, keys, values, filled[0], tuple(filled[1:])
    grid = ct.cdiv(length, tile[0]), heads, batch
    call.launch(grid, attention_kernel, *arrays, factor, tile, bool(causal))
    return tuple(map(call.result, results)) if return_lse else call.result(results[0])


def describe_heads(call: Call, q: Any, k: Any, v: Any) -> tuple[Array, Array, Array]:
    queries = call.input("q", q, (*HALVES, ct.float32), 4)
    keys, values = call.input("k", k, [queries.dtype], 4), call.input("v", v, [queries.dtype], 4)
    batch, heads, _, width = queries.shape
    call.expect_shape("k", keys, (batch, *keys.shape[1:3], width))
    call.expect_shape("v", values, (*keys.shape[:3], values.shape[3]))
    if keys.shape[1] == 0 or heads % keys.shape[1]:
        call.refuse(f"the {heads} heads of q are no multiple of the {keys.shape[1]} heads of k")
    for each in width, values.shape[3]:
        if not 1 <= each <= _tilings.WIDEST_HEAD:
            call.refuse(f"a head must be from 1 to {_tilings.WIDEST_HEAD} wide, not {each}")
    return queries, keys, values


def describe_results(
    call: Call, q: Array, v: Array, out: Any, with_lse: bool
) -> tuple[list[Any], list[Array]]:
    pairs = [call.output(out, (*q.shape[:3], v.shape[3]), q.dtype)]
    if with_lse:
        pairs.append(call.output(None, q.shape[:3], ct.float32))
    return [result for result, _ in pairs], [array for _, array in pairs]


def scale_of(call: Call, scale: float | None, q: Array) -> float:
    call.expect_no_derivative("scale", scale)
    if scale is None:
        scale = q.shape[3] ** -0.5
    if not isinstance(scale, SupportsFloat) or not LEAST_SCALE <= float(scale) <= MOST_SCALE:
        call.refuse(f"scale must be a positive number in the range of float32, not {scale!r}")
    return float(scale) * LOG2_E


def choose_tile(call: Call, q: Array, v: Array) -> AttentionTile:
    widths = [max(_tilings.power_of_two(each.shape[3]), 16) for each in (q, v)]
    sm = None if call.gpu is None else _core.gpu_properties(call.gpu).sm
    rows, keys = _tilings.attention_tile(sm, q.dtype, q.shape[2], max(widths))
    return rows, keys, widths[0], widths[1]


def _heads_as_rows(array: Array, groups: int) -> Array:
    shape, strides = array.shape, array.strides
    one_position = array._view(0, shape[:2] + shape[3:], strides[:2] + strides[3:])
    return _views.split_axis(one_position, 1, groups)
