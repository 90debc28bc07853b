"""Short ways to run the kernels of the communication tests.

Those tests use `PES` PEs and check their results inside `main`, so that they also pass with each PE
a process, as in `mpirun -n 4 pytest tests/python/comm/test_flags.py`.
"""

import numpy as np

import tilewire as ct

PES = 4


def on_each_pe(device, timeout=60.0):
    """A decorator that runs the function at once, as the `main` of a world."""
    return lambda main: ct.comm.run(main, PES, device.comm, timeout=timeout)


def launch(team, kernel, *args, grid=(1,)):
    ct.launch(team.stream, grid, kernel, args)


def assert_same_bits(array, expected):
    found, expected = array.numpy(), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    bits = f"u{found.itemsize}"
    np.testing.assert_array_equal(found.view(bits), np.ascontiguousarray(expected).view(bits))


@ct.function
def right_neighbour():
    return (ct.comm.my_pe() + 1) % ct.comm.n_pes()


def checked_on_each_pe(device, n_pes=PES):
    """As `on_each_pe`, and on the CPU under the checker."""
    return lambda main: ct.comm.run(main, n_pes, device.comm, check=not device.is_gpu)


def values_of(pe, shape, dtype=np.int32):
    """Small whole numbers that differ from PE to PE."""
    return np.random.default_rng(pe).integers(1, 30, shape).astype(dtype)
