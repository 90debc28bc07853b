"""Runs the examples and the communication tests, unchanged, as one PE of a job of four.

Its argument is the transport that the world should say it has.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewire as ct

TESTS = Path(__file__).parents[1]
EXAMPLES = {
    "remote_add": [],
    "all_gather_matmul": ["--panels=1", "-n=264", "-k=136"],
    "all_reduce_rms_norm": ["--rows=5"],
}
LARGE = 1 << 20  # elements: more than a mailbox holds, or a value of torch's store


@ct.kernel
def pass_large_tiles(x, passed, total):
    tile = ct.load(x, 0, LARGE)
    ct.comm.put(passed, 0, tile, (ct.comm.my_pe() + 2) % 4)
    ct.store(total, 0, ct.comm.all_reduce(tile))


def check_world(world, transport):
    assert world.transport == transport, world.transport
    assert world.split_shared().n_pes == (4 if transport == "shared memory" else 2)
    every = np.random.default_rng(0).integers(0, 1000, (4, LARGE), np.int32)
    passed, total = world.zeros(LARGE, ct.int32), world.zeros(LARGE, ct.int32)
    ct.launch(None, (1,), pass_large_tiles, (world.array(every[world.my_pe]), passed, total))
    world.barrier()
    np.testing.assert_array_equal(passed.numpy(), every[world.my_pe - 2])
    np.testing.assert_array_equal(total.numpy(), every.sum(0))
    return world.my_pe


if __name__ == "__main__":
    (pe,) = ct.comm.run(check_world, device="cpu", args=sys.argv[1:])
    for name, sizes in EXAMPLES.items():
        sys.argv = [name, "--device=cpu", *sizes]
        runpy.run_path(str(TESTS.parents[1] / "examples" / f"{name}.py"), run_name="__main__")
    files = [str(TESTS / f"test_comm_{topic}.py") for topic in ("access", "flags", "collectives")]
    status = pytest.main(["-qx", "--tb=short", "-pno:cacheprovider", "-knot cuda", *files])
    print(f"PE {pe} has run the suite\n", end="")
    sys.exit(status)
