"""Attention on one PE, as operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewire import ops
from tilewire.ops._autocast import POLICIES
from tilewire.torch._derivatives import Derivatives
from tilewire.torch._local import constant, like_first
from tilewire.torch._registration import define

HEADS = "Tensor q, Tensor k, Tensor v, bool causal, float? scale"


def fake_with_lse(q: Tensor, _k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = q.shape[:-1]
    return q.new_empty((*rows, v.shape[-1])), q.new_empty(rows, dtype=torch.float32)


def attention_gradients(grad: Tensor, grad_lse: Tensor, *args: Any, out: Any = None) -> Any:
    q, k, v, causal, scale, result, lse = args
    options = {"scale": scale, "grad_lse": grad_lse, "out": out}
    options["deterministic"] = torch.are_deterministic_algorithms_enabled()
    return ops.attention_backward(grad, q, k, v, result, lse, causal, **options)


def _paged(*args: Any) -> Any:
    *arrays, q_offsets, scale, window = args
    options = {"q_offsets": q_offsets, "scale": scale, "window": window}
    return ops.paged_attention(*arrays, **options, return_lse=True)


_attention_backward = define(
    f"attention_backward(Tensor grad, Tensor grad_lse, {HEADS}, Tensor result, Tensor lse)"
    " -> (Tensor, Tensor, Tensor)",
    attention_gradients,
    lambda _grad, _grad_lse, *args: tuple(map(like_first, args[:3])),
)
_attention_with_lse = define(
    f"attention_with_lse({HEADS}) -> (Tensor, Tensor)",
    lambda *args: ops.attention(*args[:4], scale=args[4], return_lse=True),
    fake_with_lse,
    Derivatives(
        lambda grads, _wanted, *args: _attention_backward(*grads, *args), None, needs_results=True
    ),
    POLICIES["attention"],
)
_attention = define(
    f"attention({HEADS}) -> Tensor",
    lambda *args: ops.attention(*args[:4], scale=args[4]),
    lambda *args: fake_with_lse(*args)[0],
    _attention_with_lse,
)
_paged_attention = define(
    "paged_attention(Tensor q, Tensor k_pages, Tensor v_pages, Tensor page_table, Tensor lengths, "
    "Tensor? q_offsets, float? scale, SymInt? window) -> (Tensor, Tensor)",
    _paged,
    fake_with_lse,
)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """`tilewire.ops.attention`, with gradients, also through the log-sum-exp."""
    operator = _attention_with_lse if return_lse else _attention
    return operator(q, k, v, causal, constant("scale", scale))


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    q_offsets: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    return_lse: bool = False,
) -> Any:
    """`tilewire.ops.paged_attention`."""
    tensors = q, k_pages, v_pages, page_table, lengths, q_offsets
    results = _paged_attention(*tensors, constant("scale", scale), window)
    return results if return_lse else results[0]
