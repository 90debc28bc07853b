"""The overloads of `ProcessGroup`'s collectives that take a tensor for a list of one, and a root or
an op for the options, as in `group.broadcast(x, root=0)`. A method in Python hides torch's own.

Each function has the arguments of the short form, and gives those of the long one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

Arguments = tuple[Any, ...]
Method = Callable[..., Any]

_OPTIONS = frozenset(
    x for name, x in vars(torch._C._distributed_c10d).items() if name.endswith("Options")
)
_ONLY_IN_SHORT_FORMS = Tensor, ReduceOp, ReduceOp.RedOpType


def also(short_form: Callable[..., Arguments]) -> Callable[[Method], Method]:
    def overload(method: Method) -> Method:
        @functools.wraps(method)
        def either(self: Any, *args: Any, **kwargs: Any) -> Any:
            # torch's own calls end in their options, and pay for no more than this test.
            if (args and args[-1].__class__ in _OPTIONS) or not _is_short(args, kwargs):
                return method(self, *args, **kwargs)
            return method(self, *short_form(*args, **kwargs))

        return either

    return overload


def _is_short(args: Arguments, kwargs: dict[str, Any]) -> bool:
    values = *args, *kwargs.values()
    return "timeout" in kwargs or any(isinstance(x, _ONLY_IN_SHORT_FORMS) for x in values)


def _options(kind: type, **fields: Any) -> Any:
    options = kind()
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def allreduce(
    tensor: Any = None, op: Any = ReduceOp.SUM, timeout: object = None, *, tensors: Any = None
) -> Arguments:
    given = tensors if tensor is None else tensor
    listed = [given] if isinstance(given, Tensor) else given
    return listed, _options(dist.AllreduceOptions, reduceOp=op)


def reduce(tensor: Tensor, root: int, op: Any = ReduceOp.SUM, timeout: object = None) -> Arguments:
    return [tensor], _options(dist.ReduceOptions, rootRank=root, reduceOp=op)


def broadcast(tensor: Tensor, root: int, timeout: object = None) -> Arguments:
    return [tensor], _options(dist.BroadcastOptions, rootRank=root)


def allgather(
    output_tensors: list[Tensor], input_tensor: Tensor, timeout: object = None
) -> Arguments:
    return [output_tensors], [input_tensor]


def gather(
    output_tensors: list[Tensor], input_tensor: Tensor, root: int, timeout: object = None
) -> Arguments:
    return [output_tensors], [input_tensor], _options(dist.GatherOptions, rootRank=root)


def scatter(
    output_tensor: Tensor, input_tensors: list[Tensor], root: int, timeout: object = None
) -> Arguments:
    return [output_tensor], [input_tensors], _options(dist.ScatterOptions, rootRank=root)


def reduce_scatter(
    output: Tensor, input: list[Tensor], op: Any = ReduceOp.SUM, timeout: object = None
) -> Arguments:
    return [output], [input], _options(dist.ReduceScatterOptions, reduceOp=op)
