"""How a kernel learns that the team's workspace is free, and that the members agree.

A member that has begun this launch has finished all of its earlier ones. So once every member has
begun, the workspace is free, and calls can follow each other with no barrier between them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tilewire as ct
from tilewire.ops._tiles import Int, positions

DISAGREEMENT = "the PEs disagree on the operation, or on its shapes, dtypes or options"
FLAGS_IN_A_TILE = 1024


def check_agreement(signature: int, team: Any) -> None:
    """For the kernels that hold collectives, and so have equal grids. One block calls it."""
    highest = ct.comm.all_reduce(
        ct.astile((signature, -signature), dtype=ct.int32), "max", team=team
    )
    ct.assert_(ct.sum(highest) == 0, DISAGREEMENT)


@dataclass(frozen=True)
class Handshake:
    """For the kernels whose blocks wait for blocks of other ids."""

    team: Any
    signature: int
    entries: Any  # counts the members that have begun, over all launches
    signatures: Any  # two rows, since a member may be one launch ahead
    flags: Any  # counters, which are zero once the handshake is done


def open_handshake(handshake: Handshake) -> None:
    """Block 0 calls this. What it did before is visible to all who await the handshake."""
    team, turn = handshake.team, ct.comm.epoch(handshake.entries) & 1
    for i in range(ct.cdiv(handshake.flags.shape[0], FLAGS_IN_A_TILE)):
        ct.store(handshake.flags, (i,), ct.zeros((FLAGS_IN_A_TILE,), ct.int32))
    ct.store(
        ct.comm.multicast(handshake.signatures, team=team), (turn, team.my_pe), handshake.signature
    )
    ct.comm.signal(ct.comm.multicast(handshake.entries, team=team), (0,))
    await_handshake(handshake)
    members = positions(0, ct.comm.pe_rows(team=team))
    theirs = ct.gather(handshake.signatures, (turn, members), padding_value=handshake.signature)
    ct.assert_(theirs == handshake.signature, DISAGREEMENT)


def await_handshake(handshake: Handshake) -> None:
    """Every other block calls this before it touches a flag or a buffer, on any PE."""
    ct.comm.wait(handshake.entries, (0,), ct.comm.epoch(handshake.entries) * handshake.team.n_pes)


def ring_peer(step: Int, team: Any) -> ct.Tile:
    """Each member starts its round of the others at another place, so that no link is crowded."""
    member: ct.Tile = (team.my_pe + step) % team.n_pes
    return member
