"""Tile sizes and thresholds of the operations that communicate.

The members of a team must agree on most of these, so they depend on no property of a PE.
"""

from __future__ import annotations

import tilewire as ct
from tilewire._strided_array import element_bytes
from tilewire.ops._tilings import power_of_two

KIB = 1 << 10

# Bytes that a PE sends: up to the first, latency counts most; past the second, the links do.
SMALL_EXCHANGE_BYTES = 2048 * KIB
ONE_SHOT_BYTES = 6144 * KIB

# A block's tile is the first size until the blocks run out, and then the second.
SMALL_TILE_BYTES = 2 * KIB, 8 * KIB
TILE_BYTES = 8 * KIB, 32 * KIB
EXCHANGE_BLOCKS = 64
UNEVEN_EXCHANGE_BLOCKS = 32
ROW_BLOCKS = 129  # a row each at 128 rows, and the block that checks the call
MOST_BYTES_IN_A_TURN = 256 * KIB  # of one block's inbox, from all the members together

# A GEMM with fewer rows than these sums its tiles with a tile collective.
FEWEST_OWN_ROWS = 64
MOST_ROWS_IN_ONE_SHOT = 128

FEWEST_PIECES = 16
# A tile sends what is needed this many waves of workers later, so that nobody waits for it.
WAVES_OF_LEAD = 2
TOGETHER = 1
RING_LEAD = 1
STAGGER = False
MOE_LAG = 16
MOE_TOKENS = 2
MOE_WIDTH = 4096

LONGEST_ROW = 16384
MOE_BLOCKS = 128


def is_small_exchange(bytes_to_each: int, pes: int) -> bool:
    return bytes_to_each * max(pes - 1, 1) <= SMALL_EXCHANGE_BYTES


def prefers_one_shot(size: int, pes: int) -> bool:
    """Between two PEs it sends no more than two shots would."""
    return pes <= 2 or size * (pes - 1) <= ONE_SHOT_BYTES


def small_exchange_tile(length: int, dtype: ct.DType, rows: int) -> int:
    """For a tile that holds so many `rows` of this length."""
    width = element_bytes(dtype) * power_of_two(rows)
    size = SMALL_TILE_BYTES[length * width >= SMALL_TILE_BYTES[0] * EXCHANGE_BLOCKS]
    return max(size // width, 16)


def exchange_tile(length: int, dtype: ct.DType, pes: int) -> int:
    width = element_bytes(dtype)
    size = TILE_BYTES[length * width >= TILE_BYTES[1] * EXCHANGE_BLOCKS // 2]
    return max(min(size, MOST_BYTES_IN_A_TURN // power_of_two(pes)) // width, 16)


def copy_tile(width: int, dtype: ct.DType, pes: int = 1) -> tuple[int, int]:
    """(rows, columns), for rows of `width` elements."""
    elements = exchange_tile(1 << 30, dtype, pes)
    columns = min(power_of_two(width), elements)
    return elements // columns, columns


def sending_blocks(on_gpu: bool, workers: int) -> int:
    """A quarter of the SMs can keep a link busy, and the others compute meanwhile."""
    return max(workers // 4, 1) if on_gpu else 2


def sent_rows_tile(rows: int, width: int, dtype: ct.DType) -> tuple[int, int]:
    """Large pieces take fewer signals, and small ones spread a few rows over more blocks."""
    size = element_bytes(dtype)
    elements = TILE_BYTES[rows * width * size >= TILE_BYTES[1] * FEWEST_PIECES] // size
    columns = min(power_of_two(width), 512)
    return min(elements // columns, 128), columns


def shared_row_tile(width: int) -> int:
    return min(power_of_two(width), LONGEST_ROW)


def moe_tile(max_tokens: int, width: int) -> tuple[int, int]:
    """How many tokens a block publishes, and the elements of a row in a tile."""
    return min(power_of_two(max_tokens // MOE_BLOCKS), 16), min(power_of_two(width), MOE_WIDTH)


def moe_job(max_tokens: int) -> tuple[int, int]:
    """How many tokens a block moves, and by how many jobs the readers follow the writers."""
    return (MOE_TOKENS if max_tokens >= 1024 else 1), MOE_LAG
