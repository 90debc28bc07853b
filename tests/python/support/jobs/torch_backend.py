"""Checks the backend "tilewire", as one rank of two or four: DEVICE STORE PART...

It reports each step, and where one takes too long shows the stack of every thread.
"""

import contextlib
import datetime
import faulthandler
import importlib
import io
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import _tilewire_backend
from tilewire import _kernel
from tilewire._distributed import _creation
from tilewire._distributed._group import Group
from tilewire._distributed._group_with_gloo import GroupWithGloo


def check_handing_over():
    said = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(said):
        patch.setattr(_creation, "MAX_PES", size - 1)
        groups = [dist.new_group(), dist.new_group()]
    assert said.getvalue().count("gloo: it has more than") == (rank == 0)
    members = dist.group.WORLD._members
    mixed = GroupWithGloo(members, None, groups[1])
    for group in groups[0], mixed:
        assert type(group) is not Group
        dist.all_reduce(x := torch.ones(1), group=group)
        dist.barrier(group)
        assert x == size


def check_a_rank_that_has_left():
    group = dist.new_group([0, 1])
    if rank == 0:
        time.sleep(2.2)  # The other no longer lingers.
        with pytest.raises(
            dist.DistBackendError, match="rank 1 has failed.*has left|PE 1 has ended"
        ):
            dist.all_reduce(torch.ones(1), group=group)
    dist.destroy_process_group(group)


def check_a_killed_rank():
    """It is the second member of the group, and the last rank of the job."""
    group, x = dist.new_group([0, size - 1]), torch.ones(1)
    from_any = dist.irecv(torch.ones(1), tag=1)
    dist.barrier()
    if rank == size - 1:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match=f"rank {size - 1} has failed"):
        if rank == 0:
            dist.all_reduce(x, group=group)
        elif rank == 1:
            dist.recv(x, size - 1)
        else:
            dist.all_reduce(x, async_op=True).wait()
    for call in from_any.wait, dist.new_group:
        with pytest.raises(dist.DistBackendError, match=f"rank {size - 1} has failed"):
            call()
    dist.all_reduce(x := torch.ones(1), group=dist.new_group(list(range(size - 1))))
    assert x == size - 1


def step(name, action, *args):
    start, before = time.monotonic(), len(compiles)
    print(f"rank {rank}: {name} begins", flush=True)
    faulthandler.dump_traceback_later(20 if device == "cuda" else 90, repeat=True)
    action(*args)
    seconds, count = time.monotonic() - start, len(compiles) - before
    print(f"rank {rank}: {name} took {seconds:.1f} s, with {count} compiles", flush=True)


_tilewire_backend.register()
device, store, *parts = sys.argv[1:]
compiles = []
_kernel.compile_listeners.append(lambda *launch: compiles.append(None))
if device == "cuda":
    torch.cuda.set_device(0)
    torch.cuda.synchronize()  # so that its context is the current one
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
timeout = datetime.timedelta(seconds=30 if device == "cuda" else 100)
options = {"rank": rank, "world_size": size, "timeout": timeout}
step("the start", lambda: dist.init_process_group("tilewire", f"file://{store}", **options))
assert type(dist.group.WORLD) is Group
for part in parts:
    if part == "faults":
        for check in check_handing_over, check_a_rank_that_has_left, check_a_killed_rank:
            step(check.__name__, check)
        continue
    for name, check in vars(importlib.import_module(f"torch_{part}_checks")).copy().items():
        if name.startswith("check_"):
            step(name, check, device)
step("the end", dist.destroy_process_group)
print("this rank is right")
