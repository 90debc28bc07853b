"""Attention from few queries to many keys, which lie in a dense cache or in pages.

The query heads that share a head of keys are packed, token by token, into the rows of tiles. Each
such tile takes one *step* for each tile of its keys. As in stream-K, the steps of all sequences are
laid end to end, and every block takes an equal share of them, however unequal the sequences are. A
block writes the result of a tile whose steps it has all. Of any other it leaves partial sums, which
a second kernel merges in a fixed order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire.ops import _tilings
from tilewire.ops._call import Call
from tilewire.ops._online_softmax import (
    FLOAT32_MAX,
    AttentionTile,
    Sums,
    average,
    log_sum_exp,
    merged,
    no_sums,
    sum_over_keys,
)
from tilewire.ops._tiles import Index, Int, Shape, load, positions, saturated, store

PARTS_IN_A_TILE = 16
MOST_MERGING_BLOCKS = 16  # for the rows of one tile

# The query heads that share a head of keys, and the positions in a page. Both are divisors in every
# address, so they are compiled in.
Packing = tuple[int, int]


@dataclass(frozen=True)
class Sequence:
    """Its queries are `q[batch, start : start + tokens]`. For several, fields are vectors."""

    batch: Int
    start: Int
    tokens: Int
    length: Int  # of its keys
    window: Int  # the most of them that one query sees
    held: Int  # those that this PE has

    def tiles_and_steps(self, group: Int, tile: AttentionTile) -> tuple[Any, Any]:
        """Its tiles of queries, and the steps of each. With no keys, a step writes the zeros."""
        seen = min(self.held, min(self.tokens, tile[0]) - 1 + self.window)
        return ct.cdiv(self.tokens * group, tile[0]), max(ct.cdiv(seen, tile[1]), 1)

    def first_row(self, number: Int, group: Int, tile: AttentionTile) -> Int:
        """Early and late tiles alternate, so that the mask takes as much from every share."""
        last = ct.cdiv(self.tokens * group, tile[0]) - 1
        return ct.where(number % 2 == 0, last - number // 2, number // 2) * tile[0]

    def place(self, rows: Int, head: Int, group: Int) -> Index:
        """Where packed rows lie in `q`. One past the last has no token, so no access reaches it."""
        token = ct.where(rows < self.tokens * group, self.start + rows // group, -1)
        return self.batch, token, head * group + rows % group


@dataclass(frozen=True)
class DenseCache:
    """Keys and values of (batch, head, position, width). `PagedCache` has the same methods."""

    k: Any
    v: Any
    tokens: int
    causal: bool

    def count(self) -> Any:
        return self.k.shape[0]

    def sequence(self, number: Int) -> Sequence:
        length = self.k.shape[2]
        return Sequence(number, 0, self.tokens, length, length, length)

    def find(self, step: Int, group: Int, tile: AttentionTile) -> tuple[Int, Int]:
        """The sequence that has this step, and its first step."""
        tiles, steps = self.sequence(0).tiles_and_steps(group, tile)
        return step // (tiles * steps), step - step % (tiles * steps)

    def share(self, least: int, _group: Int, _tile: AttentionTile) -> Int:
        return least

    def keys_seen(self, sequence: Sequence, token: Int) -> tuple[Int, Int]:
        """The first key that a token sees, and the one after the last."""
        hidden = ct.where(self.causal, max(sequence.tokens - 1 - token, 0), 0)
        return 0, sequence.length - hidden

    def locate(self, at: Index, _end: Int, count: int, _page: int) -> Index:
        """So many keys from `at`: (sequence, head, position). Those from `end` on are unused."""
        return *at[:2], at[2] // count

    def load(self, array: ct.Array, place: Index, shape: Shape) -> ct.Tile:
        """The keys or the values at a place that `locate` gave, once for both."""
        return load(array, (*place, 0), shape)

    def check(self, _page: int) -> None:
        pass


def write_result(
    out: ct.Array, lse: tuple[ct.Array, ...], place: Index, sums: Sums, scale: float
) -> None:
    columns = positions(0, sums[2].shape[1])[None, :]
    ct.scatter(out, (*place, columns), saturated(average(sums), out.dtype))
    if len(lse):
        ct.scatter(lse[0], place, log_sum_exp(sums, scale, out.dtype))


def await_table(constant_table: bool) -> None:
    """Opens a kernel. After it, this kernel and the next may read the table and the lengths.

    If those are constant, the wait comes only in `sum_steps`. Finding a block's steps takes as long
    as a few steps do, and is then hidden behind the previous kernel.
    """
    if not constant_table:
        ct.grid_dependency_control_wait()
    ct.grid_dependency_control_launch_dependents()


def sum_steps(
    q: ct.Array,
    cache: Any,
    at: Index,
    packing: Packing,
    steps: Index,
    scale: float,
    tile: AttentionTile,
    constant_table: bool,
) -> Sums:
    """For the tile `at` (sequence, head, first row), from the first of `steps` up to the second."""
    (number, head, row), (tq, tk, key_width, value_width), (group, page) = at, tile, packing
    sequence, rows = cache.sequence(number), row + positions(0, tq)[:, None]
    first, end_for_all = cache.keys_seen(sequence, row // group)
    last_token = min((row + tq - 1) // group, sequence.tokens - 1)
    first_for_all, end = cache.keys_seen(sequence, last_token)

    def masked(scores: ct.Tile, j: Int) -> ct.Tile:
        if first + j * tk < first_for_all or first + (j + 1) * tk > end_for_all:
            low, high = cache.keys_seen(sequence, rows // group)
            keys = first + positions(j, tk)[None, :]
            scores = ct.where((low <= keys) & (keys < high), scores, -math.inf)
        return scores

    if constant_table:
        ct.grid_dependency_control_wait()
    return sum_over_keys(
        ct.gather(q, (*sequence.place(rows, head, group), positions(0, key_width)[None, :])),
        range(steps[0], min(steps[1], ct.cdiv(end - first, tk))),
        lambda place: cache.load(cache.k, place, (tk, key_width)),
        masked,
        lambda place: cache.load(cache.v, place, (tk, value_width)),
        scale,
        tile,
        locate=lambda j: cache.locate((number, head, first + j * tk), end, tk, page),
    )


@ct.kernel(occupancy=_tilings.DECODING_BLOCKS_OF_AN_SM)
def decode_kernel(
    q: ct.Array,
    cache: Any,
    out: ct.Array,
    lse: tuple[ct.Array, ...],
    partials: tuple[ct.Array, ...],
    least_share: int,
    scale: float,
    tile: ct.Constant[AttentionTile],
    packing: ct.Constant[Packing],
    constant_table: ct.Constant[bool],
) -> None:
    """`q` is (batch, token, head, width). With no `partials`, each share is whole tiles."""
    await_table(constant_table)
    head, block, group = ct.bid(0), ct.bid(1), packing[0]
    share = cache.share(least_share, group, tile)
    begin, end = block * share, (block + 1) * share
    number, start = cache.find(begin, group, tile)
    while number < cache.count() and start < end:
        sequence = cache.sequence(number)
        tiles, steps = sequence.tiles_and_steps(group, tile)
        for i in range(max(begin - start, 0) // steps, min(ct.cdiv(end - start, steps), tiles)):
            origin, row = start + i * steps, sequence.first_row(i, group, tile)
            mine = max(begin - origin, 0), min(end - origin, steps)
            at = number, head, row
            sums = sum_steps(q, cache, at, packing, mine, scale, tile, constant_table)
            if len(partials) == 0 or mine[1] - mine[0] == steps:
                # Not as `sum_steps` computes them, which would keep them in registers all along.
                rows = positions(row // tile[0], tile[0])[:, None]
                write_result(out, lse, sequence.place(rows, head, group), sums, scale)
            else:
                # A tile's parts are neighbours, and no other tile's lie among them.
                for j in ct.static_iter(range(len(partials))):
                    store(partials[j], (block + origin // share, head, 0, 0), sums[j])
        number, start = number + 1, start + tiles * steps


@ct.kernel
def merge_kernel(
    cache: Any,
    out: ct.Array,
    lse: tuple[ct.Array, ...],
    partials: tuple[ct.Array, ...],
    least_share: int,
    scale: float,
    tile: ct.Constant[AttentionTile],
    packing: ct.Constant[Packing],
) -> None:
    """Finishes the tile that each block of `decode_kernel` began and did not end, if any.

    It also checks the cache, since an assertion in the other kernel would serialise its WGMMAs.
    """
    ct.grid_dependency_control_launch_dependents()
    cache.check(packing[1])
    head, block, group = ct.bid(0), ct.bid(1), packing[0]
    share = cache.share(least_share, group, tile)
    end = (block + 1) * share
    number, start = cache.find(end, group, tile)
    sequence = cache.sequence(number)
    _, steps = sequence.tiles_and_steps(group, tile)
    i, done = ct.divmod(end - start, steps)
    is_idle = number >= cache.count() or done == 0 or done > share
    # One block's wait keeps this kernel from ending too soon. The others make room for the next.
    if is_idle and (block > 0 or head > 0):
        return
    ct.grid_dependency_control_wait()
    if is_idle:
        return
    first_row, count = sequence.first_row(i, group, tile), 1 + ct.cdiv(steps - done, share)
    for row in range(
        ct.bid(2), min(sequence.tokens * group - first_row, tile[0]), ct.num_blocks(2)
    ):
        sums = no_sums(1, tile[3])
        for j in range(ct.cdiv(count, PARTS_IN_A_TILE)):
            part = positions(j, PARTS_IN_A_TILE)[:, None]
            at = ct.where(part < count, 2 * block + part, -1), head, row
            parts = (
                ct.gather(partials[0], (*at, 0), padding_value=-FLOAT32_MAX),
                ct.gather(partials[1], (*at, 0)),
                ct.gather(partials[2], (*at, positions(0, tile[3])[None, :])),
            )
            sums = merged(sums, parts, scale, out.dtype)
        place = sequence.place(ct.full((1, 1), first_row + row, ct.int32), head, group)
        write_result(out, lse, place, sums, scale)


def decode(
    call: Call,
    cache: Any,
    page: int,
    scale: float,
    tile: AttentionTile,
    grid: tuple[int, int],
    least_share: int,
    merged_rows: int,
    q: Array,
    out: Array,
    *lse: Array,
    constant_table: bool = False,
) -> None:
    """`grid` is (heads of keys, shares). `merged_rows` is the most that a split tile can have."""
    widths = (1, 1, out.shape[3]) if merged_rows else ()
    shape = 2 * grid[1], grid[0], merged_rows
    partials = tuple(call.temporary((*shape, width), ct.float32) for width in widths)
    args = cache, out, lse, partials, least_share, scale, tile, (q.shape[2] // grid[0], page)
    call.launch(grid, decode_kernel, q, *args, constant_table, waits_itself=True)
    merging = *grid, min(merged_rows, MOST_MERGING_BLOCKS)
    call.launch(merging, merge_kernel, *args, waits_itself=True)


def decode_dense(
    call: Call, cache: DenseCache, scale: float, tile: AttentionTile, q: Array, *results: Array
) -> None:
    batch, heads, length, _ = cache.k.shape
    rows = cache.tokens * q.shape[2] // heads
    tiles, steps = batch * -(-rows // tile[0]), -(-length // tile[1])
    blocks = blocks_for(call, heads, tile)
    share, unsplit = -(-tiles * steps // blocks), -(-tiles // blocks) * steps
    if length < _tilings.FEWEST_SPLIT_KEYS or share >= _tilings.LEAST_USE_OF_WAVES * unsplit:
        share = unsplit
    expect_countable(call, share * (blocks + 1))
    grid = heads, -(-tiles * steps // share)
    merged_rows = share % steps and min(rows, tile[0])
    decode(call, cache, 1, scale, tile, grid, share, merged_rows, q, *results)


def blocks_for(call: Call, heads: int, tile: AttentionTile) -> int:
    """For each head of keys. A short tile's steps wait on each other, so an SM takes several."""
    is_short = call.on_gpu and tile[0] < _tilings.WGMMA_ROWS
    return _tilings.decoding_blocks(heads, call.workers) * (
        _tilings.DECODING_BLOCKS_OF_AN_SM if is_short else 1
    )


def expect_countable(call: Call, steps: int) -> None:
    if steps >= 1 << 31:
        call.refuse("these are too many queries and keys for one call; make one for each part")
