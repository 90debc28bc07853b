"""An optimizer's state for a shard is a shard too, and its state dict must say so.

Torch tells nobody of a new optimizer, but it does of each step. `get_state_dict` makes one.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from tilewire.torch._shard import Shard

Convert = Callable[[Shard, Tensor, Tensor], Tensor]  # takes a state tensor, and its parameter

# The layers are asked for their parameters, since `to_empty` and `assign=True` replace those.
_layers: weakref.WeakSet[Any] = weakref.WeakSet()
_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = threading.Lock()


def watch(layer: Any) -> None:
    with _lock:
        _hook_steps()
        _layers.add(layer)


@functools.cache
def _hook_steps() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _before_step(optimizer: Any, *_: Any) -> None:
    if optimizer in _optimizers:
        return
    # It may have loaded a state dict already.
    parameters = {parameter: parameter for parameter in optimizer.state}
    optimizer.state.update(_converted(_unlabelled, optimizer.state, parameters))
    optimizer.register_state_dict_post_hook(functools.partial(_convert_state_dict, _labelled))
    optimizer.register_load_state_dict_pre_hook(functools.partial(_convert_state_dict, _unlabelled))
    _optimizers.add(optimizer)


def _labelled(shard: Shard, state: Tensor, _parameter: Tensor) -> Tensor:
    return shard.labelled(state)


def _unlabelled(shard: Shard, state: Tensor, parameter: Tensor) -> Tensor:
    try:
        return shard.unlabelled(state, parameter)
    except ValueError as error:
        raise ValueError(f"The optimizer's state for a parallel layer is wrong: {error}") from None


def _convert_state_dict(convert: Convert, optimizer: Any, state_dict: Any) -> Any:
    # The optimizer itself refuses groups of other lengths.
    parameters = {
        key: parameter
        for stored, own in zip(state_dict["param_groups"], optimizer.param_groups, strict=False)
        for key, parameter in zip(stored["params"], own["params"], strict=False)
    }
    state = state_dict["state"]
    return {**state_dict, "state": state | _converted(convert, state, parameters)}


def _converted(convert: Convert, state: Any, parameters: dict[Any, Any]) -> dict[Any, Any]:
    """The entries of `state` that belong to shards. `parameters` has the same keys."""
    with _lock:
        layers = list(_layers)
    shards = {part: layer._shard for layer in layers for part in layer._sharded().values()}

    def convert_all(entry: Any, parameter: Tensor) -> Any:
        return tree_map_only(Tensor, lambda x: convert(shards[parameter], x, parameter), entry)

    return {
        key: convert_all(state[key], parameter)
        for key, parameter in parameters.items()
        if key in state and parameter in shards
    }
