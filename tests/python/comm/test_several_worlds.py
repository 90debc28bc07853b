"""Worlds that are used from other threads, and processes that are in several."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from folders import JOBS
from launchers import slurm_tasks

import tilewire as ct
from tilewire import ops
from tilewire.comm import CommError


@ct.kernel
def add_up(x):
    ct.store(x, 0, ct.comm.all_reduce(ct.load(x, 0, 2)))


@ct.kernel
def take_teams(a, b):
    pass


def on_another_thread(function, *args, **keywords):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **keywords).result()


def test_a_helper_thread_acts_for_its_pe(device):
    def help_out(world):
        x = world.array(np.int32([1, world.my_pe]))
        ct.launch(world.stream, (1,), add_up, (x,))
        world.barrier()
        with pytest.raises(CommError, match="pass team="):
            ops.all_reduce(x)
        return ops.all_reduce(x, team=world).numpy().tolist()

    results = ct.comm.run(lambda world: on_another_thread(help_out, world), 2, device.comm)
    assert results == [[4, 2]] * 2


def test_a_process_is_in_two_worlds(device):
    for ending in slurm_tasks(2, [JOBS / "several_worlds.py", device.comm]):
        assert ending.status == 0 and "this PE is right" in ending.output, ending.output


def test_what_several_worlds_refuse():
    with ct.comm.init("cpu") as first:
        second = ct.comm.init("cpu")
        with pytest.raises(ValueError, match='"b" of take_teams.*of one world'):
            ct.launch(None, (1,), take_teams, (first, second))
        with pytest.raises(CommError, match="closed by that thread"):
            on_another_thread(first.close)
        on_another_thread(second.close)
        with pytest.raises(CommError, match="ended"):
            second.barrier()
        assert ops.all_reduce(np.ones(1)) == 1
    with pytest.raises(CommError, match="one thread of comm.run"):
        ct.comm.run(lambda _: ct.comm.init("cpu"), 1, "cpu")
