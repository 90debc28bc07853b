"""PEs that share a process load code at any time, and no kernel waits for a launch behind a load.

A load waits for every running kernel. So does a wait for the whole device, which stands here for
another library's first use of an operator.
"""

import threading

import numpy as np
import pytest
from world_checks import run, signal_to

import tilewire as ct
from tilewire import ops

TIMEOUT = 20
OVERLAPPING = [(0, 1, 3), (1, 2, 2), (2, 1, 2), (1, 1, 1)]


@ct.kernel
def sum_over(team, x):
    ct.store(x, 0, ct.comm.all_reduce(ct.load(x, 0, 4), team=team))


@ct.kernel
def receive(flags, count):
    ct.comm.wait(flags, 0, count)


@ct.kernel
def send_right(x, flags):
    right = ct.comm.my_pe() + 1 if ct.comm.my_pe() < ct.comm.n_pes() - 1 else 0
    ct.comm.put(x, 0, ct.load(x, 0, 4) + 1, pe=right, signal=(flags, 0))


@ct.kernel
def swap(x, flags, other):
    ct.comm.put(x, ct.comm.my_pe(), ct.full(1, 10 + ct.comm.my_pe(), x.dtype), pe=other)
    ct.comm.signal(flags, ct.comm.my_pe(), pe=other)
    ct.comm.wait(flags, other, 1)


@ct.kernel
def ask_workers(flags, answers, step):
    for pe in range(1, 3):
        ct.comm.signal(flags, 0, pe=pe)
    ct.comm.wait(answers, 0, 2 * step)


@ct.kernel
def confer_and_answer(flags, answers, step):
    ct.comm.wait(flags, 0, step)
    ct.comm.signal(flags, 1, pe=3 - ct.comm.my_pe())
    ct.comm.wait(flags, 1, step)
    ct.comm.signal(answers, 0, pe=0)


def own_teams(world):
    return [team for team in [world.split(*members) for members in OVERLAPPING] if team]


def test_collectives_on_overlapping_teams(gpu):
    def main(world):
        x = world.array(np.full(4, 10**world.my_pe, np.int32))
        for team in own_teams(world):
            ct.launch(world.stream, (1,), sum_over, (team, x))
            gpu.synchronize()
        return x.numpy()[0]

    assert run(gpu, main, 4, timeout=TIMEOUT) == [111, 1111, 1222, 1222]


@pytest.mark.parametrize(
    "operation", [ops.all_reduce, pytest.param(ops.all_gather, marks=pytest.mark.broad)]
)
def test_operations_on_overlapping_teams(gpu, operation):
    def main(world):
        x = world.array(np.ones((6, 8), np.float32))
        results = []
        for team in own_teams(world):
            results += [operation(x, team=team) for _ in range(2)]
            gpu.synchronize()
        world.synchronize()
        return [result.numpy().sum() / 48 for result in results[::2]]

    assert run(gpu, main, 4, timeout=TIMEOUT) == [[3], [3, 2, 1], [3, 2], [2, 2]]


def test_the_stages_of_a_pipeline_load_between_receiving_and_sending(gpu):
    def main(world):
        x, flags = world.zeros(4, ct.int32), world.zeros(1, ct.int32)
        for lap in range(2):
            ct.launch(world.stream, (1,), receive, (flags, lap + (world.my_pe > 0)))
            gpu.synchronize()
            ct.launch(world.stream, (1,), send_right, (x, flags))
        world.barrier()
        return x.numpy()[0]

    assert run(gpu, main, 4, timeout=TIMEOUT) == [8, 5, 6, 7]


def test_a_pe_waits_for_all_the_stages_of_a_pipeline(gpu):
    def main(world):
        x, flags, done = (world.zeros(4, ct.int32) for _ in range(3))
        if world.my_pe == 0:
            ct.launch(world.stream, (1,), receive, (done, 3))
            return done.numpy()[0]
        ct.launch(world.stream, (1,), receive, (flags, int(world.my_pe > 1)))
        gpu.synchronize()
        ct.launch(world.stream, (1,), send_right, (x, flags))
        ct.launch(world.stream, (1,), signal_to, (done, 0, 1))

    assert run(gpu, main, 4, timeout=TIMEOUT)[0] == 3


def test_a_pe_swaps_with_each_of_the_others_in_turn(gpu):
    def main(world):
        x, flags = world.zeros(3, ct.int32), world.zeros(3, ct.int32)
        for other in [1, 2] if world.my_pe == 0 else [0]:
            ct.launch(world.stream, (1,), swap, (x, flags, other))
            gpu.synchronize()
        return x.numpy().tolist()

    assert run(gpu, main, 3, timeout=TIMEOUT) == [[0, 11, 12], [10, 0, 0], [10, 0, 0]]


def test_an_exchange_goes_with_the_launch_that_feeds_it(gpu):
    def main(world):
        flags, answers = world.zeros(2, ct.int32), world.zeros(1, ct.int32)
        for step in range(1, 4):
            kernel = confer_and_answer if world.my_pe else ask_workers
            ct.launch(world.stream, (1,), kernel, (flags, answers, step))
            gpu.synchronize()
        return answers.numpy()[0]

    assert run(gpu, main, 3, timeout=TIMEOUT) == [6, 0, 0]


def test_a_misjudged_launch_goes_while_the_others_block_out_of_sight(gpu):
    def main(world):
        flags = world.array(np.int32([1]))  # No launch signals it.
        for _ in range(3):
            ct.launch(world.stream, (1,), receive, (flags, world.my_pe))
            launched.wait(TIMEOUT)
        return flags.numpy()[0]

    launched = threading.Barrier(2)
    assert run(gpu, main, 2, timeout=10 * TIMEOUT) == [1, 1]
