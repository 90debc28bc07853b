"""Products of a few rows with weights, as in decoding. They take as long as the weights' bytes do.

WGMMA takes 64 rows of the weights at a time, but a block needs far fewer columns if every SM is to
have work. So a step takes several *chunks* of K from each column, as rows of their own, and the
same chunks of `a`. It multiplies every pair, and keeps the pairs that match. That is split-K inside
one tile, with a fixed order and no second kernel.

A CTA takes a whole SM. If two fitted, a dependent launch could put two of its own on some SMs and
none on others, and an SM cannot load twice its share at the memory's speed. The next kernel's CTA
starts as each SM comes free, and fills its stages with weights while the rest end.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tilewire as ct
from tilewire._core import Array
from tilewire.ops import _tilings, _views
from tilewire.ops._call import HALVES, Call
from tilewire.ops._products import Epilogue, finish
from tilewire.ops._tiles import Int, load, positions, store, sum_dtype
from tilewire.ops._tilings import WGMMA_COLUMNS, WGMMA_ROWS

MOST_ROWS = 16
DEPTH = 128
BEST_COLUMNS = 32
CPU_COLUMNS = 64
HINTS: dict[str, Any] = {"occupancy": 1, "num_worker_warps": 4, "num_ctas": 1}

# Rows, columns of the result, chunks, and the depth of a chunk.
Shape = tuple[int, int, int, int]


class Operands(NamedTuple):
    """With several chunks, K is cut into (chunk, element); with one it is (1, K)."""

    a: Array  # (row, chunk, element)
    b: Array  # (half, column, chunk, element), with two halves for a gated product
    tile: Shape
    halves: int


def product(
    a: ct.Array, b: ct.Array, column: Int, steps: Int, tile: Shape, halves: int, constant_b: bool
) -> ct.Tile:
    """The sums of a column of tiles, with any gate first. It waits for the previous kernel."""
    rows, columns, chunks, depth = tile
    if not constant_b:
        ct.grid_dependency_control_wait()
    pairs = ct.zeros((halves * columns * chunks, rows * chunks), sum_dtype(b.dtype))
    for k in range(steps):
        at = (k, 0) if chunks > 1 else (0, k)
        w = load(b, (0, column, *at), (halves, columns, chunks, depth))
        if constant_b and k == 0:
            ct.grid_dependency_control_wait()
        x = load(a, (0, *at), (rows, chunks, depth))
        pairs = ct.mma(w.reshape((-1, depth)), x.reshape((-1, depth)).transpose(), pairs)
    if constant_b:  # There may have been no step.
        ct.grid_dependency_control_wait()
    matches = positions(0, chunks)[:, None, None] == positions(0, chunks)
    pairs = ct.where(matches, pairs.reshape((-1, chunks, rows, chunks)), 0)
    return ct.sum(ct.sum(pairs, axis=3), axis=1).transpose()


def steps_of(a: ct.Array, tile: Shape) -> Int:
    steps: Int = ct.cdiv(a.shape[1], tile[2]) * ct.cdiv(a.shape[2], tile[3])
    return steps


@ct.kernel(**HINTS)
def few_rows_matmul_kernel(
    a: ct.Array,
    b: ct.Array,
    c: ct.Array,
    tile: ct.Constant[Shape],
    halves: ct.Constant[int],
    epilogue: Epilogue,
) -> None:
    ct.grid_dependency_control_launch_dependents()
    for column in range(ct.bid(0), ct.cdiv(c.shape[1], tile[1]), ct.num_blocks(0)):
        sums = product(a, b, column, steps_of(a, tile), tile, halves, True)
        store(c, (0, column), finish(sums, (0, column), epilogue))


def can_stream(call: Call, a: Array, b: Array) -> bool:
    """Whether TMA can read these matrices in chunks."""
    k = a.shape[1]
    return (
        call.on_gpu
        and a.dtype in HALVES
        and k > 0
        and k % DEPTH == 0
        and a.strides[1] == b.strides[0] == 1
        and all(_views.has_aligned_rows(each, 16) for each in (a, b))
    )


def chunks_for(columns: int) -> int:
    return max(WGMMA_ROWS // columns, 1)


def operands(call: Call, a: Array, b: Array, rows: int, columns: int, halves: int = 1) -> Operands:
    """For tiles of so many rows, and columns of `b`."""
    weights = _views.split_axis(_views.permuted(b, (1, 0)), 0, halves)
    depth = DEPTH if not call.on_gpu or a.dtype in HALVES else DEPTH // 4
    chunks = 1
    if can_stream(call, a, b):
        chunks = chunks_for(columns)
        # Hopper has the room for steps of twice the size, which load faster.
        if call.sm == 90 and rows * chunks <= WGMMA_ROWS:
            if chunks == 1 or a.shape[1] % (2 * depth) == 0:
                depth *= 2
            elif 2 * rows * chunks <= WGMMA_ROWS:
                chunks *= 2
    parts = a.shape[1] // depth if chunks > 1 else 1
    tile = rows, columns // halves, chunks, depth
    return Operands(
        _views.split_axis(a, 1, parts), _views.split_axis(weights, 2, parts), tile, halves
    )


def tile_rows(m: int, columns: int) -> int:
    """With its chunks, a tile of `a` has the fewest rows that WGMMA takes."""
    return max(_tilings.power_of_two(m), WGMMA_COLUMNS * min(columns, WGMMA_ROWS) // WGMMA_ROWS)


def choose_columns(m: int, n: int, halves: int, workers: int) -> int:
    """Of `b`, in one tile. Narrower tiles share the work more evenly, but need more chunks."""
    columns = min(BEST_COLUMNS, _tilings.power_of_two(-(-n // workers)))
    tiles = -(-n // columns)
    is_uneven = tiles > workers and not _tilings.fills_its_waves(tiles, workers)
    # With more rows, the chunks of `a` would take too much of a stage.
    if is_uneven and _tilings.power_of_two(m) * chunks_for(columns // 2) <= WGMMA_COLUMNS:
        columns //= 2
    return max(columns, WGMMA_COLUMNS * halves)


def multiply(call: Call, a: Array, b: Array, c: Array, halves: int, epilogue: Epilogue) -> None:
    """For matrices that `can_stream`, of which the caller has said that `b` is constant."""
    columns = choose_columns(a.shape[0], b.shape[1], halves, call.workers)
    rows, tiles = tile_rows(a.shape[0], columns), -(-b.shape[1] // columns)
    x, w, tile, _ = operands(call, a, b, rows, columns, halves)
    args = x, w, c, tile, halves, epilogue
    call.launch((min(tiles, call.workers),), few_rows_matmul_kernel, *args, waits_itself=True)
