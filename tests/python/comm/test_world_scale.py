"""Worlds at their limits: many PEs, many worlds, large grids, and PEs that are slow."""

import gc
import os
import sys
import threading
import time

import numpy as np
import pytest
import raw_cuda
from folders import JOBS
from launchers import run_together
from world_checks import pass_to_right, resident_bytes, run, signal_to, wait_for

import tilewire as ct
from tilewire import ops


@ct.kernel
def sum_three_ways(sums, row, column):
    mine = ct.full((4,), ct.comm.my_pe() + ct.bid(0), ct.int32)
    ct.store(sums, (ct.bid(0), 0), ct.comm.all_reduce(mine)[None, :])
    ct.comm.barrier()
    ct.store(sums, (ct.bid(0), 1), ct.comm.all_reduce(mine, team=row)[None, :])
    ct.store(sums, (ct.bid(0), 2), ct.comm.all_reduce(mine, team=column)[None, :])


def test_72_pes_run_collectives_in_rows_and_columns():
    def main(world):
        sums = world.zeros((3, 12), ct.int32)
        ct.launch(world.stream, (3,), sum_three_ways, (sums, *world.split_2d(8)))
        return sums.numpy()[:, ::4].tolist()

    grid = np.arange(72).reshape(9, 8)
    for pe, sums in enumerate(ct.comm.run(main, 72, "cpu")):
        teams = grid, grid[pe // 8], grid[:, pe % 8]
        assert sums == [[(team + block).sum() for team in teams] for block in range(3)]


def test_the_threads_share_out_many_members(gpu):
    command = [sys.executable, JOBS / "many_members.py"]
    (ending,) = run_together([command], [{"TILEWIRE_HOST_GPU_SMS": "88"}])
    assert ending.output == "right\n"


@pytest.mark.parametrize("n_pes", [32, 72])
def test_short_rows_of_many_members_fit_the_registers(n_pes):
    raw_cuda.require_nvrtc()

    @ct.kernel
    def kernel(x):
        rows = ct.comm.all_gather(ct.load(x, (0, 0), (1, 64)).reshape((64,)))
        ct.store(x, (0, 0), ct.comm.all_to_all(rows + 1))

    found = ct.inspect(kernel, (np.zeros((n_pes, 64), np.int32),), n_pes=n_pes)
    assert found.spilled_bytes == 0


def test_a_thousand_worlds_leak_nothing(device):
    # A card's free memory also changes with what the other workers of a parallel run do.
    shares_a_card = device.name == "cuda" and "PYTEST_XDIST_WORKER" in os.environ
    has_the_gpu = device.is_gpu and not shares_a_card

    def main(world, fails):
        world.split_2d(2)[0].zeros(2**16, ct.int8)
        passed = pass_to_right(world)
        if fails and world.my_pe:
            raise KeyError(passed)

    def run_worlds(count):
        for number in range(count):
            if number % 10:
                run(device, main, args=(False,))
            else:
                with pytest.raises(KeyError):
                    run(device, main, args=(True,))
        gc.collect()
        counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
        return counts, has_the_gpu and device.free_bytes()

    # On the GPU emulator, zeroing a world's scratch takes the time of a hundred worlds.
    count = 20 if device.name == "host_gpu" else 1000
    before = run_worlds(count // 10)
    objects, memory = len(gc.get_objects()), resident_bytes()
    assert run_worlds(count) == before
    assert len(gc.get_objects()) - objects < count / 2
    assert device.is_gpu or resident_bytes() - memory < count * 1024


@ct.kernel(num_worker_warps=8)  # so that few are resident
def pass_on(flags):
    """Waits for the block of its id on the PE before."""
    ct.comm.signal(flags, (ct.bid(0),), pe=(ct.comm.my_pe() + 1) % ct.comm.n_pes())
    ct.comm.wait(flags, (ct.bid(0),), 1)


def test_a_grid_a_hundred_times_too_large_to_be_resident_finishes(device):
    def main(world):
        blocks = 100 * world.prepare(pass_on, (world.zeros(1, ct.int32),))
        flags = world.zeros(blocks, ct.int32)
        ct.launch(world.stream, (blocks,), pass_on, (flags,))
        return set(flags.numpy())

    assert run(device, main, 4 if device.name == "host_gpu" else 2)[0] == {1}


def test_a_cooperative_grid_is_refused_with_the_size_that_fits(device):
    @ct.kernel(cooperative=True, num_worker_warps=8)
    def wait_for_the_last(flags):
        if ct.bid(0) == ct.num_blocks(0) - 1:
            ct.comm.signal(flags, (0,), pe=ct.comm.my_pe())
        ct.comm.wait(flags, (0,), 1)

    def main(world):
        flags = world.zeros(1, ct.int32)
        fits = world.prepare(wait_for_the_last, (flags,))
        with pytest.raises(ValueError, match=f"{fits + 1} blocks, but only {fits} "):
            ct.launch(world.stream, (fits + 1,), wait_for_the_last, (flags,))
        ct.launch(world.stream, (fits,), wait_for_the_last, (flags,))
        return flags.numpy()[0]

    assert run(device, main) == [1, 1]


def test_a_kernel_that_already_waits_excuses_a_peer_that_compiles(device):
    @ct.kernel
    def slow_to_compile(flags):
        ct.static_eval(time.sleep(1.5))

    def main(world):
        flags = world.zeros(1, ct.int32)
        world.prepare(wait_for, (flags, 0))
        world.prepare(signal_to, (flags, 0, 1))
        world.barrier()
        ct.launch(world.stream, (1,), wait_for, (flags, 1 - world.my_pe))
        if world.my_pe == 1:
            # A launch on the CPU compiles, and loads nothing that would wait for the kernel.
            ct.launch(None, (1,), slow_to_compile, (np.zeros(1),))
            ct.launch(world.stream, (1,), signal_to, (flags, 0, 1))
        return flags.numpy()[0]

    assert run(device, main, timeout=0.5) == [1, 0]


def test_a_late_pe_has_the_whole_timeout_for_each_wait(device):
    def main(world):
        flags = world.zeros(1, ct.int32)
        for step in range(1, 5):
            if world.my_pe == 0:
                ct.launch(world.stream, (1,), wait_for, (flags, step))
            else:
                time.sleep(0.4)
                ct.launch(world.stream, (1,), signal_to, (flags, 0, 1))
            world.barrier()
        return flags.numpy()[0]

    assert run(device, main, timeout=1.2) == [4, 0]


def test_worlds_run_side_by_side():
    found = []
    threads = [
        threading.Thread(target=lambda: found.append(ct.comm.run(pass_to_right, 3, "cpu")))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [[2, 0, 1]] * 4


def test_72_pes_run_the_operations():
    def main(world):
        me = world.my_pe
        mine, w = np.full((72, 16), me, np.float32), np.ones((16, 16), np.float32)
        sent = ops.moe_dispatch(mine[:1], np.array([[71 - me]]), w[:1, :1], 1, 1)
        results = ops.all_reduce(mine), ops.all_to_all(mine), ops.matmul_reduce_scatter(mine, w)
        return [x[-1, 0] for x in (*results, sent.rows[:1], ops.moe_combine(sent.rows, sent))]

    total = sum(range(72))
    assert ct.comm.run(main, 72, "cpu") == [
        [total, 71, 16 * total, 71 - pe, pe] for pe in range(72)
    ]
