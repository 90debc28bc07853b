"""`all_gather_matmul`: the blocks that multiply also send the rows that later blocks will need.

Workers that only sent would fall out of step with the others, and no longer share loads in L2. So
they all start by sending what the first tiles need, and then each tile carries one more piece.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tilewire as ct
from tilewire._language.teams import WORLD
from tilewire.ops import _joint_tilings, _products
from tilewire.ops._handshake import Handshake, await_handshake, open_handshake, ring_peer
from tilewire.ops._joint_call import JointCall
from tilewire.ops._products import Epilogue, GemmConfig, finish, product
from tilewire.ops._reshaping import _copy, as_rows, reading, writing
from tilewire.ops._tiles import Int, Shape, load, store
from tilewire.scheduler import GROUP_ROWS, swizzle

# A flag counts the pieces of rows that have arrived, of this many rows. No tile is taller.
PANEL = 128


@dataclass(frozen=True)
class Delivery:
    shard: Any  # is cut into pieces, which are numbered row by row
    gathered: Any  # the kernel's `a`, for the puts
    senders: int  # the blocks that only send
    early: int  # the pieces that those send
    pace: int  # the steps of a product between two of its puts


def announce(shard: ct.Array, job: Int, height: int, handshake: Handshake) -> None:
    """Tells every PE that it has one more piece of these rows."""
    start = handshake.team.my_pe * shard.shape[0]
    first, end = start + job * height, start + min((job + 1) * height, shard.shape[0])
    for panel in range(first // PANEL, ct.cdiv(end, PANEL)):
        count = min(end, (panel + 1) * PANEL) - max(first, panel * PANEL)
        ct.comm.signal(
            ct.comm.multicast(handshake.flags, team=handshake.team), (panel,), value=count
        )


def in_order_of_arrival(number: Int, rows: Int, pes: int) -> Int:
    """Every PE's first row of tiles, then every PE's second, and so on."""
    pe = number % pes
    return pe * (rows // pes) + min(pe, rows % pes) + number // pes


@ct.kernel
def all_gather_matmul_kernel(
    a: ct.Restrict[ct.Array],  # Flags order its loads, which need not wait for the block's puts.
    b: ct.Array,
    c: ct.Array,
    delivery: Delivery,
    handshake: Handshake,
    piece: ct.Constant[Shape],
    config: ct.Constant[GemmConfig],
    epilogue: Epilogue,
) -> None:
    team, shard, (tm, tn) = handshake.team, delivery.shard, config[:2]
    across = max(ct.cdiv(shard.shape[1], piece[1]), 1)

    def my_part(of: ct.Array) -> ct.Array:
        return of.slice(0, team.my_pe * shard.shape[0], (team.my_pe + 1) * shard.shape[0])

    if ct.bid(0) == 0:
        open_handshake(handshake)
        return
    await_handshake(handshake)
    if ct.bid(0) <= delivery.senders:
        everywhere = my_part(ct.comm.multicast(delivery.gathered, team=team))
        for number in range(ct.bid(0) - 1, delivery.early, delivery.senders):
            at = ct.divmod(number, across)
            store(everywhere, at, load(shard, at, piece))
            announce(shard, at[0], piece[0], handshake)
        return

    tile, rows = ct.bid(0) - 1 - delivery.senders, ct.cdiv(c.shape[0], tm)
    row, column = swizzle(tile, rows, max(ct.cdiv(c.shape[1], tn), 1))
    row = in_order_of_arrival(row, rows, team.n_pes)
    panel = row * tm // PANEL
    ct.comm.wait(handshake.flags, (panel,), min(PANEL, c.shape[0] - panel * PANEL) * across)
    last = ct.cdiv(shard.shape[0], piece[0]) * across - 1
    at = ct.divmod(min(delivery.early + tile, last), across)
    carried = load(shard, at, piece)

    def send(k: Int) -> None:
        if (k + 1) & (delivery.pace - 1) == 0 and delivery.early + tile <= last:
            turn = k // delivery.pace
            if turn < team.n_pes:
                theirs = ct.comm.peer(delivery.gathered, ring_peer(turn, team), team=team)
                store(my_part(theirs), at, carried)
            elif turn == team.n_pes:
                announce(shard, at[0], piece[0], handshake)

    total = product(a, (row * tm,), b, (column,), config, after_step=send)
    store(c, (row, column), finish(total, (row, column), epilogue))


@functools.lru_cache(4096)
def _early_pieces(pieces: int, rows: int, tiles: Shape, height: int, pes: int, lead: int) -> int:
    """How many of a shard's pieces must be sent before the first of the result's `tiles`.

    Each of the others must be carried by a tile `lead` ahead of the first row group to need it.
    Then, whatever their tiles, no PE waits for a panel before it has sent its own of that number.
    """
    if rows % PANEL:
        return pieces  # A panel has one PE's last rows and the next one's first.
    early = pieces - tiles[0] * tiles[1]
    for top in range(0, tiles[0], GROUP_ROWS):
        last = min(top + GROUP_ROWS, tiles[0]) - 1
        needed = (last // pes * height // PANEL + 1) * PANEL * pieces // rows
        early = max(early, needed - max(top * tiles[1] - lead, 0))
    return max(early, 0)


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
    out_gathered: Any = None,
) -> Any:
    """`matmul(all_gather(a), b, ...)` in one kernel. `b` is a matrix, of any width on each PE.

    `out_gathered` is filled with `all_gather(a)`.
    """
    call = JointCall("all_gather_matmul", team)
    x, w = _products.describe_factors(call, a, b, precision)
    shape = call.n_pes * x.shape[0], *x.shape[1:-1], w.shape[1]
    (m, n), k = as_rows(shape), w.shape[0]
    scales = _products.describe_scales(call, scale_a, scale_b, shape)
    operands = _products.describe_operands(call, epilogue_args, shape)
    dtype = _products.result_dtype(call, x, out, out_dtype, not scales and epilogue is None)
    out, result = call.output(out, shape, dtype)
    if out_gathered is not None:
        _, kept = call.output(out_gathered, (*shape[:-1], k), x.dtype, name="out_gathered")
    call.must_agree(x.shape, x.dtype)
    scales, operands = (_products.reshaped(call, each, (m, n)) for each in (scales, operands))
    finishing = _products.make_epilogue(call, scales, epilogue, operands)

    shard = reading(call, x, as_rows(x.shape))
    config = _products.choose_config(call, x.dtype, precision, (1, m, n, k))
    piece = _joint_tilings.sent_rows_tile(shard.shape[0], k, x.dtype)
    pieces = -(-shard.shape[0] // piece[0]) * max(-(-k // piece[1]), 1)
    # Even with no columns the rows are awaited, so that no signal outlives the launch.
    tiles = -(-m // config[0]), max(-(-n // config[1]), 1)
    # A tile's steps must suffice for a put to each PE, and a signal.
    steps_per_put = -(-k // config[2]) // (call.n_pes + 1)
    early, pace = pieces, 1
    if steps_per_put > 0:
        lead = _joint_tilings.WAVES_OF_LEAD * call.workers
        early = _early_pieces(pieces, shard.shape[0], tiles, config[0], call.n_pes, lead)
        pace = 1 << steps_per_put.bit_length() - 1
    (gathered,), handshake = call.buffers(((m, k), x.dtype)), call.handshake(-(-m // PANEL))
    delivery = Delivery(shard, gathered, min(call.workers, early), early, pace)
    with writing(call, result, (m, n)) as c:
        args = gathered, w, c, delivery, handshake, piece, config, finishing
        grid = (1 + delivery.senders + tiles[0] * tiles[1],)
        call.launch(grid, all_gather_matmul_kernel, *args)
    if out_gathered is not None:
        _copy(call, reading(call, gathered, kept.shape), kept)
    return call.result(out)
