"""What makes a function an operator, and how a team passes through one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewire._language.teams import WORLD
from tilewire.comm import CommError, Team, _team, _world
from tilewire.comm._groups import group_of, team_of
from tilewire.ops._autocast import POLICIES, Policy
from tilewire.ops._joint_call import team_or_world
from tilewire.ops._torch_tensors import keep_backward_on_this_thread
from tilewire.torch._derivatives import Derivatives, autograd_kernel, delegating_kernel

# An operator's arguments are tensors and numbers, so a team is its number and its size.
TEAM = "int team, int pes"
THE_WORLD = -1
# Lower numbers stand for process groups, whose team depends on the tensors' device.
_group_names: list[str] = []

# `torch.library.custom_op` has an autograd kernel of its own, which drops forward-mode tangents.
_library = torch.library.Library("tilewire", "FRAGMENT")


def define(
    signature: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    derivatives: Derivatives | Callable[..., Any] | None = None,
    autocast: Policy | None = None,
) -> Any:
    """Registers `torch.ops.tilewire.NAME`. `fake` gives empty results of the right shapes.

    `derivatives` may be another operator, whose first result is this one's and has them.
    `autocast` defaults to the policy of the operation of that name, if it has one.
    """
    name = _library.define(signature, tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.tilewire, name).default
    kernels = {"CompositeExplicitAutograd": run}
    if callable(derivatives):
        kernels["Autograd"] = delegating_kernel(operator, derivatives)
    else:
        kernels["Autograd"] = autograd_kernel(operator, derivatives)
    if policy := autocast or POLICIES.get(name):
        for key in "AutocastCPU", "AutocastCUDA":
            kernels[key] = _autocast_kernel(operator, policy, key)
    for key, kernel in kernels.items():
        _library.impl(name, torch.compiler.disable(kernel), key)
    torch.library.register_fake(operator, fake, lib=_library)
    return operator


def _autocast_kernel(operator: Any, policy: Policy, key: str) -> Callable[..., Any]:
    names = [argument.name for argument in operator._schema.arguments]
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def kernel(*args: Any) -> Any:
        given = dict(zip(names, args, strict=True))
        given |= policy(given)
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return operator(*given.values())

    return kernel


def numbers_of(name: str, team: object) -> tuple[int, int]:
    if (group := group_of(name, team)) is not None:
        return _number_of_group(group.group_name), _size_of_group(group.group_name)
    members = team_or_world(name, team)
    # A graph that says THE_WORLD serves every PE, if its backward pass finds that world too.
    is_found = members is _world.implied() and (
        not members.world._is_process or members in _world._of_process
    )
    return THE_WORLD if is_found else members._number, members.n_pes


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _number_of_group(group_name: str) -> int:
    if group_name not in _group_names:
        _group_names.append(group_name)
    return THE_WORLD - 1 - _group_names.index(group_name)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _size_of_group(group_name: str) -> int:
    """PyTorch 2.10 cannot trace `size` of a group that is written in Python."""
    return int(group_named(group_name).size())


def group_named(group_name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(group_name)


def team_numbered(name: str, number: int, pes: int, first: torch.Tensor) -> Team:
    team: Team | None
    if number < THE_WORLD:
        names = _group_names[THE_WORLD - 1 - number :]
        gpu = first.device.index if first.is_cuda else None
        team = team_of(group_named(names[0]), gpu) if names else None
    else:
        team = team_or_world(name, WORLD) if number == THE_WORLD else _team.by_number.get(number)
    if team is None or team.n_pes != pes:
        raise CommError(f"{name}: the team that this was traced or recorded with is gone")
    keep_backward_on_this_thread(team.world)
    return team
