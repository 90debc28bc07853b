"""Launches that are captured in a CUDA graph and replayed, alone and in a world."""

import numpy as np
import pytest
from devices import CAPTURE_GLOBAL
from graph_kernels import add, add_to_each, take_turns
from world_checks import run, sum_over_pes, wait_for

import tilewire as ct
from tilewire.comm import CommError, CommTimeoutError


@ct.kernel
def count_round_the_ring(total, flags):
    right = (ct.comm.my_pe() + 1) % ct.comm.n_pes()
    ct.comm.signal(flags, (0,), pe=right)
    epoch = ct.comm.epoch(flags)
    ct.comm.wait(flags, (0,), epoch)
    ct.atomic_add(total, 0, epoch)


def capture_a_ring_and_a_sum(world, gpu):
    """Only the graph keeps the flags."""
    total, flags = world.zeros(1, ct.int32), world.zeros(1, ct.int32)
    x = world.array(np.ones(16, np.int32))
    with gpu.capture(world.stream) as replay:
        ct.launch(world.stream, (1,), count_round_the_ring, (total, flags))
        ct.launch(world.stream, (1,), sum_over_pes, (x,))
    return replay, total, x


def test_a_graph_owns_its_lists_and_counters(gpu):
    xs, others = ([gpu.zeros(256) for _ in range(3)] for _ in range(2))
    turn, stream = gpu.zeros(1, np.int32), gpu.new_stream()
    with gpu.capture(stream, CAPTURE_GLOBAL) as replay:
        ct.launch(stream, (1,), ct.kernel(add), (xs[0], 0.5))  # loaded during the capture
        ct.launch(stream, (1, 3), add_to_each, (xs,))
        ct.launch(stream, (20,), take_turns, (turn,))
    for _ in range(4):
        ct.launch(stream, (1, 3), add_to_each, (others,))
        replay()
    assert [gpu.numpy(x)[255] for x in xs + others] == [6, 4, 4, 4, 4, 4]
    assert gpu.numpy(turn)[0] == 80


def test_epochs_and_collectives_count_on_in_replays(gpu):
    def main(world):
        replay, total, x = capture_a_ring_and_a_sum(world, gpu)
        bystander = world.zeros(1, ct.int32)  # It cannot take the place of the flags.
        world.barrier()
        for _ in range(3):
            replay()
            ct.launch(world.stream, (1,), sum_over_pes, (x,))
        return total.numpy()[0], x.numpy()[0], bystander.numpy()[0]

    assert run(gpu, main, timeout=20) == [(1 + 2 + 3, 2**6, 0)] * 2


def test_a_replayed_wait_times_out_with_its_line(gpu):
    def main(world):
        flags = world.zeros(1, ct.int32)
        with gpu.capture(world.stream) as replay:
            ct.launch(world.stream, (1,), wait_for, (flags, 7))
        replay()

    with pytest.raises(CommTimeoutError, match=r"world_checks.py.*flags\[0\].* 7, and saw 0"):
        run(gpu, main, 1, timeout=0.2)


def test_calls_that_wait_refuse_a_capture_and_leave_it_whole(gpu):
    def main(world):
        x = world.array(np.ones(16, np.int32))
        with gpu.capture(world.stream) as replay:
            for call in (world.barrier, world.synchronize, x.numpy, lambda: world.array([1])):
                with pytest.raises(CommError, match="cannot be captured"):
                    call()
            ct.launch(world.stream, (1,), sum_over_pes, (x,))
        world.barrier()
        replay()
        return x.numpy()[0]

    assert run(gpu, main, timeout=20) == [2, 2]


def test_a_graph_that_outlives_its_world_keeps_its_memory(gpu):
    results = run(gpu, capture_a_ring_and_a_sum, args=(gpu,), timeout=20)
    bystanders = run(gpu, lambda world: [world.zeros(1, ct.int32) for _ in range(4)])
    for _ in range(3):
        for replay, _, _ in results:
            replay()
    assert [(total.numpy()[0], x.numpy()[0]) for _, total, x in results] == [(6, 8)] * 2
    assert not any(x.numpy()[0] for arrays in bystanders for x in arrays)


def test_a_replay_that_times_out_after_its_world_spoils_no_result_silently(gpu):
    def main(world):
        flags = world.zeros(1, ct.int32)
        with gpu.capture(world.stream) as replay:
            ct.launch(world.stream, (1,), wait_for, (flags, 7))
        return replay, flags

    ((replay, flags),) = run(gpu, main, 1, timeout=0.2)
    replay()
    with pytest.raises(CommTimeoutError, match=r"flags\[0\]"):
        flags.numpy()
