"""The worlds of torch's process groups."""

from __future__ import annotations

import atexit
import contextlib
import sys
import weakref
from typing import Any

from tilewire._interop import is_instance
from tilewire.comm import _store
from tilewire.comm._init import ProcessWorld, open_world
from tilewire.comm._launchers import Place
from tilewire.comm._options import read_options
from tilewire.comm._team import Team

_TIMEOUT = 600.0  # seconds, as NCCL's in torch

# For the groups of other backends, by GPU.
_worlds: weakref.WeakKeyDictionary[Any, dict[int | None, Team]] = weakref.WeakKeyDictionary()


def group_of(name: str, team: Any) -> Any:
    """The process group that `team` is, or that it has as a mesh; otherwise None."""
    if is_instance(team, "torch.distributed.device_mesh", "DeviceMesh"):
        if team.ndim != 1:
            raise ValueError(
                f'{name}: the mesh of a team has one axis, not {team.ndim}; pass mesh["name"]'
            )
        return team.get_group()
    return team if is_instance(team, "torch.distributed", "ProcessGroup") else None


def team_of(group: Any, gpu: int | None) -> Team:
    """The group's world on that GPU or the host. The first call for each may be collective."""
    own: Team | None = group._as_team(gpu is not None) if hasattr(group, "_as_team") else None
    if own is not None:
        return own
    worlds = _worlds.setdefault(group, {})
    if gpu not in worlds:
        place, device = (group.rank(), group.size()), "cpu" if gpu is None else "cuda"
        worlds[gpu] = world = world_over(_store.of_group(group), *place, device, gpu, _TIMEOUT)
        atexit.register(world._close_at_exit)
    return worlds[gpu]


def world_over(
    store: Any, rank: int, size: int, device: str, gpu: int | None, timeout: float
) -> ProcessWorld:
    """Collective: a world that is no thread's own. Without `gpu` it chooses as `comm.init` does."""
    with contextlib.ExitStack() as scopes:
        if gpu is not None:
            cuda = sys.modules["torch"].cuda
            scopes.enter_context(cuda.device(gpu))
            cuda.synchronize()  # A thread gets the GPU's context only with its first call.
        options = read_options(device, timeout, check=False, seed=None)
        return open_world(Place("torch.distributed", rank, size, None), store, options)
