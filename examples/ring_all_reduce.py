"""An all-reduce round a ring of PEs, written with puts, signals and waits alone."""

import argparse

import numpy as np

import tilewire as ct

TILE = 512


@ct.kernel
def ring_all_reduce(chunks, inbox, flags):
    """Sums `chunks`, which has a row for each PE. A block serves one column of tiles.

    A row goes round twice: first each PE adds its part, and then each takes the total.
    """
    n, me, column = ct.comm.n_pes(), ct.comm.my_pe(), ct.bid(0)
    epoch = ct.comm.epoch(flags)
    tile = ct.load(chunks, (me, column), (1, TILE))
    for step in range(2 * (n - 1)):
        place = (step, column)
        # The neighbour has read what the last launch put there: news of it has come round since.
        ct.comm.put(inbox, place, tile, pe=(me + 1) % n)
        ct.comm.signal(flags, place, pe=(me + 1) % n, value=epoch, op="set")
        ct.comm.wait(flags, place, epoch)
        tile = ct.load(inbox, place, (1, TILE))
        row = (me - step - 1) % n
        if step < n - 1:
            tile += ct.load(chunks, (row, column), (1, TILE))
        ct.store(chunks, (row, column), tile)


def part_of(pe, shape):
    return np.random.default_rng(pe).integers(-99, 99, shape).astype(np.float32)


def main(world, width):
    shape, steps, columns = (world.n_pes, width), 2 * (world.n_pes - 1), ct.cdiv(width, TILE)
    chunks = world.array(part_of(world.my_pe, shape))
    inbox = world.empty((steps, width), ct.float32)
    flags = world.zeros((steps, columns), ct.int32)
    for _ in range(2):  # with no barrier between, and no reset of the flags
        ct.launch(world.stream, (columns,), ring_all_reduce, (chunks, inbox, flags))

    total = sum(part_of(pe, shape) for pe in range(world.n_pes))
    np.testing.assert_array_equal(chunks.numpy(), world.n_pes * total)
    return f"PE {world.my_pe} on {world.device}: both sums are right"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--pes", type=int, default=4)
    parser.add_argument("--width", type=int, default=50_001)
    options = parser.parse_args()
    print(*ct.comm.run(main, options.pes, options.device, args=(options.width,)), sep="\n")
