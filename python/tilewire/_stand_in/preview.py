"""`cuda.tile_preview`: calls into a foreign library. Only NVSHMEM's symbols have a meaning here."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewire._dtypes import as_dtype
from tilewire._errors import TileTypeError, TileUnsupportedFeatureError
from tilewire._language import expect, shapes
from tilewire._language.foreign import ForeignPointer
from tilewire._language.tracing import builder, builtin
from tilewire._language.values import Array, Tile
from tilewire.nvshmem import _names

__all__ = ["Tilelib", "foreign_call"]


@dataclass(frozen=True)
class Tilelib:
    """A file of declarations. Tilewire never reads it."""

    path: str | os.PathLike[str]
    version: str

    def __post_init__(self) -> None:
        file = Path(self.path).expanduser().resolve(strict=True)
        if not file.is_file():
            raise ValueError(f"The path of a Tilelib must name a file, not {file}")
        if not (isinstance(self.version, str) and self.version):
            raise ValueError(f"The version of a Tilelib must be some text, not {self.version!r}")
        object.__setattr__(self, "path", str(file))


def _check_tilelibs(tilelibs: object) -> None:
    if not (isinstance(tilelibs, tuple) and tilelibs) or not all(
        isinstance(each, Tilelib) for each in tilelibs
    ):
        expect.refuse(tilelibs, "tilelibs", "a tuple of at least one Tilelib")


def _as_type(result: object, output_type: Any) -> object:
    if isinstance(result, Array) and as_dtype(output_type) is None:
        return ForeignPointer(builder().raw_memory(result._operand))
    dtype = output_type[0] if isinstance(output_type, tuple) else output_type
    return shapes.astype(result if isinstance(result, Tile) else 0, dtype)


@builtin
def foreign_call(
    *,
    tilelibs: tuple[Tilelib, ...],
    symbol_name: str,
    constant_params: tuple[Any, ...],
    inputs: tuple[Any, ...],
    output_types: tuple[Any, ...],
) -> tuple[Any, ...]:
    """`inputs` are those of the function in C, and then a dummy of its result's type."""
    _check_tilelibs(tilelibs)
    name, _, suffixes = expect.string(symbol_name, "symbol_name").partition("__")
    function = _names.function_named(name) if name.startswith("nvshmem") else None
    if function is None:
        raise TileUnsupportedFeatureError(
            f"foreign_call cannot reach {symbol_name!r}: it knows NVSHMEM's device calls, and "
            "links no other library"
        )
    if not isinstance(inputs, tuple) or not isinstance(output_types, tuple):
        raise TileTypeError("The inputs and the output_types of a foreign_call are tuples")
    operands = [Array(x._operand) if isinstance(x, ForeignPointer) else x for x in inputs[:-1]]
    fills_tile = "tile_dest" in suffixes and bool(operands)
    if fills_tile:
        operands.insert(0, operands.pop())
    result = function(*operands)
    results = (result, None) if fills_tile else (result,)
    if len(output_types) != len(results):
        raise TileTypeError(f"{symbol_name} has {len(results)} results, not {len(output_types)}")
    return tuple(map(_as_type, results, output_types))
