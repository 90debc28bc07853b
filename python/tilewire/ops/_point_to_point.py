"""`send` and `recv`.

From each member to each other, every block has a ring of slots with its own flags. So transfers of
different pairs or directions share nothing, with each other or with the collectives' workspace.
"""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import tilewire as ct
from tilewire._core import Array
from tilewire._interop import row_major_strides
from tilewire._language.teams import WORLD
from tilewire._strided_array import element_bytes
from tilewire.comm import Team
from tilewire.ops._exchange import Long
from tilewire.ops._joint_call import JointCall, team_or_world
from tilewire.ops._reshaping import reading, writing
from tilewire.ops._tiles import load, store

BLOCKS, SLOTS, SLOT_BYTES = 16, 4, 16 << 10
FILLED, FREED, SENT, RECEIVED = range(4)  # counts of slots, since the team began
MISMATCH = "recv: the array that was sent has another size or dtype"


class Rings(NamedTuple):
    slots: Array  # (sender, block, slot, byte)
    labels: Array  # (sender, block, slot): the signature of the call that filled it
    counts: Array  # (FILLED to RECEIVED, the other member, block)


_rings: weakref.WeakKeyDictionary[Team, Rings] = weakref.WeakKeyDictionary()


@ct.kernel
def transfer_kernel(
    x: Long,
    out: Long,
    slots: ct.Array,
    labels: ct.Array,
    counts: ct.Array,
    other: int,
    sends: bool,
    tile: ct.Constant[int],
    signature: int,
    team: Any,
) -> None:
    """One kernel for both ends, since loading the second would wait for the first to end."""
    me, block, length = team.my_pe, ct.bid(0), max(x.shape[0], out.shape[0])
    own_count = ct.where(sends, SENT, RECEIVED), other, block
    count = load(counts, own_count, ())
    for job in range(block, ct.int32(max(ct.cdiv(length, tile), 1)), BLOCKS):
        slot = count & (SLOTS - 1)
        # So that a tile's padding does not travel.
        used = slots.slice(3, 0, ct.int32(min(length - ct.int64(job) * tile, tile)))
        if sends:
            ct.comm.wait(counts, (FREED, other, block), count - (SLOTS - 1))
            theirs = ct.comm.peer(used, other, team=team)
            store(theirs, (me, block, slot, 0), load(x, (job,), (tile,)))
            ct.store(ct.comm.peer(labels, other, team=team), (me, block, slot), signature)
            ct.comm.signal(counts, (FILLED, me, block), other, team=team)
        else:
            ct.comm.wait(counts, (FILLED, other, block), count + 1)
            ct.assert_(load(labels, (other, block, slot), ()) == signature, MISMATCH)
            store(out, (job,), load(used, (other, block, slot, 0), (tile,)))
            ct.comm.signal(counts, (FREED, me, block), other, team=team)
        count += 1
    store(counts, own_count, count)


def connect(*, team: Any = WORLD) -> None:
    """Collective: allocates the buffers of `send` and `recv`, unless the team has them.

    A member's first `send` or `recv` does that too, so only one that makes neither needs this.
    """
    members = team_or_world("connect", team)
    if members not in _rings:
        shape = members.n_pes, BLOCKS, SLOTS
        _rings[members] = Rings(
            members.empty((*shape, SLOT_BYTES), ct.uint8),
            members.empty(shape, ct.int32),
            members.zeros((4, members.n_pes, BLOCKS), ct.int32),
        )


def send(x: Any, pe: int, *, team: Any = WORLD) -> None:
    """Sends `x` to member `pe`, whose calls of `recv` take this member's arrays in order.

    It ends once the last of `x` is in that member's buffer, which holds 1 MiB, or 4 small arrays.
    """
    call = JointCall("send", team)
    mine = call.input("x", x)
    _transfer(call, reading(call, mine, (math.prod(mine.shape),)), pe, sends=True)


def recv(out: Any, pe: int, *, team: Any = WORLD) -> Any:
    """Fills and returns `out` with the next array from member `pe`, of the same size and dtype."""
    call = JointCall("recv", team)
    shape = call.shape_of("out", out)
    out, result = call.output(out, shape, call.dtype_of("out", out))
    with writing(call, result, (math.prod(shape),)) as target:
        _transfer(call, target, pe, sends=False)
    return out


def _transfer(call: JointCall, array: Array, pe: int, sends: bool) -> None:
    if (pe := call.member("pe", pe)) == call.my_pe:
        call.refuse(f"pe must be another member than this one, which is {pe}")
    call.must_agree(array.shape, array.dtype, name="send")
    if call.team not in _rings:
        call.refuse_capture()
        connect(team=call.team)
    slots, labels, counts = _rings[call.team]
    tile = SLOT_BYTES // element_bytes(array.dtype)
    shape = *slots.shape[:3], tile
    slots = Array(slots._address, array.dtype, shape, row_major_strides(shape), call.gpu, False)
    nothing = Array(0, array.dtype, (0,), (1,), call.gpu, False)
    ends = (array, nothing) if sends else (nothing, array)
    blocks = min(max(-(-array.shape[0] // tile), 1), BLOCKS)
    options = pe, sends, tile, call.signature, call.team
    call.launch((blocks,), transfer_kernel, *ends, slots, labels, counts, *options)
