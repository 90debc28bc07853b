"""NVSHMEM's device calls for tile kernels, as `nvshmem.core.device.tile` spells them.

They lower to the operations of `ct.comm`, and so work in any world. docs/nvshmem.md lists them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewire.nvshmem import _names
from tilewire.nvshmem._enums import ComparisonType, SignalOp, Teams

__all__ = ["ComparisonType", "SignalOp", "Teams"]
vars()["__all__"] += _names.FORMS  # out of sight of the tools that read this list from the source


def __getattr__(name: str) -> Callable[..., Any]:
    function = _names.function_named(name)
    if function is None:
        raise AttributeError(f"NVSHMEM has no device call {name!r}")
    function.__test__ = False  # type: ignore[attr-defined]  # pytest would collect `test_all`
    return function


def __dir__() -> list[str]:
    return __all__
