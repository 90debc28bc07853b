"""`check=True` finds each planted bug whatever the schedule, and nothing in correct programs."""

import inspect
import re
import threading
import time

import numpy as np
import planted_bugs
import pytest
from pe_checks import launch, right_neighbour
from planted_bugs import BUGS

import tilewire as ct
from tilewire import comm

SEEDS = [None, None, None, *range(1, 13)]


def run(bug, fixed, seed):
    comm.run(bug.main, 3, args=(bug.kernel, fixed), check=True, seed=seed, timeout=20)


def marked_lines(kernel):
    lines, first = inspect.getsourcelines(kernel.__wrapped__)
    return {first + i for i, line in enumerate(lines) if line.endswith("# !\n")}


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_on_every_run(name):
    bug = BUGS[name]
    for seed in SEEDS:
        with pytest.raises(bug.error) as caught:
            run(bug, False, seed)
        report = caught.value.message
        assert re.search(bug.finding, report), (seed, report)
        assert re.search(bug.cure, report.partition("Likely cure")[2]), (seed, report)
        named = re.findall(rf"at {re.escape(planted_bugs.__file__)}:(\d+)", report)
        assert marked_lines(bug.kernel) <= set(map(int, named)), (seed, report)


@pytest.mark.parametrize("name", BUGS)
def test_its_fixed_version_is_not(name):
    for seed in SEEDS:
        run(BUGS[name], True, seed)


@ct.kernel
def send_right(inbox):
    comm.put(inbox, (1, 0), ct.ones((2, 4), ct.int32), right_neighbour())


def test_a_report_names_both_sides():
    def main(world):
        inbox = world.zeros((6, 8), ct.int32)
        if world.my_pe == 0:
            launch(world, send_right, inbox)
        else:
            time.sleep(0.1)
            inbox[1:3].numpy()

    with pytest.raises(comm.RaceError) as caught:
        comm.run(main, 2, check=True, seed=None)

    put_line = inspect.getsourcelines(send_right.__wrapped__)[1] + 2
    copy_line = inspect.getsourcelines(main)[1] + 6
    report = caught.value.message
    assert (
        f"write  by PE 0, block (0, 0, 0) of kernel 'send_right' at {__file__}:{put_line}" in report
    )
    assert f"read   by PE 1, numpy() on the host at {__file__}:{copy_line}" in report
    assert "of PE 1" in report


def test_a_race_cannot_be_caught_and_forgotten():
    def main(world):
        inbox = world.zeros((6, 8), ct.int32)
        try:
            launch(world, send_right, inbox)
            inbox.numpy()
            world.barrier()
        except comm.CommError:
            return "stopped"

    assert comm.run(main, 2, check=True) == ["stopped"] * 2


def test_registered_memory_is_watched():
    def main(world, meets):
        inbox = world.register(np.zeros((6, 8), np.int32))
        launch(world, send_right, inbox)
        if meets:
            world.barrier()
        return inbox.numpy().sum()

    assert comm.run(main, 2, args=(True,), check=True) == [8, 8]
    with pytest.raises(comm.RaceError):
        comm.run(main, 2, args=(False,), check=True)


def test_values_that_look_like_blank_memory_are_no_finding():
    @ct.kernel
    def copy(x, out):
        ct.store(out, 0, ct.load(x, 0, 8))

    def main(world):
        out = np.zeros(8, np.int32)
        launch(world, copy, world.array(np.full(8, 0x7FB57FB5, np.int32)), out)
        return out[0]

    assert comm.run(main, 1, check=True) == [0x7FB57FB5]


@ct.kernel
def write_some_and_read(x, out, written: int, read: int):
    index = ct.arange(8, dtype=ct.int32)
    ct.scatter(x, index, 1, mask=index < written)
    ct.store(out, 0, ct.gather(x, index, mask=index < read))


@pytest.mark.parametrize(
    ("dtype", "size", "written", "missing"),
    [
        ("i1", 8, 1, "1:8"),
        ("i1", 3, 0, "0:3"),
        ("i1", 7, 6, "6"),
        ("f2", 2, 1, "1"),
        ("f2", 1, 0, "0"),
    ],
)
def test_an_unwritten_element_is_told_from_its_neighbours(dtype, size, written, missing):
    def main(world, read):
        x = world.empty(size, np.dtype(dtype))
        launch(world, write_some_and_read, x, np.zeros(8, dtype), written, read)

    comm.run(main, 1, args=(written,), check=True)
    with pytest.raises(comm.RaceError, match=rf"read of x\[{missing}\] of PE 0, which nothing"):
        comm.run(main, 1, args=(size,), check=True)


@ct.kernel
def touch_scattered(x, index, way: ct.Constant[str]):
    there, places = comm.peer(x, 0), ct.load(index, 0, 64)
    if way == "gather":
        ct.store(index, 0, ct.gather(there, places))
    elif way == "scatter":
        ct.scatter(there, places, 1)
    else:
        ct.atomic_add(there, places, 1)


@pytest.mark.parametrize("first", ["gather", "scatter", "add"])
@pytest.mark.parametrize("second", ["gather", "scatter", "add"])
def test_scattered_accesses_race_on_just_the_element_that_they_share(first, second):
    def main(world, share):
        x = world.zeros(4096, ct.int32)
        index = np.random.default_rng(0).permutation(4096).astype("i4")[64 * world.my_pe :][:64]
        index[40] = 4096 if not share else 777
        if world.my_pe == 1:
            first_is_done.wait(20)
        launch(world, touch_scattered, x, index, (first, second)[world.my_pe])
        first_is_done.set()

    first_is_done = threading.Event()
    comm.run(main, 2, args=(first == second != "scatter",), check=True)
    if not first == second != "scatter":
        first_is_done.clear()
        with pytest.raises(comm.RaceError, match=r"race on x\[777\] of PE 0"):
            comm.run(main, 2, args=(True,), check=True)


def test_a_barrier_of_one_team_orders_nothing_for_another():
    def main(world, whole):
        inbox = world.zeros((6, 8), ct.int32)
        pair, _ = world.split_2d(2)
        launch(world, send_right, inbox)
        (world if whole else pair).barrier()
        inbox.numpy()

    comm.run(main, 4, args=(True,), check=True)
    with pytest.raises(comm.RaceError):
        comm.run(main, 4, args=(False,), check=True)


@ct.kernel
def add_under_a_lock(lock, total, unlock_order: ct.Constant):
    while ct.atomic_cas(comm.peer(lock, 0), 0, 0, 1) != 0:
        pass
    comm.put(total, 0, comm.get(total, 0, 1, 0) + 1, 0)
    ct.atomic_xchg(comm.peer(lock, 0), 0, 0, memory_order=unlock_order)


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
def test_a_lock_orders_its_holders(seed):
    def main(world, order):
        lock, total = world.zeros(1, ct.int32), world.zeros(1, ct.int32)
        launch(world, add_under_a_lock, lock, total, order, grid=(5,))
        world.barrier()
        return total.numpy()[0]

    assert comm.run(main, 3, args=(ct.MemoryOrder.RELEASE,), check=True, seed=seed) == [15, 0, 0]
    with pytest.raises(comm.RaceError, match="total"):
        comm.run(main, 3, args=(ct.MemoryOrder.RELAXED,), check=True, seed=seed)


@ct.kernel
def read_all_if_all_have_come(inbox, flags, out, way: ct.Constant[str]):
    if comm.my_pe() > 0:
        comm.put(inbox, comm.my_pe() - 1, ct.ones(4, ct.int32), 0, signal=(flags, 0))
        return
    while ct.atomic_add(flags, 0, 0, memory_order=ct.MemoryOrder.RELAXED) < 2:
        pass
    seen = comm.wait(flags, 0, 1)
    if way == "memory":
        ct.store(out, 8, seen)
        seen = ct.load(out, 8, ())
    if way == "mask":
        index = ct.arange(8, dtype=ct.int32)
        ct.store(out, 0, ct.gather(inbox, index, mask=seen // 2 > 0))
    elif way == "loop":
        for _ in range(1, seen):
            ct.store(out, 0, ct.load(inbox, 0, 8))
    elif seen != 1 if way == "not one" else seen >= 2:
        ct.store(out, 0, ct.load(inbox, 0, 8))


@pytest.mark.parametrize("way", ["branch", "not one", "loop", "mask", "memory"])
def test_a_block_may_rely_on_a_value_that_steers_it(way):
    def main(world):
        inbox, flags, out = world.zeros(8, ct.int32), world.zeros(1, ct.int32), np.zeros(9, "i4")
        launch(world, read_all_if_all_have_come, inbox, flags, out, way)
        return out[:8].sum()

    assert comm.run(main, 3, check=True) == [8, 0, 0]


@ct.kernel
def send_on_credit(inbox, flags, out, count: int, slack: int):
    block = ct.bid(0)
    if block < count:
        comm.wait(flags, 0, block - 8)
        comm.put(inbox, block, 1, right_neighbour(), signal=(flags, 0))
    else:
        comm.wait(flags, 0, count - slack)
        ct.store(out, 0, ct.load(inbox, 0, 2048))


@ct.kernel
def count_down(inbox, flags, out, count: int, slack: int):
    block = ct.bid(0)
    if block < count:
        comm.put(inbox, block, 1, right_neighbour())
        comm.signal(flags, 0, right_neighbour(), -1)
    else:
        comm.wait(flags, 0, slack - count, "le")
        ct.store(out, block - count, ct.load(inbox, block - count, ()))


@ct.kernel
def pass_through_a_semaphore(inbox, flags, out, count: int, slack: int):
    for i in range(count):
        if ct.bid(0) == 0:
            comm.put(inbox, i, 1, right_neighbour(), signal=(flags, 0))
        else:
            comm.wait(flags, 0, 1 - slack * (i == count - 1))
            comm.signal(flags, 0, comm.my_pe(), -1)
            ct.store(out, i, ct.load(inbox, i, ()))


@pytest.mark.parametrize(
    ("kernel", "count", "blocks"),
    [(send_on_credit, 300, 301), (count_down, 1000, 2000), (pass_through_a_semaphore, 1000, 2)],
)
def test_a_flag_with_many_signals_and_waits_is_still_judged_to_the_signal(kernel, count, blocks):
    def main(world, slack):
        inbox, flags = world.zeros(count, ct.int32), world.zeros(1, ct.int32)
        out = np.zeros(count, np.int32)
        launch(world, kernel, inbox, flags, out, count, slack, grid=(blocks,))
        return out.sum()

    assert comm.run(main, 2, args=(0,), check=True) == [count] * 2
    with pytest.raises(comm.RaceError, match=r"race on .*inbox"):
        comm.run(main, 2, args=(1,), check=True)


@pytest.mark.parametrize("blocks", [1, 3])
def test_a_count_may_be_completed_by_a_pe_that_is_a_launch_ahead(blocks):
    """The wait seems to acquire that PE's next signal, until the late one comes."""

    @ct.kernel
    def meet(count, rows, seen):
        epoch = comm.epoch(count)
        if ct.bid(0) == 0:
            ct.store(comm.multicast(rows), (epoch & 1, comm.my_pe()), epoch)
            comm.signal(comm.multicast(count), (0,))
        comm.wait(count, (0,), epoch * comm.n_pes())
        if ct.bid(0) == 0:
            ct.store(seen, (0, 0), ct.load(rows, (epoch & 1, 0), (1, 4)))

    def main(world):
        count, rows = world.zeros((1,), ct.int32), world.zeros((2, 4), ct.int32)
        seen = np.zeros((1, 4), np.int32)
        for _ in range(12):
            ct.launch(None, (blocks,), meet, (count, rows, seen))
        return seen[0].tolist()

    for seed in range(1, 41):
        assert comm.run(main, 4, check=True, seed=seed) == [[12] * 4] * 4


def test_fences_order_the_rounds_of_two_senders():
    @ct.kernel
    def gather_in_rounds(inbox, flags, out):
        me = comm.my_pe()
        for step in range(50):
            if me > 0:
                comm.wait(flags, 0, step)
                comm.put(inbox, 2 * step + me - 1, 1, 0)
                comm.fence()
                ct.atomic_add(comm.peer(flags, 0), 0, 1, memory_order=ct.MemoryOrder.RELAXED)
            else:
                comm.wait(flags, 0, 2 * step + 2)
                ct.store(out, step, ct.load(inbox, step, 2))
                comm.fence()
                for pe in range(1, 3):
                    ct.atomic_add(comm.peer(flags, pe), 0, 1, memory_order=ct.MemoryOrder.RELAXED)

    def main(world):
        inbox, flags, out = (
            world.zeros(100, ct.int32),
            world.zeros(1, ct.int32),
            np.zeros(100, "i4"),
        )
        launch(world, gather_in_rounds, inbox, flags, out)
        return out.sum()

    assert comm.run(main, 3, check=True) == [100, 0, 0]


@pytest.mark.parametrize("owner", [64, 71])
def test_a_fence_orders_no_more_on_the_last_pes(owner):
    @ct.kernel
    def tell_a_third(inbox, flags, out):
        if comm.my_pe() == 0:
            comm.put(inbox, 0, 1, owner)
            comm.fence()
            ct.atomic_add(comm.peer(flags, 2), 0, 1, memory_order=ct.MemoryOrder.RELAXED)
        if comm.my_pe() == 2:
            comm.wait(flags, 0, 1)
            ct.store(out, 0, comm.get(inbox, 0, 1, owner))

    def main(world):
        inbox, flags = world.zeros(1, ct.int32), world.zeros(1, ct.int32)
        launch(world, tell_a_third, inbox, flags, np.zeros(1, "i4"))

    with pytest.raises(comm.RaceError, match=r"fence\(\) orders only"):
        comm.run(main, 72, check=True)


def test_a_cooperative_block_may_wait_for_a_later_one():
    @ct.kernel(cooperative=True)
    def backwards(flags, out):
        if ct.bid(0) < 3:
            comm.wait(flags, ct.bid(0) + 1, 1)
        ct.store(out, 0, ct.load(out, 0, 1) * 10 + ct.bid(0))
        comm.signal(flags, ct.bid(0), comm.my_pe())

    def main(world):
        out = np.zeros(1, np.int32)
        launch(world, backwards, world.zeros(4, ct.int32), out, grid=(4,))
        return out[0]

    assert comm.run(main, 2, check=True) == [3210, 3210]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"check": True, "device": "cuda"}, "runs on the CPU"),
        ({"seed": 0}, "positive integer"),
        ({"seed": 2**64}, "positive integer"),
    ],
)
def test_what_cannot_be_checked_is_refused(options, text):
    with pytest.raises(ValueError, match=text):
        comm.run(print, **options)
