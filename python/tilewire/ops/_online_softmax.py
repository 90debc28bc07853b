"""The loop over keys that every attention kernel runs, and the arithmetic of its running sums."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilewire as ct
from tilewire.ops._tiles import LOG2_E, Index, Int

# A tile's queries and keys, and the widths of a key and of a value.
AttentionTile = tuple[int, int, int, int]
# For each query: its highest score, the sum of its weights, and the sum of its weighted values.
Sums = tuple[ct.Tile, ct.Tile, ct.Tile]

FLOAT32_MAX = 3.4028234663852886e38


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


def no_sums(queries: int, width: int) -> Sums:
    # A finite start gives a score of -inf no weight, even before any other has been seen.
    highest = ct.full((queries, 1), -FLOAT32_MAX, ct.float32)
    return highest, ct.zeros((queries, 1), ct.float32), ct.zeros((queries, width), ct.float32)


def sum_over_keys(
    queries: ct.Tile,
    steps: range,
    keys_at: Callable[[Any], ct.Tile],
    masked: Callable[[ct.Tile, Int], ct.Tile],
    values_at: Callable[[Any], ct.Tile],
    scale: float,
    tile: AttentionTile,
    earlier: Sums | None = None,
    locate: Callable[[Int], Index] | None = None,
) -> Sums:
    """`steps` numbers the tiles of keys. `scale` includes log2(e).

    `keys_at` and `values_at` take a tile's number, or what `locate` makes of it.
    """
    highest, weight, total = no_sums(tile[0], tile[3]) if earlier is None else earlier
    for j in steps:
        at = j if locate is None else locate(j)
        keys = keys_at(at)
        scores = ct.mma(queries, keys.transpose(), ct.zeros(tile[:2], ct.float32))
        scores = masked(scores, j)
        higher = ct.maximum(highest, ct.max(scores, axis=1, keepdims=True))
        rate = exact_enough(scale, higher, queries.dtype)
        shift = rounded_product(higher, rate)
        weights = ct.exp2(scores * rate - shift, flush_to_zero=True)
        fade = ct.exp2(rounded_product(highest, rate) - shift, flush_to_zero=True)
        values = values_at(at)
        total = ct.mma(weights.astype(queries.dtype), values, total * fade)
        highest, weight = higher, weight * fade + ct.sum(weights, axis=1, keepdims=True)
    return highest, weight, total


def merged(sums: Sums, parts: Sums, scale: float, dtype: ct.DType) -> Sums:
    """One query's `sums`, joined with those of other keys: each row of `parts`."""
    higher = ct.maximum(sums[0], ct.max(parts[0], axis=0, keepdims=True))
    rate = exact_enough(scale, higher, dtype)
    shift = rounded_product(higher, rate)
    fade = ct.exp2(rounded_product(sums[0], rate) - shift, flush_to_zero=True)
    fades = ct.exp2(rounded_product(parts[0], rate) - shift, flush_to_zero=True)
    weight = sums[1] * fade + ct.sum(parts[1] * fades, axis=0, keepdims=True)
    return higher, weight, sums[2] * fade + ct.sum(parts[2] * fades, axis=0, keepdims=True)


def average(sums: Sums) -> ct.Tile:
    _, weight, total = sums
    return total * ct.where(weight == 0, 0, 1 / weight)


def log_sum_exp(sums: Sums, scale: float, dtype: ct.DType) -> ct.Tile:
    highest, weight, _ = sums
    rate = exact_enough(scale, highest, dtype)
    logarithm = (rounded_product(highest, rate) + ct.log2(weight)) / LOG2_E
    return logarithm * (scale / rate)
