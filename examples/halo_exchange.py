"""Heat spreads over a torus that is split among a 2-D grid of PEs. One kernel runs every step."""

import argparse
import math

import numpy as np

import tilewire as ct

ROWS, WIDTH = 8, 64  # of the strip that a block owns; a PE's patch is a stack of strips
ABOVE, BELOW, LEFT, RIGHT = range(4)


@ct.kernel(cooperative=True)  # A block waits for the next one, so all must be resident.
def diffuse(patch, flags, steps, row, column):
    """`patch` has two versions, which the steps write in turn, and a rim for its neighbours."""
    strip, strips = ct.bid(0), ct.num_blocks(0)
    y = 1 + strip * ROWS + ct.arange(ROWS, dtype=ct.int32)[:, None]
    x = 1 + ct.arange(WIDTH, dtype=ct.int32)[None, :]
    at_top, at_bottom = strip == 0, strip == strips - 1
    left, right = neighbour(row, -1), neighbour(row, 1)
    above, below = neighbour(column, -1 if at_top else 0), neighbour(column, 1 if at_bottom else 0)

    heat = ct.gather(patch, (0, y, x))
    for step in range(steps):
        now = step % 2
        ct.scatter(patch, (now, y, x), heat)
        ct.scatter(ct.comm.peer(patch, left, team=row), (now, y, WIDTH + 1), edge(heat, 1, 0))
        ct.scatter(ct.comm.peer(patch, right, team=row), (now, y, 0), edge(heat, 1, WIDTH - 1))
        if at_top:
            theirs = ct.comm.peer(patch, above, team=column)
            ct.scatter(theirs, (now, strips * ROWS + 1, x), edge(heat, 0, 0))
        if at_bottom:
            theirs = ct.comm.peer(patch, below, team=column)
            ct.scatter(theirs, (now, 0, x), edge(heat, 0, ROWS - 1))

        # A signal also says that the block has read the other version, which may now be written.
        ct.comm.signal(flags, (strip, RIGHT), pe=left, team=row)
        ct.comm.signal(flags, (strip, LEFT), pe=right, team=row)
        ct.comm.signal(flags, ((strip - 1) % strips, BELOW), pe=above, team=column)
        ct.comm.signal(flags, ((strip + 1) % strips, ABOVE), pe=below, team=column)
        for side in range(4):
            ct.comm.wait(flags, (strip, side), step + 1)

        vertical = ct.gather(patch, (now, y - 1, x)) + ct.gather(patch, (now, y + 1, x))
        across = ct.gather(patch, (now, y, x - 1)) + ct.gather(patch, (now, y, x + 1))
        heat = (vertical + across) / 4
    ct.scatter(patch, (steps % 2, y, x), heat)


def neighbour(team, distance):
    return (ct.comm.my_pe(team=team) + distance) % ct.comm.n_pes(team=team)


def edge(heat, axis, at):
    if axis == 0:
        return ct.extract(heat, (at, 0), (1, WIDTH))
    return ct.extract(heat, (0, at), (ROWS, 1))


def diffuse_with_numpy(heat, steps):
    for _ in range(steps):
        vertical, across = (np.roll(heat, 1, axis) + np.roll(heat, -1, axis) for axis in (0, 1))
        heat = (vertical + across) / 4
    return heat


def main(world, strips, steps):
    divisors = [d for d in range(1, math.isqrt(world.n_pes) + 1) if world.n_pes % d == 0]
    row, column = world.split_2d(divisors[-1])
    height = strips * ROWS
    torus = np.random.default_rng(0).random((column.n_pes * height, row.n_pes * WIDTH), np.float32)
    top, left = column.my_pe * height, row.my_pe * WIDTH
    mine = np.s_[top : top + height, left : left + WIDTH]

    patch = world.array(np.stack([np.pad(torus[mine], 1)] * 2))
    flags = world.zeros((strips, 4), ct.int32)
    ct.launch(world.stream, (strips,), diffuse, (patch, flags, steps, row, column))

    found = patch.numpy()[steps % 2, 1:-1, 1:-1]
    np.testing.assert_array_equal(found, diffuse_with_numpy(torus, steps)[mine])
    return f"PE {world.my_pe} on {world.device}: its patch after {steps} steps is right"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--pes", type=int, default=4)
    parser.add_argument("--strips", type=int, default=8)
    parser.add_argument("--steps", type=int, default=101)
    options = parser.parse_args()
    sizes = (options.strips, options.steps)
    print(*ct.comm.run(main, options.pes, options.device, args=sizes), sep="\n")
