"""`attention`."""

from __future__ import annotations

import math
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire.ops import _decoding, _tilings, _views
from tilewire.ops._call import HALVES, Call
from tilewire.ops._online_softmax import AttentionTile, Sums, average, log_sum_exp, sum_over_keys
from tilewire.ops._tiles import LOG2_E, Index, Int, load, positions, store

# So that the scale, times log2(e), is a normal float32.
LEAST_SCALE, MOST_SCALE = 1e-37, 1e38
HEAD_DTYPES = *HALVES, ct.float32


def store_results(
    out: ct.Array, lse: tuple[ct.Array, ...], at: Index, sums: Sums, scale: float
) -> None:
    """For the queries `at` (batch, head, tile)."""
    store(out, (*at, 0), average(sums))
    if len(lse):
        store(lse[0], at, log_sum_exp(sums, scale, out.dtype).reshape((-1,)))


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
    """`scale` includes log2(e)."""
    # The last queries see the most keys, so they go first.
    at = ct.bid(2), ct.bid(1), ct.num_blocks(0) - 1 - ct.bid(0)
    tq, tk, key_width, value_width = tile
    head, length = (at[0], at[1] // (q.shape[1] // k.shape[1])), k.shape[2]
    # Under the mask, query i of the tile sees the first `reach + i` keys.
    reach = at[2] * tq + length - q.shape[2] + 1
    seen_by_all = min(reach, length) if causal else length
    seen_by_any = min(reach + tq - 1, length) if causal else length

    def masked(scores: ct.Tile, j: Int) -> ct.Tile:
        if (j + 1) * tk > seen_by_all:
            seen = min(reach + positions(0, tq)[:, None], length) if causal else length
            scores = ct.where(positions(j, tk)[None, :] < seen, scores, -math.inf)
        return scores

    sums = sum_over_keys(
        load(q, (*at, 0), (tq, key_width)),
        range(ct.cdiv(seen_by_any, tk)),
        lambda j: load(k, (*head, j, 0), (tk, key_width)),
        masked,
        lambda j: load(v, (*head, j, 0), (tk, value_width)),
        scale,
        tile,
    )
    store_results(out, lse, at, sums, scale)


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
    causal = is_causal(call, causal)
    expect_a_key_for_each_query(call, queries, keys, causal)
    factor = scale_of(call, scale, queries)
    results, filled = describe_results(call, queries, values, out, return_lse)
    tile = choose_tile(call, queries, values)
    batch, heads, length, _ = queries.shape
    grid = ct.cdiv(length, tile[0]), heads, batch
    if _is_decoding(call, queries, keys, math.prod(grid)):
        tile = choose_decoding_tile(call, queries, values, length * heads // keys.shape[1])
        cache = _decoding.DenseCache(keys, values, length, causal)
        by_token = (
            _views.permuted(each, (0, 2, 1, 3)[: len(each.shape)]) for each in (queries, *filled)
        )
        _decoding.decode_dense(call, cache, factor, tile, *by_token)
    else:
        arrays = queries, keys, values, filled[0], tuple(filled[1:])
        call.launch(grid, attention_kernel, *arrays, factor, tile, causal)
    return tuple(map(call.result, results)) if return_lse else call.result(results[0])


def _is_decoding(call: Call, q: Array, k: Array, blocks: int) -> bool:
    """Whether a block for each tile of a head's queries would leave rows, or workers, idle."""
    queries, keys = q.shape[2], k.shape[2]
    if blocks == 0 or keys < _tilings.FEWEST_KEYS_OF_A_DECODED_QUERY * queries:
        return False
    if q.shape[1] > k.shape[1] and queries <= _tilings.MOST_PACKED_QUERIES:
        return True
    if keys < _tilings.FEWEST_SPLIT_KEYS:
        return False
    if queries > _tilings.MOST_PACKED_QUERIES:  # The plain kernel's tiles are then the faster.
        return 2 * blocks <= call.workers
    return not _tilings.fills_its_waves(blocks, call.workers)


def describe_heads(call: Call, q: Any, k: Any, v: Any) -> tuple[Array, Array, Array]:
    queries = call.input("q", q, HEAD_DTYPES, 4)
    keys, values = call.input("k", k, [queries.dtype], 4), call.input("v", v, [queries.dtype], 4)
    batch, heads, _, width = queries.shape
    call.expect_shape("k", keys, (batch, *keys.shape[1:3], width))
    call.expect_shape("v", values, (*keys.shape[:3], values.shape[3]))
    expect_heads(call, heads, keys.shape[1], width, values.shape[3])
    return queries, keys, values


def expect_heads(call: Call, heads: int, key_heads: int, *widths: int) -> None:
    if key_heads == 0 or heads % key_heads:
        call.refuse(f"the {heads} heads of q are no multiple of the {key_heads} heads of k")
    for each in widths:
        if not 1 <= each <= _tilings.WIDEST_HEAD:
            call.refuse(f"a head must be from 1 to {_tilings.WIDEST_HEAD} wide, not {each}")


def is_causal(call: Call, causal: object) -> bool:
    """A scale, a mask or an order in this argument's place must not pass for True."""
    is_bit = isinstance(causal, int) and causal in (0, 1)
    return bool(causal) if is_bit else call.flag("causal", causal)


def expect_a_key_for_each_query(call: Call, q: Array, k: Array, causal: bool) -> None:
    if causal and k.shape[2] < q.shape[2]:
        call.refuse(
            f"a causal mask leaves some of the {q.shape[2]} queries with none of the "
            f"{k.shape[2]} keys"
        )


def describe_results(
    call: Call, q: Array, v: Array, out: Any, with_lse: bool
) -> tuple[list[Any], list[Array]]:
    pairs = [call.output(out, (*q.shape[:-1], v.shape[-1]), q.dtype)]
    if with_lse:
        pairs.append(call.output(None, q.shape[:-1], ct.float32))
    return [result for result, _ in pairs], [array for _, array in pairs]


def scale_of(call: Call, scale: float | None, q: Array) -> float:
    number: float = q.shape[-1] ** -0.5 if scale is None else call.one_float("scale", scale)
    if not LEAST_SCALE <= number <= MOST_SCALE:
        call.refuse(f"scale must be a positive number in the range of float32, not {scale!r}")
    return number * LOG2_E


def choose_tile(call: Call, q: Array, v: Array) -> AttentionTile:
    widths = tile_widths(q, v)
    return *_tilings.attention_tile(call.sm, q.dtype, q.shape[2], max(widths)), *widths


def choose_decoding_tile(call: Call, q: Array, v: Array, packed_rows: int) -> AttentionTile:
    widths = tile_widths(q, v)
    return *_tilings.decoding_tile(call.sm, q.dtype, packed_rows, max(widths)), *widths


def tile_widths(q: Array, v: Array) -> tuple[int, int]:
    of_keys, of_values = (max(_tilings.power_of_two(each.shape[-1]), 16) for each in (q, v))
    return of_keys, of_values
