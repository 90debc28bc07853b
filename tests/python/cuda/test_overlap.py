"""Communication among pipelined products, where a GPU's producer runs ahead of its consumers."""

import numpy as np
import pytest

import tilewire as ct
from tilewire.comm import CommError, CommTimeoutError

T = 64
TILE = (T, T)


def integers(seed, rows, columns):
    """Small enough that every product is exact."""
    return np.random.default_rng(seed).integers(-2, 3, (rows * T, columns * T)).astype(np.float16)


def exact(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def run(device, main, n_pes=2, timeout=20.0):
    return ct.comm.run(main, n_pes=n_pes, device=device.comm, timeout=timeout)


def right():
    return (ct.comm.my_pe() + 1) % ct.comm.n_pes()


def left_of(world):
    return (world.my_pe - 1) % world.n_pes


def step(a, b, row, k, total):
    return ct.mma(ct.load(a, (row, k), TILE), ct.load(b, (k, 0), TILE), total)


def product(a, b, row):
    total = ct.zeros(TILE, ct.float32)
    for k in range(ct.cdiv(a.shape[1], T)):
        total = step(a, b, row, k, total)
    return total


@ct.kernel
def through_one_slot(a, b, c, slot, full, free):
    total = ct.zeros(TILE, ct.float32)
    for k in range(a.shape[1] // T):
        ct.comm.wait(free, (0,), k)
        ct.comm.put(slot, (0, 0), ct.load(a, (0, k), TILE), pe=right(), signal=(full, (0,)))
        ct.comm.wait(full, (0,), k + 1)
        total = ct.mma(ct.load(slot, (0, 0), TILE), ct.load(b, (k, 0), TILE), total)
        ct.comm.signal(free, (0,), pe=(ct.comm.my_pe() - 1) % ct.comm.n_pes())
    ct.store(c, (0, 0), total)


def test_waits_and_signals_inside_the_k_loop(device):
    def main(world):
        a, b = integers(world.my_pe, 1, 8), integers(9, 8, 1)
        c, slot = world.zeros(TILE, ct.float32), world.zeros(TILE, ct.float16)
        flags = world.zeros(1, ct.int32), world.zeros(1, ct.int32)
        arguments = world.array(a), world.array(b), c, slot, *flags
        ct.launch(world.stream, (1,), through_one_slot, arguments)
        np.testing.assert_array_equal(c.numpy(), exact(integers(left_of(world), 1, 8), b))

    run(device, main, 3)


@ct.kernel
def multiply_the_neighbours_product(a, b, c, middle, ready):
    row = ct.bid(0)
    ct.store(middle, (row, 0), product(a, b, row).astype(ct.float16))
    ct.comm.signal(ready, (row,), pe=(ct.comm.my_pe() - 1) % ct.comm.n_pes())
    ct.comm.wait(ready, (row,), ct.comm.epoch(ready))
    theirs = ct.comm.peer(middle, right())
    ct.store(c, (row, 0), step(theirs, b, row, 0, ct.zeros(TILE, ct.float32)))


def test_a_signal_follows_a_stored_product(device):
    rows = 5

    def main(world):
        a, b = integers(world.my_pe, rows, 2), integers(9, 2, 1)
        c, middle = world.zeros((rows * T, T), ct.float32), world.zeros((rows * T, T), ct.float16)
        arguments = world.array(a), world.array(b), c, middle, world.zeros(rows, ct.int32)
        ct.launch(world.stream, (rows,), multiply_the_neighbours_product, arguments)
        theirs = exact(integers(1 - world.my_pe, rows, 2), b)
        np.testing.assert_array_equal(c.numpy(), exact(theirs, b[:T]))

    run(device, main)


@ct.kernel
def as_deep_as_the_flag_says(a, b, c, depth):
    row = ct.bid(0)
    ct.comm.signal(depth, (row,), pe=right(), value=row + 1)
    steps = ct.comm.wait(depth, (row,), 1)
    if steps == 2:
        return
    total = ct.zeros(TILE, ct.float32)
    for k in range(steps):
        total = step(a, b, row, k, total)
    ct.store(c, (row, 0), total + steps)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_both_roles_use_what_a_wait_saw(device, dtype):
    a, b = integers(0, 4, 4), integers(1, 4, 1)

    def main(world):
        c = world.zeros((4 * T, T), ct.float32)
        arguments = world.array(a), world.array(b), c, world.zeros(4, dtype)
        ct.launch(world.stream, (4,), as_deep_as_the_flag_says, arguments)
        return c.numpy().reshape(4, T, T)

    for c in run(device, main):
        for steps, rows in enumerate(a.reshape(4, T, -1), 1):
            expected = exact(rows[:, : steps * T], b[: steps * T]) + steps
            np.testing.assert_array_equal(c[steps - 1], 0 if steps == 2 else expected)


@ct.kernel
def take_rows_from_a_queue(a, b, c, queue):
    row = ct.atomic_add(ct.comm.peer(queue, 0), (0,), 1)
    while row < a.shape[0] // T:
        ct.comm.put(c, (row, 0), product(a, b, row), pe=0, op="add")
        row = ct.atomic_add(ct.comm.peer(queue, 0), (0,), 1)


def test_an_atomic_hands_out_products(device):
    a, b = integers(0, 7, 2), integers(1, 2, 1)

    def main(world):
        c = world.zeros((7 * T, T), ct.float32)
        arguments = world.array(a), world.array(b), c, world.zeros(1, ct.int32)
        ct.launch(world.stream, (2,), take_rows_from_a_queue, arguments)
        world.barrier()
        return c.numpy()

    np.testing.assert_array_equal(run(device, main)[0], exact(a, b))


@ct.kernel
def reduce_then_multiply(a, b, c):
    row = ct.bid(0)
    if row == 1:
        return
    total = ct.comm.all_reduce(product(a, b, row))
    ct.store(c, (row, 0), ct.mma(total.astype(ct.float16), ct.load(b, (0, 0), TILE), total))


def test_all_reduce_between_products(device):
    b = integers(9, 2, 1)

    def main(world):
        c = world.zeros((4 * T, T), ct.float32)
        arguments = world.array(integers(world.my_pe, 4, 2)), world.array(b), c
        ct.launch(world.stream, (4,), reduce_then_multiply, arguments)
        return c.numpy()

    total = sum(exact(integers(pe, 4, 2), b) for pe in range(2))
    expected = total + exact(total, b[:T])
    expected[T : 2 * T] = 0
    for c in run(device, main):
        np.testing.assert_array_equal(c, expected)


@ct.kernel
def wait_for_each_step(a, b, c, ready, pe):
    total = ct.zeros(TILE, ct.float32)
    for k in range(a.shape[1] // T):
        ct.comm.wait(ready, (k,), 1)
        total = step(ct.comm.peer(a, pe), b, 0, k, total)
    ct.store(c, (0, 0), total)


@pytest.mark.parametrize(
    ("ready", "pe", "error", "message"),
    [
        ([1, 1, 0, 1], 0, CommTimeoutError, r"ready\[2\]"),
        ([1, 1], 0, CommError, "flag index 2 is out of range"),
        ([1, 1, 1, 1], 5, CommError, "pe 5 is out of range"),
    ],
)
def test_a_failure_in_the_producer_ends_the_kernel(gpu, ready, pe, error, message):
    def main(world):
        a, b = world.array(integers(0, 1, 4)), world.array(integers(1, 4, 1))
        c, flags = world.zeros(TILE, ct.float32), world.array(np.int32(ready))
        ct.launch(world.stream, (3,), wait_for_each_step, (a, b, c, flags, pe))

    with pytest.raises(error, match=message):
        run(gpu, main, 1, timeout=0.2)


@ct.kernel
def count_own_signal(a, b, c, flags):
    ct.store(c, (0, 0), product(a, b, 0))
    ct.comm.signal(flags, (0,), pe=ct.comm.my_pe())
    seen = ct.comm.wait(flags, (0,), 0)
    ct.store(c, (1, 0), product(a, b, seen))


def test_a_wait_sees_the_blocks_own_signal(device):
    a, b = integers(0, 2, 1), integers(1, 1, 1)

    def main(world):
        c = world.zeros((2 * T, T), ct.float32)
        arguments = world.array(a), world.array(b), c, world.zeros(1, ct.int32)
        ct.launch(world.stream, (1,), count_own_signal, arguments)
        np.testing.assert_array_equal(c.numpy(), exact(a, b))

    run(device, main, 1)


@ct.kernel(cooperative=True)
def through_a_semaphore(a, b, c, inbox, filled, taken):
    me = ct.comm.my_pe()
    total = ct.zeros(TILE, ct.float32)
    for k in range(a.shape[1] // T):
        if ct.bid(0) == 0:
            ct.comm.wait(taken, (0,), k)
            ct.comm.put(inbox, (0, k), ct.load(a, (0, k), TILE), pe=me, signal=(filled, (0,)))
        else:
            ct.comm.wait(filled, (0,), 1)
            ct.comm.signal(filled, (0,), pe=me, value=-1)
            total = step(inbox, b, 0, k, total)
            ct.comm.signal(taken, (0,), pe=me)
    ct.store(c, (ct.bid(0), 0), total)


def test_a_flag_that_counts_down_is_not_awaited_early(device):
    a, b = integers(0, 1, 4), integers(1, 4, 1)

    def main(world):
        c, inbox = world.zeros((2 * T, T), ct.float32), world.zeros(a.shape, ct.float16)
        flags = world.zeros(1, ct.int32), world.zeros(1, ct.int32)
        arguments = world.array(a), world.array(b), c, inbox, *flags
        ct.launch(world.stream, (2,), through_a_semaphore, arguments)
        np.testing.assert_array_equal(c.numpy()[T:], exact(a, b))

    run(device, main, 1)


@ct.kernel
def serve_until_told_to_stop(requests, flags):
    served = 0
    while ct.load(requests, (0,), ()) == 0:
        served += 1
        ct.comm.wait(flags, (0,), served)


@ct.kernel
def reduce_until_all_agree(requests, flags):
    if ct.comm.my_pe() == 0:
        while ct.comm.all_reduce(ct.load(requests, (0,), ()) + 1) != 2:
            pass


@pytest.mark.parametrize("kernel", [serve_until_told_to_stop, reduce_until_all_agree])
def test_a_loop_around_a_failed_wait_ends(gpu, kernel):
    def main(world):
        ct.launch(world.stream, (1,), kernel, (world.zeros(1, ct.int32), world.zeros(1, ct.int32)))

    with pytest.raises(CommTimeoutError):
        run(gpu, main, timeout=0.2)


@ct.kernel(cooperative=True)
def reduce_then_meet(x, arrived):
    total = ct.comm.all_reduce(ct.load(x, (ct.bid(0),), (1,)))
    ct.comm.signal(arrived, (0,), pe=ct.comm.my_pe())
    ct.comm.wait(arrived, (0,), ct.num_blocks(0))
    ct.store(x, (ct.bid(0),), total)


def test_a_cooperative_grid_outnumbers_the_collectives_slots(device):
    values = np.arange(65, dtype=np.int32)

    def main(world):
        x = world.array(values)
        ct.launch(world.stream, (65,), reduce_then_meet, (x, world.zeros(1, ct.int32)))
        np.testing.assert_array_equal(x.numpy(), 2 * values)

    run(device, main)


@ct.kernel
def multiply_then_meet(a, b, c, arrived):
    total = product(a, b, ct.bid(0))
    ct.atomic_add(arrived, (0,), 1)
    while ct.atomic_add(arrived, (0,), 0) < ct.num_blocks(0):
        pass
    ct.store(c, (ct.bid(0), 0), total)


def test_a_grid_of_one_wave_runs_together(device):
    a, b, c = integers(0, 2, 1), integers(1, 1, 1), np.zeros((2 * T, T), np.float32)
    device.run((2,), multiply_then_meet, a, b, c, np.zeros(1, np.int32))
    np.testing.assert_array_equal(c, exact(a, b))


@ct.kernel
def running_sums(a, b, c, done):
    row, epoch = ct.bid(0), ct.comm.epoch(done)
    total = ct.comm.all_reduce(product(a, b, row))
    if row > 0:
        ct.comm.wait(done, (row - 1,), epoch)
        total += ct.comm.get(c, (row - 1, 0), TILE, pe=right())
    ct.store(c, (row, 0), total)
    ct.comm.signal(done, (row,), pe=right(), value=epoch, op="set")


def test_each_block_waits_for_the_one_before_on_another_pe(device):
    rows = 70  # more than a partition's CTAs, and than the collectives' slots
    a = integers(0, rows, 1)

    def main(world):
        c, done = world.zeros((rows * T, T), ct.float32), world.zeros(rows, ct.int32)
        for seed in (1, 2):
            b = integers(seed, 1, 1)
            ct.launch(
                world.stream, (rows,), running_sums, (world.array(a), world.array(b), c, done)
            )
            world.barrier()
            expected = 2 * exact(a, b).reshape(rows, T, T).cumsum(0)
            np.testing.assert_array_equal(c.numpy(), expected.reshape(-1, T))

    run(device, main)


@ct.kernel
def signal_by_wide_numbers(flags, index: ct.ScalarInt64, pe: ct.ScalarInt64):
    ct.comm.signal(flags, (index,), pe=pe)


@pytest.mark.parametrize(("index", "pe"), [(2**32, 0), (0, 2**32)])
def test_a_wide_pe_or_flag_index_does_not_wrap_into_range(device, index, pe):
    def main(world):
        flags = world.zeros((4,), ct.int32)
        ct.launch(world.stream, (1,), signal_by_wide_numbers, (flags, index, pe))
        world.synchronize()

    with pytest.raises(ct.comm.CommError, match="2147483647"):
        ct.comm.run(main, n_pes=2, device=device.comm)


@ct.kernel
def drain_a_queue(head, done, count):
    item = ct.atomic_add(head, 0, 1)
    while item < count:
        ct.store(done, (item,), 1)
        item = ct.atomic_add(head, 0, 1)


def test_a_loop_that_works_has_no_deadline(gpu):
    count = 100_000

    def main(world):
        head, done = world.zeros((1,), ct.int32), world.zeros((count,), ct.int32)
        ct.launch(world.stream, (1,), drain_a_queue, (head, done, count))
        return done.numpy().sum()

    assert ct.comm.run(main, n_pes=1, device=gpu.comm, timeout=0.02) == [count]
