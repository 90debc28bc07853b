"""Checks the backend "tilewire" on the device of its argument, as one rank of two or four."""

import contextlib
import datetime
import faulthandler
import io
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch_collective_checks as collectives
import torch_training_checks as training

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


faulthandler.dump_traceback_later(180)
device = sys.argv[1]
if device == "cuda":
    torch.cuda.set_device(0)
    torch.cuda.synchronize()  # so that its context is the current one
dist.init_process_group(
    "tilewire",
    f"file://{sys.argv[2]}",
    rank=int(os.environ["RANK"]),
    world_size=int(os.environ["WORLD_SIZE"]),
    timeout=datetime.timedelta(seconds=100),
)
rank, size = dist.get_rank(), dist.get_world_size()
assert type(dist.group.WORLD) is Group
for module in collectives, training:
    for name, check in vars(module).copy().items():
        if name.startswith("check_"):
            print(name, flush=True)
            check(device)
if device == "cpu":
    check_handing_over()
    check_a_rank_that_has_left()
    check_a_killed_rank()
dist.destroy_process_group()
print("this rank is right")
