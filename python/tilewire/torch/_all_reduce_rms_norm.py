"""The step between two tensor-parallel layers, as an operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewire import ops
from tilewire._language.teams import WORLD
from tilewire.torch._communicating import all_reduce_op, define_joint
from tilewire.torch._derivatives import Derivatives
from tilewire.torch._local import constant, like_first
from tilewire.torch._registration import numbers_of
from tilewire.torch._rows import RMS_NORM, total


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _gradients(grads: Any, wanted: Any, _x: None, _residual: None, *args: Any) -> Any:
    weight, eps, scale, _dtype, *team, _normed, y = args
    grad = grads[0] if scale is None else _wide(grads[0]) / scale.reshape(())
    from_norm, of_weight = RMS_NORM.gradients(grad.to(y.dtype), (True, wanted[2]), y, weight, eps)
    of_y, of_scale = from_norm + grads[1], None
    if wanted[4]:  # The first result may have been rounded to 8 bits, so it is computed again.
        of_scale = -(grad * RMS_NORM.forward(y, weight, eps)).sum() / scale
    return all_reduce_op(of_y, "sum", *team) if wanted[0] else None, of_y, of_weight, None, of_scale


def _tangents(operator: Any, tangents: Any, x: Tensor, residual: Tensor, *args: Any) -> Any:
    of_x, of_residual, of_weight, _, of_scale = tangents[:5]
    weight, eps, scale, _dtype, *team = args
    normed, y = operator(x, residual, *args)
    of_y = total(y, None if of_x is None else all_reduce_op(of_x, "sum", *team), of_residual)
    of_normed = RMS_NORM.tangent(None, (of_y, of_weight, None), y, weight, eps)
    if of_scale is not None:
        growth = (of_scale / scale).reshape(())
        of_normed = _wide(of_normed) - _wide(RMS_NORM.forward(y, weight, eps)) * growth
    if scale is not None:
        of_normed = _wide(of_normed) / scale.reshape(())
    return of_normed.to(normed.dtype), of_y


_all_reduce_rms_norm = define_joint(
    "all_reduce_rms_norm",
    "Tensor x, Tensor residual, Tensor? weight, float eps, Tensor? scale, ScalarType? out_dtype",
    lambda x, _residual, _weight, _eps, _scale, dtype, *_: (
        x.new_empty(x.shape, dtype=dtype),
        like_first(x),
    ),
    Derivatives(_gradients, _tangents, keeps=slice(2, None), needs_results=True),
    run=lambda x, residual, weight, eps, scale, dtype, team: ops.all_reduce_rms_norm(
        x, residual, weight, eps, scale=1 if scale is None else scale, out_dtype=dtype, team=team
    ),
    results="(Tensor, Tensor)",
)


def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    team: Any = WORLD,
) -> Any:
    """`tilewire.ops.all_reduce_rms_norm`, with gradients."""
    numbers = numbers_of("all_reduce_rms_norm", team)
    return _all_reduce_rms_norm(
        x, residual, weight, constant("eps", eps), scale, out_dtype, *numbers
    )
