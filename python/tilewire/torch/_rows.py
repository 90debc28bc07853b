"""The norms and softmax as operators.

A first gradient is one of our backward operators. Tangents and higher orders are made of those and
of torch's elementwise arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewire import ops
from tilewire.torch._derivatives import NOTHING, Derivatives
from tilewire.torch._local import constant, like_first
from tilewire.torch._registration import define


def total(like: Tensor, *terms: Tensor | None) -> Tensor:
    present = (term for term in terms if term is not None)
    return sum(present, torch.zeros_like(like)).to(like.dtype)


def _times(x: Tensor | None, y: Tensor | None) -> Tensor | None:
    return None if x is None or y is None else x * y


def _weighted(x: Any, weight: Tensor | None) -> Any:
    return x if x is None or weight is None else x * weight


def _column_sums(x: Tensor) -> Tensor:
    return x.sum_to_size(x.shape[-1:])


class _Norm:
    """`normal(x) * weight + bias`, and its backward operator. RMSNorm takes no bias.

    The operators' arguments end with `x, weight, [bias,] eps`. An operator cannot return None, so
    the gradient of a vector that is not there is empty.
    """

    def __init__(self, name: str, vectors: tuple[str, ...]) -> None:
        self._absent, self._centres = (None,) * len(vectors), "bias" in vectors
        parameters = f"Tensor x, {''.join(f'Tensor? {each}, ' for each in vectors)}float eps"
        results = ", ".join(["Tensor"] * (1 + len(vectors)))
        self.forward = define(
            f"{name}({parameters}) -> Tensor",
            getattr(ops, name),
            like_first,
            Derivatives(self.gradients, self.tangent),
        )
        self._backward = define(
            f"{name}_backward(Tensor grad, {parameters}) -> ({results})",
            self._with_no_none(getattr(ops, f"{name}_backward")),
            self._with_no_none(
                lambda _, *args: [x if x is None else like_first(x) for x in args[:-1]]
            ),
            Derivatives(self._second_gradients, self._tangents_of_gradients),
        )

    @staticmethod
    def _with_no_none(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
            return tuple(grad.new_empty(0) if x is None else x for x in function(grad, *args))

        return run

    def _normal(self, x: Tensor, eps: float) -> Any:
        return self.forward(x, *self._absent, eps)

    def _jacobian(self, vector: Tensor | None, x: Tensor, eps: float) -> Any:
        """That of `normal`, which is symmetric, times a vector."""
        if vector is None:
            return None
        return self._backward(vector.to(x.dtype), x, *self._absent, eps)[0]

    def _hessian(self, a: Tensor, b: Tensor | None, x: Tensor, eps: float) -> Tensor | None:
        """The derivative of `jacobian(a)` along b, which is also the gradient of their product."""
        if b is None:
            return None

        def mean(y: Tensor) -> Tensor:
            return y.mean(-1, keepdim=True)

        a, b, x = (y.to(torch.promote_types(x.dtype, torch.float32)) for y in (a, b, x))
        normal = self._normal(x, eps)
        if self._centres:
            a, b, x = (y - mean(y) for y in (a, b, x))
        along_a, along_b = mean(a * normal), mean(b * normal)
        terms = normal * (3 * along_a * along_b - mean(a * b)) - a * along_b - b * along_a
        return terms / (mean(x * x) + eps)

    def gradients(self, grad: Tensor, wanted: Any, *args: Any) -> tuple[Any, ...]:
        found = self._backward(grad, *args)
        return tuple(each if wanted[i] else None for i, each in enumerate(found))

    def tangent(self, _: Any, tangents: Any, x: Tensor, weight: Any, *rest: Any) -> Tensor:
        of_x, of_weight, *of_bias = tangents[:-1]
        from_x = _weighted(self._jacobian(of_x, x, rest[-1]), weight)
        from_weight = None if of_weight is None else self._normal(x, rest[-1]) * of_weight
        return total(x, from_x, from_weight, *of_bias)

    def _second_gradients(self, grads: Any, _: Any, grad: Tensor, *args: Any) -> tuple[Any, ...]:
        x, weight, eps = args[0], args[1], args[-1]
        given = [None if arg is None else each for each, arg in zip(grads, args, strict=False)]
        of_x = total(
            x,
            self._hessian(_weighted(grad, weight), given[0], x, eps),
            self._jacobian(_times(grad, given[1]), x, eps),
        )
        of_weight = _column_sums(grad * self._jacobian(given[0], x, eps))
        of_grad = self.tangent(None, [*given, None], *args)
        return of_grad, of_x, None if weight is None else of_weight

    def _tangents_of_gradients(self, _: Any, tangents: Any, grad: Tensor, *args: Any) -> Any:
        (of_grad, of_x, of_weight), (x, weight), eps = tangents[:3], args[:2], args[-1]
        of_grad = torch.zeros_like(grad) if of_grad is None else of_grad
        found = self._backward(of_grad, *args)
        first = total(
            x,
            found[0],
            self._jacobian(_times(grad, of_weight), x, eps),
            self._hessian(_weighted(grad, weight), of_x, x, eps),
        )
        if weight is None or of_x is None:
            return first, *found[1:]
        second = total(weight, found[1], _column_sums(grad * self._jacobian(of_x, x, eps)))
        return first, second, *found[2:]


def _second_softmax_gradients(outer: Tensor, _: Any, grad: Tensor, y: Tensor, axis: int) -> Any:
    of_y = outer * (grad - (grad * y).sum(axis, True)) - grad * (outer * y).sum(axis, True)
    return _softmax_backward(outer, y, axis), of_y


def _tangent_of_softmax_gradient(_: Any, tangents: Any, grad: Tensor, y: Tensor, axis: int) -> Any:
    of_grad, of_y = tangents[:2]
    terms = [None if of_grad is None else _softmax_backward(of_grad, y, axis)]
    if of_y is not None:
        terms.append(of_y * (grad - (grad * y).sum(axis, True)) - y * (grad * of_y).sum(axis, True))
    return total(y, *terms)


RMS_NORM = _Norm("rms_norm", ("weight",))
_layer_norm = _Norm("layer_norm", ("weight", "bias")).forward
_softmax_backward: Any = define(
    "softmax_backward(Tensor grad, Tensor result, int axis) -> Tensor",
    ops.softmax_backward,
    like_first,
    Derivatives(_second_softmax_gradients, _tangent_of_softmax_gradient),
)
_softmax = define(
    "softmax(Tensor x, int axis) -> Tensor",
    ops.softmax,
    like_first,
    Derivatives(
        lambda grad, _wanted, _x, axis, y: (_softmax_backward(grad, y, axis),),
        # Its Jacobian is symmetric.
        lambda softmax, tangents, x, axis: _softmax_backward(tangents[0], softmax(x, axis), axis),
        keeps=NOTHING,
        needs_results=True,
    ),
)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`tilewire.ops.rms_norm`, with gradients."""
    return RMS_NORM.forward(x, weight, constant("eps", eps))


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`tilewire.ops.layer_norm`, with gradients."""
    return _layer_norm(x, weight, bias, constant("eps", eps))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`tilewire.ops.softmax`, with a gradient."""
    return _softmax(x, axis)
