"""Attention over positions that are split across a team, as operators."""

from __future__ import annotations

import functools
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

_RING = f"{HEADS}, str order"


def _forward(*args: Any, team: Team, return_lse: bool = False) -> Any:
    *heads, scale, order = args
    return ops.ring_attention(*heads, scale=scale, order=order, return_lse=return_lse, team=team)


def _backward(grad: Tensor, grad_lse: Tensor, *args: Any, team: Team) -> Any:
    """The keys and values are gathered again, which is cheaper than keeping them."""
    q, k, v, causal, scale, order, result, lse = args
    me, pes, length = team.my_pe, team.n_pes, k.shape[2]
    # The collectives split the first axis, so the positions go there.
    gathered = [ops.all_gather(x.movedim(2, 0), team=team) for x in (k, v)]
    of_q = like_first(q)

    def gradients(queries: slice, seen: int, out: list[Tensor]) -> None:
        """Those of these queries, whose last sees so many keys."""
        grads, mine, forward = (
            [x[:, :, queries] for x in each]
            for each in [(grad, grad_lse), (q, of_q), (result, lse)]
        )
        keys, values, *of_keys = (x[:seen].movedim(0, 2) for x in (*gathered, *out))
        heads = mine[0], keys, values, causal, scale
        attention_gradients(*grads, *heads, *forward, out=(mine[1], *of_keys))

    def with_room_for(seen: int) -> list[Tensor]:
        partial = [torch.empty_like(x) for x in gathered]
        for x in partial:
            x[seen:].zero_()
        return partial

    if causal and order == "zigzag":
        gathered = [_in_position_order(x, pes) for x in gathered]
        half = length // 2
        early, late = (me + 1) * half, (2 * pes - me) * half
        partial, of_early = with_room_for(late), [like_first(x[:early]) for x in gathered]
        gradients(slice(half, None), late, partial)
        gradients(slice(half), early, of_early)
        for x, more in zip(partial, of_early, strict=True):
            x[:early] += more
        partial = [_in_zigzag_order(x, pes) for x in partial]
    else:
        seen = (me + 1 if causal else pes) * length
        gradients(slice(None), seen, partial := with_room_for(seen))
    return of_q, *(ops.reduce_scatter(x, team=team).movedim(0, 2).contiguous() for x in partial)


def _in_position_order(x: Tensor, pes: int) -> Tensor:
    parts = x.unflatten(0, (pes, 2, len(x) // (2 * pes)))
    return torch.cat([parts[:, 0], parts[:, 1].flip(0)]).flatten(0, 1)


def _in_zigzag_order(x: Tensor, pes: int) -> Tensor:
    early, late = x.unflatten(0, (2, pes, len(x) // (2 * pes)))
    return torch.stack([early, late.flip(0)], 1).flatten(0, 2)


def _gradients(grads: Any, _wanted: Any, *args: Any) -> Any:
    *heads, team, pes, result, lse = args
    return _ring_attention_backward(*grads, *heads, result, lse, team, pes)


_ring_attention_backward = define_joint(
    "ring_attention_backward",
    f"Tensor grad, Tensor grad_lse, {_RING}, Tensor result, Tensor lse",
    lambda _grad, _grad_lse, *args: tuple(map(like_first, args[:3])),
    run=_backward,
    results="(Tensor, Tensor, Tensor)",
)
_ring_attention_with_lse = define_joint(
    "ring_attention_with_lse",
    _RING,
    fake_with_lse,
    Derivatives(_gradients, None, needs_results=True),
    run=functools.partial(_forward, return_lse=True),
    results="(Tensor, Tensor)",
    autocast=POLICIES["ring_attention"],
)
_ring_attention = define_joint(
    "ring_attention",
    _RING,
    lambda *args: fake_with_lse(*args)[0],
    _ring_attention_with_lse,
    run=_forward,
)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    order: str = "contiguous",
    return_lse: bool = False,
    team: Any = WORLD,
) -> Any:
    """`tilewire.ops.ring_attention`, with gradients, also through the log-sum-exp."""
    operator = _ring_attention_with_lse if return_lse else _ring_attention
    options = causal, constant("scale", scale), order
    return operator(q, k, v, *options, *numbers_of("ring_attention", team))
