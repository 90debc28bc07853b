"""The last PE, or the one in CULPRIT, meets a fault while the others need it in a kernel.

Arguments: the fault, "run" or "init", the timeout, and the device unless it is the CPU.
"""

import os
import signal
import sys
import threading
import time

import tilewire as ct
from tilewire import _core
from tilewire.comm import _launchers


@ct.kernel
def meet():
    ct.comm.barrier()


@ct.kernel
def poll_for_ever(flags):
    while ct.atomic_add(flags, 0, 0) == 0:
        pass


@ct.kernel
def put_to(x, pe):
    ct.comm.put(x, 0, ct.load(x, 1, 1 << 14), pe)


@ct.kernel
def get_from(x, pe):
    ct.store(x, 0, ct.comm.get(x, 1, 1 << 14, pe))


@ct.kernel
def add_to(x, pe):
    ct.atomic_add(ct.comm.peer(x, pe), 0, 1)


def access_until_killed(world, kernel, x):
    """The first PE accesses the culprit, and the others only the first."""
    world.prepare(kernel, (x, 0))
    world.barrier()
    if is_culprit:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    while True:
        ct.launch(world.stream, (16,), kernel, (x, 0 if world.my_pe else culprit))
        world.synchronize()


def main(world):
    flags = world.zeros(1 << 20, ct.int32)
    if fault.startswith("is killed in "):
        access_until_killed(world, globals()[fault.split()[-1]], flags)
    world.prepare(meet, ())
    if fault == "is interrupted":
        world.prepare(poll_for_ever, (flags,))
    world.barrier()
    if is_culprit:
        if fault == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "raises":
            raise KeyError("no such luck")
        elif fault == "exits":
            sys.exit(0)
        elif fault == "exits with 3":
            sys.exit(3)
        elif fault == "is slow":
            time.sleep(3 * timeout)
        elif fault.startswith("is interrupted"):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            if fault.endswith("on the host"):
                world.barrier()
            ct.launch(world.stream, (1,), poll_for_ever, (flags,))
            world.synchronize()
    ct.launch(world.stream, (1,), meet, ())
    world.synchronize()
    if is_culprit and fault == "raises at the end":
        time.sleep(0.3)
        raise KeyError("no such luck")


if __name__ == "__main__":
    fault, entry, timeout = sys.argv[1], sys.argv[2], float(sys.argv[3])
    device = sys.argv[4] if len(sys.argv) > 4 else "cpu"
    place = _launchers.find_place()
    culprit = int(os.getenv("CULPRIT", place.n_pes - 1))
    is_culprit = place.pe == culprit
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if is_culprit and fault == "is older":
        _core.version = "0.0.1"
    if is_culprit and fault == "is late":
        time.sleep(100 * timeout)
    if entry == "run":
        ct.comm.run(main, device=device, timeout=timeout)
    else:
        main(ct.comm.init(device, timeout=timeout))
