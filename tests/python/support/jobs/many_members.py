"""Short rows among 11 PEs on a GPU, whose threads then share out the members."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from collective_checks import check_moves, move

import tilewire as ct

# A row of less than a vector, and the flagged, Lamport and plain wires.
CASES = [(np.uint8, 2, 1), (np.int32, 16, 1), (np.float64, 256, 8), (np.float32, 1024, 16)]


def main(world):
    for dtype, width, warps in CASES:
        # The members need not have the same threads, and so the same groups.
        kernel = move.replace_hints(num_worker_warps=warps if world.my_pe % 2 else 4)
        check_moves(kernel, world, dtype, width)


if __name__ == "__main__":
    ct.comm.run(main, 11, "cuda")
    print("right")
