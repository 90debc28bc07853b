"""Tile sizes for each back end, as tables, and the choice among them."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import tilewire as ct
from tilewire._strided_array import element_bytes


class ProductTile(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    rate: float  # an estimate of an SM's speed with this tile, where the largest has 1
    strip: tuple[int, int] = (0, 0)  # as in a `Schedule`

    def shape(self, dtype: ct.DType) -> tuple[int, int, int]:
        return self.rows, self.columns, self.depth_bytes // element_bytes(dtype)


TENSOR_CORE_TILES = [
    ProductTile(128, 256, 128, 1.0),
    ProductTile(128, 128, 128, 0.88),
    ProductTile(64, 128, 256, 0.6),
    ProductTile(64, 64, 256, 0.4),
]
# For kernels with two accumulators, such as an exact sum of 8-bit floats.
TWO_ACCUMULATOR_TILES = TENSOR_CORE_TILES[1:]
# float32 and float64 are multiplied without the tensor cores.
SCALAR_TILES = [ProductTile(128, 64, 64, 1.0), ProductTile(32, 32, 128, 0.5)]
CPU_PRODUCT_TILE = 128, 256, 128
# The elements along K that share a block scale, and the columns that may. No tile then has more.
SCALE_BLOCK = 128

# An operand that TMA cannot read is worth copying once each element enters this many products.
FEWEST_USES_OF_A_COPY = 256
# The scratch that an operation may hold beyond its result's size.
SPARE_SCRATCH_BYTES = 32 << 20
CACHE_LINE = 128
# Up to this many rows of tiles make one group of the swizzle, so that B is read once.
TALLEST_GROUP = 16

# A group whose last rows fill at most half a tile gets a shorter one, down to WGMMA's height.
SHORTEST_TAIL = 64
# Past this many rows in a typical group, tails matter too little to pay for a dynamic schedule.
MOST_ROWS_FOR_TAILS = 192

# (queries, keys) by the bytes of a head's row, up to that many.
WGMMA_ATTENTION_TILES = {256: (128, 128), 512: (128, 64), 1024: (64, 32), 2048: (16, 16)}
# `mma.sync` needs its operands in registers too, and no `setmaxnreg` gives it the producer's.
MMA_SYNC_ATTENTION_TILES = {
    128: (128, 64),
    256: (128, 32),
    512: (64, 32),
    1024: (32, 16),
    2048: (16, 16),
}
GPU_SCALAR_ATTENTION_TILE = 32, 32
CPU_ATTENTION_TILE = 128, 128
WIDEST_HEAD = 512

# Decoding packs the heads that share keys into one tile, where each fills at most half of WGMMA's
# rows. It also splits keys over blocks, where there are enough to pay for a second launch.
FEWEST_KEYS_OF_A_DECODED_QUERY = 4
MOST_PACKED_QUERIES = 32
FEWEST_SPLIT_KEYS = 512
LEAST_USE_OF_WAVES = 0.85
WGMMA_ROWS, WGMMA_COLUMNS = 64, 8
DECODING_BLOCKS_OF_AN_SM = 2
# These leave registers for the loops over sequences, and for the addresses of packed rows.
WGMMA_DECODING_TILES = {128: (64, 128), 256: (64, 64), 512: (64, 32), 1024: (16, 32)}
MMA_SYNC_DECODING_TILES = {128: (64, 64), 256: (64, 32), 512: (32, 16), 1024: (16, 16)}

# The backward pass: (queries, keys) for a block that owns keys, and for one that owns queries.
WGMMA_BACKWARD_TILES = {
    128: ((64, 128), (128, 128)),
    256: ((64, 128), (128, 64)),
    512: ((64, 64), (64, 64)),
    1024: ((16, 32), (32, 16)),
}
MMA_SYNC_BACKWARD_TILES = {
    128: ((32, 128), (128, 32)),
    256: ((32, 64), (64, 32)),
    512: ((16, 32), (32, 16)),
    1024: ((16, 16), (16, 16)),
}
GPU_SCALAR_BACKWARD_TILE = 16, 16

# Elements: the longest row that a block holds whole, the pieces of a longer one, and how much a
# block takes of short ones.
ROW_TILES = {"gpu": (32768, 8192, 4096), "cpu": (1 << 18, 1 << 14, 1 << 14)}
# Padding takes registers that could hold loads in flight. So on a GPU a row's tile is cut into this
# many chunks, and those past the row's end are left out.
ROW_CHUNKS = 8
NARROWEST_CHUNK = 128
# A norm keeps up with a copy once the resident blocks of an SM hold about 56 KB of rows. Left
# alone, ptxas spends the registers for that on early loads of the weights. These widths of 16-bit
# rows get a bound: a register for each element of a thread, and so many more.
BOUNDED_WIDTHS = {"layer_norm": range(1025, 16385), "rms_norm": range(12289, 14337)}
SPARE_REGISTERS = 40
REGISTERS_OF_AN_SM = 1 << 16
# A norm's backward pass: a block's warps, the most chunks of 16 bytes a thread that it holds, and
# the blocks that then fit on an SM.
NORM_BACKWARD_BLOCKS = [(4, 1, 6), (4, 2, 4), (4, 4, 2), (8, 6, 1)]
WIDEST_RMS_BACKWARD_BLOCK = 16, 4, 1  # which has no registers for a bias's gradient too


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


@functools.lru_cache(4096)
def product_tile(
    on_gpu: bool, workers: int, dtype: ct.DType, two_accumulators: bool, *shapes: tuple[int, ...]
) -> tuple[int, int, int]:
    """The tile for some products, each given as (how many, M, N, K)."""
    if not on_gpu:
        _, m, n, k = (power_of_two(max(extents)) for extents in zip(*shapes, strict=True))
        rows, columns, depth = CPU_PRODUCT_TILE
        return min(rows, m), min(columns, max(n, 16)), min(depth, max(k, 16))

    def time(tile: ProductTile) -> float:
        tiles = sum(
            count * ct.cdiv(m, tile.rows) * ct.cdiv(n, tile.columns) for count, m, n, _ in shapes
        )
        return int(ct.cdiv(tiles, workers)) * tile.rows * tile.columns / tile.rate

    return min(product_tiles(dtype, two_accumulators), key=time).shape(dtype)


def product_tiles(dtype: ct.DType, two_accumulators: bool) -> list[ProductTile]:
    """A GPU's candidates."""
    if dtype in (ct.float32, ct.float64):
        return SCALAR_TILES
    return TWO_ACCUMULATOR_TILES if two_accumulators else TENSOR_CORE_TILES


def attention_tile(sm: int | None, dtype: ct.DType, queries: int, width: int) -> tuple[int, int]:
    """`sm` is the GPU's compute capability, such as 90, or None for the CPU."""
    if sm is None:
        return min(CPU_ATTENTION_TILE[0], power_of_two(queries)), CPU_ATTENTION_TILE[1]
    row_bytes = width * dtype.bitwidth // 8
    tiles = WGMMA_ATTENTION_TILES if sm == 90 else MMA_SYNC_ATTENTION_TILES
    rows, keys = next(tile for most, tile in tiles.items() if row_bytes <= most)
    if dtype.bitwidth > 16:
        return min(rows, GPU_SCALAR_ATTENTION_TILE[0]), min(keys, GPU_SCALAR_ATTENTION_TILE[1])
    return (min(rows, 64) if queries <= 64 else rows), keys


def decoding_tile(sm: int | None, dtype: ct.DType, queries: int, width: int) -> tuple[int, int]:
    if sm is None or dtype.bitwidth > 16:
        return attention_tile(sm, dtype, queries, width)
    tiles = WGMMA_DECODING_TILES if sm == 90 else MMA_SYNC_DECODING_TILES
    rows, keys = next(tile for most, tile in tiles.items() if 2 * width <= most)
    # Few queries become the columns of a transposed WGMMA, whose rows are keys or a value's width.
    if sm == 90 and min(keys, width) >= WGMMA_ROWS:
        rows = min(rows, max(power_of_two(queries), WGMMA_COLUMNS))
    return rows, keys


def attention_backward_tiles(
    sm: int | None, dtype: ct.DType, width: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    if sm is None:
        return CPU_ATTENTION_TILE, CPU_ATTENTION_TILE
    if dtype.bitwidth > 16:
        return GPU_SCALAR_BACKWARD_TILE, GPU_SCALAR_BACKWARD_TILE
    tiles = WGMMA_BACKWARD_TILES if sm == 90 else MMA_SYNC_BACKWARD_TILES
    return next(pair for most, pair in tiles.items() if 2 * width <= most)


def fills_its_waves(blocks: int, workers: int) -> bool:
    return blocks >= LEAST_USE_OF_WAVES * -(-blocks // workers) * workers


def decoding_blocks(heads: int, workers: int) -> int:
    """The fewest blocks for each head of keys that keep the workers busy."""
    fewest = max(workers // heads, 1)
    return next(n for n in itertools.count(fewest) if fills_its_waves(n * heads, workers))


def row_tile(on_gpu: bool, width: int, is_strided: bool, inputs: int = 1) -> tuple[int, int]:
    """(rows, columns). Rows whose elements lie apart are taken many at once, to share sectors."""
    longest, piece, least = ROW_TILES["gpu" if on_gpu else "cpu"]
    rows = 16 if is_strided else 1
    columns = power_of_two(width)
    if inputs * rows * columns > longest:
        return rows, piece // rows
    return max(rows, least // columns), columns


class RowChunks(NamedTuple):
    """How a block holds its rows, and its kernel's hints."""

    rows: int
    columns: int  # of a chunk
    held: int = 1
    warps: int | None = None
    occupancy: int | None = None


def row_chunks(width: int, rows: int, columns: int) -> RowChunks:
    """For a `row_tile` on a GPU."""
    chunk = max(columns // ROW_CHUNKS, NARROWEST_CHUNK)
    if (count := -(-width // chunk)) * chunk >= columns:
        return RowChunks(rows, columns, warps=8 if (rows, columns) == (1, 16384) else None)
    return RowChunks(rows, chunk, count, 8 if rows * columns > 8192 else 4)


def bounded_row_chunks(width: int) -> RowChunks:
    """For `BOUNDED_WIDTHS`. A chunk is one or two loads of 16 bytes for each of 128 threads."""
    rows, elements = (2 if width <= 2560 else 1), (1024 if width <= 8192 else 2048)
    held, threads = -(-width * rows // elements), 128
    if held * elements == ROW_TILES["gpu"][2]:  # One tile of this size is as fast, with no bound.
        return RowChunks(rows, held * elements // rows)
    registers = held * elements // threads + SPARE_REGISTERS
    return RowChunks(rows, elements // rows, held, 4, REGISTERS_OF_AN_SM // (threads * registers))


def norm_backward_chunks(on_gpu: bool, dtype: ct.DType, width: int, centres: bool) -> RowChunks:
    """Where the chunks hold less than a row, blocks side by side take the rest."""
    if not on_gpu:
        return RowChunks(*row_tile(False, width, False, 2))
    vector = 16 // element_bytes(dtype)
    blocks = NORM_BACKWARD_BLOCKS + ([] if centres else [WIDEST_RMS_BACKWARD_BLOCK])
    for warps, most_held, occupancy in blocks:
        columns = min(power_of_two(width), 32 * warps * vector)
        if (held := -(-width // columns)) <= most_held:
            return RowChunks(32 * warps * vector // columns, columns, held, warps, occupancy)
    return RowChunks(1, 256 * vector, 1, 8, 3)
