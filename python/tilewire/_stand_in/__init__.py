"""Makes `import cuda.tile` give Tilewire."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from tilewire._stand_in.private_modules import private_module, private_submodule

_CUTILE = "cuda.tile"
_EXPERIMENTAL = "cuda.tile_experimental"

# A portion of the namespace package `cuda`, beside any that is installed. On `sys.path` it also
# reaches the processes that `multiprocessing` spawns. It holds the metadata of cuTile's packages
# too, by which libraries decide whether they can use it. Those are `.egg-info` files, since the
# build would leave a `.dist-info` folder out of the wheel.
PATH_ENTRY = os.path.join(os.path.dirname(__file__), "path")


class _SubmoduleImporter(MetaPathFinder, Loader):
    """Answers for cuTile's other modules, so that no file of ours runs again under a new name."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == _EXPERIMENTAL:
            return ModuleSpec(name, self, loader_state="tilewire._stand_in.experimental")
        if not name.startswith(f"{_CUTILE}."):
            return None
        ours = "tilewire" + name.removeprefix(_CUTILE)
        state = private_module(name) or (ours if _exists(ours) else None)
        return None if state is None else ModuleSpec(name, self, loader_state=state)

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever the loader leaves in `sys.modules`.
        assert module.__spec__ is not None
        state = module.__spec__.loader_state
        found = importlib.import_module(state) if isinstance(state, str) else state
        sys.modules[module.__name__] = found


def _exists(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:  # not even its parent
        return False


_IMPORTER = _SubmoduleImporter()


def stand_in_for_cutile() -> None:
    """Makes `import cuda.tile` give Tilewire from now on, even where cuTile is installed.

    It answers for `cuda.tile_experimental` too. The rest of the `cuda` namespace, such as
    `cuda.bindings`, is left as it is.
    """
    ours = sys.modules["tilewire"]
    if sys.modules.get(_CUTILE) not in (None, ours):
        warnings.warn(
            "cuda.tile was imported before stand_in_for_cutile(): "
            "the modules that have already imported it still use cuTile",
            stacklevel=2,
        )
        for name in list(sys.modules):
            if name.startswith((f"{_CUTILE}.", _EXPERIMENTAL)):
                del sys.modules[name]
        vars(sys.modules["cuda"]).pop("tile_experimental", None)
    if PATH_ENTRY not in sys.path:
        sys.path.insert(1, PATH_ENTRY)  # The first entry is the program's own folder.
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
    vars(ours)["__getattr__"] = private_submodule
    vars(importlib.import_module("cuda"))["tile"] = sys.modules[_CUTILE] = ours
