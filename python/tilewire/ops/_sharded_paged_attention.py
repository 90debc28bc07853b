"""`sharded_paged_attention`: each member attends to its own pages, and the results are merged."""

from __future__ import annotations

import math
from typing import Any

import tilewire as ct
from tilewire._language.teams import WORLD
from tilewire.ops import _attention, _joint_tilings, _paged_attention, _tilings
from tilewire.ops._exchange import my_jobs
from tilewire.ops._joint_call import JointCall
from tilewire.ops._online_softmax import FLOAT32_MAX
from tilewire.ops._tiles import load, positions, store

MERGED_ELEMENTS = 1024  # of a tile


@ct.kernel
def merge_members_kernel(
    out: ct.Array, lse: ct.Array, tile: ct.Constant[tuple[int, int]], signature: int, team: Any
) -> None:
    """Replaces this member's results, of (token, head, width) and (token, head), by the team's."""
    across = ct.cdiv(out.shape[1], tile[0])
    for job in my_jobs(out.shape[0] * across, signature, team):
        at = ct.divmod(job, across)
        own, values = load(lse, at, tile[:1]), load(out, (*at, 0), tile).astype(ct.float32)
        is_member = positions(0, ct.comm.pe_rows(team=team))[:, None] < team.n_pes
        every = ct.where(is_member, ct.comm.all_gather(own, team=team), -math.inf)
        highest = ct.maximum(ct.max(every, axis=0), -FLOAT32_MAX)
        weight = ct.sum(ct.exp(every - highest), axis=0)
        share = ct.where(weight == 0, 0, ct.exp(own - highest) / weight)
        store(out, (*at, 0), ct.comm.all_reduce(values * share[:, None], team=team))
        store(lse, at, highest + ct.log(weight))


def sharded_paged_attention(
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
    team: Any = WORLD,
    out: Any = None,
) -> Any:
    """`paged_attention` to sequences whose pages are dealt out to the members in turn.

    Page i of sequence s lies on member `i % n_pes`, which names it in `page_table[s, i // n_pes]`.
    `lengths` counts the keys on all members. They pass the same `q`, `lengths` and `q_offsets`,
    and get the same result.
    """
    call = JointCall("sharded_paged_attention", team)
    arrays = q, k_pages, v_pages, page_table, lengths, q_offsets
    queries, cache = _paged_attention.describe(call, *arrays, window, (call.my_pe, call.n_pes))
    factor = _attention.scale_of(call, scale, queries)
    is_constant = call.is_constant("constant_table", constant_table)
    results, (result, lse) = _attention.describe_results(call, queries, cache.v, out, True)
    layout = cache.k.shape[1:3], cache.lengths.shape, None if window is None else int(window)
    call.must_agree(queries.shape, result.shape, result.dtype, *layout, factor)
    _paged_attention.attend(call, queries, cache, factor, result, lse, constant_table=is_constant)

    tokens, heads, width = result.shape
    columns = _tilings.power_of_two(width)
    rows = min(MERGED_ELEMENTS // columns, _tilings.power_of_two(heads))
    blocks = min(tokens * -(-heads // rows) + 1, _joint_tilings.ROW_BLOCKS)
    args = result, lse, (rows, columns), call.signature, call.team
    call.launch((blocks,), merge_members_kernel, *args)
    return tuple(map(call.result, results)) if return_lse else call.result(results[0])
