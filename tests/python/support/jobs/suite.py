"""Runs the examples and the communication tests, unchanged, as one PE of a job of four.

Its argument is the transport that the world should say it has.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewire as ct

TESTS = Path(__file__).parents[2]
EXAMPLES = {
    "remote_add": [],
    "all_gather_matmul": ["--rows", "130", "3", "-n=264", "-k=136"],
    "all_reduce_rms_norm": ["--rows=5"],
}
LARGE = 1 << 20  # elements: more than a mailbox holds, or a value of torch's store


@ct.kernel
def pass_large_tiles(x, passed, total):
    tile = ct.load(x, 0, LARGE)
    ct.comm.put(passed, 0, tile, (ct.comm.my_pe() + 2) % 4)
    ct.store(total, 0, ct.comm.all_reduce(tile))


@ct.kernel
def mix_rows_and_columns(x, square, transposed, seen):
    """Rows and columns travel in different ways, and neither may overtake the other."""
    tile, pe, shape = ct.load(x, (0, 0), (32, 32)), (ct.comm.my_pe() + 2) % 4, (32, 32)
    ct.comm.put(square, (0, 0), tile + 1, pe)
    ct.comm.put(transposed, (0, 0), tile, pe)
    ct.store(seen, (0, 0), ct.comm.get(square, (0, 0), shape, pe))
    ct.comm.put(square, (0, 0), tile + 2, pe)
    ct.store(seen, (1, 0), ct.comm.get(transposed, (0, 0), shape, pe))


def check_order_of_accesses(world):
    x = np.arange(32 * 32, dtype=np.int32).reshape(32, 32)
    square, seen = world.zeros((32, 32), ct.int32), np.zeros((64, 32), np.int32)
    ct.launch(None, (1,), mix_rows_and_columns, (x, square, square.T, seen))
    world.barrier()
    np.testing.assert_array_equal(seen, np.vstack([x.T, x.T + 2]))


def check_world(world, transport):
    assert world.transport == transport, world.transport
    assert world.split_shared().n_pes == (4 if transport == "shared memory" else 2)
    every = np.random.default_rng(0).integers(0, 1000, (4, LARGE), np.int32)
    passed, total = world.zeros(LARGE, ct.int32), world.zeros(LARGE, ct.int32)
    ct.launch(None, (1,), pass_large_tiles, (world.array(every[world.my_pe]), passed, total))
    world.barrier()
    np.testing.assert_array_equal(passed.numpy(), every[world.my_pe - 2])
    np.testing.assert_array_equal(total.numpy(), every.sum(0))
    check_order_of_accesses(world)
    return world.my_pe


if __name__ == "__main__":
    (pe,) = ct.comm.run(check_world, device="cpu", args=sys.argv[1:])
    for name, sizes in EXAMPLES.items():
        sys.argv = [name, "--device=cpu", *sizes]
        runpy.run_path(str(TESTS.parents[1] / "examples" / f"{name}.py"), run_name="__main__")
    files = [str(TESTS / f"comm/test_{topic}.py") for topic in ("access", "flags", "collectives")]
    status = pytest.main(["-qx", "--tb=short", "-pno:cacheprovider", "-knot cuda", *files])
    print(f"PE {pe} has run the suite\n", end="")
    sys.exit(status)
