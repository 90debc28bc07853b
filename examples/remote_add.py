"""Each PE adds two vectors and puts the sum into its neighbour's memory, from inside the kernel."""

import argparse

import numpy as np

import tilewire as ct

TILE = 1024


@ct.kernel
def add_and_send(a, b, total):
    neighbour = (ct.comm.my_pe() + 1) % ct.comm.n_pes()
    at = (ct.bid(0),)
    ct.comm.put(total, at, ct.load(a, at, (TILE,)) + ct.load(b, at, (TILE,)), pe=neighbour)


def addends_of(pe, length):
    return np.random.default_rng(pe).standard_normal((2, length), np.float32)


def main(world, length):
    a, b = map(world.array, addends_of(world.my_pe, length))
    total = world.zeros((length,), ct.float32)
    ct.launch(world.stream, (ct.cdiv(length, TILE),), add_and_send, (a, b, total))
    world.barrier()  # Our `total` is written by another PE's kernel.

    sender = (world.my_pe - 1) % world.n_pes
    np.testing.assert_array_equal(total.numpy(), addends_of(sender, length).sum(axis=0))
    return f"PE {world.my_pe} on {world.device}: the sum from PE {sender} is right"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--pes", type=int, default=4)
    parser.add_argument("--length", type=int, default=1_000_003)
    options = parser.parse_args()
    print(*ct.comm.run(main, options.pes, options.device, args=(options.length,)), sep="\n")
