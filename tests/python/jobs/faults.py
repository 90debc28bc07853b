"""The last PE meets a fault while the others wait for it in a kernel.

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


def main(world):
    flags = world.zeros(1 << 20, ct.int32)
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
    is_culprit = place.pe == place.n_pes - 1
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if is_culprit and fault == "is older":
        _core.version = "0.0.1"
    if is_culprit and fault == "is late":
        time.sleep(100 * timeout)
    if entry == "run":
        ct.comm.run(main, device=device, timeout=timeout)
    else:
        main(ct.comm.init(device, timeout=timeout))
