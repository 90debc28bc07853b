"""`paged_attention`: the kernels of `_decoding`, on a cache whose sequences lie in pages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire.ops import _attention, _decoding, _tilings, _views
from tilewire.ops._call import Call
from tilewire.ops._decoding import Sequence
from tilewire.ops._online_softmax import AttentionTile
from tilewire.ops._tiles import Index, Int, Shape, positions, within

INDEX_DTYPES = ct.int32, ct.int64
SEQUENCES_IN_A_TILE = 128
ENTRIES_IN_A_TILE = 256
FEWEST_STEPS_IN_A_SHARE = 2  # since merging takes about as long as a step
MOST_UNSPLIT_STEPS = 4  # Up to these, a second kernel takes longer than it saves.
MOST_UNSPLIT_BLOCKS = 1024  # More would wait for each other's unequal lengths.
# With offsets, one sequence may have all the tokens. On the CPU a step's time goes into gathering
# its keys, so spare rows cost far less than a pass over the keys for each token would.
FEWEST_CPU_ROWS = 32
# So that a sum of two positions fits int32.
MOST_KEYS = 1 << 30


@dataclass(frozen=True)
class PagedCache:
    """The methods are those of `DenseCache`. Until `check` has run, any number may be bad.

    The tokens past the last offset count as one more sequence, which has no keys.
    """

    k: Any
    v: Any
    table: Any
    lengths: Any
    offsets: tuple[Any, ...]  # one array, or none
    tokens: int
    capacity: int
    window: int
    stripe: tuple[int, ...]  # (member, members) if a sequence's pages go round a team; else empty

    def held_of(self, keys: Int) -> Int:
        """How many of a sequence's first `keys` this PE has."""
        if len(self.stripe) == 0:
            return keys
        (member, members), page = self.stripe, ct.astype(self.k.shape[1], ct.int32)
        rounds, rest = ct.divmod(keys, members * page)
        return rounds * page + within(rest - member * page, page)

    def count(self) -> Any:
        return self.lengths.shape[0] + len(self.offsets)

    def span(self, number: Int) -> tuple[Any, Any]:
        if len(self.offsets) == 0:
            return number, number + 1
        start = ct.gather(self.offsets[0], number - 1, padding_value=self.tokens)
        end = ct.gather(self.offsets[0], number, padding_value=self.tokens)
        return ct.where(number == 0, 0, start), end

    def sequence(self, number: Int) -> Sequence:
        start, end = self.span(number)
        end = within(end, self.tokens)
        start, length = within(start, end), within(ct.gather(self.lengths, number), self.capacity)
        return Sequence(0, start, end - start, length, self.window, self.held_of(length))

    def steps_of(self, index: Int, group: Int, tile: AttentionTile) -> Any:
        """Of each sequence in a tile of them."""
        sequences = self.sequence(positions(index, SEQUENCES_IN_A_TILE))
        tiles, steps = sequences.tiles_and_steps(group, tile)
        return tiles * steps

    def find(self, step: Int, group: Int, tile: AttentionTile) -> tuple[Int, Int]:
        number: Int = 0
        start: Int = 0
        total: Int = 0
        for index in range(ct.cdiv(self.count(), SEQUENCES_IN_A_TILE)):
            steps = self.steps_of(index, group, tile)
            is_past = total + ct.cumsum(steps, 0) <= step
            number, start = (
                number + ct.sum(is_past.astype(ct.int32)),
                start + ct.sum(steps * is_past),
            )
            total = total + ct.sum(steps)
        return number, start

    def share(self, least: int, group: Int, tile: AttentionTile) -> Int:
        steps = ct.zeros((SEQUENCES_IN_A_TILE,), ct.int32)
        for index in range(ct.cdiv(self.count(), SEQUENCES_IN_A_TILE)):
            steps = steps + self.steps_of(index, group, tile)
        return ct.maximum(ct.cdiv(ct.sum(steps), ct.num_blocks(1)), least)

    def keys_seen(self, sequence: Sequence, token: Int) -> tuple[Int, Int]:
        end = max(sequence.length - max(sequence.tokens - 1 - token, 0), 0)
        return self.held_of(max(end - self.window, 0)), self.held_of(end)

    def locate(self, at: Index, end: Int, count: int, page: int) -> Index:
        position = at[2] + positions(0, count)[:, None]
        entry, place = ct.divmod(position, page)
        number = ct.gather(self.table, (at[0], entry), mask=position < end, padding_value=-1)
        return number, place, at[1]

    def load(self, array: ct.Array, place: Index, shape: Shape) -> ct.Tile:
        # A gather, and not TMA, since what follows the last key in its page may be NaN.
        return ct.gather(array, (*place, positions(0, shape[1])[None, :]))

    def check(self, page: int) -> None:
        """Each block of the grid takes some sequences."""
        block = (ct.bid(2) * ct.num_blocks(1) + ct.bid(1)) * ct.num_blocks(0) + ct.bid(0)
        blocks = ct.num_blocks(0) * ct.num_blocks(1) * ct.num_blocks(2)
        for number in range(block, self.lengths.shape[0], blocks):
            self.check_sequence(number, page)

    def check_sequence(self, number: Int, page: int) -> None:
        (start, end), length = self.span(number), ct.gather(self.lengths, number)
        ct.assert_(
            start <= end and end <= self.tokens,
            "paged_attention: q_offsets must not be negative, fall, or pass the tokens of q",
        )
        ct.assert_(
            length >= 0 and length <= self.capacity,
            "paged_attention: a length is negative, or more than its row of page_table holds",
        )
        sequence = self.sequence(number)
        if sequence.tokens > 0:
            self.check_pages(number, self.keys_seen(sequence, 0)[0], sequence.held, page)

    def check_pages(self, number: Int, first_key: Int, length: Int, page: int) -> None:
        end = ct.cdiv(length, page)
        for first in range(first_key // page, end, ENTRIES_IN_A_TILE):
            entries = first + positions(0, ENTRIES_IN_A_TILE)
            pages = ct.gather(self.table, (number, entries), mask=entries < end)
            is_bad = (entries < end) & ((pages < 0) | (pages >= self.k.shape[0]))
            ct.assert_(  # Of a tile, it would print a line for each bad entry.
                ct.sum(is_bad.astype(ct.int32)) == 0,
                "paged_attention: page_table names a page that k_pages does not have",
            )


@ct.kernel(occupancy=_tilings.DECODING_BLOCKS_OF_AN_SM)
def unsplit_kernel(
    q: ct.Array,
    cache: PagedCache,
    out: ct.Array,
    lse: tuple[ct.Array, ...],
    scale: float,
    tile: ct.Constant[AttentionTile],
    packing: ct.Constant[_decoding.Packing],
    constant_table: ct.Constant[bool],
) -> None:
    """A block has a sequence's one token, and a head of keys. One more checks that sequence."""
    ct.grid_dependency_control_launch_dependents()
    if not constant_table:
        ct.grid_dependency_control_wait()
    (number, head), (group, page) = ct.divmod(ct.bid(0), q.shape[2] // packing[0] + 1), packing
    number, head = ct.astype(number, ct.int32), ct.astype(head, ct.int32)
    if head == cache.k.shape[2]:
        cache.check_sequence(number, page)
        return
    at, steps = (number, head, 0), (0, MOST_UNSPLIT_STEPS)
    sums = _decoding.sum_steps(q, cache, at, packing, steps, scale, tile, constant_table)
    place = cache.sequence(number).place(positions(0, tile[0])[:, None], head, group)
    _decoding.write_result(out, lse, place, sums, scale)


def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    page_table: Any,
    lengths: Any,
    *,
    q_offsets: Any = None,
    scale: float | None = None,
    window: int | None = None,
    return_lse: bool = False,
    constant_table: bool = False,
    out: Any = None,
) -> Any:
    """Causal attention from `q`, of (tokens, heads, width), to sequences that lie in pages.

    The pages are (page, position, head, width). Sequence s has `lengths[s]` keys, which fill the
    pages `page_table[s]` in order. Its queries are its last tokens, and end at `q_offsets[s]` in
    `q`; by default each sequence has one. A query sees the `window` keys up to its own, or all of
    them. One with no key gets zeros, as do the tokens past the last offset.

    The table, the lengths and the offsets stay on the device. Only the keys that some query sees
    are read, with their entries of the table. `scale` and `return_lse` are as in `attention`.

    `constant_table` promises that no kernel that may still run writes the table, the lengths or the
    offsets. They are then read while the previous kernel runs.
    """
    call = Call("paged_attention")
    queries, cache = describe(call, q, k_pages, v_pages, page_table, lengths, q_offsets, window)
    factor = _attention.scale_of(call, scale, queries)
    is_constant = call.is_constant("constant_table", constant_table)
    results, filled = _attention.describe_results(call, queries, cache.v, out, return_lse)
    attend(call, queries, cache, factor, *filled, constant_table=is_constant)
    return tuple(map(call.result, results)) if return_lse else call.result(results[0])


def describe(
    call: Call,
    q: Any,
    k_pages: Any,
    v_pages: Any,
    page_table: Any,
    lengths: Any,
    q_offsets: Any,
    window: int | None,
    stripe: tuple[int, ...] = (),
) -> tuple[Array, PagedCache]:
    queries = call.input("q", q, _attention.HEAD_DTYPES, 3)
    keys = call.input("k_pages", k_pages, [queries.dtype], 4)
    values = call.input("v_pages", v_pages, [queries.dtype], 4)
    (tokens, heads, width), (_, page_size, key_heads, _) = queries.shape, keys.shape
    call.expect_shape("k_pages", keys, (*keys.shape[:3], width))
    call.expect_shape("v_pages", values, (*keys.shape[:3], values.shape[3]))
    _attention.expect_heads(call, heads, key_heads, width, values.shape[3])
    if page_size == 0:
        call.refuse(f"a page must hold a position, but the shape of k_pages is {keys.shape}")

    table = call.input("page_table", page_table, INDEX_DTYPES, 2)
    (sequences, entries), (member, members) = table.shape, stripe or (0, 1)
    if (capacity := entries * members * page_size) > MOST_KEYS:
        call.refuse(f"a row of page_table holds {capacity} positions, and the limit is 2**30")
    # The earlier members may have one more entry, whose pages come before this one's next.
    capacity = min(capacity + member * page_size, MOST_KEYS)
    given = {"lengths": lengths} | ({} if q_offsets is None else {"q_offsets": q_offsets})
    vectors = [call.input(name, value, INDEX_DTYPES) for name, value in given.items()]
    for name, vector in zip(given, vectors, strict=True):
        call.expect_shape(name, vector, (sequences,))
    if q_offsets is None and tokens != sequences:
        call.refuse(f"q has {tokens} tokens for {sequences} sequences; pass q_offsets")
    reach = capacity if window is None else min(call.count("window", window, 1), capacity)
    arrays = keys, values, table, vectors[0], tuple(vectors[1:])
    return queries, PagedCache(*arrays, tokens, capacity, reach, stripe)


def attend(
    call: Call,
    q: Array,
    cache: PagedCache,
    scale: float,
    *results: Array,
    constant_table: bool = False,
) -> None:
    (tokens, heads, _), (_, page, key_heads, _) = q.shape, cache.k.shape
    if not tokens or not heads:
        return
    group, (sequences, entries) = heads // key_heads, cache.table.shape
    typical_rows = tokens * group // max(sequences, 1)
    if cache.offsets and not call.on_gpu:
        typical_rows = max(typical_rows, min(tokens * group, FEWEST_CPU_ROWS))
    tile = _attention.choose_decoding_tile(call, q, cache.v, typical_rows)
    q, *arrays = (_views.with_axis(each, 0) for each in (q, *results))
    is_short = min(entries * page, cache.window) <= MOST_UNSPLIT_STEPS * tile[1]
    blocks = sequences * (key_heads + 1)
    if is_short and not cache.offsets and group <= tile[0] and blocks <= MOST_UNSPLIT_BLOCKS:
        args = q, cache, arrays[0], tuple(arrays[1:]), scale, tile, (group, page)
        call.launch((blocks,), unsplit_kernel, *args, constant_table, waits_itself=True)
        return
    most_tiles = sequences + 1 + tokens * group // tile[0]
    most_steps = most_tiles * (1 + min(entries * page, cache.window + tile[0]) // tile[1])
    least = FEWEST_STEPS_IN_A_SHARE
    blocks = min(_decoding.blocks_for(call, key_heads, tile), -(-most_steps // least))
    _decoding.expect_countable(call, most_steps + least * blocks)
    rows = min(tokens * group if cache.offsets else group, tile[0])
    shares = (key_heads, blocks), least, rows
    _decoding.decode(
        call, cache, page, scale, tile, *shares, q, *arrays, constant_table=constant_table
    )
