"""Signals, waits and the order that they give to other memory."""

import numpy as np
import pytest
from pe_checks import PES, launch, on_each_pe, right_neighbour

import tilewire as ct
from tilewire.comm import CommError, CommTimeoutError, DeadlockError

COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")


def test_a_token_carries_its_data_round_the_ring(device):
    laps = 5

    @ct.kernel
    def kernel(data, flags):
        me, block = ct.nvshmem_my_pe(), ct.bid(0)
        for lap in range(laps):
            ct.nvshmem_signal_wait_until(flags, block, "ge", lap + min(me, 1))
            tile = ct.load(data, block, 1024) + 1
            ct.nvshmemx_putmem_signal_block(
                data, tile, block, flags, block, lap + 1, "set", right_neighbour()
            )

    @on_each_pe(device)
    def main(world):
        data = world.zeros(3 * 1024, ct.int32)
        launch(world, kernel, data, world.zeros(3, ct.uint64), grid=(3,))
        world.barrier()
        assert (data.numpy() == (laps - 1) * PES + (world.my_pe or PES)).all()


@pytest.mark.parametrize("how", ["wait", "wait_any", "barrier"])
def test_a_tile_that_was_read_before_a_wait_is_read_afresh(device, how):
    """A GPU's L1 holds the old tile until something acquires."""
    turns = 8

    @ct.kernel
    def kernel(data, was_read, was_written, growth):
        partner, writes = ct.comm.my_pe() ^ 1, ct.comm.my_pe() % 2 == 0
        total = ct.zeros(256, ct.int32)
        for turn in range(1, turns + 1):
            total -= ct.load(data, 0, 256)
            if writes:
                ct.comm.wait(was_read, 0, turn)
                tile = ct.full(256, turn, ct.int32)
                ct.comm.put(data, 0, tile, partner, signal=(was_written, 1))
            else:
                ct.comm.signal(was_read, 0, partner)
            if how == "barrier":
                ct.comm.barrier()
            elif not writes:
                if how == "wait":
                    ct.comm.wait(was_written, 1, turn)
                else:
                    ct.comm.wait_any(was_written, turn)
            total += ct.load(data, 0, 256)
        ct.store(growth, 0, total)

    @on_each_pe(device)
    def main(world):
        *arrays, growth = (world.zeros(length, ct.int32) for length in (256, 1, 2, 256))
        launch(world, kernel, *arrays, growth)
        assert (growth.numpy() == world.my_pe % 2 * turns).all()


def test_a_signal_follows_puts_to_other_pes(device):
    @ct.kernel
    def kernel(data, flags, seen):
        me = ct.comm.my_pe()
        ct.comm.put(data, 0, ct.full(4096, me + 1, ct.int32), (me + 2) % PES)
        ct.nvshmemx_signal_op(flags, 0, 3, "add", right_neighbour())
        ct.store(seen, 0, ct.comm.wait(flags, 0, 0, cmp="ne"))
        ct.store(seen, 1, ct.min(ct.comm.get(data, 0, 4096, right_neighbour())))

    @on_each_pe(device)
    def main(world):
        data, seen = world.zeros(4096, ct.int32), world.zeros(2, ct.int32)
        launch(world, kernel, data, world.zeros(1, ct.int32), seen)
        assert seen.numpy().tolist() == [3, (world.my_pe - 1) % PES + 1]


def test_a_fence_orders_two_writes_to_one_pe(device):
    @ct.kernel
    def kernel(data, ready, seen):
        ct.comm.put(data, 0, ct.full(1024, 1, ct.int32), right_neighbour())
        ct.comm.fence()
        ct.comm.put(data, 0, ct.full(1024, 2, ct.int32), right_neighbour())
        ct.nvshmemx_flush()
        ct.nvshmem_fence()
        theirs = ct.comm.peer(ready, right_neighbour())
        ct.atomic_xchg(theirs, 0, 1, memory_order=ct.MemoryOrder.RELAXED)
        ct.nvshmem_quiet()
        ct.comm.wait(ready, 0, 1)
        ct.store(seen, 0, ct.sum(ct.load(data, 0, 1024)))

    @on_each_pe(device)
    def main(world):
        seen = world.zeros(1, ct.int32)
        launch(world, kernel, world.zeros(1024, ct.int32), world.zeros(1, ct.int32), seen)
        assert seen.numpy().item() == 2048


def test_ordered_stores_and_loads_reach_a_peer(device):
    @ct.kernel
    def kernel(data, ready, seen):
        right, scope = right_neighbour(), ct.MemoryScope.SYS
        ct.store(data, 0, ct.full(64, ct.comm.my_pe(), ct.int32))
        ct.comm.put(ready, 0, 1, right, memory_order=ct.MemoryOrder.RELEASE, memory_scope=scope)
        theirs = ct.comm.peer(ready, (right + 1) % PES)
        while ct.load(theirs, 0, (), memory_order=ct.MemoryOrder.ACQUIRE, memory_scope=scope) == 0:
            pass
        ct.store(seen, 0, ct.sum(ct.comm.get(data, 0, 64, right)))

    @on_each_pe(device)
    def main(world):
        data, seen = world.array(np.full(64, -1, np.int32)), world.zeros(1, ct.int32)
        launch(world, kernel, data, world.zeros(1, ct.int32), seen)
        assert seen.numpy().item() == 64 * ((world.my_pe + 1) % PES)


@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
def test_flags_are_ordered_by_their_wrapping_difference(device, dtype):
    @ct.kernel
    def kernel(flags, passed):
        row, value = ct.bid(0), ct.load(flags, (0, 1), ())
        for column, cmp in ct.static_iter(enumerate(COMPARISONS)):
            ct.store(passed, (row, column), ct.comm.test(flags, (0, row), value, cmp))

    @on_each_pe(device)
    def main(world):
        limits = np.iinfo(dtype)
        flags = world.array(np.array([[limits.max - 1, limits.max, limits.min]], dtype))
        passed = world.zeros((3, 6), ct.bool_)
        launch(world, kernel, flags, passed, grid=(3,))
        names = [" ".join(np.compress(row, COMPARISONS)) for row in passed.numpy()]
        assert names == ["ne lt le", "eq ge le", "ne gt ge"]


def test_a_loop_on_test_lets_the_signal_in(device):
    @ct.kernel
    def kernel(data, flags, seen):
        if ct.bid(0) == 0:
            ct.comm.put(data, 0, ct.comm.my_pe() + 1, right_neighbour(), signal=(flags, 0))
        while not ct.comm.test(flags, 0, 1):
            pass
        ct.store(seen, ct.bid(0), ct.load(data, 0, ()))

    @on_each_pe(device)
    def main(world):
        seen = world.zeros(3, ct.int32)
        launch(world, kernel, world.zeros(1, ct.int32), world.zeros(1, ct.uint32), seen, grid=(3,))
        assert (seen.numpy() == (world.my_pe or PES)).all()


def test_wait_any_gives_each_flag_that_passes(device):
    @ct.kernel
    def kernel(data, flags, seen):
        me = ct.comm.my_pe()
        for pe in range(PES):
            ct.comm.put(data, me, 100 + me, pe)
            ct.comm.signal(flags, 70 * me + 1, pe, value=7, op="set")
        for _ in range(PES):
            index = ct.comm.wait_any(flags, 7, cmp="eq")
            ct.comm.signal(flags, index, me, value=-1)
            ct.store(seen, index // 70, ct.load(data, index // 70, ()))

    @on_each_pe(device)
    def main(world):
        flags, seen = world.zeros(600, ct.int64), world.zeros(PES, ct.int32)
        launch(world, kernel, world.zeros(PES, ct.int32), flags[::2], seen)
        assert seen.numpy().tolist() == [100, 101, 102, 103]
        assert flags.numpy()[2::140].tolist() == [6, 6, 6, 6, 0]


def test_epochs_spare_flags_their_reset(device):
    @ct.kernel
    def kernel(flags, seen):
        epoch = ct.comm.epoch(flags)
        ct.comm.signal(flags, 0, right_neighbour())
        ct.comm.wait(flags, 0, epoch)
        ct.store(seen, 0, epoch)

    @on_each_pe(device)
    def main(world):
        first, second = world.zeros(1, ct.int32), world.zeros(1, ct.int32)
        seen = world.zeros((4, 4), ct.int32)
        for turn, flags in enumerate([first, first, second, first]):
            launch(world, kernel, flags, seen[turn])
        assert seen.numpy()[:, 0].tolist() == [1, 2, 1, 3]


def test_a_cooperative_block_may_wait_for_a_later_one(device):
    @ct.kernel(cooperative=True)
    def kernel(flags, seen):
        block, last = ct.bid(0), ct.num_blocks(0) - 1
        value = 0 if block == last else ct.comm.wait(flags, block, 1)
        if block > 0:
            ct.comm.signal(flags, block - 1, right_neighbour(), value=value + 1)
        ct.store(seen, block, value)

    @on_each_pe(device)
    def main(world):
        seen = world.zeros(4, ct.int32)
        launch(world, kernel, world.zeros(4, ct.int32), seen, grid=(4,))
        assert seen.numpy().tolist() == [3, 2, 1, 0]


@ct.kernel
def wait_for_flag(flags, index):
    ct.comm.wait(flags, index, 5)


@ct.kernel
def wait_for_any(flags, _index):
    ct.comm.wait_any(flags, 5)


@ct.kernel
def poll_flag(flags, index):
    while not ct.comm.test(flags, index, 5):
        pass


@pytest.mark.parametrize("kernel", [wait_for_flag, poll_flag])
def test_a_flag_out_of_range_is_refused(device, kernel):
    with pytest.raises(CommError, match=r"test_flags.py:\d+.*out of range"):

        @on_each_pe(device)
        def main(world):
            launch(world, kernel, world.zeros(2, ct.int32), 2)
            world.synchronize()


@pytest.mark.parametrize("kernel", [wait_for_flag, wait_for_any, poll_flag])
def test_no_wait_is_endless(device, kernel):
    def main(world):
        flags = world.array(np.int32([3, 4]))
        world.prepare(kernel, (flags, 1))
        if world.my_pe == 2:
            expected = CommTimeoutError if device.is_gpu else DeadlockError
            with pytest.raises(expected, match=r"PE 2, block .*test_flags.py:\d+") as caught:
                launch(world, kernel, flags, 1)
                world.synchronize()
            assert kernel is poll_flag or ">= 5, and saw" in caught.value.message

    ct.comm.run(main, PES, device.comm, timeout=1.0)


def test_a_deadlock_says_who_waits_for_whom():
    @ct.kernel
    def wait_in_barrier():
        ct.comm.barrier()

    def main(world):
        flags = world.zeros(2, ct.int32)
        if world.my_pe == 0:
            launch(world, wait_for_flag, flags, 1)
        elif world.my_pe == 1:
            launch(world, wait_in_barrier)
        elif world.my_pe == 2:
            world.barrier()

    with pytest.raises(CommError, match="deadlock: every PE waits or has finished") as caught:
        ct.comm.run(main, PES, "cpu", timeout=1000)
    lines = caught.value.message.splitlines()[1:]
    assert lines[0].endswith("waits for flags[1] >= 5, and saw 0")
    assert lines[1].endswith("waits for PEs 0, 2, 3 to reach barrier()")
    assert lines[2:] == [
        "  PE 2 waits for PEs 0, 1, 3 to reach world.barrier()",
        "  PE 3 has finished",
    ]
