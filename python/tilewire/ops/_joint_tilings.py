"""Tile sizes and thresholds of the operations that communicate.

The members of a team must agree on most of these, so they depend on no property of one PE.
"""

from __future__ import annotations

import tilewire as ct
from tilewire._strided_array import element_bytes
from tilewire.ops._tilings import power_of_two

KIB = 1 << 10

# Up to these, latency counts more than the links do: the bytes that a PE sends in an exchange, and
# those that all the members bring to an all-reduce.
SMALL_EXCHANGE_BYTES = 2048 * KIB
SMALL_REDUCTION_BYTES = 16384 * KIB
# Up to this, the one trip of a tile collective beats the barriers around reading arrays in place.
MOST_INDIRECT_BYTES = 2048 * KIB

# A block's tile is the first size until the blocks run out, and then the second.
SMALL_TILE_BYTES = 2 * KIB, 8 * KIB
TILE_BYTES = 8 * KIB, 32 * KIB
SHARE_TILE_BYTES = 16 * KIB
DIRECT_BYTES_IN_FLIGHT = 64 * KIB
PIECES_IN_FLIGHT = 4
REDUCING_BLOCKS = 32
MOST_JOBS_IN_A_TURN = 4  # of a block of an all-reduce, between two barriers
EXCHANGE_BLOCKS = 64
UNEVEN_EXCHANGE_BLOCKS = 32
ROW_BLOCKS = 64
MOST_BYTES_IN_A_TURN = 256 * KIB  # of one block's inbox, from all the members together
LONGEST_ROW = 16384

# A GEMM with fewer rows than these sums its tiles with a tile collective.
FEWEST_OWN_ROWS = 64
MOST_ROWS_IN_ONE_SHOT = 128
# An all-reduce finishes its rows in rounds, so that sums go out while the next are computed.
MOST_ROUNDS = 4
FEWEST_WAVES_OF_A_ROUND = 1  # of one owner's tiles
WAVES_OF_A_TRIP = 2  # from the start of an owner's tile until every member has it

# A ring's keys travel in parts, each of which one block passes on.
FORWARDED_KEYS = 128
MOST_PARTS = 128
RING_SLOTS = 3  # for each head of keys

MOE_JOBS = 64  # From this many on, a job has several tokens.
MOE_LAG = 16  # the jobs by which a block that reads follows the one that wrote
PUBLISHING_BLOCKS = 128
PANEL_BYTES = 2 * KIB  # of a row of an expert layer's result
COMBINED_TOKENS = 4, 8  # beside one warpgroup, and two
MOST_PUBLISHED = 16  # tokens, by one of those


def is_small_exchange(bytes_to_each: int, pes: int) -> bool:
    return bytes_to_each * max(pes - 1, 1) <= SMALL_EXCHANGE_BYTES


def is_small_reduction(size: int, pes: int) -> bool:
    return size * pes <= SMALL_REDUCTION_BYTES


def reduced_tile(length: int, dtype: ct.DType) -> int:
    """The elements of one tile collective. From some size on, that takes two shots by itself."""
    width = element_bytes(dtype)
    share = power_of_two(length * width // REDUCING_BLOCKS)
    return min(max(share, SMALL_TILE_BYTES[0]), TILE_BYTES[1]) // width


def reduced_rows(count: int, columns: int, dtype: ct.DType) -> int:
    """The same in whole rows."""
    return min(max(reduced_tile(count * columns, dtype) // columns, 1), power_of_two(count))


def share_tile(length: int, dtype: ct.DType, pes: int) -> int:
    """For an all-reduce in which each member combines a share of this length."""
    return min(exchange_tile(length, dtype, pes), SHARE_TILE_BYTES // element_bytes(dtype))


def direct_tile(length: int, dtype: ct.DType, pes: int, blocks: int) -> int:
    """A block loads one from each member at once, and every block should have work."""
    width = element_bytes(dtype)
    size = max(power_of_two(length * width // (pes * blocks)), SMALL_TILE_BYTES[0])
    return min(size, SHARE_TILE_BYTES, DIRECT_BYTES_IN_FLIGHT // power_of_two(pes)) // width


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


def round_rows(rows: int, tile_rows: int, tiles: int, workers: int) -> int:
    """For an all-reduce in which an owner has so many `rows` and `tiles`."""
    rounds = min(max(tiles // (FEWEST_WAVES_OF_A_ROUND * workers), 1), MOST_ROUNDS)
    return max(-(-rows // (rounds * tile_rows)), 1) * tile_rows


def ring_parts(length: int, group: int) -> int:
    """For a head of keys that so many heads of queries share."""
    return max(min(group * -(-length // FORWARDED_KEYS), MOST_PARTS), 1)


def shared_row_tile(width: int) -> int:
    return min(power_of_two(width), LONGEST_ROW)


def moe_tile(max_tokens: int, width: int) -> tuple[int, int]:
    """The tokens of a job, and the elements of a row in a tile."""
    return min(power_of_two(max_tokens // MOE_JOBS), 4), min(power_of_two(width), 8192)


def published_tokens(max_tokens: int) -> int:
    """For one block."""
    return min(power_of_two(max_tokens // PUBLISHING_BLOCKS), MOST_PUBLISHED)


def combined_tile(
    max_tokens: int, width: int, dtype: ct.DType, pes: int, product_rows: int | None
) -> tuple[tuple[int, int], int]:
    """The tokens and columns that an expert layer sums at once, and the tokens of one job.

    On a GPU, the `product_rows` of a tile decide how many threads share those sums.
    """
    columns = min(max(power_of_two(width), 64), PANEL_BYTES // element_bytes(dtype))
    tokens = 64 if product_rows is None else COMBINED_TOKENS[product_rows > 64]
    return (tokens, columns), tokens * min(power_of_two(max_tokens * pes // (tokens * 256)), 8)
