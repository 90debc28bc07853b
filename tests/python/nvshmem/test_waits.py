"""NVSHMEM's signals, waits and tests, and the GEMM behind one."""

import inspect
import operator

import numpy as np
import pytest
import raw_cuda
from numpy.testing import assert_array_equal
from pe_checks import PES, checked_on_each_pe, launch, right_neighbour, values_of
from world_checks import run

import tilewire as ct
from bench.variant_kernels import gemm_behind_flags
from tilewire import nvshmem
from tilewire.nvshmem import ComparisonType, SignalOp

RELATIONS = operator.eq, operator.ne, operator.gt, operator.le, operator.lt, operator.ge
NONE = 2**64 - 1


@ct.kernel
def ring(inbox, mine, flag, out, waits: ct.Constant[bool]):
    nvshmem.put_signal_nbi_block(inbox, mine, flag, 7, SignalOp.SIGNAL_SET, right_neighbour())
    if waits:
        ct.store(out, 8, nvshmem.signal_wait_until(flag, ComparisonType.CMP_GE, 1).astype(ct.int32))
    ct.store(out, 0, ct.load(inbox, 0, 8))


def run_ring(world, waits):
    inbox, out = world.zeros(8, ct.int32), world.zeros(9, ct.int32)
    mine = world.array(values_of(world.my_pe, 8))
    launch(world, ring, inbox, mine, world.zeros(1, ct.int64), out, waits)
    return out.numpy()


def test_a_signalled_put_is_seen_after_its_wait(device):
    @checked_on_each_pe(device)
    def main(world):
        assert_array_equal(run_ring(world, True), [*values_of((world.my_pe - 1) % PES, 8), 7])


def test_a_missing_wait_is_reported_with_both_lines():
    first = inspect.getsourcelines(ring._pyfunc)[1]
    with pytest.raises(ct.comm.RaceError) as raised:
        ct.comm.run(run_ring, 2, "cpu", (False,), check=True)
    for line in first + 2, first + 5:
        assert f"test_waits.py:{line}" in str(raised.value)


@ct.kernel
def put_then_flag(inbox, mine, flag, out, fences: ct.Constant[bool]):
    nvshmem.put_block(inbox, mine, right_neighbour())
    if fences:
        nvshmem.fence()
    nvshmem.p(flag, 3, right_neighbour())
    nvshmem.wait_until(flag, ComparisonType.CMP_LT, 100)
    ct.store(out, 0, ct.load(inbox, 0, 8))


def run_put_then_flag(world, fences, dtype):
    inbox, out = world.zeros(8, ct.int32), world.zeros(8, ct.int32)
    far_above = world.array(np.full(1, np.iinfo(dtype).max, dtype))
    mine = world.array(values_of(world.my_pe, 8))
    launch(world, put_then_flag, inbox, mine, far_above, out, fences)
    assert_array_equal(out.numpy(), values_of(1 - world.my_pe, 8))


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_a_fence_orders_a_put_before_a_plain_flag(device, dtype):
    checked_on_each_pe(device, 2)(lambda world: run_put_then_flag(world, True, dtype))


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_a_missing_fence_is_a_race(dtype):
    with pytest.raises(ct.comm.RaceError, match="inbox"):
        ct.comm.run(run_put_then_flag, 2, "cpu", (False, dtype), check=True)


@ct.kernel
def compare_all(flags, out):
    i, j, cmp = ct.bid(0), ct.bid(1), ct.bid(2)
    ct.store(out, (i, j, cmp), nvshmem.test(flags.slice(0, i, i + 1), cmp, ct.load(flags, j, ())))


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.uint64])
def test_flags_compare_as_plain_integers(device, dtype):
    values = np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)

    @checked_on_each_pe(device, 1)
    def main(world):
        out = world.zeros((3, 3, 6), ct.int32)
        launch(world, compare_all, world.array(values), out, grid=(3, 3, 6))
        expected = [relation(values[:, None], values) for relation in RELATIONS]
        assert_array_equal(out.numpy(), np.stack(expected, -1))


@ct.kernel
def sets_of_flags(flags, wanted, status, indices, out):
    me, equal = nvshmem.my_pe(), ComparisonType.CMP_EQ
    for pe in range(nvshmem.n_pes()):
        nvshmem.signal_op(flags.slice(0, me, me + 1), me + 1, SignalOp.SIGNAL_ADD, pe)
    ct.store(out, 0, nvshmem.wait_until_any(flags, None, equal, 3))
    nvshmem.wait_until_all_vector(flags, None, equal, wanted)
    nvshmem.nvshmem_uint64_wait_until_all(flags, 1, None, equal, 1)
    ct.store(out, 1, nvshmem.wait_until_any_vector(flags, status, equal, wanted))
    ct.store(out, 2, nvshmem.test_any(flags, status, equal, 1))
    ct.store(out, 3, nvshmem.test_all(flags, status, ComparisonType.CMP_GT, 1).astype(ct.uint64))
    ct.store(out, 4, nvshmem.test_some(flags, indices, None, equal, 9))
    ct.store(out, 5, nvshmem.wait_until_some(flags, indices, status, ComparisonType.CMP_NE, 3))
    ct.store(out, 6, nvshmem.wait_until_any(flags, wanted, equal, 9))
    ct.store(out, 7, nvshmem.signal_fetch(flags))


def test_waits_and_tests_of_several_flags(device):
    @checked_on_each_pe(device)
    def main(world):
        flags, indices, out = (world.zeros(length, ct.uint64) for length in (PES, PES, 8))
        wanted, status = world.array(np.arange(1, PES + 1)), world.array(np.int32([1, 0, 0, 0]))
        launch(world, sets_of_flags, flags, wanted, status, indices, out)
        assert out.numpy().tolist() == [2, 1, NONE, 1, 0, 2, NONE, 1]
        assert indices.numpy()[:2].tolist() == [1, 3]


@ct.kernel
def short_flags(flags, indices, out, awaited):
    me = nvshmem.my_pe()
    for pe in range(nvshmem.n_pes()):
        nvshmem.nvshmem_short_p(flags.slice(0, me, me + 1), -me - 1, pe)
    ct.store(out, 0, nvshmem.wait_until_any(flags, None, ComparisonType.CMP_EQ, awaited))
    nvshmem.nvshmem_short_wait_until_all(flags, flags.shape[0], None, ComparisonType.CMP_LT, 0)
    ct.store(out, 1, nvshmem.test_some(flags, indices, None, ComparisonType.CMP_GE, -2))


def run_short_flags(world, awaited):
    indices, out = world.zeros(PES, ct.uint64), world.zeros(2, ct.uint64)
    launch(world, short_flags, world.zeros(PES, ct.int16), indices, out, awaited)
    return out.numpy().tolist(), indices.numpy()[:2].tolist()


def test_waits_for_several_flags_of_16_bits(device):
    @checked_on_each_pe(device)
    def main(world):
        assert run_short_flags(world, -3) == ([2, 2], [0, 1])


def test_a_wait_for_16_bits_has_a_deadline(device):
    with pytest.raises(ct.comm.CommError, match="test_waits.py"):
        run(device, lambda world: run_short_flags(world, 5), timeout=0.3)


def test_a_gemm_behind_a_wait_keeps_its_pipeline():
    raw_cuda.require_nvrtc()
    shards, weight = np.zeros((2, 512, 512), np.float16), np.zeros((512, 512), np.float16)
    args = shards, weight, np.zeros((1024, 512), np.float32), np.zeros(2, np.int64), True
    found = ct.inspect(gemm_behind_flags, args, n_pes=2)
    assert (found.remarks, found.spilled_bytes) == ((), 0)
    assert "cp.async.bulk.tensor" in found.ptx
    assert "wgmma.wait_group.sync.aligned 1" in found.ptx
