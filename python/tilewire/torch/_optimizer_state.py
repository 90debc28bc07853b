"""An optimizer's state for a shard is a shard too, and its state dict must say so.

Torch tells nobody of a new optimizer, and one can hold state before its first step. So the two
methods that run an optimizer's state dict hooks are wrapped, to give it ours first.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from tilewire.torch._shard import Shard

Convert = Callable[[Shard, Tensor, Tensor], Tensor]  # takes a state tensor, and its parameter

# The layers are asked for their parameters, since `to_empty` and `assign=True` replace those.
_layers: weakref.WeakSet[Any] = weakref.WeakSet()
_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = threading.Lock()


def watch(layer: Any) -> None:
    with _lock:
        _wrap_optimizers()
        _layers.add(layer)


@functools.cache
def _wrap_optimizers() -> None:
    Optimizer.state_dict = _with_hooks(Optimizer.state_dict)
    Optimizer.load_state_dict = _with_hooks(Optimizer.load_state_dict)


def _with_hooks(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def hooked(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizer not in _optimizers:
            _optimizers.add(optimizer)
            # The user's hooks may give the state dict another form, so ours are the innermost.
            optimizer.register_state_dict_post_hook(
                functools.partial(_convert_state_dict, _labelled), prepend=True
            )
            optimizer.register_load_state_dict_pre_hook(
                functools.partial(_convert_state_dict, _unlabelled)
            )
        return method(optimizer, *args, **kwargs)

    return hooked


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
    with _lock:
        layers = list(_layers)
    shards = {part: layer._shard for layer in layers for part in layer._sharded().values()}

    def convert_all(entry: Any, parameter: Tensor) -> Any:
        return tree_map_only(Tensor, lambda x: convert(shards[parameter], x, parameter), entry)

    state = state_dict["state"]
    converted = {
        key: convert_all(state[key], parameter)
        for key, parameter in parameters.items()
        if key in state and parameter in shards
    }
    return {**state_dict, "state": state | converted}
