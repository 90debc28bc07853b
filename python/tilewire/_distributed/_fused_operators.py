"""The operators that `_fusion` puts into a compiled graph.

They take a group by its name, as torch's collectives do, so that a cached graph is valid in another
process. Each takes a matrix product's `b` and `bias`, and gives a packed result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from tilewire import ops
from tilewire.comm import Team
from tilewire.ops._bias import adding_bias
from tilewire.ops._matmul_reduce import reduce_linear

_library = torch.library.Library("tilewire", "FRAGMENT")


def _define(signature: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """The last argument is the group. `run` gets its team, and `fake` its size."""

    def kernel(*args: Any) -> Any:
        return _resolve_process_group(args[-1])._call_as_team(run, *args[:-1])

    def fake_kernel(*args: Any) -> Any:
        return fake(_resolve_process_group(args[-1]).size(), *args[:-1])

    name = _library.define(signature)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilewire::{name}", fake_kernel, lib=_library)
    return getattr(torch.ops.tilewire, name).default


def _moved(x: Tensor, pes: int, source: int, target: int) -> Tensor:
    """The ranks' parts lie along one axis of `x`, and along another of the result."""
    if source == target:
        return x
    parts = x.unflatten(source, (pes, x.shape[source] // pes)).movedim(source, target)
    return parts.flatten(target, target + 1).contiguous()


def _gather(team: Team, a: Tensor, b: Tensor, bias: Any, axis: int, keeps: bool) -> Any:
    gathered = _fake_gather(team.n_pes, a, b, bias, axis, True)[1] if keeps else None
    y = ops.all_gather_matmul(a, b, team=team, out_gathered=gathered, **adding_bias(bias))
    return _moved(y, team.n_pes, 0, axis).flatten(0, -2), gathered if keeps else a.new_empty(0)


def _fake_gather(pes: int, a: Tensor, b: Tensor, _bias: Any, _axis: int, keeps: bool) -> Any:
    shape = pes * a.shape[0], *a.shape[1:]
    rows = pes * a.flatten(0, -2).shape[0]
    return a.new_empty((rows, b.shape[1])), a.new_empty(shape if keeps else 0)


def _scatter(team: Team, a: Tensor, b: Tensor, bias: Any, rows: list[int], axis: int) -> Any:
    x = _moved(a.unflatten(0, rows), team.n_pes, axis, 0)
    return reduce_linear(x, b, bias, True, team=team)


def _fake_scatter(pes: int, a: Tensor, b: Tensor, _bias: Any, rows: list[int], axis: int) -> Any:
    shape = [*a.unflatten(0, rows).shape[:-1], b.shape[1]]
    shape[axis] //= pes
    return a.new_empty(shape)


_PRODUCT = "Tensor a, Tensor b, Tensor? bias"
# Gives the product as a matrix, with the ranks' rows joined along `axis`; and if it `keeps` them,
# the gathered rows, joined along the first.
all_gather_matmul = _define(
    f"fused_all_gather_matmul({_PRODUCT}, int axis, bool keeps, str group) -> (Tensor, Tensor)",
    _gather,
    _fake_gather,
)
# `rows` is the shape as which the product's rows are split along `axis`.
matmul_reduce_scatter = _define(
    f"fused_matmul_reduce_scatter({_PRODUCT}, SymInt[] rows, int axis, str group) -> Tensor",
    _scatter,
    _fake_scatter,
)
matmul_all_reduce = _define(
    f"fused_matmul_all_reduce({_PRODUCT}, str group) -> Tensor",
    lambda team, a, b, bias: reduce_linear(a, b, bias, False, team=team),
    lambda _pes, a, b, _bias: a.new_empty((a.shape[0], b.shape[1])),
)
