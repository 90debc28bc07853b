"""Makes worlds from groups of the library that its argument names, as one of four processes."""

import sys

import numpy as np

import tilewire as ct


@ct.kernel
def sum_over_pes(x, from_left):
    tile = ct.load(x, 0, 8)
    ct.comm.put(from_left, 0, tile, (ct.comm.my_pe() + 1) % ct.comm.n_pes())
    ct.store(x, 0, ct.comm.all_reduce(tile))


def check(group, rank, members):
    with ct.comm.init("cpu", group) as world:
        assert (world.my_pe, world.n_pes) == (members.index(rank), len(members))
        x, from_left = world.array(np.full(8, rank, np.int32)), world.zeros(8, ct.int32)
        ct.launch(world.stream, (1,), sum_over_pes, (x, from_left))
        world.barrier()
        assert (x.numpy() == sum(members)).all()
        assert (from_left.numpy() == members[world.my_pe - 1]).all()
        print(f"{rank} in {members}: {world.transport}\n", end="")


if sys.argv[1] == "mpi4py":
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank
    check(MPI.COMM_WORLD, rank, [0, 1, 2, 3])
    check(MPI.COMM_WORLD.Split(rank % 2, -rank), rank, [rank % 2 + 2, rank % 2])
    check(None, rank, [0, 1, 2, 3])
    assert MPI.COMM_WORLD.allreduce(rank) == 6
else:
    from torch import distributed

    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    pairs = [distributed.new_group([first, first + 2]) for first in (0, 1)]
    check(distributed.group.WORLD, rank, [0, 1, 2, 3])
    check(pairs[rank % 2], rank, [rank % 2, rank % 2 + 2])
    check(None, rank, [0, 1, 2, 3])
    distributed.barrier()
    distributed.destroy_process_group()
