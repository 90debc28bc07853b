"""PE 1 is killed while a kernel of PE 0 waits for it, and PE 0 then takes stock."""

import contextlib
import gc
import os
import signal
import sys
import time
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))

from devices import Gpu
from faults import meet

import tilewire as ct

ARRAY_BYTES = 2 << 30
TIMEOUT_S = 20  # for the driver to clear up after a dead process


def held_files():
    """What this process has open, or has mapped for sharing."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    names = [line.split(maxsplit=5)[-1] for line in lines if " rw-s " in line]
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(link))
    return names


def held_by_worlds():
    gc.collect()
    return sum(name.startswith(("/memfd:", "socket:")) for name in held_files())


def main(world, kills):
    array = world.empty(ARRAY_BYTES, ct.int8)
    world.prepare(meet, ())
    world.barrier()
    if kills and world.my_pe == 1:
        print(*(f"held {name}" for name in held_files()), sep="\n")
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    ct.launch(world.stream, (1,), meet, ())
    world.synchronize()
    return array.__dlpack_device__()[1]


if __name__ == "__main__":
    gpu = Gpu("cuda", *ct.comm.run(main, device="cuda", args=(False,)))
    files, free_bytes = held_by_worlds(), gpu.free_bytes()
    with pytest.raises(ct.comm.PeerFailedError, match="PE 1 failed: its process was killed"):
        ct.comm.run(main, device="cuda", args=(True,), timeout=1000)
    assert held_by_worlds() == files, held_files()
    deadline = time.monotonic() + TIMEOUT_S
    while (missing := free_bytes - gpu.free_bytes()) > ARRAY_BYTES // 2:
        assert time.monotonic() < deadline, f"{missing} bytes are still in use"
        time.sleep(0.1)

    os.environ["TILEWIRE_LAUNCHER"] = "none"
    assert ct.comm.run(main, 1, "cuda", args=(False,)) == [0]
