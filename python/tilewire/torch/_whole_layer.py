"""Reads the weight and bias of a `torch.nn.Linear`, and refuses a layer that has more to it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


class _Source(NamedTuple):
    """Where a layer gets its weight or its bias."""

    names: list[str]  # of parameters and buffers
    compute: Callable[[], Any]
    hook: object = None


def _source(linear: Any, name: str) -> _Source:
    if parametrize.is_parametrized(linear, name):
        chain = linear.parametrizations[name]
        names = [f"parametrizations.{name}.{each}" for each in _tensor_names(chain)]
        return _Source(names, lambda: copy.deepcopy(chain).eval()())
    # These hooks leave the value of the last forward pass in the attribute.
    for hook in linear._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
            suffixes, compute = ["orig", "mask"], hook.apply_mask
        elif isinstance(hook, WeightNorm) and hook.name == name:
            suffixes, compute = ["g", "v"], hook.compute_weight
        elif isinstance(hook, SpectralNorm) and hook.name == name:
            suffixes = ["orig", "u", "v"]
            compute = functools.partial(hook.compute_weight, do_power_iteration=False)
        else:
            continue
        return _Source([f"{name}_{x}" for x in suffixes], functools.partial(compute, linear), hook)
    return _Source([name], lambda: getattr(linear, name))


def _tensor_names(module: Any) -> list[str]:
    return [name for name, _ in (*module.named_parameters(), *module.named_buffers())]


def _lost(linear: Any, sources: list[_Source]) -> list[str]:
    """What a layer with only the values of `sources` would lack."""
    lost = [name for name in _tensor_names(linear) if all(name not in x.names for x in sources)]
    for method in "forward", "__call__":
        if getattr(getattr(linear, method), "__func__", None) is not getattr(
            torch.nn.Linear, method
        ):
            lost.append(f"the layer's own {method}()")
    for hook in (*linear._forward_pre_hooks.values(), *linear._forward_hooks.values()):
        if all(hook is not source.hook for source in sources):
            lost.append(f"the hook {getattr(hook, '__name__', type(hook).__name__)}")
    return lost


def weight_and_bias(caller: str, linear: Any) -> tuple[Tensor, Tensor | None]:
    """Those that `linear` would use in eval mode. It changes nothing, as PEs may share `linear`."""
    if not isinstance(linear, torch.nn.Linear):
        raise TypeError(f"{caller} needs a torch.nn.Linear, not {type(linear).__name__}")
    sources = [_source(linear, "weight"), _source(linear, "bias")]
    if lost := _lost(linear, sources):
        raise ValueError(
            f"{caller} would lose {', '.join(lost)}; pass a plain torch.nn.Linear whose weight "
            "and bias compute the same"
        )
    with torch.enable_grad():  # So that a computed weight tells whether it is trained.
        weight, bias = (source.compute() for source in sources)
    shape = linear.out_features, linear.in_features
    if not isinstance(weight, Tensor) or weight.shape != shape:
        raise ValueError(f"{caller} needs a layer whose weight is a tensor of shape {shape}")
    return weight, bias
