"""Hides a class from torch.compile, as torch's own groups are hidden by being C++."""

from __future__ import annotations

from types import FunctionType
from typing import TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def untraced(kind: _Class) -> _Class:
    """As `torch.compiler.disable` on each method, without its import of Dynamo and its time."""
    frames = torch._C._dynamo.eval_frame
    with_its_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in vars(kind).values():
        if isinstance(method := getattr(method, "fget", method), FunctionType):
            frames.set_code_exec_strategy(method.__code__, with_its_callees)
            vars(method)["_torchdynamo_disable"] = True
    return kind
