"""The kernels of a whole expert layer, in which the tokens travel beside the two products.

The first product's transfers send each token once to each PE that has any of its experts, those of
the first experts first, and its tiles gather their rows from where those land. The second goes
through the result a panel of columns at a time. Blocks between the panels sum each token's rows,
and send the sums home.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilewire as ct
from tilewire.ops import _gates
from tilewire.ops._block_scales import BlockScales
from tilewire.ops._gates import Gating
from tilewire.ops._grouped_matmul import multiply_tile
from tilewire.ops._moe_kernels import Route, stage
from tilewire.ops._products import GemmConfig, product
from tilewire.ops._tiles import Int, Shape, largest, load, positions, ring_peer, store, sum_dtype
from tilewire.ops._tilings import SCALE_BLOCK, TALLEST_GROUP
from tilewire.scheduler import swizzle

# The tokens travel in stages. Each has those whose first expert lies in twice as many as the last.
STAGES = 4
PLANNED_ELEMENTS = 2048  # of a tile of the plan
QUANTISED_ROWS = 32
WARP_BYTES = 512  # a vector for each lane
TERMS = 4  # of a sum, whose loads are in flight together

Chunks = tuple[ct.Tile, ...]


@dataclass(frozen=True)
class Plan:
    """What `plan_kernel` makes of a route. A PE's tokens fall into groups, a transfer each."""

    starts: Any  # (block of that kernel, expert): its first row
    tiles: Any  # (row of tiles, 4): its expert, that one's first row, end row and first tile
    totals: Any  # the rows of tiles, and the rows
    tokens: Any  # for each row: its token, among those of all PEs
    sent: Any  # (PE, group, stage, place), flat: the tokens that go there then
    counts: Any  # (PE, group, stage): how many those are
    holds: Any  # (PE, token of ours): whether that PE has any of its experts
    rows: Any  # (PE, token, choice): the token's rows here, and then -1
    weights: Any  # in that order


def stage_of(expert: Int, experts: Int) -> ct.Tile:
    number: ct.Tile = ct.int32(0)
    for halvings in ct.static_iter(range(1, STAGES)):
        number = number + ct.where(expert >= max(experts >> (halvings + 1), 1), 1, 0)
    return number


def plan_tiles(plan: Plan, starts: ct.Tile, ends: ct.Tile, tm: int, block: Int) -> None:
    heights = ct.cdiv(ends - starts, tm)
    firsts, total = ct.cumsum(heights) - heights, ct.sum(heights)
    if block == 0:
        store(plan.totals, (0,), ct.where(positions(0, 2) == 0, total, ct.max(ends)))
    count = max(PLANNED_ELEMENTS // starts.shape[0], 1)
    for i in range(block, ct.cdiv(total, count), ct.num_blocks(0) * ct.num_blocks(1)):
        numbers = positions(i, count)[:, None]
        is_its = (firsts <= numbers) & (numbers < firsts + heights)
        fields = positions(0, starts.shape[0]), starts, ends, firsts
        for field in ct.static_iter(range(4)):
            store(plan.tiles, (i, field), ct.sum(ct.where(is_its, fields[field], 0), 1)[:, None])


@ct.kernel
def plan_kernel(route: Route, plan: Plan, me: int, tm: int, tile: ct.Constant[Shape]) -> None:
    """Block (group, PE) plans that group of our tokens for the PE, and that of the PE's for us.

    `tile` is the choices of a token and a PE's experts, each rounded up.
    """
    group, pe, groups, experts = ct.bid(0), ct.bid(1), ct.num_blocks(0), route.starts.shape[0]
    block, capacity, most = pe * groups + group, plan.tokens.shape[0], route.experts.shape[1]
    counts = load(route.starts, (0,), tile[1:])
    ct.assert_(ct.sum(counts) <= capacity, "more rows are routed to this PE than max_rows")
    ends = min(ct.cumsum(counts), capacity)
    starts = min(ct.cumsum(counts) - counts, capacity)
    store(plan.starts, (block, 0), starts)
    plan_tiles(plan, starts, ends, tm, block)

    size, chunk = ct.cdiv(most, groups), PLANNED_ELEMENTS // max(tile[0], STAGES)
    choices, stages = positions(0, tile[0])[None, :], positions(0, STAGES)[None, :]
    sent = ct.zeros((1, STAGES), ct.int32)
    for i in range(ct.cdiv(size, chunk)):
        places = positions(i, chunk)[:, None]
        tokens = ct.where(places < size, group * size + places, -1)

        theirs = ct.gather(route.experts, (me, tokens, choices), padding_value=-1) - pe * experts
        first = ct.min(ct.where(theirs < 0, experts, theirs), 1, keepdims=True)
        goes = ct.where((first < experts) & (stage_of(first, experts) == stages), 1, 0)
        place = (block * STAGES + stages) * size + sent + ct.cumsum(goes, 0) - 1
        ct.scatter(plan.sent, place, tokens, mask=goes == 1)
        ct.scatter(plan.holds, (pe, tokens), ct.where(first < experts, 1, 0))
        sent = sent + ct.sum(goes, 0, keepdims=True)

        at = pe, tokens, choices
        ours = ct.gather(route.experts, at, padding_value=-1) - me * experts
        start = ct.gather(plan.starts, (block, ours), padding_value=-1)
        rows = start + ct.gather(route.places, at)
        rows = ct.where((start < 0) | (rows >= capacity), -1, rows)
        ct.scatter(plan.tokens, rows, pe * most + tokens)
        before = ct.cumsum(ct.where(rows < 0, 0, 1), 1)
        packed = pe, tokens, ct.where(rows < 0, tile[0] - 1 - choices + before, before - 1)
        ct.scatter(plan.rows, packed, rows)
        ct.scatter(plan.weights, packed, ct.where(rows < 0, 0, ct.gather(route.weights, at)))
    store(plan.counts, (pe, group, 0), sent)


@ct.kernel
def quantise_tokens_kernel(
    x: ct.Array, out: ct.Array, scales: ct.Array, width: ct.Constant[int]
) -> None:
    """With one scale for each token, in every column of `scales`."""
    token = ct.bid(0)
    store(scales, (token, 0), ct.full((4,), stage(x, out, token, width), ct.float32))


@ct.kernel
def quantise_blocks_kernel(
    x: ct.Array, out: ct.Array, scales: ct.Array, totals: tuple[ct.Array, ...]
) -> None:
    """With a scale for each block of 1 x 128. A plan's `totals` say how many rows are in use."""
    rows = ct.load(totals[0], (1,), ()) if len(totals) else x.shape[0]
    for row in range(ct.bid(1), ct.cdiv(rows, QUANTISED_ROWS), ct.num_blocks(1)):
        at = row, ct.bid(0)
        values = load(x.slice(0, 0, rows), at, (QUANTISED_ROWS, SCALE_BLOCK)).astype(ct.float32)
        factor = largest(out.dtype) / ct.maximum(ct.max(abs(values), 1, keepdims=True), 2.0**-100)
        if ct.bid(0) * SCALE_BLOCK < x.shape[1]:  # The scales have padding.
            store(out, at, values * factor)
        store(scales, at, 1 / factor)


def for_tiles(
    plan: Plan, block: Int, blocks: Int, columns: Int, work: Callable[[Any], None]
) -> None:
    """Calls `work((expert, start, end, row, column))` for this one's share of the tiles.

    The host cannot know their number, and chooses the `blocks` so that most have one.
    """
    each, spare = ct.divmod(ct.load(plan.totals, (0,), ()) * columns, blocks)
    first = block * each + min(block, spare)
    for number in range(first, first + each + ct.where(block < spare, 1, 0)):
        expert, start, end, top = tuple(
            ct.load(plan.tiles, (number // columns, field), ())
            for field in ct.static_iter(range(4))
        )
        work((expert, start, end, number - top * columns))


def tile_of(number: Int, rows: Int, columns: Int, tm: int) -> tuple[Int, Int]:
    return swizzle(number, ct.cdiv(rows, tm), columns, TALLEST_GROUP)


@ct.kernel
def first_product_kernel(
    mine: tuple[ct.Array, ...],
    inbox: tuple[ct.Array, ...],
    arrived: ct.comm.Counters,
    gate_up: ct.Array,
    weight_scales: tuple[tuple[ct.Array, ct.Constant[int]], ...],
    hidden: ct.Array,
    plan: Plan,
    config: ct.Constant[GemmConfig],
    gating: ct.Constant[Gating],
    is_ragged: ct.Constant[bool],
) -> None:
    """`mine` and `inbox` are tokens and, if those have 8 bits, their scales.

    Unless K `is_ragged`, no bounds are checked: few warps gather here, and those would lag.
    """
    team, (tm, tn, tk, _), groups = arrived.team, config, plan.counts.shape[1]
    most, columns = plan.holds.shape[1], ct.cdiv(hidden.shape[1], tn // 2)

    def dispatch(number: Int) -> None:
        pe, group = ring_peer(number // groups + 1, team), number % groups
        arrived.await_members()
        for turn in range(STAGES):
            start = ((pe * groups + group) * STAGES + turn) * ct.cdiv(most, groups)
            rows = plan.sent.slice(0, start, start + ct.load(plan.counts, (pe, group, turn), ()))
            for i in ct.static_iter(range(len(mine))):
                first = team.my_pe * most
                theirs = ct.comm.peer(inbox[i], pe, team=team)
                ct.comm.copy_array(
                    theirs.slice(0, first, first + mine[i].shape[0]), mine[i], rows=rows
                )
            arrived.add(turn, pe)

    def multiply(where: Any) -> None:
        expert, start, end, number = where
        row, column = tile_of(number, end - start, columns, tm)
        tokens = ct.gather(plan.tokens, min(start + positions(row, tm)[:, None], end - 1))
        arrived.wait(stage_of(expert, gate_up.shape[0]), team.n_pes * groups)

        def rows(k: Int) -> ct.Tile:
            tile = ct.gather(inbox[0], (tokens, positions(k, tk)[None, :]), check_bounds=is_ragged)
            return tile if len(weight_scales) else tile.astype(gate_up.dtype)

        def row_scales(k: Int) -> ct.Tile:
            return ct.gather(inbox[1], (tokens, k))

        scales = tuple((row_scales, *each) for each in ct.static_iter(weight_scales))
        total = product(rows, (0,), gate_up, (expert, column), config, scales=scales, gating=gating)
        if len(inbox) > 1 and not len(scales):
            total = total * row_scales(0)
        result = _gates.swiglu(*_gates.gate_and_up(total))
        store(hidden.slice(0, start, end), (row, column), result)

    ct.comm.transfers(team.n_pes * groups, dispatch)
    for_tiles(plan, ct.bid(0), ct.num_blocks(0), columns, multiply)


def chunks_of(panel: Int, tile: Shape, dtype: ct.DType) -> Chunks:
    """A panel's columns, in chunks of a warp's width, so that each warp works on one token."""
    width = min(tile[1], 8 * WARP_BYTES // dtype.bitwidth)
    count = tile[1] // width
    return tuple(positions(panel * count + i, width)[None, :] for i in ct.static_iter(range(count)))


def rows_at(matrix: ct.Array, at: Any, columns: Chunks, vector: int) -> Chunks:
    """Zeros for a negative last index. One test serves a `vector`, which divides the width."""
    width = matrix.shape[-1] // vector * vector
    return tuple(
        ct.gather(matrix, (*at, each), mask=(at[-1] >= 0) & (each < width), check_bounds=False)
        for each in ct.static_iter(columns)
    )


def store_rows(matrix: ct.Array, at: Any, columns: Chunks, vector: int, rows: Chunks) -> None:
    width = matrix.shape[-1] // vector * vector
    for i in ct.static_iter(range(len(columns))):
        mask, values = (at[-1] >= 0) & (columns[i] < width), rows[i].astype(matrix.dtype)
        ct.scatter(matrix, (*at, columns[i]), values, mask=mask, check_bounds=False)


def plus(total: Chunks, term: Chunks, weight: Any = 1) -> Chunks:
    return tuple(
        total[i] + term[i].astype(total[i].dtype) * weight for i in ct.static_iter(range(len(term)))
    )


def sum_of_rows(
    rows: ct.Array, plan: Plan, pe: Int, tokens: tuple[Int, int], columns: Chunks, vector: int
) -> Chunks:
    """The weighted sums of the rows that a tile of a PE's `tokens` has here."""
    at, place, goes_on = (pe, positions(*tokens)[:, None]), 0, ct.bool_(True)
    zeros = ct.zeros((tokens[1], columns[0].shape[1]), sum_dtype(rows.dtype))
    total = tuple(zeros for _ in ct.static_iter(columns))
    while goes_on:
        places = tuple(place + i for i in ct.static_iter(range(TERMS)))
        sources = tuple(
            ct.gather(plan.rows, (*at, i), padding_value=-1) for i in ct.static_iter(places)
        )
        weights = tuple(ct.gather(plan.weights, (*at, i)) for i in ct.static_iter(places))
        # Every warp reads this for all the tokens, and so needs no barrier.
        later = ct.gather(plan.rows, (pe, positions(*tokens), place + TERMS), padding_value=-1)
        terms = tuple(rows_at(rows, (i,), columns, vector) for i in ct.static_iter(sources))
        for i in ct.static_iter(range(TERMS)):
            total = plus(total, terms[i], weights[i])
        place, goes_on = place + TERMS, ct.max(later) >= 0
    return total


@ct.kernel
def second_product_kernel(
    hidden: ct.Array,
    down: ct.Array,
    scales: BlockScales,
    rows: ct.Array,
    inbox: ct.Array,
    out: ct.Array,
    done: ct.comm.Counters,
    plan: Plan,
    blocks: int,
    job_size: int,
    tile: ct.Constant[Shape],
    vector: ct.Constant[int],
    config: ct.Constant[GemmConfig],
) -> None:
    """A panel has so many `blocks` of products, and for each PE, jobs of `job_size` tokens.

    The jobs for the other PEs come a panel later, and those for this one two. `inbox` is (sender,
    token, column), and `tile` the tokens and columns that are summed at once.
    """
    team, me, width = done.team, done.team.my_pe, rows.shape[1]
    panels, jobs = ct.cdiv(width, tile[1]), ct.cdiv(inbox.shape[1], job_size)
    turn, number = ct.divmod(ct.bid(0), blocks + team.n_pes * jobs)
    if turn >= panels:  # The last two turns have no products.
        turn, number = ct.divmod(ct.bid(0) - panels * blocks, team.n_pes * jobs)
        number = number + blocks

    if number < blocks:
        first = turn * (tile[1] // config[1])
        columns = min(tile[1] // config[1], ct.cdiv(width, config[1]) - first)

        def multiply(where: Any) -> None:
            expert, start, end, within = where
            row, column = tile_of(within, end - start, columns, config[0])
            place = expert, start, end, row, first + column
            multiply_tile((hidden, down, rows), scales, place, config)

        for_tiles(plan, number, blocks, columns, multiply)
        done.add(turn, me)
        return

    step, job = ct.divmod(number - blocks, jobs)
    home = ring_peer(step + 1, team)
    panel = turn - ct.where(home == me, 2, 1)
    if not 0 <= panel < panels:
        return
    columns, counter = chunks_of(panel, tile, rows.dtype), panels + panel * jobs + job
    steps = range(job * job_size // tile[0], (job + 1) * job_size // tile[0])
    done.wait(panel, blocks)
    if home != me:
        for i in steps:
            tokens = positions(i, tile[0])[:, None]
            has_any = ct.gather(plan.rows, (home, tokens, 0), padding_value=-1) >= 0
            total = sum_of_rows(rows, plan, home, (i, tile[0]), columns, vector)
            at = me, ct.where(has_any, tokens, -1)
            store_rows(ct.comm.peer(inbox, home, team=team), at, columns, vector, total)
        done.add(counter, home)
        return

    done.wait(counter, team.n_pes - 1)
    for i in steps:
        tokens = positions(i, tile[0])[:, None]

        def sent_by(later: Int, tokens: ct.Tile = tokens) -> Chunks:
            pe = ring_peer(later, team)
            holds = ct.gather(plan.holds, (pe, tokens), mask=later < team.n_pes)
            return rows_at(inbox, (pe, ct.where(holds == 1, tokens, -1)), columns, vector)

        total = sum_of_rows(rows, plan, me, (i, tile[0]), columns, vector)
        for later in range(1, team.n_pes, TERMS):
            terms = tuple(
                sent_by(later + j) for j in ct.static_iter(range(min(TERMS, team.n_pes - 1)))
            )
            for term in ct.static_iter(terms):
                total = plus(total, term)
        store_rows(out, (ct.where(tokens < out.shape[0], tokens, -1),), columns, vector, total)
