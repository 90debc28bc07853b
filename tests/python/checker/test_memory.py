"""The checker's memory is bounded in a loop with no barrier, and it still finds what comes late."""

import ctypes

import numpy as np
import pytest
from pe_checks import launch, right_neighbour

import tilewire as ct
from tilewire import comm

# More than the checker remembers of anything.
STEPS = 70_000
FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in FIELDS.split())


def bytes_in_use():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    return info.uordblks + info.hblkhd


def assert_bounded(step, rounds=4):
    """What is in use rises and falls as the checker forgets, so this compares the peaks."""

    peaks = [0] * rounds
    for i in range(10 * rounds):
        step()
        peaks[i // 10] = max(peaks[i // 10], bytes_in_use())
    assert peaks[-1] - peaks[1] < 6 << 20, peaks


def add_and_wait(flags, data, step):
    comm.signal(flags, 0, 0)
    comm.wait(flags, 0, step + 1)


def set_and_wait(flags, data, step):
    comm.signal(flags, 0, 0, step + 1, "set")
    comm.wait(flags, 0, step + 1, "eq")


def add_for_nobody(flags, data, step):
    comm.signal(flags, step % 512, 0)


def toggle_bits(flags, data, step):
    ct.atomic_xor(flags, 0, 1 << step % 8)


def hold_a_lock(flags, data, step):
    while ct.atomic_cas(flags, 0, 0, 1) != 0:
        pass
    ct.store(data, 0, step)
    ct.atomic_xchg(flags, 0, 0)


def gather_and_signal(flags, data, step):
    ct.store(flags, 1, ct.sum(ct.gather(data, ct.arange(8, dtype=ct.int32) * 2)))
    comm.signal(flags, 0, 0)


@pytest.mark.parametrize(
    "body",
    [add_and_wait, set_and_wait, add_for_nobody, toggle_bits, hold_a_lock, gather_and_signal],
)
def test_long_kernels(body):
    @ct.kernel
    def repeat(flags, data, start: int, stop: int):
        for step in range(start, stop):
            body(flags, data, step)

    def main(world):
        flags, data = world.zeros(512, ct.int32), world.zeros(16, ct.int32)
        starts = iter(range(0, 100 * STEPS, STEPS // 10))

        def step():
            start = next(starts)
            launch(world, repeat, flags, data, start, start + STEPS // 10)

        assert_bounded(step)

    comm.run(main, 1, "cpu", check=True)


def test_many_launches_and_arrays_in_a_team():
    @ct.kernel
    def tell(flags, scratch):
        ct.store(scratch, 0, 1)
        comm.signal(flags, 0, 0)

    def main(world):
        team = world.split(0, 1, 1)
        if team is None:
            return
        flags = team.zeros(1, ct.int32)

        def step():
            for _ in range(20):
                scratch = team.zeros(1 << 16, ct.int32)
                for _ in range(100):
                    launch(team, tell, flags, scratch)

        assert_bounded(step, rounds=5)

    comm.run(main, 2, "cpu", check=True)


def test_blocks_that_alternate_and_never_synchronise():
    @ct.kernel(cooperative=True)
    def count(flags, length):
        for _ in range(length):
            ct.atomic_add(flags, 0, 1)

    def main(world):
        flags = world.zeros(1, ct.int32)
        sizes = []
        for length in (STEPS // 16, STEPS // 2):
            launch(world, count, flags, length, grid=(16,))
            sizes.append(bytes_in_use())
        assert sizes[1] - sizes[0] < 6 << 20

    comm.run(main, 1, "cpu", check=True, seed=1)


@ct.kernel
def stream(inbox, flags, out, last_slack: int):
    """Block 0 is far ahead of block 1, and a flag that it set first is read last."""
    if ct.bid(0) == 0:
        comm.put(inbox, STEPS, 1, right_neighbour(), signal=(flags, 1))
        for step in range(STEPS):
            comm.put(inbox, step, 1, right_neighbour(), signal=(flags, 0))
    else:
        comm.wait(flags, 1, 1)
        total = ct.load(inbox, STEPS, ())
        for step in range(STEPS):
            comm.wait(flags, 0, step + 1 - last_slack * (step == STEPS - 1))
            total += ct.load(inbox, step, ())
        ct.store(out, 0, total)


def test_forgotten_signals_still_order_and_the_last_is_still_judged():
    def main(world, slack):
        inbox, flags = world.zeros(STEPS + 1, ct.int32), world.zeros(2, ct.int32)
        out = np.zeros(1, np.int32)
        launch(world, stream, inbox, flags, out, slack, grid=(2,))
        return out[0]

    assert comm.run(main, 1, "cpu", (0,), check=True) == [STEPS + 1]
    with pytest.raises(comm.RaceError, match=rf"race on inbox\[{STEPS - 1}\]"):
        comm.run(main, 1, "cpu", (1,), check=True)
