"""The operator of the parallel layers.

Every PE is taken to compute the same loss from activations that all hold, or its part of one loss
from rows that it alone holds. Then each gradient is that of the layer before it was split.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewire import ops
from tilewire.ops._autocast import to_lower_precision
from tilewire.ops._bias import adding_bias
from tilewire.torch import _communicating as joint
from tilewire.torch._derivatives import Derivatives, product_rule
from tilewire.torch._local import outer_products

OUTPUTS, INPUTS = 0, 1  # the axes of a weight


def _forward(x: Tensor, w: Tensor, bias: Any, axis: int, by_rows: bool, team: Any) -> Any:
    options = adding_bias(bias)
    if axis == INPUTS:
        fused = ops.matmul_reduce_scatter if by_rows else ops.matmul_all_reduce
        return fused(x, w, team=team, **options)
    return (
        ops.all_gather_matmul(x, w, team=team, **options)
        if by_rows
        else ops.matmul(x, w, **options)
    )


def _fake(x: Tensor, w: Tensor, _bias: Any, axis: int, by_rows: bool, _: int, pes: int) -> Tensor:
    rows = x.shape[0] * pes if axis == OUTPUTS else x.shape[0] // pes
    return x.new_empty((rows if by_rows else x.shape[0], *x.shape[1:-1], w.shape[1]))


def _gradients(
    grad: Tensor, wanted: Any, x: Tensor, w: Tensor, bias: Any, axis: int, by_rows: bool, *team: int
) -> Any:
    of_bias = grad.flatten(0, -2).sum(0) if bias is not None and wanted[2] else None
    if axis == INPUTS and by_rows:
        of_bias = None if of_bias is None else joint.all_reduce_op(of_bias, "sum", *team)
        return *joint.scatter_gradients(grad, wanted, x, w, *team), of_bias
    if axis == INPUTS:
        return *joint.local_gradients(grad, wanted, x, w), of_bias
    if by_rows:
        return *joint.gather_gradients(grad, wanted, x, w, *team), of_bias
    of_x = joint.matmul_all_reduce_op(grad, w.T, *team) if wanted[0] else None
    return of_x, outer_products(x, grad) if wanted[1] else None, of_bias


def _tangent(operator: Any, tangents: Any, x: Tensor, w: Tensor, _bias: Any, *rest: Any) -> Any:
    of_x, of_w, of_bias = tangents[:3]
    if of_x is None and of_w is None:
        return _fake(x, w, None, *rest).zero_() + of_bias
    of_product = product_rule(operator, (of_x, of_w), x, w, None, *rest)
    return of_product if of_bias is None else of_product + of_bias


parallel_linear = joint.define_joint(
    "parallel_linear",
    "Tensor x, Tensor w, Tensor? bias, int axis, bool by_rows",
    _fake,
    Derivatives(_gradients, _tangent),
    run=_forward,
    autocast=to_lower_precision("x", "w", "bias"),
)
