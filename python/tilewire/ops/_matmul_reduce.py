"""`matmul_reduce_scatter` and `matmul_all_reduce`.

Each PE owns some rows of the result. It computes the other owners' tiles first and sends them as
they finish, so that their tiles are there when it comes to its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._language.teams import WORLD
from tilewire.ops import _joint_tilings, _products, _tilings
from tilewire.ops._call import FLOATS
from tilewire.ops._handshake import (
    Handshake,
    await_handshake,
    check_agreement,
    open_handshake,
    ring_peer,
)
from tilewire.ops._joint_call import JointCall
from tilewire.ops._products import Epilogue, GemmConfig, finish, product
from tilewire.ops._reshaping import as_rows, reading, writing
from tilewire.ops._tiles import ONCE, Index, Int, load, store, sum_dtype
from tilewire.scheduler import swizzle

# The columns within which a tile is shuffled on its way.
SHUFFLED = 32
MOST_SUMMED = 128 * 128


def shuffled(tile: ct.Tile, shuffles: bool) -> ct.Tile:
    """Joins the four pairs that a thread of the tensor cores holds of every 32 columns.

    They then go from one PE's registers to another's in one vector. It is its own inverse.
    """
    return tile.reshape((-1, 4, 4, 2)).transpose(1, 2).reshape(tile.shape) if shuffles else tile


def next_to_send(number: Int, rows: Int, columns: Int, pes: int) -> Index:
    """(step, row, column), where each step has another owner's rows, and the last this PE's.

    Where an owner has few rows, the swizzle groups several, which share their reads of `b`.
    """
    others = (pes - 1) * rows
    if number < others * columns:
        row, column = swizzle(number, others, columns)
    else:
        row, column = swizzle(number - others * columns, rows, columns)
        row = row + others
    return *ct.divmod(row, rows), column


def send(part: ct.Tile, owner: Int, at: Index, inbox: ct.Array, shuffles: bool, team: Any) -> None:
    store(ct.comm.peer(inbox, owner, team=team), (team.my_pe, *at), shuffled(part, shuffles))


def add_the_others(
    part: ct.Tile,
    at: Index,
    inbox: ct.Array,
    shuffles: bool,
    team: Any,
    keep: Callable[[ct.Tile, Int], None],
) -> None:
    """Calls `keep` with the sum and its column, in halves if the registers could not hold two."""
    count = 2 if part.shape[0] * part.shape[1] > MOST_SUMMED else 1
    for half in ct.static_iter(range(count)):
        total = ct.extract(part, (0, half), (part.shape[0], part.shape[1] // count))
        column = at[1] * count + half
        if column * total.shape[1] < inbox.shape[2]:
            for step in range(1, team.n_pes):
                sender = ring_peer(step, team)
                theirs = load(inbox, (sender, at[0], column), total.shape, latency=ONCE)
                total = total + shuffled(theirs, shuffles).astype(total.dtype)
            keep(total, column)


@ct.kernel
def matmul_reduce_scatter_kernel(
    a: ct.Array,
    b: ct.Array,
    c: ct.Array,
    inbox: ct.Array,
    handshake: Handshake,
    together: int,
    shuffles: ct.Constant[bool],
    config: ct.Constant[GemmConfig],
    scaling: Epilogue,
    epilogue: Epilogue,
) -> None:
    """`a` is (owner, row, K), and `inbox` (sender, row, N). A block has `together` tiles."""
    if ct.bid(0) == 0:
        open_handshake(handshake)
        return
    team, (tm, tn) = handshake.team, config[:2]
    rows, columns = ct.cdiv(c.shape[0], tm), ct.cdiv(c.shape[1], tn)
    across = columns // together
    step, row, first = next_to_send(ct.bid(0) - 1, rows, across, team.n_pes)
    owner, group = ring_peer(step + 1, team), row * across + first

    def keep(total: ct.Tile, column: Int) -> None:
        store(c, (row, column), finish(total, (row, column), epilogue))

    await_handshake(handshake)
    for column in range(first * together, (first + 1) * together):
        at = row, column
        part = finish(product(a, (owner, row * tm), b, (column,), config), (owner, *at), scaling)
        if owner != team.my_pe:
            send(part, owner, at, inbox, shuffles, team)
        else:
            ct.comm.wait(handshake.flags, (group,), team.n_pes - 1)
            add_the_others(part, at, inbox, shuffles, team, keep)
    if owner != team.my_pe:
        ct.comm.signal(handshake.flags, (group,), owner, team=team)


@ct.kernel
def matmul_all_reduce_kernel(
    a: ct.Array,
    b: ct.Array,
    c: ct.Array,
    inbox: ct.Array,
    sums: ct.Array,
    handshake: Handshake,
    shuffles: ct.Constant[bool],
    config: ct.Constant[GemmConfig],
    scaling: Epilogue,
    epilogue: Epilogue,
) -> None:
    """An owner writes its tiles to `sums`, from where every PE's last blocks fetch them."""
    if ct.bid(0) == 0:
        open_handshake(handshake)
        return
    team, (tm, tn) = handshake.team, config[:2]
    rows, columns = inbox.shape[1] // tm, ct.cdiv(c.shape[1], tn)
    tiles = rows * columns
    collects, number = ct.divmod(ct.bid(0) - 1, team.n_pes * tiles)
    step, row, column = next_to_send(number, rows, columns, team.n_pes)
    owner, own_at, tile = ring_peer(step + 1, team), (row, column), row * columns + column
    at, summed = (owner * rows + row, column), (1 + owner) * tiles + tile

    def publish(total: ct.Tile, column: Int) -> None:
        store(sums, (own_at[0], column), shuffled(total, shuffles))

    if at[0] * tm >= c.shape[0]:
        return
    await_handshake(handshake)
    if collects:
        ct.comm.wait(handshake.flags, (summed,), 1)
        total = shuffled(load(ct.comm.peer(sums, owner, team=team), own_at, (tm, tn)), shuffles)
        store(c, at, finish(total.astype(sum_dtype(sums.dtype)), at, epilogue))
        return
    part = finish(product(a, (at[0] * tm,), b, at[1:], config), at, scaling)
    if owner != team.my_pe:
        send(part, owner, own_at, inbox, shuffles, team)
        ct.comm.signal(handshake.flags, (tile,), owner, team=team)
    else:
        ct.comm.wait(handshake.flags, (tile,), team.n_pes - 1)
        add_the_others(part, own_at, inbox, shuffles, team, publish)
        ct.comm.signal(ct.comm.multicast(handshake.flags, team=team), (summed,))


@ct.kernel
def few_rows_kernel(
    a: ct.Array,
    b: ct.Array,
    c: ct.Array,
    wire: ct.Constant[ct.DType],
    config: ct.Constant[GemmConfig],
    scaling: Epilogue,
    epilogue: Epilogue,
    signature: int,
    team: Any,
) -> None:
    """For an all-reduce `a` is a matrix. Else a tile holds some rows of each of its owners."""
    if ct.bid(0) == 0:
        check_agreement(signature, team)
        return
    owners = ct.comm.pe_rows(team=team) if a.ndim == 3 else 1
    height = config[0] // owners
    column, row = ct.divmod(ct.bid(0) - 1, ct.cdiv(c.shape[0], height))
    if a.ndim == 3:
        parts = product(a, (0, row * height), b, (column,), config, matrices=owners)
        parts = finish(parts.reshape((owners, height, -1)), (0, row, column), scaling)
        total = ct.comm.reduce_scatter(parts.astype(wire), team=team)
    else:
        part = finish(product(a, (row * height,), b, (column,), config), (row, column), scaling)
        total = ct.comm.all_reduce(part.astype(wire), team=team)
    store(c, (row, column), finish(total.astype(sum_dtype(wire)), (row, column), epilogue))


def matmul_reduce_scatter(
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
    """`reduce_scatter(matmul(a, b))` in one kernel. `b` is a matrix, and K may differ by PE.

    The keywords are those of `matmul`. The scales apply before the sum, and the epilogue after it.
    """
    call = JointCall("matmul_reduce_scatter", team)
    options = (scale_a, scale_b), precision, epilogue, epilogue_args, out_dtype
    return _multiply_and_reduce(call, a, b, *options, out, scatters=True)


def matmul_all_reduce(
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
    """`all_reduce(matmul(a, b))` in one kernel, with the keywords of `matmul_reduce_scatter`."""
    call = JointCall("matmul_all_reduce", team)
    options = (scale_a, scale_b), precision, epilogue, epilogue_args, out_dtype
    return _multiply_and_reduce(call, a, b, *options, out, scatters=False)


def _multiply_and_reduce(
    call: JointCall,
    a: Any,
    b: Any,
    scale_pair: tuple[Any, Any],
    precision: str,
    epilogue: Any,
    epilogue_args: Sequence[Any],
    out_dtype: object,
    out: Any,
    scatters: bool,
) -> Any:
    x, w = _products.describe_factors(call, a, b, precision)
    k, n = w.shape
    shape = call.share_of("a", x) if scatters else x.shape[0], *x.shape[1:-1], n
    scales = _products.describe_scales(call, *scale_pair, (*x.shape[:-1], n))
    operands = _products.describe_operands(call, epilogue_args, shape)
    dtype = _products.result_dtype(call, x, out, out_dtype, not scales and epilogue is None)
    out, result = call.output(out, shape, dtype)
    # An epilogue may bring into the result's range a sum that is far outside it. Of the narrower
    # dtypes only bfloat16 has the range of a sum, and only that of float32.
    may_overflow = epilogue is not None and (dtype is ct.float16 or x.dtype is ct.float64)
    wire = ct.float32 if scales and x.dtype is not ct.float64 else sum_dtype(x.dtype)
    if dtype in FLOATS and not may_overflow:
        wire = dtype

    shape = as_rows(shape)
    rows = (call.n_pes, shape[0]) if scatters else shape[:1]
    steps = (
        _products.make_epilogue(call, _products.reshaped(call, scales, (*rows, n)), None, ()),
        _products.make_epilogue(call, (), epilogue, _products.reshaped(call, operands, shape)),
    )
    with writing(call, result, shape) as c:
        _launch(call, reading(call, x, (*rows, k)), w, c, wire, precision, steps)
    return call.result(out)


def _launch(
    call: JointCall, a: Array, b: Array, c: Array, wire: ct.DType, precision: str, steps: Any
) -> None:
    pes, (m, n), k, scatters = call.n_pes, c.shape, b.shape[0], len(a.shape) == 3
    if (
        m < _joint_tilings.FEWEST_OWN_ROWS
        if scatters
        else m <= _joint_tilings.MOST_ROWS_IN_ONE_SHOT
    ):
        owners = _tilings.power_of_two(pes) if scatters else 1
        tm, *rest = _products.choose_config(
            call, a.dtype, precision, (1, owners * m, n, k), twice=True
        )
        few: Any = max(tm, owners), *rest
        call.must_agree(m, n, wire, few[:2])
        tiles = -(-m // (few[0] // owners)) * -(-n // few[1])
        call.launch(
            (1 + tiles,), few_rows_kernel, a, b, c, wire, few, *steps, call.signature, call.team
        )
        return

    own = m if scatters else -(-m // pes)
    config = _products.choose_config(call, a.dtype, precision, (pes, own, n, k))
    counts = -(-own // config[0]), -(-n // config[1])
    tiles, shuffles = math.prod(counts), n % SHUFFLED == 0 and config[1] >= SHUFFLED
    call.must_agree(m, n, wire, config[:2])
    if scatters:
        together = _joint_tilings.tiles_together(call.on_gpu, call.workers, pes * tiles, counts[1])
        (inbox,), handshake = call.buffers(((pes, own, n), wire)), call.handshake(tiles // together)
        args = a, b, c, inbox, handshake, together, shuffles, config, *steps
        call.launch((1 + pes * tiles // together,), matmul_reduce_scatter_kernel, *args)
    else:
        share = counts[0] * config[0], n
        buffers = call.buffers(((pes, *share), wire), (share, wire))
        args = a, b, c, *buffers, call.handshake((1 + pes) * tiles), shuffles, config, *steps
        call.launch((1 + 2 * pes * tiles,), matmul_all_reduce_kernel, *args)
