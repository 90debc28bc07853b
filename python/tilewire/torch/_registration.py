"""What makes a function an operator, and how a team passes through one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewire._language.teams import WORLD
from tilewire.comm import CommError, Team, _team
from tilewire.ops._joint_call import team_or_world

# An operator's arguments are tensors and numbers, so a team is its number and its size.
TEAM = "int team, int pes"
THE_WORLD = -1


def define(
    signature: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    gradients: Callable[..., tuple[Any, ...]] | None = None,
    needs_values: bool = True,
) -> Any:
    """Registers `torch.ops.tilewire.NAME`. `fake` gives empty results of the right shapes.

    `gradients(grad, wanted, *arguments)` gives those of the leading arguments. Unless it
    `needs_values`, the tensors among them are not kept for it, and are None.
    """
    name, schema = signature.split("(", 1)
    operator = torch.library.custom_op(
        f"tilewire::{name}", run, mutates_args=(), schema=f"({schema}"
    )
    operator.register_fake(fake)
    if gradients is None:
        return operator

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.others = [None if torch.is_tensor(x) else x for x in inputs]
        ctx.save_for_backward(*(x if needs_values and torch.is_tensor(x) else None for x in inputs))

    def backward(ctx: Any, grad: Any, *_: Any) -> tuple[Any, ...]:
        inputs = [y if x is None else x for x, y in zip(ctx.saved_tensors, ctx.others, strict=True)]
        found = gradients(grad, ctx.needs_input_grad, *inputs)
        return *found, *[None] * (len(inputs) - len(found))

    operator.register_autograd(backward, setup_context=remember)
    return operator


def numbers_of(name: str, team: object) -> tuple[int, int]:
    members = team_or_world(name, team)
    return THE_WORLD if members._world is None else members._number, members.n_pes


def team_numbered(name: str, number: int, pes: int) -> Team:
    # Else autograd runs a GPU's backward pass on one thread of its own, which is no PE.
    torch.autograd.set_multithreading_enabled(False)
    team = team_or_world(name, WORLD) if number == THE_WORLD else _team.by_number.get(number)
    if team is None or team.n_pes != pes:
        raise CommError(f"{name}: the team that this was traced or recorded with is gone")
    return team
