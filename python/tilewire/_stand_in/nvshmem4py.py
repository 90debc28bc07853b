"""Adds `nvshmem.core.device.tile` to nvshmem4py, or stands for its packages where it is missing."""

from __future__ import annotations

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


def _follow_start_and_end(bindings: ModuleType) -> None:
    """Every PE starts NVSHMEM, which makes that the place to allocate what a launch might need.

    These are the calls beneath `nvshmem.core.init` and `finalize`, which a program may have
    imported by name already.
    """
    init, finalize = bindings.hostlib_init_attr, bindings.hostlib_finalize

    def init_and_join(*args: Any) -> None:
        init(*args)
        if (world := _core.nvshmem_world()) is not None:
            world.team_flags(0)

    def leave_and_finalize() -> None:
        try:
            _core.leave_nvshmem_world(ends_nvshmem=True)
        finally:
            finalize()  # The other PEs wait for this, with no deadline.

    vars(bindings).update(hostlib_init_attr=init_and_join, hostlib_finalize=leave_and_finalize)


class _TileImporter(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever the loader leaves in `sys.modules`.
        sys.modules[module.__name__] = importlib.import_module("tilewire.nvshmem")
        if module.__name__ == _TILE and (bindings := sys.modules.get("nvshmem.bindings")):
            _follow_start_and_end(bindings)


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
