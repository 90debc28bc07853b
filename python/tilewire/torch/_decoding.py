"""The operators of decoding that communicate. They have no derivatives."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewire import ops
from tilewire._language.teams import WORLD
from tilewire.torch._attention import fake_with_lse
from tilewire.torch._communicating import define_joint
from tilewire.torch._local import constant, like_first
from tilewire.torch._registration import numbers_of


def _sharded(*args: Any, team: Any) -> Any:
    *arrays, q_offsets, scale, window = args
    options = {"q_offsets": q_offsets, "scale": scale, "window": window}
    return ops.sharded_paged_attention(*arrays, **options, return_lse=True, team=team)


_sharded_paged_attention = define_joint(
    "sharded_paged_attention",
    "Tensor q, Tensor k_pages, Tensor v_pages, Tensor page_table, Tensor lengths, "
    "Tensor? q_offsets, float? scale, SymInt? window",
    fake_with_lse,
    run=_sharded,
    results="(Tensor, Tensor)",
)
_matmul_all_reduce_rms_norm = define_joint(
    "matmul_all_reduce_rms_norm",
    "Tensor a, Tensor b, Tensor residual, Tensor? weight, float eps, bool constant_b",
    lambda _a, _b, residual, *_: (like_first(residual), like_first(residual)),
    run=lambda *args, team: ops.matmul_all_reduce_rms_norm(
        *args[:5], constant_b=args[5], team=team
    ),
    results="(Tensor, Tensor)",
)


def sharded_paged_attention(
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
    team: Any = WORLD,
) -> Any:
    """`tilewire.ops.sharded_paged_attention`."""
    tensors = q, k_pages, v_pages, page_table, lengths, q_offsets
    numbers = numbers_of("sharded_paged_attention", team)
    results = _sharded_paged_attention(*tensors, constant("scale", scale), window, *numbers)
    return results if return_lse else results[0]


def matmul_all_reduce_rms_norm(
    a: Tensor,
    b: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    constant_b: bool = False,
    team: Any = WORLD,
) -> Any:
    """`tilewire.ops.matmul_all_reduce_rms_norm`."""
    numbers = numbers_of("matmul_all_reduce_rms_norm", team)
    options = weight, constant("eps", eps), constant_b
    return _matmul_all_reduce_rms_norm(a, b, residual, *options, *numbers)
