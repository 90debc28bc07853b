"""Worlds whose PEs are processes of one machine: their life, and how they fail."""

import textwrap

import numpy as np
import pytest
from job_checks import BECAUSE, FAULTS
from launchers import slurm_tasks

import tilewire as ct
from tilewire.comm import CommError


@pytest.fixture
def run_twice(tmp_path):
    """Runs a program as both PEs of a world."""

    def run(source):
        path = tmp_path / "program.py"
        path.write_text("import tilewire as ct\n" + textwrap.dedent(source))
        for ending in slurm_tasks(2, [path]):
            assert ending.status == 0, ending.output

    return run


@pytest.mark.parametrize(
    ("fault", "entry", "text"),
    [
        ("is killed", "run", BECAUSE + "its process was killed"),
        ("raises", "run", BECAUSE + "KeyError: 'no such luck'"),
        ("raises", "init", BECAUSE + "KeyError: 'no such luck'"),
        ("raises at the end", "run", BECAUSE + "KeyError: 'no such luck'"),
        ("exits with 3", "run", BECAUSE + "SystemExit: 3"),
        ("exits", "run", "DeadlockError: deadlock: every PE waits or has finished"),
        ("exits", "init", "PeerFailedError: deadlock: every PE waits or has finished"),
        ("is interrupted", "run", BECAUSE + "comm.run was stopped by KeyboardInterrupt"),
        ("is interrupted", "init", BECAUSE + "it was interrupted"),
        ("is older", "run", "but PE 1 has Tilewire 0.0.1"),
    ],
)
def test_a_fault_ends_the_job_long_before_the_timeout(fault, entry, text):
    innocent, _ = slurm_tasks(2, [FAULTS, fault, entry, 1000])
    assert innocent.status == 1
    assert text in innocent.output


@pytest.mark.parametrize("start", ["ct.comm.run(main, device='cpu')", "with_block()"])
def test_a_pe_that_exits_cleanly_has_not_failed(run_twice, start):
    run_twice(f"""
        import sys, time

        def main(world):
            world.barrier()
            time.sleep(0.2 * world.my_pe)
            world.synchronize()
            sys.exit()

        def with_block():
            with ct.comm.init("cpu") as world:
                main(world)

        {start}
        sys.exit("the exit was lost")
    """)


def test_a_slow_pe_is_named_and_hears_why_it_was_left():
    waiting, slow = slurm_tasks(2, [FAULTS, "is slow", "run", 1.5])
    assert "timed out after 1.5 s of waiting for PE 1 to reach barrier()" in waiting.output
    assert "PE 1 stops because PE 0 failed" in slow.output


def test_a_pe_that_never_starts_is_named():
    (alone,) = slurm_tasks(3, [FAULTS, "none", "run", 0.2], started=[1])
    assert "CommTimeoutError: PE 1: timed out after 0.2 s of waiting for PEs 0, 2" in alone.output


def test_worlds_leave_nothing_behind(run_twice):
    run_twice("""
        import gc, os, pathlib

        def held():
            gc.collect()
            mappings = pathlib.Path("/proc/self/maps").read_text().count("memfd:tilewire")
            return mappings, len(os.listdir("/proc/self/fd"))

        def main(world):
            for _ in range(10):
                world.zeros(1000, ct.int8)
            return held()[0]

        before = held()
        for _ in range(20):
            assert ct.comm.run(main, device="cpu") <= [8]
        assert held() == before
    """)


def test_the_heap_has_no_name_that_another_user_could_open(run_twice):
    run_twice("""
        import pathlib

        def main(world):
            x = world.zeros(1000, ct.int8)
            mappings = pathlib.Path("/proc/self/maps").read_text().splitlines()
            names = {line.split(maxsplit=5)[5] for line in mappings if " rw-s " in line}
            assert names == {"/memfd:tilewire (deleted)"}, names

        ct.comm.run(main, device="cpu")
    """)


def test_small_arrays_share_their_mappings(run_twice):
    run_twice("""
        import pathlib

        def main(world):
            arrays = [world.array([number]) for number in range(500)]
            assert [x.numpy().item() for x in arrays] == list(range(500))
            assert pathlib.Path("/proc/self/maps").read_text().count("/memfd:tilewire") < 10

        ct.comm.run(main, device="cpu")
    """)


def test_what_processes_cannot_do_is_refused_on_each(run_twice):
    run_twice("""
        import numpy as np, pytest

        def main(world):
            with pytest.raises(ct.comm.CommError, match="is another process"):
                world.register(np.zeros(4))
            with pytest.raises(MemoryError, match="shared memory"):
                world.empty(1 << 50, ct.int8)
            with pytest.raises(ct.comm.CommError, match=r"disagree.*[(]4,[)]"):
                world.zeros(4 + world.my_pe, ct.int8)
            return world.array(np.int8([world.my_pe, 7]))

        (kept,) = ct.comm.run(main, device="cpu")
        assert kept.numpy()[1] == 7
        with pytest.raises(ct.TileUnsupportedFeatureError, match="check=True"):
            ct.comm.run(main, device="cpu", check=True)
    """)


def test_a_pe_may_compile_or_work_on_for_longer_than_the_timeout(run_twice):
    run_twice("""
        import time

        def main(world):
            seconds = 2.5 * world.my_pe

            @ct.kernel
            def meet():
                ct.static_eval(time.sleep(seconds))
                ct.comm.barrier()

            ct.launch(None, (1,), meet, ())
            time.sleep(seconds)

        ct.comm.run(lambda world: None, device="cpu")
        ct.comm.run(main, device="cpu", timeout=1)
    """)


def test_the_child_of_a_pe_is_no_part_of_its_world(run_twice):
    run_twice("""
        import os, sys

        world = ct.comm.init("cpu")
        if (child := os.fork()) == 0:
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        world.barrier()
    """)


@ct.kernel
def add_up(x):
    ct.store(x, 0, ct.comm.all_reduce(ct.load(x, 0, 2)) + ct.comm.n_pes())


def test_init_alone_is_a_world_of_one(device):
    with ct.comm.init(device.comm) as world:
        x = world.array(np.int32([3, 4]))
        ct.launch(world.stream, (1,), add_up, (x,))
    assert x.numpy().tolist() == [4, 5]
    with pytest.raises(CommError, match="ended"):
        world.barrier()
    world.close()


def test_a_group_must_be_one():
    with pytest.raises(TypeError, match="mpi4py communicator or a torch process group"):
        ct.comm.init("cpu", group=[0, 1])
