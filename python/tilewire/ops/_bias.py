"""A linear layer's bias, as the epilogue of a GEMM."""

from __future__ import annotations

from typing import Any

import tilewire as ct


def _add(tile: ct.Tile, bias: ct.Tile) -> ct.Tile:
    return tile + bias


def adding_bias(bias: Any) -> dict[str, Any]:
    """The keywords for any of the GEMMs. `bias` may be None."""
    return {} if bias is None else {"epilogue": _add, "epilogue_args": [bias]}
