"""PEs that are CPU processes under mpirun, beside MPI and memcpy."""

from collections.abc import Callable, Sequence

import numpy as np
from mpi4py import MPI

import tilewire as ct
from bench import comm_kernels, mode
from bench.comm_kernels import FLOATS_IN_4_KIB
from bench.row import Comparison, Row
from bench.timing import Timing, interleaved, seconds_of

EVERYONE = MPI.COMM_WORLD
ROUNDS = mode.counted(2000)
PUT_BYTES, PUT_TILE = 64 << 20, 1 << 16


def time_slowest_rank(contenders: Sequence[Callable[[], object]]) -> list[Timing]:
    def measure(contender: Callable[[], object]) -> float:
        EVERYONE.Barrier()
        return EVERYONE.allreduce(seconds_of(contender), MPI.MAX)

    return interleaved(measure, contenders, rounds=15)


def assert_all_right(*pairs: tuple[np.ndarray, np.ndarray]) -> None:
    verdicts = EVERYONE.allgather(all(np.array_equal(*pair) for pair in pairs))
    if not all(verdicts):
        raise AssertionError(f"the result is wrong on PE {verdicts.index(False)}")


def all_reduce() -> Row:
    # Small integers, whose sums are exact.
    tiles = np.random.default_rng(0).integers(-127, 128, (EVERYONE.size, FLOATS_IN_4_KIB))
    mine = tiles[EVERYONE.rank].astype(np.float32)
    out, theirs, unused = np.full((3, FLOATS_IN_4_KIB), np.nan, np.float32)

    def allreduces(group: MPI.Comm, target: np.ndarray, count: int) -> None:
        sent, received = [mine, count, MPI.FLOAT], [target, count, MPI.FLOAT]
        for _ in range(ROUNDS):
            group.Allreduce(sent, received)

    with ct.comm.init("cpu", EVERYONE):
        ours, peer, python = time_slowest_rank(
            [
                lambda: ct.launch(None, (1,), comm_kernels.all_reduces, (mine, out, ROUNDS)),
                lambda: allreduces(EVERYONE, theirs, FLOATS_IN_4_KIB),
                lambda: allreduces(MPI.COMM_SELF, unused, 0),
            ]
        )
    assert_all_right((out, mine + ROUNDS * tiles.mean(0)), (theirs, tiles.sum(0)))
    comparisons = [
        Comparison("MPI_Allreduce", peer.median, 1.0),
        Comparison("the same, less an empty call", peer.median - python.median, 1.0),
    ]
    return Row(ours.median, comparisons, ours.note()).per(ROUNDS)


def large_put() -> Row:
    length = mode.sized(PUT_BYTES // 4)
    mine, from_left = (
        np.random.default_rng(pe % EVERYONE.size).standard_normal(length, np.float32)
        for pe in (EVERYONE.rank, EVERYONE.rank - 1)
    )
    poison = np.full(length, np.nan, np.float32)
    with ct.comm.init("cpu", EVERYONE) as world:
        inbox, copied = world.array(poison), poison.copy()
        grid, args = (ct.cdiv(length, PUT_TILE),), (mine, inbox, PUT_TILE)
        ours, peer = time_slowest_rank(
            [
                lambda: ct.launch(None, grid, comm_kernels.large_put, args),
                lambda: np.copyto(copied, mine),
            ]
        )
        world.barrier()
        arrived = inbox.numpy()
    assert_all_right((arrived, from_left), (copied, mine))
    row = Row(ours.median, [Comparison("memcpy", peer.median, 0.8)], ours.note())
    return row.with_rate("GB/s from each", mine.nbytes / 1e9)


ROWS = {
    "tile all_reduce, 4 KiB, 2 CPU processes": all_reduce,
    f"large put, {PUT_BYTES >> 20} MiB, 2 CPU processes": large_put,
}
