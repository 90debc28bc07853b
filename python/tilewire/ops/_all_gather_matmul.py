"""`all_gather_matmul`: a few blocks send rows while the others multiply those that have come."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tilewire as ct
from tilewire._language.teams import WORLD
from tilewire.ops import _joint_tilings, _products
from tilewire.ops._joint_call import JointCall
from tilewire.ops._products import Epilogue, Method, banded, finish, product
from tilewire.ops._reshaping import as_rows, reading, writing
from tilewire.ops._room import Room, enter, open_room
from tilewire.ops._tiles import Int, Shape, load, store

# A flag counts the rows that have arrived, of this many. No tile is taller.
PANEL = 128


def send_rows(shard: ct.Array, a: ct.Array, job: Int, tile: Shape, room: Room) -> None:
    start = room.team.my_pe * shard.shape[0]
    everywhere = ct.comm.multicast(a, team=room.team).slice(0, start, start + shard.shape[0])
    for k in range(ct.cdiv(shard.shape[1], tile[1])):
        store(everywhere, (job, k), load(shard, (job, k), tile))
    first, end = start + job * tile[0], start + min((job + 1) * tile[0], shard.shape[0])
    for panel in range(first // PANEL, ct.cdiv(end, PANEL)):
        count = min(end, (panel + 1) * PANEL) - max(first, panel * PANEL)
        ct.comm.signal(ct.comm.multicast(room.flags, team=room.team), (panel,), value=count)


def in_order_of_arrival(number: Int, rows: Int, pes: int) -> Int:
    """Every PE's first row of tiles, then every PE's second, and so on."""
    pe = number % pes
    return pe * (rows // pes) + min(pe, rows % pes) + number // pes


@ct.kernel
def all_gather_matmul_kernel(
    shard: ct.Array,
    a: ct.Array,
    b: ct.Array,
    c: ct.Array,
    room: Room,
    senders: int,
    sent_tile: ct.Constant[Shape],
    method: ct.Constant[Method],
    epilogue: Epilogue,
) -> None:
    tm, tn = method[:2]
    if ct.bid(0) == 0:
        open_room(room)
    elif ct.bid(0) <= senders:
        enter(room)
        for job in range(ct.bid(0) - 1, ct.cdiv(shard.shape[0], sent_tile[0]), senders):
            send_rows(shard, a, job, sent_tile, room)
    else:
        rows = ct.cdiv(c.shape[0], tm)
        row, column = banded(ct.bid(0) - 1 - senders, rows, max(ct.cdiv(c.shape[1], tn), 1))
        row = in_order_of_arrival(row, rows, room.team.n_pes)
        panel = row * tm // PANEL
        enter(room)
        ct.comm.wait(room.flags, (panel,), min(PANEL, c.shape[0] - panel * PANEL))
        total = product(a, (row * tm,), b, (column,), method)
        store(c, (row, column), finish(total, (row, column), epilogue))


def all_gather_matmul(
    a: Any,
    b: Any,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    precision: str = "exact",
    epilogue: Callable[..., ct.Tile] | None = None,
    epilogue_args: Sequence[Any] = (),
    out_dtype: object = None,
    team: Any = WORLD,
    out: Any = None,
) -> Any:
    """`matmul(all_gather(a), b, ...)` in one kernel. `b` is a matrix, of any width on each PE."""
    call = JointCall("all_gather_matmul", team)
    x, w = _products.describe_factors(call, a, b, precision)
    shape = call.n_pes * x.shape[0], *x.shape[1:-1], w.shape[1]
    (m, n), k = as_rows(shape), w.shape[0]
    scales = _products.describe_scales(call, scale_a, scale_b, shape)
    operands = _products.describe_operands(call, epilogue_args, shape)
    dtype = _products.result_dtype(call, x, out, out_dtype, not scales and epilogue is None)
    out, result = call.output(out, shape, dtype)
    call.must_agree(x.shape, x.dtype)
    scales, operands = (_products.reshaped(call, each, (m, n)) for each in (scales, operands))
    finishing = _products.make_epilogue(call, scales, epilogue, operands)

    shard = reading(call, x, as_rows(x.shape))
    method = _products.choose_method(call, x.dtype, precision, (1, m, n, k))
    most = _joint_tilings.sending_blocks(call.on_gpu, call.workers)
    sent_tile = _joint_tilings.sent_rows_tile(shard.shape[0] // most, k, x.dtype)
    senders = min(most, -(-shard.shape[0] // sent_tile[0]))
    # Even with no columns the rows are awaited, so that no signal outlives the launch.
    tiles = -(-m // method[0]) * max(-(-n // method[1]), 1)
    (gathered,), room = call.buffers(((m, k), x.dtype)), call.room(-(-m // PANEL))
    with writing(call, result, (m, n)) as c:
        args = shard, gathered, w, c, room, senders, sent_tile, method, finishing
        call.launch((1 + senders + tiles,), all_gather_matmul_kernel, *args)
    return call.result(out)
