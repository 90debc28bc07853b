"""Programs with one bug each. With `fixed`, each is correct.

A `main` takes the world and `fixed`. `finding` and `cure` are patterns for the checker's report,
and the lines that it must name end in a `# !` comment.
"""

import dataclasses
import time

import numpy as np
from pe_checks import launch, right_neighbour

import tilewire as ct
from tilewire import comm

Fixed = ct.Constant[bool]
N = 8
ACQUIRE, RELEASE, RELAXED = ct.MemoryOrder.ACQUIRE, ct.MemoryOrder.RELEASE, ct.MemoryOrder.RELAXED


@dataclasses.dataclass
class Bug:
    main: object
    kernel: object
    finding: str
    cure: str
    error: type


BUGS = {}


def planted(finding, cure, main=None, error=comm.RaceError):
    def register(kernel):
        name = kernel.__wrapped__.__name__
        BUGS[name] = Bug(main or launches(), kernel, finding, cure, error)
        return kernel

    return register


def arrays(world):
    return (
        world.zeros((4 * N,), ct.int32),
        world.zeros((4,), ct.int32),
        np.zeros(4 * N, np.int32),
    )


def launches(times=1, blocks=1, between=lambda world, fixed: None):
    def main(world, kernel, fixed):
        inbox, flags, out = arrays(world)
        for _ in range(times):
            launch(world, kernel, inbox, flags, out, fixed, grid=(blocks,))
            between(world, fixed)

    return main


@ct.function
def ones():
    return ct.ones((N,), ct.int32)


@ct.function
def left_neighbour():
    return (comm.my_pe() + comm.n_pes() - 1) % comm.n_pes()


RACE = r"race on inbox\[0:8\] of PE \d"


@planted(RACE, "is sent before this write")
@ct.kernel
def signal_before_its_put(inbox, flags, out, fixed: Fixed):
    if not fixed:
        comm.signal(flags, 0, right_neighbour())
    comm.put(inbox, 0, ones(), right_neighbour())  # !
    if fixed:
        comm.signal(flags, 0, right_neighbour())
    comm.wait(flags, 0, 1)
    ct.store(out, 0, ct.load(inbox, 0, N))  # !


@planted(RACE, "waits for nothing")
@ct.kernel
def read_with_no_wait(inbox, flags, out, fixed: Fixed):
    comm.put(inbox, 0, ones(), right_neighbour(), signal=(flags, 0))  # !
    if fixed:
        comm.wait(flags, 0, 1)
    ct.store(out, 0, ct.load(inbox, 0, N))  # !


@planted(RACE, "let the reader signal when it is done")
@ct.kernel
def slot_reused_with_no_acknowledgement(inbox, flags, out, fixed: Fixed):
    for step in range(2):
        if fixed:
            comm.wait(flags, 2, step)
        comm.put(inbox, 0, ones(), right_neighbour(), signal=(flags, step))  # !
        comm.wait(flags, step, 1)
        ct.store(out, step, ct.load(inbox, 0, N))  # !
        comm.signal(flags, 2, left_neighbour())


def clear_and_meet(world, kernel, fixed):
    inbox, flags, out = arrays(world)
    for _ in range(2):
        launch(world, kernel, inbox, flags, out, fixed)
        world.barrier()
        flags.copy_from(0)
        if fixed:
            world.barrier()


@planted(r"race on .*flags.* of PE \d", "clear a flag only where a barrier", clear_and_meet)
@ct.kernel
def flags_cleared_after_the_barrier(inbox, flags, out, fixed: Fixed):
    comm.signal(flags, 0, right_neighbour())  # !
    comm.wait(flags, 0, 1)


@planted(r"race on flags\[0\] of PE \d", "clear a flag only where a barrier")
@ct.kernel
def flag_cleared_by_a_signal(inbox, flags, out, fixed: Fixed):
    comm.signal(flags, 0, comm.my_pe(), 0, "set")  # !
    if fixed:
        comm.barrier()
    comm.signal(flags, 0, right_neighbour())  # !


@planted(RACE, "a value that the flag already had", launches(2, 1, lambda w, _: w.barrier()))
@ct.kernel
def flag_value_reused_by_the_next_launch(inbox, flags, out, fixed: Fixed):
    comm.put(inbox, 0, ones(), right_neighbour(), signal=(flags, 0))  # !
    comm.wait(flags, 0, comm.epoch(flags) if fixed else 1)
    ct.store(out, 0, ct.load(inbox, 0, N))  # !


@planted(r"race on flags\[0\]", "BLOCK covers no other block", launches(blocks=2))
@ct.kernel
def scope_too_narrow(inbox, flags, out, fixed: Fixed):
    scope = ct.MemoryScope.DEVICE if fixed else ct.MemoryScope.BLOCK
    ct.atomic_add(flags, 0, 1, memory_scope=scope)  # !


def meet_if_fixed(world, fixed):
    if fixed:
        world.barrier()


@planted(RACE, "refills memory that may still be read", launches(2, 1, meet_if_fixed))
@ct.kernel
def buffer_refilled_while_a_peer_reads_it(inbox, flags, out, fixed: Fixed):
    ct.store(inbox, 0, ones() * comm.epoch(flags))  # !
    comm.signal(flags, comm.epoch(flags), right_neighbour())
    comm.wait(flags, comm.epoch(flags), 1)
    ct.store(out, 0, comm.get(inbox, 0, N, left_neighbour()))  # !


def refill_on_the_host(world, kernel, fixed):
    inbox, flags, out = arrays(world)
    launch(world, kernel, inbox, flags, out, fixed)
    meet_if_fixed(world, fixed)
    inbox.copy_from(1)


@planted(r"race on .*inbox.* of PE \d", r"call world.barrier\(\)", refill_on_the_host)
@ct.kernel
def host_refills_what_a_peer_reads(inbox, flags, out, fixed: Fixed):
    ct.store(out, 0, comm.get(inbox, 0, N, left_neighbour()))  # !


def read_on_the_host(world, kernel, fixed):
    inbox, flags, out = arrays(world)
    launch(world, kernel, inbox, flags, out, fixed)
    world.barrier() if fixed else world.synchronize()
    inbox.numpy()


@planted(r"race on .*inbox.* of PE \d", r"call world.barrier\(\)", read_on_the_host)
@ct.kernel
def host_reads_before_the_put_has_come(inbox, flags, out, fixed: Fixed):
    comm.put(inbox, 0, ones(), right_neighbour())  # !


@planted(r"race on inbox\[\d+:\d+\] of PE \d", "the full count")
@ct.kernel
def wait_for_one_of_two_senders(inbox, flags, out, fixed: Fixed):
    comm.put(inbox, 0, ones(), right_neighbour(), signal=(flags, 0))  # !
    comm.put(inbox, 1, ones(), left_neighbour(), signal=(flags, 0))
    comm.wait(flags, 0, 2 if fixed else 1)
    ct.store(out, 0, ct.load(inbox, 0, N))  # !


def hear_two_senders_late(world, kernel, fixed):
    """Both signals have come before PE 0 looks, so the timing hides the bug."""
    inbox, flags, out = arrays(world)
    world.prepare(kernel, (inbox, flags, out, fixed))
    if world.my_pe == 0:
        time.sleep(0.003)
    launch(world, kernel, inbox, flags, out, fixed)


def planted_among_two_senders(name, await_count):
    def kernel(inbox, flags, out, fixed: Fixed):
        if comm.my_pe() > 0:
            comm.put(inbox, comm.my_pe() - 1, ones(), 0, signal=(flags, 0))  # !
        else:
            await_count(flags, out, 2 if fixed else 1)
            ct.store(out, 0, ct.load(inbox, 0, 2 * N))  # !

    kernel.__name__ = f"one_of_two_senders_by_{name}"
    planted(r"race on inbox\[\d+:\d+\]", "the full count", hear_two_senders_late)(ct.kernel(kernel))


def a_wait_whose_value_is_stored(flags, out, count):
    ct.store(out, 3 * N, comm.wait(flags, 0, count) + 1)


def a_wait_whose_value_is_bounded(flags, out, count):
    if comm.wait(flags, 0, count) > 5:
        ct.store(out, 3 * N, -1)


def a_loop_of_loads(flags, out, count):
    while ct.load(flags, 0, (), memory_order=ACQUIRE, memory_scope=ct.MemoryScope.DEVICE) < count:
        pass


def a_loop_of_atomics(flags, out, count):
    while count > ct.atomic_add(flags, 0, 0):
        pass


def a_loop_that_carries_the_value(flags, out, count):
    seen = ct.atomic_cas(flags, 0, 0, 0)
    while seen < count + ct.bid(0):
        seen = ct.atomic_or(flags, 0, 0)
    ct.store(out, 3 * N, seen)


for way in (
    a_wait_whose_value_is_stored,
    a_wait_whose_value_is_bounded,
    a_loop_of_loads,
    a_loop_of_atomics,
    a_loop_that_carries_the_value,
):
    planted_among_two_senders(way.__name__, way)


def planted_in_a_mask(name, arrive, await_mask):
    """PEs 1 and 2 each put, and change their bit. The bug is a wait that PE 2 can end alone."""

    def kernel(inbox, flags, out, fixed: Fixed):
        me = comm.my_pe()
        if me > 0:
            comm.put(inbox, me - 1, ones(), 0)  # !
        arrive(comm.peer(flags, 0), 1 << me)
        if me == 0:
            await_mask(flags, 7 if fixed else 5)
            ct.store(out, 0, ct.load(inbox, 0, 2 * N))  # !

    kernel.__name__ = f"mask_lacks_a_bit_{name}"
    cure = "the full count|is sent before"
    planted(r"race on inbox\[\d+:\d+\]", cure, hear_two_senders_late)(ct.kernel(kernel))


def by_or(flags, bit):
    ct.atomic_or(flags, 0, bit)


def by_xor(flags, bit):
    ct.atomic_xor(flags, 0, bit)


def by_add(flags, bit):
    ct.atomic_add(flags, 0, bit)


def by_or_of_a_tile(flags, bit):
    ct.atomic_or(flags, ct.arange(2, dtype=ct.int32), bit)


def in_a_wait(flags, mask):
    comm.wait(flags, 0, mask)


def in_a_wait_for_any(flags, mask):
    comm.wait_any(flags, mask - 1, "gt")


def in_a_test(flags, mask):
    tries = 0
    while not comm.test(flags, 0, mask):
        tries += 1
    ct.store(flags, 3, tries)


def in_a_poll(flags, mask):
    while ct.atomic_or(flags, 0, 0) & mask != mask:
        pass


def in_a_poll_of_each_bit(flags, mask):
    for pe in range(3):
        while mask >> pe & 1 != 0 and ct.atomic_or(flags, 0, 0) >> pe & 1 == 0:
            pass


for way in (in_a_wait, in_a_wait_for_any, in_a_test, in_a_poll, in_a_poll_of_each_bit):
    planted_in_a_mask(way.__name__, by_or, way)
for way in (by_xor, by_add, by_or_of_a_tile):
    planted_in_a_mask(way.__name__, way, in_a_poll)


def with_flags_of(value):
    def main(world, kernel, fixed):
        inbox, _, out = arrays(world)
        launch(world, kernel, inbox, world.array(np.full(4, value, np.int32)), out, fixed)

    return main


@planted(r"race on inbox\[\d+:\d+\]", "the full count|is sent before", with_flags_of(7))
@ct.kernel
def mask_not_cleared_to_its_last_bit(inbox, flags, out, fixed: Fixed):
    me = comm.my_pe()
    comm.put(inbox, me, ones(), 2)  # !
    ct.atomic_and(comm.peer(flags, 2), 0, ~(1 << me))
    if me == 2:
        comm.wait(flags, 0, 0 if fixed else 1, "le")
        ct.store(out, 0, ct.load(inbox, 0, 4 * N))  # !


@planted(RACE, "the full count|is sent before", hear_two_senders_late)
@ct.kernel
def two_senders_share_a_bit(inbox, flags, out, fixed: Fixed):
    me = comm.my_pe()
    if me == 1:
        comm.put(inbox, 0, ones(), 0)  # !
    if me > 0:
        ct.atomic_or(comm.peer(flags, 0), 0, me if fixed else 3)
    else:
        comm.wait(flags, 0, 3, "eq")
        ct.store(out, 0, ct.load(inbox, 0, N))  # !


@planted(r"race on inbox\[\d+:\d+\]", "a value that the flag already had|refills|the full count")
@ct.kernel
def mask_not_cleared_between_rounds(inbox, flags, out, fixed: Fixed):
    me = comm.my_pe()
    for step in range(3):
        comm.wait(flags, 1, step)
        comm.put(inbox, me, ones(), 0)  # !
        ct.atomic_or(comm.peer(flags, 0), 0, 1 << me)
        if me == 0:
            comm.wait(flags, 0, 7, "eq")
            ct.store(out, 0, ct.load(inbox, 0, 4 * N))  # !
            ct.atomic_and(flags, 0, 0 if fixed else 3)
            comm.signal(comm.multicast(flags), 1)


def planted_in_an_extreme(update, sign, cmp):
    """PE 1 puts, and gives the most extreme value. The bug is a wait that a lesser one can end."""

    def kernel(inbox, flags, out, fixed: Fixed):
        me = comm.my_pe()
        if me == 1:
            comm.put(inbox, 0, ones(), 0)  # !
        update(comm.peer(flags, 0), 0, sign * (9 if me == 1 else me + 1))
        if me == 0:
            comm.wait(flags, 0, sign * (9 if fixed else 3), cmp)
            ct.store(out, 0, ct.load(inbox, 0, N))  # !

    kernel.__name__ = f"lesser_value_ends_a_wait_for_{cmp}"
    planted(RACE, "the full count|does not come from", hear_two_senders_late)(ct.kernel(kernel))


planted_in_an_extreme(ct.atomic_max, 1, "ge")
planted_in_an_extreme(ct.atomic_min, -1, "le")


def planted_in_a_relay(name, pass_on, value):
    """PE 1's release reaches PE 0 through a relaxed atomic of PE 2's, and not through a store."""

    def kernel(inbox, flags, out, fixed: Fixed):
        flag = comm.peer(flags, 0)
        if comm.my_pe() == 1:
            comm.put(inbox, 0, ones(), 0)  # !
            ct.atomic_add(flag, 0, 1)
        elif comm.my_pe() == 2:
            while ct.atomic_add(flag, 0, 0, memory_order=RELAXED) == 0:
                pass
            if fixed:
                pass_on(flag)
            else:
                ct.store(flag, 0, value, memory_order=RELAXED, memory_scope=ct.MemoryScope.DEVICE)
        else:
            comm.wait(flags, 0, value, "ge" if value > 0 else "le")
            ct.store(out, 0, ct.load(inbox, 0, N))  # !

    kernel.__name__ = f"store_for_a_relaxed_{name}"
    planted(RACE, "one end is relaxed")(ct.kernel(kernel))


def relaxed(update, *operands):
    return lambda flag: update(flag, 0, *operands, memory_order=RELAXED)


planted_in_a_relay("add", relaxed(ct.atomic_add, 2), 2)
planted_in_a_relay("subtraction", relaxed(ct.atomic_add, -3), -2)
planted_in_a_relay("or", relaxed(ct.atomic_or, 2), 2)
planted_in_a_relay("xor", relaxed(ct.atomic_xor, 3), 2)
planted_in_a_relay("max", relaxed(ct.atomic_max, 2), 2)
planted_in_a_relay("min", relaxed(ct.atomic_min, -2), -2)
planted_in_a_relay("xchg", relaxed(ct.atomic_xchg, 2), 2)
planted_in_a_relay("cas", relaxed(ct.atomic_cas, 1, 2), 2)


def planted_in_a_lock(name, take):
    def kernel(inbox, flags, out, fixed: Fixed):
        take(flags, fixed)
        ct.store(inbox, 0, ct.load(inbox, 0, N) + 1)  # !
        ct.atomic_xchg(flags, 0, 0)

    kernel.__name__ = f"lock_{name}"
    planted(RACE, "to take a lock", launches(blocks=4))(ct.kernel(kernel))


def tested_and_then_set(lock, fixed):
    while True:
        while ct.atomic_add(lock, 0, 0) != 0:
            pass
        found = ct.atomic_xchg(lock, 0, 1)
        if not fixed or found == 0:
            break


def tested_relaxed_and_then_set(lock, fixed):
    while True:
        while ct.atomic_add(lock, 0, 0, memory_order=RELAXED) != 0:
            pass
        found = ct.atomic_xchg(lock, 0, 1, memory_order=ACQUIRE)
        if not fixed or found == 0:
            break


def awaited_and_then_swapped(lock, fixed):
    while True:
        comm.wait(lock, 0, 0, "eq")
        found = ct.atomic_cas(lock, 0, 0, 1)
        if not fixed or found == 0:
            break


for way in (tested_and_then_set, tested_relaxed_and_then_set, awaited_and_then_swapped):
    planted_in_a_lock(way.__name__, way)


def with_overlapping_arguments(world, kernel, fixed):
    whole = np.zeros(4 * N, np.int32)
    launch(world, kernel, whole, whole[N:], fixed, grid=(2,))


@planted(r"race on (whole\[8:16\]|tail\[0:8\])", "own elements", with_overlapping_arguments)
@ct.kernel
def two_names_for_one_tile(whole, tail, fixed: Fixed):
    if ct.bid(0) == 0:
        ct.store(whole, 0 if fixed else 1, ones())  # !
    else:
        ct.store(tail, 0, ones())  # !


@planted(RACE, "does not come from this writer|is sent before this write")
@ct.kernel
def wait_on_the_wrong_flag(inbox, flags, out, fixed: Fixed):
    comm.signal(flags, 1, left_neighbour())
    comm.put(inbox, 0, ones(), right_neighbour(), signal=(flags, 0))  # !
    comm.wait(flags, 0 if fixed else 1, 1)
    ct.store(out, 0, ct.load(inbox, 0, N))  # !


@planted(RACE, "is sent before this write|does not come from this writer", launches(blocks=2))
@ct.kernel
def one_block_signals_for_another(inbox, flags, out, fixed: Fixed):
    if ct.bid(0) == 0:
        comm.put(inbox, 0, ones(), right_neighbour())  # !
    if ct.bid(0) == (0 if fixed else 1):
        comm.signal(flags, 0, right_neighbour())
    if ct.bid(0) == 1:
        comm.wait(flags, 0, 1)
        ct.store(out, 0, ct.load(inbox, 0, N))  # !


@planted(RACE, "give each writer its own elements")
@ct.kernel
def two_pes_write_one_slot(inbox, flags, out, fixed: Fixed):
    comm.put(inbox, comm.my_pe() if fixed else 0, ones(), 0)  # !


@planted(r"race on out\[0:8\]", "give each block its own elements", launches(blocks=2))
@ct.kernel
def two_blocks_write_one_tile(inbox, flags, out, fixed: Fixed):
    ct.store(out, ct.bid(0) if fixed else 0, ones())  # !


@planted(r"race on .*out\[.*\]", "give each block its own elements", launches(blocks=2))
@ct.kernel
def scatters_that_collide(inbox, flags, out, fixed: Fixed):
    stride = 2 * N if fixed else N
    ct.scatter(out, ct.bid(0) * stride + 2 * ct.arange(N, dtype=ct.int32), ones())  # !


@planted(RACE, ".")
@ct.kernel
def sum_by_get_and_put(inbox, flags, out, fixed: Fixed):
    if fixed:
        comm.put(inbox, 0, ones(), 0, op="add")
    else:
        comm.put(inbox, 0, comm.get(inbox, 0, N, 0) + 1, 0)  # !


@planted(RACE, "orders no memory")
@ct.kernel
def all_reduce_taken_for_a_barrier(inbox, flags, out, fixed: Fixed):
    comm.put(inbox, 0, ones(), right_neighbour())  # !
    if fixed:
        comm.barrier()
    total = comm.all_reduce(ones())
    ct.store(out, 0, ct.load(inbox, 0, N) + total)  # !


@planted(RACE, "is sent before this write")
@ct.kernel
def put_between_arrive_and_await(inbox, flags, out, fixed: Fixed):
    if not fixed:
        comm.arrive()
    comm.put(inbox, 0, ones(), right_neighbour())  # !
    if fixed:
        comm.arrive()
    comm.await_arrivals()
    ct.store(out, 0, ct.load(inbox, 0, N))  # !


@planted(r"race on inbox\[\d+:\d+\]", "does not come from|is sent before", launches(blocks=2))
@ct.kernel
def barrier_taken_for_one_of_the_grid(inbox, flags, out, fixed: Fixed):
    comm.put(inbox, ct.bid(0), ones(), right_neighbour())  # !
    comm.barrier()
    ct.store(out, ct.bid(0), ct.load(inbox, ct.bid(0) if fixed else 0, N))  # !


@planted(RACE, "one end is relaxed")
@ct.kernel
def relaxed_flag(inbox, flags, out, fixed: Fixed):
    comm.put(inbox, 0, ones(), right_neighbour())  # !
    order = RELEASE if fixed else RELAXED
    ct.atomic_add(comm.peer(flags, right_neighbour()), 0, 1, memory_order=order)
    comm.wait(flags, 0, 1)
    ct.store(out, 0, ct.load(inbox, 0, N))  # !


@planted(RACE, "one end is relaxed")
@ct.kernel
def relaxed_poll(inbox, flags, out, fixed: Fixed):
    comm.put(inbox, 0, ones(), right_neighbour(), signal=(flags, 0))  # !
    while ct.atomic_add(flags, 0, 0, memory_order=ACQUIRE if fixed else RELAXED) == 0:
        pass
    ct.store(out, 0, ct.load(inbox, 0, N))  # !


@planted(RACE, "one end is relaxed")
@ct.kernel
def missing_fence(inbox, flags, out, fixed: Fixed):
    comm.put(inbox, 0, ones(), right_neighbour())  # !
    if fixed:
        comm.fence()
    ct.atomic_add(comm.peer(flags, right_neighbour()), 0, 1, memory_order=RELAXED)
    comm.wait(flags, 0, 1)
    ct.store(out, 0, ct.load(inbox, 0, N))  # !


@planted(RACE, r"fence\(\) orders only")
@ct.kernel
def fence_taken_for_quiet(inbox, flags, out, fixed: Fixed):
    if comm.my_pe() == 0:
        comm.put(inbox, 0, ones(), 1)  # !
        if fixed:
            comm.quiet()
        comm.fence()
        ct.atomic_add(comm.peer(flags, 2), 0, 1, memory_order=RELAXED)
    if comm.my_pe() == 2:
        comm.wait(flags, 0, 1)
        ct.store(out, 0, comm.get(inbox, 0, N, 1))  # !


@planted(r"race on flags\[0\]", "read a flag with ct.comm.wait")
@ct.kernel
def flag_read_by_a_plain_load(inbox, flags, out, fixed: Fixed):
    comm.signal(flags, 0, right_neighbour())  # !
    if fixed:
        comm.wait(flags, 0, 1)
    ct.store(out, 0, ct.load(flags, 0, 1))  # !


def into_empty_memory(world, kernel, fixed):
    _, flags, out = arrays(world)
    launch(world, kernel, world.empty((4 * N,), ct.int32), flags, out, fixed)


@planted(r"read of inbox\[8:16\] of PE \d, which nothing has written", "empty", into_empty_memory)
@ct.kernel
def read_of_what_nothing_wrote(inbox, flags, out, fixed: Fixed):
    comm.put(inbox, 0, ones(), right_neighbour(), signal=(flags, 0))
    comm.wait(flags, 0, 1)
    ct.store(out, 0, ct.load(inbox, 0, N if fixed else 2 * N))  # !


def with_empty_flags(world, kernel, fixed):
    inbox, _, out = arrays(world)
    launch(world, kernel, inbox, (world.zeros if fixed else world.empty)(4, ct.int32), out, fixed)


@planted(r"read of flags\[0\] of PE \d, which nothing has written", "zeros", with_empty_flags)
@ct.kernel
def flags_never_zeroed(inbox, flags, out, fixed: Fixed):
    comm.wait(flags, 0, 0)  # !


@planted(r"out of bounds: inbox\[64:72\] of PE \d", "counts tiles, not elements")
@ct.kernel
def element_index_for_a_tile_index(inbox, flags, out, fixed: Fixed):
    comm.put(inbox, 1 if fixed else N, ones(), right_neighbour())  # !


@planted(r"out of bounds: inbox\[32\]", "check_bounds=False promises")
@ct.kernel
def unchecked_gather_past_the_end(inbox, flags, out, fixed: Fixed):
    index = ct.arange(N, dtype=ct.int32) + 3 * N + (0 if fixed else 1)
    ct.store(out, 0, ct.gather(inbox, index, check_bounds=False))  # !


@planted(r"out of bounds: inbox\[0:33\]", "clamp its bounds")
@ct.kernel
def slice_past_the_end(inbox, flags, out, fixed: Fixed):
    part = inbox.slice(0, 0, inbox.shape[0] + (0 if fixed else 1))  # !
    ct.store(out, 0, ct.load(part, 0, N))


@planted("a wait on 'flags' breaks the progress rule", "lower ids", launches(blocks=2))
@ct.kernel
def wait_for_a_later_block(inbox, flags, out, fixed: Fixed):
    if ct.bid(0) == (0 if fixed else 1):
        comm.signal(flags, 0, right_neighbour())  # !
    else:
        comm.wait(flags, 0, 1)  # !


@planted("a wait on 'flags' breaks the progress rule", "lower ids", launches(blocks=2))
@ct.kernel
def poll_for_a_later_block(inbox, flags, out, fixed: Fixed):
    if ct.bid(0) == (0 if fixed else 1):
        ct.atomic_add(flags, 0, 1)  # !
    else:
        while ct.atomic_add(flags, 0, 0) == 0:  # !
            pass


@planted("deadlock", "", error=comm.DeadlockError)
@ct.kernel
def everyone_waits_first(inbox, flags, out, fixed: Fixed):
    if not fixed or comm.my_pe() != 0:
        comm.wait(flags, 0, 1)  # !
    comm.signal(flags, 0, right_neighbour())


@planted(r"deadlock(?s:.*)flags\[0\] >= 1, and saw 0", "", error=comm.DeadlockError)
@ct.kernel
def everyone_tests_first(inbox, flags, out, fixed: Fixed):
    if not fixed or comm.my_pe() != 0:
        while not comm.test(flags, 0, 1):  # !
            pass
    comm.signal(flags, 0, right_neighbour())


@planted("disagree", "", error=comm.CommError)
@ct.kernel
def mismatched_collectives(inbox, flags, out, fixed: Fixed):
    if fixed or comm.my_pe() == 0:
        ct.store(out, 0, comm.all_reduce(ones()))  # !
    else:
        ct.store(out, 0, comm.all_reduce(ones(), "max"))  # !
