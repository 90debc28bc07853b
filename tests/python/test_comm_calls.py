"""The options and spellings of the kernel-side communication calls."""

import numpy as np
import pytest
from kernel_checks import refusal

import tilewire as ct

PES = 3


def test_put_adds_and_then_signals(device):
    @ct.kernel
    def kernel(total, arrived, copy):
        contribution = ct.full(4, ct.nvshmem_my_pe() + 1, ct.float32)
        for pe in range(ct.nvshmem_n_pes()):
            ct.comm.put(total, 1, contribution, pe, op="add", signal=(arrived, 0))
        ct.comm.wait(arrived, 0, ct.comm.n_pes())
        ct.store(copy, 0, ct.load(total, 0, 8))

    def main(world):
        total, copy = world.zeros((6,), ct.float32), world.zeros((6,), ct.float32)
        ct.launch(world.stream, (1,), kernel, (total, world.zeros((1,), ct.uint64), copy))
        return copy.numpy().tolist()

    assert ct.comm.run(main, PES, device.comm) == [[0, 0, 0, 0, 6, 6]] * PES


def test_get_takes_the_options_of_load(device):
    @ct.kernel
    def kernel(x, y):
        right = (ct.comm.my_pe() + 1) % PES
        padded = ct.comm.get(x, 0, 4, right, padding_mode=ct.PaddingMode.ZERO)
        ct.store(y, 0, padded + ct.nvshmemx_getmem_block(x, 0, (), right))

    def main(world):
        x, y = world.array(np.int32([10, 20, 30]) + world.my_pe), world.zeros((4,), ct.int32)
        ct.launch(world.stream, (1,), kernel, (x, y))
        world.barrier()
        return y.numpy().tolist()

    assert ct.comm.run(main, PES, device.comm) == [
        [22, 32, 42, 11],
        [24, 34, 44, 12],
        [20, 30, 40, 10],
    ]


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (lambda x: ct.comm.put(x, 0, 1, 0.5), "integer scalar as the PE"),
        (lambda x: ct.comm.put(x, 0, 1, 0, op="max"), "'set', 'add'"),
        (lambda x: ct.comm.put(x, 0, 1, 0, signal=x), "(flags, index)"),
        (lambda x: ct.comm.wait(x, (0, 0), 1), "as many indices"),
        (lambda x: ct.comm.all_reduce(1.5, op="xor"), "needs integers"),
    ],
)
def test_refused(kernel, text):
    refusal(kernel, ct.TileTypeError, text)
