"""Adds `nvshmem.core.device.tile` to nvshmem4py, or stands for its packages where it is missing."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from tilewire import _core

_TILE = "nvshmem.core.device.tile"
_PARENTS = "nvshmem", "nvshmem.core", "nvshmem.core.device"
_NAMES = {
    _TILE,
    *(f"{_TILE}.{part}" for part in ["amo", "collective", "direct", "generated", "mem", "rma"]),
}


def _follow_start_and_end(core: ModuleType) -> None:
    """Every PE calls `init`, which makes it the place to allocate what a launch might need."""
    init, finalize = core.init, core.finalize

    @functools.wraps(init)
    def init_and_join(*args: Any, **kwargs: Any) -> None:
        init(*args, **kwargs)
        if (world := _core.nvshmem_world()) is not None:
            world.team_flags(0)

    @functools.wraps(finalize)
    def leave_and_finalize() -> None:
        _core.leave_nvshmem_world(ends_nvshmem=True)
        finalize()

    vars(core).update(init=init_and_join, finalize=leave_and_finalize)


class _TileImporter(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever the loader leaves in `sys.modules`.
        sys.modules[module.__name__] = importlib.import_module("tilewire.nvshmem")
        core = sys.modules["nvshmem.core"]
        if module.__name__ == _TILE and "init" in vars(core):
            _follow_start_and_end(core)


class _MissingParentImporter(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _PARENTS else None

    def exec_module(self, module: ModuleType) -> None:
        def lacks(name: str) -> NoReturn:
            raise AttributeError(
                f"{module.__name__}.{name} needs nvshmem4py, which is not installed; without it "
                f"there is only {_TILE}"
            )

        vars(module)["__getattr__"] = lacks


_FIRST, _LAST = _TileImporter(), _MissingParentImporter()


def install() -> None:
    if _FIRST not in sys.meta_path:
        sys.meta_path.insert(0, _FIRST)
        sys.meta_path.append(_LAST)
