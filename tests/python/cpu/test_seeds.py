"""A seed shuffles a run as far as the rules allow, and in the same way each time."""

import numpy as np
import pytest
from pe_checks import launch, right_neighbour

import tilewire as ct
from tilewire import comm

SEEDS = range(1, 21)


@ct.kernel
def take_a_ticket(counter, tickets):
    ct.store(tickets, ct.bid(0), ct.atomic_add(comm.peer(counter, 0), 0, 1))


def tickets_for(seed):
    def main(world):
        counter, tickets = world.zeros(1, ct.int32), np.zeros(12, np.int32)
        launch(world, take_a_ticket, counter, tickets[:6], grid=(6,))
        launch(world, take_a_ticket, counter, tickets[6:], grid=(6,))
        return tickets

    return tuple(np.concatenate(comm.run(main, 3, "cpu", seed=seed)))


def test_a_seed_replays_its_order():
    orders = [tickets_for(seed) for seed in SEEDS]
    assert orders == [tickets_for(seed) for seed in SEEDS]
    assert len(set(orders)) == len(SEEDS)
    assert all(sorted(order) == list(range(36)) for order in orders)
    assert any(order[1] < order[0] for order in orders)


@ct.kernel
def pass_right(inbox, flags, out, fences: ct.Constant[bool]):
    comm.put(inbox, 0, ct.ones(4, ct.int32), right_neighbour())
    if fences:
        comm.fence()
    ct.atomic_add(comm.peer(flags, right_neighbour()), 0, 1, memory_order=ct.MemoryOrder.RELAXED)
    comm.wait(flags, 0, 1)
    ct.store(out, 0, ct.load(inbox, 0, 4))


def arrives(fences, seed):
    def main(world):
        inbox, flags, out = (world.zeros(4, ct.int32) for _ in range(3))
        launch(world, pass_right, inbox, flags, out, fences)
        world.barrier()
        assert inbox.numpy().all()
        return out.numpy().all()

    return all(comm.run(main, 3, "cpu", seed=seed))


def test_a_put_lands_as_late_as_it_may():
    assert arrives(False, None)
    assert not any(arrives(False, seed) for seed in SEEDS)
    assert all(arrives(True, seed) for seed in SEEDS)


@ct.kernel
def add_right(inbox, flags, out, fences: ct.Constant[bool]):
    comm.put(inbox, 0, ct.ones(4, inbox.dtype), right_neighbour(), op="add")
    if fences:
        comm.fence()
    ct.atomic_add(comm.peer(flags, right_neighbour()), 0, 1, memory_order=ct.MemoryOrder.RELAXED)
    comm.wait(flags, 0, 1)
    ct.store(out, 0, ct.load(inbox, 0, 4))


@pytest.mark.parametrize("dtype", [np.int32, np.float16])
def test_a_put_that_adds_is_late_too(dtype):
    def main(world, fences):
        inbox, out = world.array(np.full(4, 2, dtype)), np.zeros(4, dtype)
        launch(world, add_right, inbox, world.zeros(1, ct.int32), out, fences)
        world.barrier()
        assert (inbox.numpy() == 3).all()
        return out[0]

    def values_read(fences):
        return {value for seed in SEEDS for value in comm.run(main, 3, "cpu", (fences,), seed=seed)}

    assert values_read(False) == {2, 3}
    assert values_read(True) == {3}


def test_a_fence_hurries_no_put_to_another_pe():
    @ct.kernel
    def tell_a_third(inbox, flags, out, quiets: ct.Constant[bool]):
        if comm.my_pe() == 0:
            comm.put(inbox, 0, 1, 1)
            comm.quiet() if quiets else comm.fence()
            ct.atomic_add(comm.peer(flags, 2), 0, 1, memory_order=ct.MemoryOrder.RELAXED)
            comm.wait(flags, 0, 1)
        if comm.my_pe() == 2:
            comm.wait(flags, 0, 1)
            ct.store(out, 0, comm.get(inbox, 0, (), 1))
            comm.signal(flags, 0, 0)

    def main(world, quiets):
        inbox, flags, out = (world.zeros(1, ct.int32) for _ in range(3))
        launch(world, tell_a_third, inbox, flags, out, quiets)
        return out.numpy()[0]

    for quiets in (False, True):
        assert {comm.run(main, 3, "cpu", (quiets,), seed=seed)[2] for seed in SEEDS} == {quiets}


def test_a_block_sees_its_own_late_put():
    @ct.kernel
    def put_and_get(inbox, out):
        comm.put(inbox, 0, ct.full(8, 1, ct.int32), right_neighbour())
        comm.put(inbox, 1, ct.full(2, 2, ct.int32), right_neighbour())
        ct.store(out, 0, comm.get(inbox, 0, 4, right_neighbour()))

    def main(world):
        out = np.zeros(4, np.int32)
        launch(world, put_and_get, world.zeros(8, ct.int32), out)
        return out.tolist()

    assert comm.run(main, 2, "cpu", seed=1) == [[1, 1, 2, 2]] * 2


@pytest.mark.parametrize("seed", [1, 2])
def test_a_correct_program_gives_the_same_result_under_a_seed(device, seed):
    @ct.kernel
    def shift_and_sum(x, inbox, flags):
        tile = ct.load(x, ct.bid(0), 64)
        comm.put(inbox, ct.bid(0), tile, right_neighbour(), signal=(flags, ct.bid(0)))
        comm.wait(flags, ct.bid(0), 1)
        ct.store(x, ct.bid(0), comm.all_reduce(tile) + ct.load(inbox, ct.bid(0), 64))

    def main(world):
        x = world.array(np.arange(640, dtype=np.int32) * world.my_pe)
        inbox, flags = world.empty(640, ct.int32), world.zeros(10, ct.int32)
        launch(world, shift_and_sum, x, inbox, flags, grid=(10,))
        return x.numpy()

    for pe, x in enumerate(comm.run(main, 4, device.comm, seed=seed)):
        np.testing.assert_array_equal(x, np.arange(640) * (6 + (pe - 1) % 4))


@pytest.mark.parametrize("options", [{}, {"seed": 5}, {"check": True}])
def test_a_loop_that_tests_in_vain_names_its_flag(options):
    @ct.kernel
    def work_until_told(flags, out):
        while not comm.test(flags, 1, 3):
            ct.store(out, 0, 1)

    def main(world):
        launch(world, work_until_told, world.array(np.int32([0, 2])), np.zeros(1))

    with pytest.raises(comm.CommTimeoutError, match=r"flags\[1\] >= 3, and saw 2"):
        comm.run(main, 1, "cpu", timeout=0.05, **options)


def test_a_deadlock_is_still_seen():
    @ct.kernel
    def wait_for_nobody(flags):
        comm.wait(flags, 0, 1)

    with pytest.raises(comm.DeadlockError, match=r"flags\[0\] >= 1"):
        comm.run(
            lambda world: launch(world, wait_for_nobody, world.zeros(1, ct.int32)), 2, "cpu", seed=5
        )
