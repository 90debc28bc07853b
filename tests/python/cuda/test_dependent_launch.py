"""Kernels that start before the previous one ends."""

import numpy as np
import pytest
import raw_cuda
from ops_checks import BF16, assert_exact, copy_late, integers, on_each_pe, wide

import tilewire as ct
from tilewire import ops

OPERATIONS = {
    "a plain kernel": (lambda x, w: ops.matmul(x, w), lambda x, w: x @ w),
    "loads that run ahead": (lambda x, w: ops.matmul(x, w, constant_b=True), lambda x, w: x @ w),
    "a collective": (lambda x, _: ops.all_reduce(x), lambda x, _: 2 * x),
    "a channel": (lambda x, w: ops.all_gather_matmul(x, w)[:4], lambda x, w: x @ w),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_waits_for_its_input(gpu, name):
    operation, reference = OPERATIONS[name]
    values, weights = integers(1, 4, 1024, dtype=BF16), integers(2, 24, 1024, dtype=BF16).T

    def main(world, source, w):
        turns, inputs = world.zeros(1, ct.int32), [world.zeros((4, 1024), BF16) for _ in range(3)]
        for x in inputs:  # The first compiles, which takes far longer than the copy.
            ct.launch(world.stream, (1,), copy_late, ((source,), (x.reshape(-1),), turns))
            result = operation(x, w)
        return result

    for result in on_each_pe(gpu, main, [values.ravel()] * 2, [weights] * 2):
        assert_exact(result, reference(wide(values), wide(weights)), BF16)


def test_the_transfers_of_a_channel_wait_too():
    @ct.kernel
    def copy_gathered(x, out):
        ct.grid_dependency_control_wait()
        ct.store(out, (ct.bid(0), 0), x.load((ct.bid(0), 0), (128, 128)))

    def main(world):
        out = np.zeros((256, 128), BF16)
        given = world.gathered(np.zeros((128, 128), BF16)), out
        return None if world.my_pe else ct.inspect(copy_gathered, given).source

    raw_cuda.require_nvrtc()
    source = ct.comm.run(main, 2, "cpu")[0]
    assert source.count("await_previous_grid") == 1
    assert source.index("await_previous_grid") < source.index(".epoch")


def test_a_wait_that_opens_a_kernel_changes_nothing_else():
    @ct.kernel
    def multiply(a, b, c, waits: ct.Constant[bool]):
        if waits:
            ct.grid_dependency_control_wait()
        total = ct.zeros((64, 64), ct.float32)
        for k in range(ct.load(c, (0, 0), ()).astype(ct.int32)):
            total = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), total)
        ct.store(c, (0, 0), total)

    raw_cuda.require_nvrtc()
    arrays = np.zeros((64, 256), BF16), np.zeros((256, 64), BF16), np.zeros((64, 64), np.float32)
    plain, waiting = (ct.inspect(multiply, (*arrays, waits)) for waits in (False, True))
    assert waiting.source.count("await_previous_grid") == 1
    assert waiting.source.index("await_previous_grid") < waiting.source.index("// The producer")
    assert (waiting.remarks, waiting.shared_bytes) == (plain.remarks, plain.shared_bytes)
