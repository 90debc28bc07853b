"""What the race checker costs, on four CPU PEs."""

from collections.abc import Callable

import numpy as np

import tilewire as ct
from bench import comm_kernels, mode
from bench.groups.cpu import noise
from bench.row import Comparison, Row
from bench.timing import interleaved, seconds_of

PES, PUT_TILE, WIDTH = 4, 1024, 512
TARGET = 1 / 10


def put(world: ct.comm.World, length: int) -> float:
    """Small tiles and no arithmetic, so that the checker has the most to do for each second."""
    mine, inbox = world.array(noise(world.my_pe, length)), world.zeros(length, ct.float32)
    grid, args = (ct.cdiv(length, PUT_TILE),), (mine, inbox, PUT_TILE)
    seconds = seconds_of(lambda: ct.launch(None, grid, comm_kernels.large_put, args))
    world.barrier()
    np.testing.assert_array_equal(inbox.numpy(), noise((world.my_pe - 1) % PES, length))
    return seconds


@ct.kernel
def gather_from_right(table: ct.Array, index: ct.Array, out: ct.Array) -> None:
    right = ct.comm.peer(table, (ct.comm.my_pe() + 1) % PES)
    ct.store(out, ct.bid(0), ct.gather(right, ct.load(index, ct.bid(0), PUT_TILE)))


def gather(world: ct.comm.World, length: int) -> float:
    """Random elements, so that no two neighbours have the same readers."""
    index = np.random.default_rng(world.my_pe).integers(length, size=length, dtype=np.int32)
    table, out = world.array(noise(world.my_pe, length)), world.zeros(length, ct.float32)
    grid, args = (ct.cdiv(length, PUT_TILE),), (table, index, out)

    def gather_and_meet() -> None:
        ct.launch(None, grid, gather_from_right, args)
        world.barrier()

    seconds = seconds_of(gather_and_meet)
    np.testing.assert_array_equal(out.numpy(), noise((world.my_pe + 1) % PES, length)[index])
    return seconds


def gather_product(world: ct.comm.World, rows: int) -> float:
    a, b = noise(0, PES * rows, WIDTH), noise(1 + world.my_pe, WIDTH, WIDTH)
    shard, weights = world.array(np.split(a, PES)[world.my_pe]), world.array(b)
    out = world.zeros((PES * rows, WIDTH), ct.float32)
    seconds = seconds_of(lambda: ct.ops.all_gather_matmul(shard, weights, out=out))
    world.barrier()
    np.testing.assert_allclose(out.numpy(), a @ b, atol=0.25)
    return seconds


def compare(main: Callable[[ct.comm.World, int], float], size: int) -> Row:
    def slowest(check: bool) -> float:
        return max(ct.comm.run(main, PES, "cpu", (mode.sized(size),), check=check))

    checked, plain = interleaved(slowest, [True, False], rounds=5)
    return Row(checked.median, [Comparison("unchecked", plain.median, TARGET)], checked.note())


ROWS = {
    "checked put, 8 MiB": lambda: compare(put, 2 << 20),
    "checked put, 80 MiB": lambda: compare(put, 20 << 20),
    "checked gather, 4 MiB": lambda: compare(gather, 1 << 20),
    "checked all_gather_matmul, 256 rows a PE": lambda: compare(gather_product, 256),
    "checked all_gather_matmul, 2560 rows a PE": lambda: compare(gather_product, 2560),
}
