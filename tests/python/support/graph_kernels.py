"""Kernels whose launches need memory of their own, which a CUDA graph must keep."""

import tilewire as ct


def add(x, amount):
    at = (ct.bid(0),)
    ct.store(x, at, ct.load(x, at, (256,)) + amount)


@ct.kernel
def add_to_each(arrays):
    add(arrays[ct.bid(1)], 1)


@ct.kernel
def take_turns(turn):
    """Each block waits for the one before it, so the launch needs a counter of block ids."""
    while ct.atomic_add(turn, 0, 0) % ct.num_blocks(0) != ct.bid(0):
        pass
    ct.atomic_add(turn, 0, 1)
