"""What the kernel-side communication calls refuse at compile time."""

import pytest
from kernel_checks import refusal

import tilewire as ct


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (lambda x: ct.comm.put(x, 0, 1, 0.5), "integer scalar as the PE"),
        (lambda x: ct.comm.put(x, 0, 1, 0, op="max"), "'set', 'add'"),
        (lambda x: ct.comm.put(x, 0, 1, 0, signal=x), "(flags, index)"),
        (lambda x: ct.comm.wait(x, (0, 0), 1), "as many indices"),
        (lambda x: ct.comm.all_reduce(1.5, op="xor"), "needs integers"),
        (lambda x: ct.comm.all_reduce(1, op="mean"), "'sum', 'prod'"),
        (lambda x: ct.comm.wait(x, 0, 1, cmp=">="), "'eq', 'ne'"),
        (lambda x: ct.comm.wait(x, 0, 1.5), "the flag's value"),
        (lambda x: ct.comm.signal(x, 0, 0, op="min"), "'add', 'set'"),
        (lambda x: ct.comm.broadcast(1, 0.5), "the root"),
        (lambda x: ct.comm.barrier(team=None), "leave it out to mean the world"),
        (lambda x: ct.comm.my_pe(team=x), "a team that was passed to the kernel"),
    ],
)
def test_refused(kernel, text):
    refusal(kernel, ct.TileTypeError, text)
