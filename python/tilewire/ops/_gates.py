"""Gated products, whose `b` is (K, 2N) with the gate first, and whose result is (M, N).

A tile takes half of its columns from each half of `b`, so that one accumulator holds a gate and its
value in the same thread. For that, an array of (..., rows, 2N) reaches the kernel as
(..., 2, rows, N).
"""

from __future__ import annotations

import tilewire as ct
from tilewire._core import Array
from tilewire.ops import _views
from tilewire.ops._call import HALVES, Call
from tilewire.ops._tiles import Index, load

# A product's gating. From a 16-bit `b` that is contiguous along N, TMA lands `RUN` columns of each
# half in turn. WGMMA reads them in place only in that order, so the sums are sorted afterwards.
Gating = int
UNGATED, GATED, GATED_IN_RUNS = range(3)
RUN = 64


def load_columns(array: ct.Array, index: Index, shape: tuple[int, ...], gating: Gating) -> ct.Tile:
    """As `load`. Unless it is ungated, the array is `in_halves`, and each gives half the tile."""
    if gating == UNGATED:
        return load(array, index, shape)
    halves = load(array, (*index[:-2], 0, *index[-2:]), (*shape[:-2], 2, shape[-2], shape[-1] // 2))
    tile = ct.transpose(halves, -3, -2).reshape(shape)
    if gating == GATED_IN_RUNS and shape[-1] > 2 * RUN:
        return tile.reshape((shape[0], 2, -1, RUN)).transpose(1, 2).reshape(shape)
    return tile


def result_columns(columns: int, gating: Gating) -> int:
    """Of a tile that takes so many of `b`."""
    return columns if gating == UNGATED else columns // 2


def with_gate_first(total: ct.Tile, gating: Gating) -> ct.Tile:
    if gating == GATED_IN_RUNS and total.shape[1] > 2 * RUN:
        return total.reshape((total.shape[0], -1, 2, RUN)).transpose(1, 2).reshape(total.shape)
    return total


def gate_and_up(total: ct.Tile) -> tuple[ct.Tile, ct.Tile]:
    origin = ct.static_eval((0,) * (total.ndim - 1))
    shape = *total.shape[:-1], total.shape[-1] // 2
    return ct.extract(total, (*origin, 0), shape), ct.extract(total, (*origin, 1), shape)


def swiglu(gate: ct.Tile, up: ct.Tile) -> ct.Tile:
    if gate.dtype == ct.int32:
        gate, up = gate.astype(ct.float32), up.astype(ct.float32)
    result: ct.Tile = gate / (1 + ct.exp(-gate)) * up
    return result


def describe(call: Call, b: Array, gated: object) -> tuple[Gating, int]:
    """Also gives the columns of the result."""
    if not call.flag("gated", gated):
        return UNGATED, b.shape[-1]
    if b.shape[-1] % 2:
        call.refuse(f"gated=True needs b to be (K, 2 * N), but it has {b.shape[-1]} columns")
    return GATED_IN_RUNS if b.dtype in HALVES and b.strides[-1] == 1 else GATED, b.shape[-1] // 2


def in_halves(array: Array) -> Array:
    last = len(array.shape) - 1
    halves = _views.split_axis(array, last, 2)
    return _views.permuted(halves, (*range(last - 1), last, last - 1, last + 1))
