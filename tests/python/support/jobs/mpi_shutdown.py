"""Ways in which four PEs on two hosts do not leave MPI together. Each prints how its run ended.

Arguments: the name of a function below, and the timeout.
"""

import os
import signal
import sys
import time
import warnings

from faults import get_from

import tilewire as ct

LAST = 3


def first_gets_from_last(world, does_last_stay=True):
    x = world.zeros(1 << 20, ct.int32)
    if world.my_pe == LAST and not does_last_stay:
        return
    if world.my_pe == 0:
        time.sleep(0.3)
        ct.launch(world.stream, (16,), get_from, (x, LAST))
    if does_last_stay:
        world.barrier()
    time.sleep(1)


def first_gets_from_last_once_it_has_finished(world):
    first_gets_from_last(world, does_last_stay=False)


def last_raises(world):
    if world.my_pe == LAST:
        raise KeyError("no such luck")


def last_raises_and_does_not_wait(world):
    last_raises(world)
    time.sleep(3)


def forks(world):
    warnings.filterwarnings("ignore", ".*multi-threaded")  # from Python 3.12 on
    x = world.zeros(1, ct.int32)
    for _ in range(3 if world.my_pe == 0 else 0):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            sys.exit(x.numpy().item())
        assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    main, timeout = globals()[sys.argv[1]], float(sys.argv[2])
    try:
        if main is forks:
            forks(ct.comm.init("cpu", timeout=timeout))
        else:
            ct.comm.run(main, device="cpu", timeout=timeout)
    except ct.comm.CommError as error:
        print(f"{type(error).__name__}: {error}\n", end="")
