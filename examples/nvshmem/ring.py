"""A kernel written for NVIDIA's NVSHMEM calls, in a world that needs neither NVSHMEM nor a GPU.

tilewire run --check examples/nvshmem/ring.py
"""

import cuda.tile as ct
import numpy as np
from nvshmem.core.device.tile import (
    ComparisonType,
    SignalOp,
    my_pe,
    n_pes,
    put_signal_block,
    signal_wait_until,
)

LENGTH = 1000


@ct.kernel
def pass_right(mine: ct.Array, inbox: ct.Array, flag: ct.Array) -> None:
    put_signal_block(inbox, mine, flag, 1, SignalOp.SIGNAL_SET, (my_pe() + 1) % n_pes())
    signal_wait_until(flag, ComparisonType.CMP_EQ, 1)
    ct.store(mine, (0,), ct.load(inbox, (0,), (1024,)))


def main(world: ct.comm.World) -> None:
    mine = world.array(np.full(LENGTH, world.my_pe, np.float32))
    inbox, flag = world.empty(LENGTH, ct.float32), world.zeros(1, ct.int64)
    ct.launch(world.stream, (1,), pass_right, (mine, inbox, flag))
    np.testing.assert_array_equal(mine.numpy(), (world.my_pe - 1) % world.n_pes)
    print(f"PE {world.my_pe} is right\n", end="")


if __name__ == "__main__":
    ct.comm.run(main, n_pes=4)
