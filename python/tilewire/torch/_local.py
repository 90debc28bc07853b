"""The products that run on one PE, and what the other operators share with them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewire import ops
from tilewire.ops._grouped_matmul import grouped_outer_products
from tilewire.torch._derivatives import Derivatives
from tilewire.torch._registration import define


def like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def constant(name: str, number: Any) -> Any:
    """An operator would turn a tensor into its `float` argument, and drop its derivatives."""
    if isinstance(number, Tensor) and (
        number.requires_grad or forward_ad.unpack_dual(number).tangent is not None
    ):
        raise TypeError(f"{name} has no gradient; pass a number, or a detached tensor")
    return number


def product_dtype(a: Tensor) -> torch.dtype:
    if a.element_size() > 1:
        return a.dtype
    return torch.bfloat16 if a.is_floating_point() else torch.int32


def outer_products(a: Tensor, b: Tensor) -> Tensor:
    """The sum over all rows of a row of `a` times that of `b`: the gradient of a weight."""
    return matmul_op(a.flatten(0, -2).T, b.flatten(0, -2))


def fake_matmul(a: Tensor, b: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), dtype=product_dtype(a))


def _matmul_gradients(grad: Tensor, wanted: Any, a: Tensor, b: Tensor) -> tuple[Any, Any]:
    x, w = a, b
    if b.ndim == 1:
        w, grad = b[:, None], grad[..., None]
    if a.ndim == 1:
        x, grad = a[None], grad[..., None, :]
    of_a = matmul_op(grad, w.mT).sum_to_size(x.shape).reshape(a.shape) if wanted[0] else None
    if not wanted[1]:
        return of_a, None
    of_b = outer_products(x, grad) if w.ndim == 2 else matmul_op(x.mT, grad).sum_to_size(w.shape)
    return of_a, of_b.reshape(b.shape)


def fake_grouped_matmul(a: Tensor, b: Tensor, _offsets: Tensor) -> Tensor:
    """Zeros, so that it also serves as the result."""
    return a.new_zeros((*a.shape[:1], *b.shape[2:]), dtype=product_dtype(a))


def _grouped_gradients(grad: Tensor, wanted: Any, a: Tensor, b: Tensor, offsets: Tensor) -> Any:
    return (
        grouped_matmul_op(grad, b.mT, offsets) if wanted[0] else None,
        _grouped_outer_products(a, grad, offsets) if wanted[1] else None,
    )


def _outer_gradients(grad: Tensor, wanted: Any, a: Tensor, b: Tensor, offsets: Tensor) -> Any:
    return (
        grouped_matmul_op(b, grad.mT, offsets) if wanted[0] else None,
        grouped_matmul_op(a, grad, offsets) if wanted[1] else None,
    )


matmul_op = define(
    "matmul(Tensor a, Tensor b) -> Tensor", ops.matmul, fake_matmul, Derivatives(_matmul_gradients)
)
grouped_matmul_op = define(
    "grouped_matmul(Tensor a, Tensor b, Tensor offsets) -> Tensor",
    lambda *args: ops.grouped_matmul(*args, out=fake_grouped_matmul(*args)),
    fake_grouped_matmul,
    Derivatives(_grouped_gradients),
)
_grouped_outer_products = define(
    "_grouped_outer_products(Tensor a, Tensor b, Tensor offsets) -> Tensor",
    grouped_outer_products,
    lambda a, b, offsets: a.new_empty((offsets.shape[0], a.shape[1], b.shape[1])),
    Derivatives(_outer_gradients),
)
