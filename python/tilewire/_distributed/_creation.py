"""Makes a group's worlds, or hands the group to NCCL and gloo where they would serve it better."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist

from tilewire import _core, ops
from tilewire._distributed import _functional, _fusion
from tilewire._distributed._group import Group, open_groups
from tilewire._distributed._group_with_gloo import GroupWithGloo
from tilewire._distributed._members import Members
from tilewire._distributed._transfers import load_packing
from tilewire.comm import CommError, UnreachableError
from tilewire.comm._init import ProcessWorld
from tilewire.comm._options import MAX_PES


def create_group(options: Any) -> Any:
    """Collective. Every choice here has the same outcome on all ranks."""
    rank, size = options.group_rank, options.group_size
    ranks = list(options.global_ranks_in_group or range(size))
    members = Members(options.store, rank, ranks, options.timeout)
    if size > MAX_PES:
        return _hand_over(members, f"it has more than {MAX_PES} ranks")

    members.meet(functools.partial(_check_on, ranks) if open_groups else None)
    host = members.open_world("cpu")
    has_gpu = torch.tensor(
        [torch.cuda.is_available() and _core.has_gpu()], dtype=torch.int32, device="cpu"
    )
    all_have_gpus = bool(ops.all_reduce(has_gpu, "min", team=host))
    is_one_machine = host.transport == "shared memory"
    if not is_one_machine:
        host.close()
    try:
        gpu = _open_gpu_world(members) if all_have_gpus else None
    except CommError as error:
        host.close()
        if not isinstance(error, UnreachableError):
            raise
        return _hand_over(members, " ".join(str(error).split()))
    _functional.install()
    _fusion.install()
    if is_one_machine:
        return Group(members, host, gpu)
    if gpu is None:
        return _hand_over(members, "it is on several machines")
    _say(members, "gloo for CPU tensors", "it is on several machines")
    return GroupWithGloo(members, gpu, _torchs_own(members, with_nccl=False))


def _check_on(ranks: list[int]) -> None:
    """The groups that exist know at once if one of these ranks has failed."""
    for group in open_groups:
        group._raise_failure_among(ranks)


def _open_gpu_world(members: Members) -> ProcessWorld:
    """On the GPU of the process's other groups, whatever has become the current one since."""
    gpus = (group.gpu_world._gpu for group in open_groups if group.gpu_world is not None)
    world = members.open_world("cuda", next(gpus, None))
    ops.connect(team=world)
    load_packing(torch.device("cuda", world._gpu))
    return world


def _hand_over(members: Members, reason: str) -> Any:
    with_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    _say(members, "NCCL and gloo" if with_nccl else "gloo", reason)
    return _torchs_own(members, with_nccl)


def _torchs_own(members: Members, with_nccl: bool) -> Any:
    store, place = dist.PrefixStore("torch/", members.store), (members.rank, len(members.ranks))
    group, kinds = dist.ProcessGroup(members.store, *place), dist.ProcessGroup.BackendType
    gloo = dist.ProcessGroupGloo(store, *place, timeout=members.timeout)
    group._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
    group._set_default_backend(kinds.NCCL if with_nccl else kinds.GLOO)
    if with_nccl:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout, options.global_ranks_in_group = members.timeout, members.ranks
        nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl/", store), *place, options)
        group._register_backend(torch.device("cuda"), kinds.NCCL, nccl)
    return group


def _say(members: Members, backends: str, reason: str) -> None:
    if members.rank == 0:
        _print_once(f"tilewire: a process group uses {backends}: {reason}")


@functools.cache
def _print_once(line: str) -> None:
    print(line, file=sys.stderr)
