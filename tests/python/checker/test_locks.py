"""Where blocks contend, the checker follows the very run that a seed gives without it."""

import numpy as np
import pytest
from pe_checks import launch

import tilewire as ct
from tilewire import comm

SEEDS = range(1, 31)
RELAXED, RELEASE = ct.MemoryOrder.RELAXED, ct.MemoryOrder.RELEASE
BLOCKS = 4


def by_cas(lock):
    while ct.atomic_cas(lock, 0, 0, 1) != 0:
        pass


def by_xchg(lock):
    while ct.atomic_xchg(lock, 0, 1) != 0:
        pass


def by_a_bit(lock):
    while ct.atomic_or(lock, 0, 1) & 1 != 0:
        pass


def by_test_and_xchg(lock):
    while ct.atomic_add(lock, 0, 0, memory_order=RELAXED) != 0 or ct.atomic_xchg(lock, 0, 1) != 0:
        pass


def by_relaxed_cas_and_acquire(lock):
    while ct.atomic_cas(lock, 0, 0, 1, memory_order=RELAXED) != 0:
        pass
    ct.atomic_add(lock, 0, 0)


def by_a_ticket(lock):
    ticket = ct.atomic_add(lock, 1, 1, memory_order=RELAXED)
    while ct.atomic_add(lock, 0, 0) != ticket:
        pass


def by_two_tries(lock):
    tries = 0
    while ct.atomic_cas(lock, 0, 0, 1) != 0 and tries < 1:
        tries += 1


def by_a_ticket_in_two_steps(lock):
    ticket = ct.atomic_add(lock, 1, 0)
    ct.atomic_max(lock, 1, ticket + 1)
    while ct.atomic_add(lock, 0, 0) < ticket:
        pass


def by_test_then_set(lock):
    while ct.atomic_add(lock, 0, 0) != 0:
        pass
    ct.atomic_xchg(lock, 0, 1)


def swap_zero_in(lock):
    ct.atomic_xchg(lock, 0, 0)


def store_zero(lock):
    ct.store(lock, 0, 0, memory_order=RELEASE, memory_scope=ct.MemoryScope.DEVICE)


def clear_the_bit(lock):
    ct.atomic_and(lock, 0, ~1)


def serve_the_next(lock):
    ct.atomic_add(lock, 0, 1)


def counting_under(take, release):
    """A function of a run's options: the place at which each block found the count."""

    @ct.kernel
    def count(lock, total, places):
        take(comm.peer(lock, 0))
        place = comm.get(total, 0, (), 0)
        ct.store(places, ct.bid(0), place)
        comm.put(total, 0, place + 1, 0)
        release(comm.peer(lock, 0))

    def main(world):
        places = np.zeros(BLOCKS, np.int32)
        lock, total = world.zeros(2, ct.int32), world.zeros(1, ct.int32)
        launch(world, count, lock, total, places, grid=(BLOCKS,))
        return places.tolist()

    return lambda pes, **options: np.concatenate(comm.run(main, pes, "cpu", **options)).tolist()


@pytest.mark.parametrize("pes", [1, 2])
@pytest.mark.parametrize(
    ("take", "release"),
    [
        (by_cas, swap_zero_in),
        (by_xchg, store_zero),
        (by_a_bit, clear_the_bit),
        (by_test_and_xchg, swap_zero_in),
        (by_relaxed_cas_and_acquire, store_zero),
        (by_a_ticket, serve_the_next),
    ],
)
def test_a_sound_lock_is_taken_in_the_order_of_its_seed(take, release, pes):
    run = counting_under(take, release)
    orders = [run(pes, seed=seed, check=True) for seed in SEEDS]
    assert orders == [run(pes, seed=seed) for seed in SEEDS]
    assert all(sorted(order) == list(range(pes * BLOCKS)) for order in orders)
    assert any(order[1] < order[0] for order in orders)


@pytest.mark.parametrize("pes", [1, 2])
@pytest.mark.parametrize(
    ("take", "release"),
    [
        (by_two_tries, swap_zero_in),
        (by_a_ticket_in_two_steps, serve_the_next),
        (by_test_then_set, swap_zero_in),
    ],
)
def test_every_seed_that_loses_an_update_is_reported(take, release, pes):
    run = counting_under(take, release)
    losing = [seed for seed in SEEDS if len(set(run(pes, seed=seed))) < pes * BLOCKS]
    assert losing
    for seed in losing:
        with pytest.raises(comm.RaceError, match=r"race on total\[0\]"):
            run(pes, seed=seed, check=True)
