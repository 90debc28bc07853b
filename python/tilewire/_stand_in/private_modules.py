"""The private modules of cuTile that programs import, mostly for things that are also public."""

from __future__ import annotations

import enum
import importlib
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

from tilewire import _core
from tilewire._kernel import kernel
from tilewire._stand_in.context import TileContext


class BytecodeVersion(enum.IntEnum):
    """Programs compare these to learn which features of the language they may use."""

    V_13_1 = 130100
    V_13_2 = 130200
    V_13_3 = 130300
    V_13_4 = 130400
    V_13_5 = 130500

    def major(self) -> int:
        return self.value // 10000

    def minor(self) -> int:
        return self.value // 100 % 100

    def as_string(self) -> str:
        return f"{self.major()}.{self.minor()}"


def _compute_capability(device: int = 0) -> tuple[int, int]:
    return divmod(_core.gpu_properties(device).sm, 10)


def _architecture(device: int = 0) -> str:
    return "sm_{}{}".format(*_compute_capability(device))


def _find_compiler() -> SimpleNamespace:
    """Libraries call this to learn whether kernels can be compiled for a GPU."""
    try:
        _core.nvrtc_version()
    except RuntimeError as error:
        raise FileNotFoundError(str(error)) from None
    # The compiler is this package. NVRTC's path would do harm: libraries try to run what is here.
    return SimpleNamespace(path=str(Path(__file__).parents[1]))


_DEFAULT_CONTEXT = TileContext()

# What each module holds beside the names of the modules in `_SOURCES`.
_EXTRAS: dict[str, dict[str, object]] = {
    "_by_target": {},
    "_bytecode": {"BytecodeVersion": BytecodeVersion},
    "_bytecode.version": {"BytecodeVersion": BytecodeVersion},
    "_cext": {
        "TileDispatcher": kernel,
        "default_tile_context": _DEFAULT_CONTEXT,
        "dev_features_enabled": lambda: False,
        "get_compute_capability": _compute_capability,
    },
    "_compile": {
        "default_tile_context": _DEFAULT_CONTEXT,
        "get_sm_arch": _architecture,
        "_find_compiler_bin": _find_compiler,
        "_get_max_supported_bytecode_version": lambda *_, **__: max(BytecodeVersion),
    },
    "_context": {},
    "_datatype": {},
    "_exception": {},
    "_execution": {"TileDispatcher": kernel},
    "_memory_model": {},
    "_numeric_semantics": {},
    "_stub": {},
    "_version": {},
}
_SOURCES = ("tilewire", "tilewire._errors", "tilewire.compilation")


def private_submodule(attribute: str) -> ModuleType:
    """The `__getattr__` of `cuda.tile`. Python itself would seek the module under our own name."""
    if attribute not in _EXTRAS:
        raise AttributeError(f"module 'tilewire' has no attribute {attribute!r}")
    return importlib.import_module(f"cuda.tile.{attribute}")


def private_module(name: str) -> ModuleType | None:
    """Our version of the module `name`, such as "cuda.tile._datatype", if we have one."""
    tail = name.removeprefix("cuda.tile.")
    if tail not in _EXTRAS:
        return None

    def look_up(attribute: str) -> object:
        if attribute == "__version__" or not attribute.startswith("_"):
            for source in map(importlib.import_module, _SOURCES):
                if hasattr(source, attribute):
                    return getattr(source, attribute)
        raise AttributeError(
            f"{name}.{attribute} is private to cuTile, and Tilewire has nothing in its place"
        )

    module = ModuleType(name)
    public = sys.modules["tilewire"].__all__
    vars(module).update(_EXTRAS[tail], __getattr__=look_up, __path__=[], __all__=public)
    return module
