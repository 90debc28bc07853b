"""An operator's autograd kernel: reverse and forward mode, also under `torch.func`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

# Forward mode has one level. A compiled graph enters it without making it the current one.
LEVEL = 0
NOTHING = slice(0)


def product_rule(operator: Any, tangents: Sequence[Tensor | None], *args: Any) -> Any:
    """The tangent of an operator whose first result is linear in each of its float arguments."""
    terms = [
        operator(*args[:i], tangent, *args[i + 1 :])
        for i, tangent in enumerate(tangents)
        if tangent is not None
    ]
    if isinstance(terms[0], tuple):  # The other results are integers.
        return functools.reduce(torch.add, (term[0] for term in terms)), None
    return functools.reduce(torch.add, terms)


@dataclass(frozen=True)
class Derivatives:
    # `gradients(grad, wanted, *arguments)` gives those of the leading arguments. `grad` is a tuple
    # if the result is.
    gradients: Callable[..., tuple[Any, ...]]
    # `tangent(operator, tangents, *arguments)`, with None for an argument that has none.
    tangent: Callable[..., Any] | None = product_rule
    # The arguments that are kept for `gradients`. The other tensors are None there.
    keeps: slice = field(default_factory=lambda: slice(None))
    # Whether `gradients` also takes the results, after the arguments.
    needs_results: bool = False
    # Whether only the first result has derivatives. `gradients` then takes the other results.
    only_first: bool = False


def autograd_kernel(operator: Any, derivatives: Derivatives | None) -> Callable[..., Any]:
    """Without `derivatives`, it raises when one is needed."""

    def refuse(kind: str, *_: Any) -> Any:
        raise NotImplementedError(
            f"{operator.name()} has no {kind}; use torch's own function where you need one"
        )

    no_derivative = functools.partial(refuse, "derivative")
    rules = derivatives or Derivatives(no_derivative, no_derivative, keeps=NOTHING)
    tangent = rules.tangent or functools.partial(refuse, "derivative in forward mode")

    def kernel(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result = operator(*args)
        has_tangent = list(map(_has_tangent, args))
        if not any(has_tangent) and not _is_recorded(args):
            return result
        call = _Call(functools.partial(tangent, operator), rules, has_tangent)
        with enable_single_level_autograd_function():
            return TilewireOperator.apply(call, lambda: result, *args)

    return kernel


def delegating_kernel(operator: Any, for_training: Callable[..., Any]) -> Callable[..., Any]:
    """Where a derivative is needed, the result is the first of `for_training`, which keeps more."""

    def kernel(*args: Any) -> Any:
        if _is_recorded(args) or any(map(_has_tangent, args)):
            return for_training(*args)[0]
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*args)

    return kernel


def _is_recorded(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)


def _has_tangent(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.is_inference():
        return False
    return forward_ad.unpack_dual(value, level=LEVEL).tangent is not None


@dataclass(frozen=True)
class _Call:
    tangent: Callable[..., Any]
    rules: Derivatives
    has_tangent: list[bool]


class TilewireOperator(_SingleLevelFunction):
    """Records a finished call. `torch.func` runs the kernel once for each of its levels."""

    @staticmethod
    def forward(ctx: Any, call: _Call, result: Callable[[], Any], *args: Any) -> Any:
        ctx.call, ctx.others = call, [None if isinstance(x, Tensor) else x for x in args]
        tensors = [x if isinstance(x, Tensor) else None for x in args]
        kept: list[Tensor | None] = [None] * len(tensors)
        kept[call.rules.keeps], results = tensors[call.rules.keeps], result()
        if call.rules.needs_results:
            kept += results if isinstance(results, tuple) else [results]
        if call.rules.only_first:
            kept += results[1:]
            ctx.mark_non_differentiable(*results[1:])
            ctx.set_materialize_grads(False)  # Those zeros would be as large as the results.
            ctx.zeros = functools.partial(
                torch.zeros, results[0].shape, dtype=results[0].dtype, device=results[0].device
            )
        ctx.save_for_backward(*kept)
        if any(call.has_tangent):
            ctx.save_for_forward(*tensors)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        grad = grads if len(grads) > 1 else grads[0]
        if ctx.call.rules.only_first:
            grad = ctx.zeros() if grads[0] is None else grads[0]
        found = ctx.call.rules.gradients(grad, ctx.needs_input_grad[2:], *_arguments(ctx))
        return None, None, *found, *[None] * (len(ctx.others) - len(found))

    @staticmethod
    def jvp(ctx: Any, _call: None, _result: None, *tangents: Any) -> Any:
        call = ctx.call
        # Autograd passes zeros for the missing ones.
        given = [x if has else None for x, has in zip(tangents, call.has_tangent, strict=True)]
        # It also turns forward mode off, which would zero the tangents of an outer `jvp`.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [
                forward_ad.unpack_dual(x, level=LEVEL).primal if has else x
                for x, has in zip(_arguments(ctx), call.has_tangent, strict=True)
            ]
            return call.tangent(given, *primals)


def _arguments(ctx: Any) -> list[Any]:
    """And then the results, where they were kept."""
    return [y if x is None else x for x, y in itertools.zip_longest(ctx.saved_tensors, ctx.others)]
