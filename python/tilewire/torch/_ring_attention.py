"""Attention over positions that are split across a team, as operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewire import ops
from tilewire._language.teams import WORLD
from tilewire.comm import Team
from tilewire.ops._autocast import POLICIES
from tilewire.torch._attention import HEADS, attention_gradients, fake_with_lse
from tilewire.torch._communicating import define_joint
from tilewire.torch._derivatives import Derivatives
from tilewire.torch._local import constant, like_first
from tilewire.torch._registration import numbers_of


def _backward(grad: Tensor, grad_lse: Tensor, q: Tensor, *args: Any, team: Team) -> Any:
    """The keys and values are gathered again, which is cheaper than keeping them."""
    k, v, causal, *rest = args
    # The collectives split the first axis, so the positions go there.
    gathered = [ops.all_gather(x.movedim(2, 0), team=team) for x in (k, v)]
    partial = [torch.empty_like(x) for x in gathered]
    seen = (team.my_pe + 1 if causal else team.n_pes) * k.shape[2]
    for x in partial:
        x[seen:].zero_()
    keys, values, *out = (x[:seen].movedim(0, 2) for x in (*gathered, *partial))
    heads = q, keys, values
    of_q = attention_gradients(grad, grad_lse, *heads, causal, *rest, out=(None, *out))[0]
    return of_q, *(ops.reduce_scatter(x, team=team).movedim(0, 2).contiguous() for x in partial)


def _gradients(grads: Any, _wanted: Any, *args: Any) -> Any:
    *heads, team, pes, result, lse = args
    return _ring_attention_backward(*grads, *heads, result, lse, team, pes)


_ring_attention_backward = define_joint(
    "ring_attention_backward",
    f"Tensor grad, Tensor grad_lse, {HEADS}, Tensor result, Tensor lse",
    lambda _grad, _grad_lse, *args: tuple(map(like_first, args[:3])),
    run=_backward,
    results="(Tensor, Tensor, Tensor)",
)
_ring_attention_with_lse = define_joint(
    "ring_attention_with_lse",
    HEADS,
    fake_with_lse,
    Derivatives(_gradients, None, needs_results=True),
    run=lambda *args, team: ops.ring_attention(
        *args[:4], scale=args[4], return_lse=True, team=team
    ),
    results="(Tensor, Tensor)",
    autocast=POLICIES["ring_attention"],
)
_ring_attention = define_joint(
    "ring_attention",
    HEADS,
    lambda *args: fake_with_lse(*args)[0],
    _ring_attention_with_lse,
    run=lambda *args, team: ops.ring_attention(*args[:4], scale=args[4], team=team),
)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    team: Any = WORLD,
) -> Any:
    """`tilewire.ops.ring_attention`, with gradients, also through the log-sum-exp."""
    operator = _ring_attention_with_lse if return_lse else _ring_attention
    return operator(q, k, v, causal, constant("scale", scale), *numbers_of("ring_attention", team))
