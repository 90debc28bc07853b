"""The host's side of `ct.comm`: worlds, symmetric arrays, and how a run fails."""

import gc
import os
import signal
import threading
import time

import ml_dtypes
import numpy as np
import pytest
from world_checks import (
    pass_to_right,
    put_to_right,
    resident_bytes,
    run,
    signal_to,
    sum_over_pes,
    wait_for,
)

import tilewire as ct
from tilewire.comm import CommError, CommTimeoutError, DeadlockError, PeerFailedError


@pytest.mark.parametrize("n_pes", [1, 3, 4])
def test_each_pe_runs_main(device, n_pes):
    def main(world, word):
        assert (world.stream is None) == (world.device == "cpu")
        return world.my_pe, world.n_pes, world.device, word, pass_to_right(world)

    assert run(device, main, n_pes, args=("hello",)) == [
        (pe, n_pes, device.comm, "hello", (pe - 1) % n_pes) for pe in range(n_pes)
    ]


def test_64_pes_share_one_compile():
    before = len(put_to_right._variants)
    assert ct.comm.run(pass_to_right, 72, "cpu") == [71, *range(71)]
    assert len(put_to_right._variants) == before + 1


@pytest.mark.parametrize(
    "values",
    [
        np.float64(2.5),
        np.zeros((0, 3), np.int8),
        np.arange(24).reshape(4, 6).T.astype(ml_dtypes.bfloat16),
        np.arange(2**21 + 3, dtype=np.int32),
        [[1, 2], [3, 4]],
    ],
    ids=["scalar", "empty", "transposed", "large", "lists"],
)
def test_an_array_holds_its_values_and_outlives_its_world(device, values):
    def main(world):
        array = world.array(values)
        np.testing.assert_array_equal(array.numpy(), values, strict=True)
        return array

    for array in run(device, main):
        np.testing.assert_array_equal(array.numpy(), values, strict=True)


INDICES = [
    np.s_[1],
    np.s_[-1, 2:],
    np.s_[..., ::-2],
    np.s_[None, 1:3, ..., 0],
    np.s_[2, 3, 4, ...],
    np.s_[9:],
]


def test_views_are_read_and_refilled(device):
    def main(world):
        expected = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
        array = world.array(expected)
        for index in INDICES:
            np.testing.assert_array_equal(array[index].numpy(), expected[index], strict=True)
            expected[index] = expected[index] * 2 + world.my_pe
            array[index].copy_from(expected[index])
            np.testing.assert_array_equal(array.T.numpy(), expected.T)
        array.copy_from(array[::-1])
        np.testing.assert_array_equal(array.numpy(), expected[::-1])
        array.copy_from(7)
        assert (array.numpy() == 7).all()
        for bad in (3, (0, 0, 0, 0), (..., ...)):
            with pytest.raises(IndexError):
                array[bad]
        with pytest.raises(ValueError, match="broadcast"):
            array.copy_from(np.zeros(4))

    run(device, main)


def test_views_stay_symmetric(device):
    def main(world):
        source = world.array(np.full(16, world.my_pe + 1, np.int32))
        target = world.zeros((3, 16), ct.int32)
        views = [target[1], target[2] if device.is_gpu else np.from_dlpack(target)[2]]
        for view in views:
            ct.launch(world.stream, (1,), put_to_right, (source, view))
        world.barrier()
        return target.numpy()[:, 0].tolist()

    assert run(device, main) == [[0, 2, 2], [0, 1, 1]]


def test_torch_tensors_go_in_and_out():
    torch = pytest.importorskip("torch")

    def main(world):
        source = world.array(torch.full((16,), world.my_pe + 1, dtype=torch.bfloat16))
        target = torch.from_dlpack(world.zeros((2, 16), torch.bfloat16))
        world.empty(1, torch.int8)  # Only the tensor holds the memory now.
        ct.launch(None, (1,), put_to_right, (source, target[1]))
        world.barrier()
        return target[:, 0].tolist()

    assert ct.comm.run(main, 2, "cpu") == [[0, 2], [0, 1]]


def test_a_remote_array_must_be_symmetric(device):
    plain = device.zeros(16, np.int32)

    def main(world):
        symmetric = world.zeros(16, ct.int32)
        ct.launch(world.stream, (1,), put_to_right, (plain, symmetric))
        with pytest.raises(CommError, match=rf'PE {world.my_pe}: the argument "target"') as caught:
            ct.launch(world.stream, (1,), put_to_right, (symmetric, plain))
        assert "ct.comm.put(" in str(caught.value)

    run(device, main)
    with pytest.raises(CommError, match="ct.comm.run"):
        device.launch((1,), wait_for, plain, 0)


def test_memory_is_reclaimed_once_every_pe_has_dropped_it(device):
    def is_symmetric(world, description):
        try:
            ct.launch(world.stream, (0,), wait_for, (description, 0))
        except CommError:
            return False
        return True

    def main(world):
        array = world.zeros(2**16, ct.int32)
        tail = ct._core.read_array(array[-1:])  # This holds no memory.
        seen = []
        for dropper in range(world.n_pes):
            if world.my_pe == dropper:
                del array
            world.empty(1, ct.int8)
            seen.append(is_symmetric(world, tail))
        return seen

    assert run(device, main) == [[True, False]] * 2


def test_worlds_leave_nothing_behind(device):
    size = 2**25

    def main(world, fails):
        array = world.zeros(size, ct.int8)
        world.barrier()
        if fails:
            raise KeyError(array.shape)

    run(device, main, args=(False,))
    threads, memory = threading.active_count(), resident_bytes()
    for _ in range(4):
        run(device, main, args=(False,))
        with pytest.raises(KeyError):
            run(device, main, args=(True,))
    gc.collect()
    assert threading.active_count() == threads
    assert resident_bytes() - memory < size


@pytest.mark.parametrize(
    ("other_call", "described"),
    [
        (lambda world: world.zeros((4, 3), ct.int32), "shape (4, 3) and dtype int32"),
        (lambda world: world.zeros((3, 4), ct.float32), "shape (3, 4) and dtype float32"),
        (lambda world: world.barrier(), "world.barrier()"),
    ],
)
def test_pes_that_disagree_all_hear_both_sides(device, other_call, described):
    def main(world):
        with pytest.raises(CommError) as caught:
            other_call(world) if world.my_pe == 2 else world.zeros((3, 4), ct.int32)
        world.barrier()
        return str(caught.value)

    for message in run(device, main, 3):
        assert "shape (3, 4) and dtype int32" in message
        assert described in message


def test_an_impossible_allocation_fails_on_every_pe(device):
    def main(world):
        with pytest.raises(MemoryError):
            world.empty(2**55, ct.int8)
        with pytest.raises(ValueError, match="shape"):
            world.empty((2, -1), ct.int8)
        return world.zeros(1, ct.int8).numpy().tolist()

    assert run(device, main) == [[0], [0]]


def test_the_first_exception_stops_every_kind_of_wait(device):
    boom, heard = ZeroDivisionError("boom"), set()

    def main(world):
        flags = world.zeros(1, ct.int32)
        world.prepare(wait_for, (flags, 1))
        world.barrier()
        if world.my_pe == 0:
            time.sleep(0.1)
            raise boom
        try:
            if world.my_pe == 1:
                world.barrier()
            elif world.my_pe == 2:
                ct.launch(world.stream, (1,), wait_for, (flags, 1))
                world.synchronize()
            while True:
                time.sleep(0.01)
        except PeerFailedError as error:
            assert "PE 0 failed: ZeroDivisionError: boom" in str(error)
            heard.add(world.my_pe)
            raise

    with pytest.raises(ZeroDivisionError) as caught:
        run(device, main, 4, timeout=1000)
    assert caught.value is boom
    assert heard == {1, 2}
    assert run(device, pass_to_right) == [1, 0]


def test_ctrl_c_stops_a_kernel_that_waits(device):
    def main(world):
        flags = world.zeros(1, ct.int32)
        world.prepare(wait_for, (flags, 1))
        world.barrier()
        if world.my_pe == 0:
            ctrl_c.start()
            ct.launch(world.stream, (1,), wait_for, (flags, 1))
        elif not device.is_gpu:
            time.sleep(1)  # If this PE ended, the CPU would see a deadlock.

    ctrl_c = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            run(device, main, timeout=1000)
    finally:
        ctrl_c.cancel()
    assert run(device, pass_to_right) == [1, 0]


def test_a_wait_that_nobody_ends(device):
    def main(world):
        flags = world.zeros(1, ct.int32)
        if world.my_pe == 1:
            ct.launch(world.stream, (1,), wait_for, (flags, 5))

    expected = CommTimeoutError if device.is_gpu else DeadlockError
    with pytest.raises(expected, match="PE 1") as caught:
        run(device, main, timeout=0.5)
    assert "ct.comm.wait(flags" in str(caught.value)
    assert run(device, pass_to_right) == [1, 0]


def test_a_pe_may_catch_the_error_of_its_kernel(device):
    def main(world):
        flags = world.zeros(1, ct.int32)
        with pytest.raises(CommError):
            ct.launch(world.stream, (1,), wait_for, (flags, 5))
            flags.numpy()
        return "caught"

    assert run(device, main, 1, timeout=0.2) == ["caught"]


def test_a_barrier_that_a_pe_misses(device):
    def late(world):
        time.sleep(1.0 * world.my_pe)
        world.barrier()

    with pytest.raises(CommTimeoutError, match=r"PE 1 to reach world.barrier\(\)"):
        run(device, late, timeout=0.2)
    with pytest.raises(DeadlockError, match="PE 1 has finished"):
        run(device, lambda world: world.my_pe or world.barrier())


def test_a_waiting_kernel_is_held_while_a_peer_loads_its_own(device):
    def main(world):
        flags = world.zeros(1, ct.int32)
        if world.my_pe == 0:
            ct.launch(world.stream, (1,), wait_for, (flags, 1))
        else:
            time.sleep(0.3)
            ct.launch(world.stream, (1,), signal_to, (flags, 0, 1001))
        world.barrier()
        return flags.numpy()[0]

    assert run(device, main, timeout=20) == [1001, 0]


def test_a_pe_that_is_stuck_behind_its_stream_releases_the_hold(device):
    @ct.kernel
    def wait_then_signal(flags, pe):
        ct.comm.wait(flags, (0,), 0)
        ct.comm.signal(flags, (0,), pe=pe)

    def main(world):
        flags = world.zeros(1, ct.int32)
        world.prepare(wait_for, (flags, 0))
        world.prepare(wait_then_signal, (flags, 1))
        world.barrier()
        ct.launch(world.stream, (1,), wait_for, (flags, world.my_pe))
        if world.my_pe == 0:
            ct.launch(world.stream, (1,), wait_then_signal, (flags, 1))
        return flags.numpy()[0]

    assert run(device, main, timeout=20) == [0, 1]


def test_a_timeout_names_the_load_that_it_blocked(gpu):
    def main(world):
        # Nothing but the flags' contents tells that the wait of PE 1 passes and the other does not.
        flags = world.array(np.int32([world.my_pe]))
        world.prepare(wait_for, (flags, 0))
        ct.inspect(signal_to, (flags, 0, 1002))  # compiled, but not loaded
        while_compiling.wait()
        ct.launch(world.stream, (1,), wait_for, (flags, 1))
        if world.my_pe == 1:
            ct.launch(world.stream, (1,), signal_to, (flags, 0, 1002))
        world.synchronize()

    while_compiling = threading.Barrier(2)
    with pytest.raises(CommTimeoutError, match=r"PE 1 was loading the kernel signal_to.*prepare"):
        run(gpu, main, timeout=2)


def test_collectives_on_several_streams_run_in_order(gpu):
    if ct._core.gpu_count() > 1:
        pytest.skip("the test's streams are all on the first GPU")
    streams = [gpu.new_stream() for _ in range(2)]

    def main(world):
        x = world.array(np.ones(16, np.int32))
        side = streams[world.my_pe]
        for stream in (world.stream, side, side, world.stream, side):
            ct.launch(stream, (1,), sum_over_pes, (x,))
        with pytest.raises(CommError, match="default stream"):
            ct.launch(0, (1,), sum_over_pes, (x,))
        return x.numpy()[0]

    assert run(gpu, main, timeout=20) == [32, 32]


def test_prepare_counts_the_blocks_of_a_partition(gpu):
    def main(world):
        return world.prepare(wait_for, (world.zeros(1, ct.int32), 0))

    if ct._core.gpu_count() > 1:
        pytest.skip("needs PEs that share one GPU")
    (whole,), halves = run(gpu, main, 1), run(gpu, main, 2)
    assert 0 < halves[0] == halves[1] <= whole // 2
    with pytest.raises(ValueError, match="cannot be split among 64 PEs"):
        run(gpu, main, 64)


@pytest.mark.parametrize(
    "options", [{"n_pes": 0}, {"n_pes": 73}, {"device": "tpu"}, {"timeout": 0}], ids=str
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=min(options)):
        ct.comm.run(print, **{"device": "cpu", **options})


def test_a_world_belongs_to_its_pe():
    (world,) = ct.comm.run(lambda world: world, 1, "cpu")
    with pytest.raises(CommError, match="inside comm.run"):
        world.barrier()
    with pytest.raises(CommError, match="cannot be called by a PE"):
        ct.comm.run(lambda _: ct.comm.run(print, 1, "cpu"), 1, "cpu")


def test_a_clean_exit_lets_the_other_pes_finish():
    finished = []

    def main(world):
        world.barrier()
        if world.my_pe == 0:
            raise SystemExit(0)
        time.sleep(0.1)
        world.synchronize()
        finished.append(world.my_pe)

    with pytest.raises(SystemExit) as ending:
        ct.comm.run(main, n_pes=2, device="cpu")
    assert (ending.value.code, finished) == (0, [1])
