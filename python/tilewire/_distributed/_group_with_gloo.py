"""A group whose CUDA tensors are ours, and whose CPU tensors are gloo's."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_leaves

from tilewire._distributed._group import Group
from tilewire._distributed._members import Members
from tilewire._distributed._untraced import untraced
from tilewire.comm._init import ProcessWorld


class GroupWithGloo(Group):
    """On several machines, where a world on the CPU would send every byte through the store."""

    def __init__(self, members: Members, gpu: ProcessWorld, gloo: Any) -> None:
        super().__init__(members, None, gpu)
        self._gloo = gloo

    def _host_barrier(self, opts: Any) -> Any:
        return self._gloo.barrier(opts)


def _by_device(name: str) -> Callable[..., Any]:
    def method(self: GroupWithGloo, *args: Any, **kwargs: Any) -> Any:
        if any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves((args, kwargs))):
            return getattr(Group, name)(self, *args, **kwargs)
        return self._noted(getattr(self._gloo, name)(*args, **kwargs))

    return method


_TAKE_TENSORS = r"_?(all|reduce|broadcast|gather|scatter|send|recv).*"
for _name in filter(re.compile(_TAKE_TENSORS).fullmatch, vars(Group)):
    setattr(GroupWithGloo, _name, _by_device(_name))
untraced(GroupWithGloo)
