"""PE 0 starts children in every way, while the other PEs wait. Argument: "run" or "init".

With "work" it is such a child.
"""

import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np

import tilewire as ct


@ct.kernel
def sum_over_pes(x):
    ct.store(x, 0, ct.comm.all_reduce(ct.load(x, 0, 1)))


@ct.kernel
def number(x):
    ct.store(x, ct.bid(0), ct.full(1, ct.bid(0), ct.int32))


def count_pes(world):
    x = world.array(np.int32([1]))
    ct.launch(None, (1,), sum_over_pes, (x,))
    return x.numpy().item()


def work():
    numbers = np.zeros(5000, np.int32)
    ct.launch(None, numbers.shape, number, (numbers,))
    assert (numbers == np.arange(numbers.size)).all()
    assert ct.comm.run(count_pes, 3, "cpu", timeout=20) == [3, 3, 3]
    for _ in range(2):
        with ct.comm.init("cpu", timeout=20) as world:
            assert count_pes(world) == 1


def is_refused(call):
    try:
        call()
    except ct.comm.CommError:
        return True
    return False


def main(world):
    x = world.array(np.int32([7]))
    assert count_pes(world) == world.n_pes
    endings = {"returns": 0, "exits": 3, "raises": 1} if world.my_pe == 0 else {}
    for ending, status in endings.items():
        if (child := os.fork()) == 0:
            signal.alarm(60)
            assert is_refused(world.barrier)
            assert is_refused(lambda: ct.launch(None, (1,), sum_over_pes, (x,)))
            assert x.numpy().item() == 7
            work()
            if ending == "raises":
                raise KeyError("in the child")
            return sys.exit(status) if ending == "exits" else None
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
    for method in ["fork", "spawn"] if world.my_pe == 0 else []:
        process = multiprocessing.get_context(method).Process(target=work)
        process.start()
        process.join()
        assert process.exitcode == 0
    if world.my_pe == 0:
        subprocess.run([sys.executable, __file__, "work"], env={**os.environ}, check=True)
    assert count_pes(world) == world.n_pes
    return None


def fork_after_the_world():
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0


if __name__ == "__main__":
    if sys.argv[1] == "work":
        sys.exit(work())
    if sys.argv[1] == "run":
        ct.comm.run(main, 2, "cpu")
    else:
        parent = os.getpid()
        with ct.comm.init("cpu") as world:
            main(world)
        if os.getpid() != parent:
            sys.exit()
    fork_after_the_world()
