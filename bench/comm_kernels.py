"""The kernels that each do one kind of communication, and nothing else."""

import tilewire as ct

FLOATS_IN_4_KIB = 1024
SHAPE = (FLOATS_IN_4_KIB,)


def right() -> ct.Tile:
    return (ct.comm.my_pe() + 1) % ct.comm.n_pes()


@ct.kernel
def barriers(mine: ct.Array, inbox: ct.Array, out: ct.Array, rounds: int) -> None:
    """`out` becomes the left neighbour's `mine`. The next launch finds nothing left in `inbox`."""
    ct.comm.put(inbox, (0,), ct.load(mine, (0,), SHAPE), right())
    for _ in range(rounds):
        ct.comm.barrier()
    ct.store(out, (0,), ct.load(inbox, (0,), SHAPE))
    ct.store(inbox, (0,), ct.zeros(SHAPE, ct.float32))


@ct.kernel
def signalled_puts(mine: ct.Array, inbox: ct.Array, flags: ct.Array, rounds: int) -> None:
    """`inbox` ends as the left neighbour's `mine`, plus `rounds`."""
    tile, before = ct.load(mine, (0,), SHAPE), (ct.comm.epoch(flags) - 1) * rounds
    for i in range(1, rounds + 1):
        ct.comm.put(inbox, (0,), tile + i, right(), signal=(flags, (0,)))
        ct.comm.wait(flags, (0,), before + i)


@ct.kernel
def all_reduces(mine: ct.Array, out: ct.Array, rounds: int) -> None:
    """Each round needs the last one's result, and adds the PEs' mean of `mine` to it."""
    tile = total = ct.load(mine, (0,), SHAPE)
    for _ in range(rounds):
        total = ct.comm.all_reduce(total) * (1 / ct.comm.n_pes()) + tile
    ct.store(out, (0,), total)


@ct.kernel
def large_put(mine: ct.Array, inbox: ct.Array, tile: ct.Constant[int]) -> None:
    at = (ct.bid(0),)
    ct.comm.copy(ct.comm.peer(inbox, right()), at, mine, at, (tile,))


@ct.kernel
def barrier() -> None:
    """Unlike `world.barrier`, a graph can hold it."""
    ct.comm.barrier()
