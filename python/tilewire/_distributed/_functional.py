"""Kernels for the two functional collectives whose own cannot reach a group written in Python.

Those call methods that torch does not forward from C++. Inductor emits the first for buckets of
all-gathers, and Dynamo the second for `batch_isend_irecv`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from tilewire._distributed._group import Group

_OPERATORS = torch.ops._c10d_functional


def _all_gather_into_tensor_out(group: Group, x: Tensor, _size: int, out: Tensor) -> Tensor:
    c10d._register_work(out, group.all_gather_single(out, x))
    return out


def _batch_p2p_ops(
    group: Group, names: list[str], peers: list[int], tags: list[int], tensors: list[Tensor]
) -> list[Tensor]:
    if unknown := set(names) - {"isend", "irecv"}:
        raise ValueError(f"tilewire: batch_p2p_ops takes isend and irecv, not {sorted(unknown)}")
    calls = zip(names, tensors, peers, tags, strict=True)
    return [getattr(_OPERATORS, name)(*args, group.group_name) for name, *args in calls]


def _for_our_groups(operator: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The operator's last argument by position is a group, or its name."""

    def choose(*args: Any, **kwargs: Any) -> Any:
        *others, group = args
        if isinstance(group, str):
            group = c10d._resolve_process_group(group)
        if isinstance(group, Group):
            return kernel(group, *others, **kwargs)
        return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)

    return choose


@functools.cache  # The kernels last as long as the library.
def install() -> Any:
    library = torch.library.Library("_c10d_functional", "IMPL")
    for kernel in _all_gather_into_tensor_out, _batch_p2p_ops:
        if hasattr(_OPERATORS, name := kernel.__name__[1:]):  # An older torch lacks the second.
            for key in "CPU", "CUDA":
                library.impl(name, _for_our_groups(getattr(_OPERATORS, name).default, kernel), key)
    return library
