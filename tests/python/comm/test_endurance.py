"""Communication that goes on for long: many collectives, and counters that wrap."""

import numpy as np
import pytest
import raw_cuda
from numpy.testing import assert_array_equal
from pe_checks import PES, launch, on_each_pe, right_neighbour

import tilewire as ct

# From the flagged wire to two shots, for int32 among two and four members.
LENGTHS = 1, 256, 2048, 8192
BLOCKS = 3
CALLS_IN_A_STEP = 2 * len(LENGTHS) + 4


def noise(salt, length):
    mixed = (ct.arange(length, dtype=ct.int32) + salt * 40503) * 1664525
    return mixed ^ (mixed >> 13)


def wrong_in_sum(salt, length, team):
    values, members = noise(salt, length), team.n_pes
    total = ct.comm.all_reduce(values * (team.my_pe + 1), team=team)
    return ct.sum(ct.where(total == values * (members * (members + 1) // 2), 0, 1))


def wrong_in_moves(salt, team):
    values, root = noise(salt, 512), salt % team.n_pes
    ranks = ct.arange(team.n_pes, dtype=ct.int32)[:, None]
    gathered = ct.comm.all_gather(values + team.my_pe, team=team)
    ct.comm.barrier(team=team)
    spread = ct.comm.broadcast(values + team.my_pe, root, team=team)
    traded = ct.comm.all_to_all(values + 8 * team.my_pe + ranks, team=team)
    rows_differ = (gathered != values + ranks) | (traded != values + 8 * ranks + team.my_pe)
    return ct.sum(ct.where(rows_differ | (spread != values + root), 1, 0))


@ct.kernel
def mixed_collectives(counts, everyone, row, column, steps):
    """Adds to its block's row of `counts` the calls that it made, and the wrong elements."""
    wrong = 0
    for step in range(steps):
        salt = (ct.comm.epoch(counts) * steps + step) * BLOCKS + ct.bid(0)
        for length in ct.static_iter(LENGTHS):
            wrong += wrong_in_sum(salt, length, everyone) + wrong_in_sum(~salt, length, row)
        if salt % 5 < 2:
            wrong += wrong_in_moves(salt, row)
        else:
            wrong += wrong_in_moves(salt, column)
    ct.atomic_add(counts, (ct.bid(0), 0), steps * CALLS_IN_A_STEP)
    ct.atomic_add(counts, (ct.bid(0), 1), wrong)


@pytest.mark.parametrize("how", ["eager", "in a graph"])
def test_mixed_collectives_with_random_delays_give_no_wrong_bit(device, how):
    if how == "in a graph" and not device.is_gpu:
        pytest.skip("the CPU has no graphs")
    launches, steps = (100, 28) if device.name == "cuda" else (2, 1)

    def main(world):
        counts = world.zeros((BLOCKS, 2), ct.int32)
        args = counts, world, *world.split_2d(2), steps

        def run():
            launch(world, mixed_collectives, *args, grid=(BLOCKS,))

        if how == "in a graph":
            with device.capture(world.stream) as replay:
                run()
            world.barrier()
            run = replay
        for _ in range(launches):
            run()
        return counts.numpy().tolist()

    calls = launches * steps * CALLS_IN_A_STEP
    assert device.name != "cuda" or BLOCKS * calls > 100_000
    assert ct.comm.run(main, PES, device.comm, seed=7) == [[[calls, 0]] * BLOCKS] * PES


@ct.kernel
def set_first(x, value):
    ct.store(x, 0, value)


@ct.kernel
def pass_epoch_on(inbox, flags, seen):
    epoch = ct.comm.epoch(flags)
    ct.comm.put(inbox, epoch & 7, ct.full(1, epoch, ct.int32), right_neighbour())
    ct.comm.signal(flags, 0, right_neighbour(), value=epoch, op="set")
    ct.comm.wait(flags, 0, epoch)
    ct.store(seen, epoch & 7, ct.load(inbox, epoch & 7, 1))


@pytest.mark.parametrize("last", [2**31 - 4, -4], ids=["to negative", "to zero"])
def test_an_epoch_wraps(device, last):
    @on_each_pe(device)
    def main(world):
        flags = world.array(np.full(1, last, np.int32))
        # The count lies in the line after the array. Launches would take hours to get it there.
        own = ct._core.read_array(flags)
        count = ct._core.Array(own._address + 256, ct.int32, (1,), (1,), own._gpu, False)
        launch(world, set_first, count, last)
        inbox, seen = world.zeros(8, ct.int32), world.zeros(8, ct.int32)
        for _ in range(8):
            launch(world, pass_epoch_on, inbox, flags, seen)
        epochs = (last + 1 + np.arange(8)).astype(np.int32)
        assert_array_equal(seen.numpy()[epochs & 7], epochs)


def test_the_rounds_of_collectives_wrap(gpu, monkeypatch):
    """Lines that were last written 2**32 rounds ago must not pass for new ones."""
    monkeypatch.setattr(raw_cuda, "PREAMBLE", "")
    header, inbox_lines, flagged_lines, rounds = 128, 8192 + 16, 2048, 9
    scratch = np.zeros((PES, header + 2 * inbox_lines * 16), np.uint8).view(np.uint32)
    scratch[:, 0] = 2**32 - 6
    inboxes = scratch[:, header // 4 :].reshape(PES, 2, inbox_lines, 4)
    for stale_round in 2, 3:
        inboxes[:, stale_round % 2, :flagged_lines] = [99, stale_round] * 2
    scratch, sums, dead = (
        raw_cuda.upload(gpu, each)
        for each in (scratch, np.zeros((PES, rounds, 1024), np.int32), np.zeros(64, np.uint32))
    )

    source = raw_cuda.source_of("rounds", PES=PES, SLOT_BYTES=scratch.shape[1] * 4, ROUNDS=rounds)
    raw_cuda.run(gpu, source, scratch, sums, dead, blocks=PES, threads=256)

    assert not gpu.numpy(dead).any()
    assert gpu.numpy(scratch)[:, 0].tolist() == [5] * PES
    expected = PES * (np.arange(1024) + np.arange(rounds)[:, None]) + sum(range(PES))
    expected[:5, 4:] = 0
    assert_array_equal(gpu.numpy(sums), [expected] * PES)
