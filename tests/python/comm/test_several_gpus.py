"""One process with a GPU for each PE: peer access, and multicast objects where there are any."""

import gc
import os

import numpy as np
import pytest
from world_checks import add_to_all, members, pass_to_right, put_to_right, sum_over_pes, wait_for

import tilewire as ct
from tilewire.comm import CommTimeoutError


def run_on(gpus, main, **options):
    return ct.comm.run(main, len(gpus), "cuda", **options)


def wants_multicast():
    return "TILEWIRE_NO_MULTICAST" not in os.environ


def test_each_pe_gets_a_gpu(gpus):
    def main(world):
        x = world.array(np.full(16, world.my_pe + 1, np.int32))
        ct.launch(world.stream, (1,), sum_over_pes, (x,))
        teams = members(world.split_shared()), members(world.split_multicast())
        return x.__dlpack_device__()[1], world.transport, pass_to_right(world), x.numpy()[0], teams

    n = len(gpus)
    everyone = list(range(n))
    assert ct.comm.run(main, device="cuda") == [
        (
            pe,
            "peer access",
            (pe - 1) % n,
            n * (n + 1) // 2,
            (everyone, everyone if wants_multicast() else [pe]),
        )
        for pe in everyone
    ]


@pytest.mark.parametrize("elements", [16, 2**21], ids=["in a segment", "alone"])
def test_a_multicast_write_reaches_every_gpu(gpus, elements):
    def main(world):
        x = world.zeros(elements, ct.int32)[-16:]
        ct.launch(world.stream, (1,), add_to_all, (x,))
        world.barrier()
        return set(x.numpy())

    n = len(gpus)
    assert run_on(gpus, main) == [{n * (n + 1) // 2}] * n


def test_arrays_work_once_multicast_objects_run_out(gpus, monkeypatch):
    monkeypatch.setenv("TILEWIRE_HOST_GPU_MULTICAST_MAPPINGS", str(2 * len(gpus)))

    def main(world):
        arrays = [world.zeros(2**21, ct.int32)[:16] for _ in range(3)]
        for x in arrays:
            ct.launch(world.stream, (1,), add_to_all, (x,))
        world.barrier()
        return {x.numpy()[0] for x in arrays}

    n = len(gpus)
    assert run_on(gpus, main) == [{n * (n + 1) // 2}] * n


def test_arrays_that_come_and_go_at_different_times_never_overlap(gpus):
    def main(world):
        agreed, private = np.random.default_rng(0), np.random.default_rng(world.my_pe)
        teams = [world, *world.split_2d(2)]
        live = {}
        for number in range(60):
            team = teams[agreed.integers(len(teams))]
            live[number] = team.empty(agreed.choice([0, 1, 1000, 2**19, 2**20 + 1]), ct.int32)
            live[number].copy_from(number)
            for old in [old for old in live if private.random() < 0.3]:
                assert (live.pop(old).numpy() == old).all()
        return pass_to_right(world)

    assert run_on(gpus, main) == [(pe - 1) % len(gpus) for pe in range(len(gpus))]


def test_a_buffer_is_registered_from_each_gpu(gpus):
    buffers = [gpu.zeros(16, np.int32) for gpu in gpus]

    def main(world):
        source = world.array(np.full(16, world.my_pe, np.int32))
        ct.launch(world.stream, (1,), put_to_right, (source, world.register(buffers[world.my_pe])))

    run_on(gpus, main)
    for pe, gpu in enumerate(gpus):
        assert set(gpu.numpy(buffers[pe])) == {(pe - 1) % len(gpus)}


def test_a_timeout_on_one_gpu_ends_the_kernels_of_all(gpus):
    def main(world):
        ct.launch(world.stream, (1,), wait_for, (world.zeros(1, ct.int32), 1))
        world.synchronize()

    with pytest.raises(CommTimeoutError, match=r"flags\[0\]"):
        run_on(gpus, main, timeout=0.3)
    assert run_on(gpus, pass_to_right)[1] == 0


def test_worlds_give_back_memory_and_handles(gpus):
    def main(world):
        row, _ = world.split_2d(2)
        row.empty(2**23, ct.int8)
        return pass_to_right(world)

    def holdings():
        gc.collect()
        return [gpu.free_bytes() for gpu in gpus], len(os.listdir("/proc/self/fd"))

    run_on(gpus, main)
    before = holdings()
    for _ in range(3):
        run_on(gpus, main)
    assert holdings() == before


def test_pes_share_one_gpu_where_gpus_are_not_linked(gpu, monkeypatch):
    if gpu.name != "host_gpu":
        pytest.skip("only the emulator can lose its links")
    monkeypatch.setenv("TILEWIRE_HOST_GPU_DEVICES", "2")
    monkeypatch.setenv("TILEWIRE_HOST_GPU_UNLINKED", "1")
    found = ct.comm.run(lambda world: (world.transport, pass_to_right(world)), 2, "cuda")
    assert found == [("one address space", 1), ("one address space", 0)]
