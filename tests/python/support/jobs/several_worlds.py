"""As one of two processes, is in two worlds at once."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewire as ct
from tilewire import ops


@ct.kernel
def swap(x):
    mine = ct.load(x, 0, 2)
    ct.comm.barrier()
    ct.comm.put(x, 0, mine, 1 - ct.comm.my_pe())
    ct.comm.barrier()


def swapped(world):
    """Only the right world can find the peer's copy."""
    x = world.array(np.int32([7, world.my_pe]))
    ct.launch(world.stream, (1,), swap, (x,))
    return x.numpy().tolist()


device = sys.argv[1]
with ct.comm.init(device) as first, ThreadPoolExecutor(2) as pool:
    with ct.comm.init(device) as second:
        worlds, expected = [first, second], [[7, 1 - first.my_pe]] * 2
        assert list(map(swapped, worlds)) == expected
        if device == "cpu":  # On a GPU, one's allocation may wait for the other's kernel.
            assert list(pool.map(swapped, worlds[:: 1 - 2 * first.my_pe])) == expected
        x = first.array(np.int32([1, first.my_pe]))
        for _ in range(3):  # The third call is a replay.
            assert ops.all_reduce(x, team=second).numpy().tolist() == [2, 1]
    with pytest.raises(ct.comm.CommError, match="ended"):
        ops.all_reduce(x, team=second)
    assert pool.submit(ops.all_reduce, x).result().numpy().tolist() == [2, 1]
print("this PE is right")
