"""`matmul`'s heuristic: it lists the plans, drops the illegal, and takes the fastest by a model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import tilewire as ct
from tilewire._interop import dtype_of
from tilewire._strided_array import element_bytes
from tilewire.ops import _tilings
from tilewire.ops._tiles import sum_dtype
from tilewire.ops._tilings import CACHE_LINE, TALLEST_GROUP, ProductTile
from tilewire.scheduler import GROUP_ROWS, Schedule

# The model, in microseconds and bytes, as fitted to bfloat16 products on an H200.
FLOPS_OF_AN_SM = 6.65e6  # of the tensor cores on 16-bit operands; it goes inversely with the width
SCALAR_FLOPS_OF_AN_SM = 0.3e6
TMA_BYTES_OF_AN_SM = 139e3
STRADDLING_COST = 1.87  # of loading rows that do not start at cache lines
L2_BYTES = 16.2e6
ZERO_FILL_BYTES = 4.2e6  # that TMA makes for rows past an array's end, on all SMs together
DRAM_BYTES = 3.8e6
EPILOGUE_ELEMENTS_OF_AN_SM = 19.5e3
REDUCTION_TIME = 3.5
PARTIAL_SUM_BYTES = 4.8e6
# The units overlap, but never perfectly: together they take this norm of their times.
OVERLAP = 4.0

# For 16-bit operands. The model counts the loads apart, so these rates are of the products alone.
HALF_TILES = [
    ProductTile(128, 256, 128, 1.0),
    ProductTile(128, 128, 128, 1.0),
    ProductTile(64, 256, 128, 1.0),
    ProductTile(64, 128, 256, 0.73),
    ProductTile(64, 64, 256, 1.0),
    ProductTile(128, 256, 128, 0.94, (64, 0)),
    ProductTile(128, 256, 128, 0.99, (0, 64)),
    ProductTile(128, 256, 128, 0.87, (32, 0)),
    ProductTile(128, 128, 128, 0.96, (64, 0)),
    ProductTile(128, 128, 128, 0.98, (0, 64)),
    ProductTile(128, 128, 128, 0.87, (32, 0)),
    ProductTile(64, 128, 256, 0.65, (32, 0)),
    ProductTile(64, 128, 256, 0.55, (16, 0)),
]
# A wider tile takes half as long again in the kernel that stores partial sums.
WIDEST_SPLIT_TILE = 256
MOST_SPLITS = 16
FEWEST_STEPS_IN_A_SHARE = 2
MOST_STREAMING_ROWS = 64
LEAST_STREAMING_DEPTH = 1024
# (columns, bytes along K)
STREAMING_TILES = (32, 512), (64, 512), (128, 256)


class Problem(NamedTuple):
    batch: int
    shape: tuple[int, int, int]
    dtype: ct.DType  # in which the operands are multiplied
    two_accumulators: bool
    row_alignment: int  # in bytes, up to a cache line, that both operands' rows have
    is_b_k_major: bool
    workers: int
    is_gated: bool = False
    is_block_scaled: bool = False


class Plan(NamedTuple):
    schedule: Schedule
    rate: float = 1.0  # that of its `ProductTile`
    occupancy: int | None = None  # this and the next are the kernel's hints
    num_ctas: int | None = None

    @property
    def scratch_bytes(self) -> int:
        rows, columns, _ = self.schedule._span
        return self.schedule._slots * rows * columns * element_bytes(dtype_of(self.schedule.dtype))


@functools.lru_cache(4096)
def choose(problem: Problem, scratch_bytes: int = _tilings.SPARE_SCRATCH_BYTES) -> Plan:
    return min(candidates(problem, scratch_bytes), key=functools.partial(estimated_time, problem))


def candidates(problem: Problem, scratch_bytes: int) -> list[Plan]:
    plans = [
        Plan(schedule, tile.rate, _occupancy(problem, schedule), _num_ctas(problem, schedule))
        for tile in _tiles(problem)
        for schedule in _schedules(problem, tile)
    ]
    return [plan for plan in plans if plan.scratch_bytes <= scratch_bytes]


def estimated_time(problem: Problem, plan: Plan) -> float:
    """In microseconds, less what every plan takes alike."""
    schedule, (m, n, k), batch = plan.schedule, problem.shape, problem.batch
    (tm, tn, tk), width = schedule._span, element_bytes(problem.dtype)
    rows, columns, steps = schedule._counts
    # The busiest SM's tiles, and how far it goes along K in all.
    tiles = ct.cdiv(batch * (schedule.tiles - schedule.split_tiles), problem.workers)
    depth = tiles * steps * tk
    reduction = 0.0
    if schedule.shares:
        tiles, depth = (
            tiles + 1,
            depth + ct.cdiv(schedule.split_tiles * steps, schedule.shares) * tk,
        )
        reduction = REDUCTION_TIME + 2 * schedule.shares * tm * tn * 4 / PARTIAL_SUM_BYTES

    flops = SCALAR_FLOPS_OF_AN_SM if _is_scalar(problem) else FLOPS_OF_AN_SM * 2 / width
    # A part of a cache line costs as much as all of it.
    loaded_columns = tn if problem.is_b_k_major else max(tn, CACHE_LINE // width)
    straddling = STRADDLING_COST if problem.row_alignment < CACHE_LINE else 1
    # Decoding from K-major weights was not seen to pay for them.
    zeros = 0 if tm < 64 and problem.is_b_k_major else _rows_of_zeros(schedule)
    line_bytes = batch * k * width  # of a row of A or a column of B
    units = (
        2 * tm * tn * depth / (flops * plan.rate),
        (tm + loaded_columns) * depth * width * straddling / TMA_BYTES_OF_AN_SM,
        (columns * m + rows * n * loaded_columns / tn) * line_bytes / L2_BYTES
        + columns * zeros * line_bytes / ZERO_FILL_BYTES,
        batch * (m * k + k * n + m * n) * width / DRAM_BYTES,
    )
    mainloops = sum(time**OVERLAP for time in units) ** (1 / OVERLAP)
    return float(mainloops + tiles * tm * tn / EPILOGUE_ELEMENTS_OF_AN_SM + reduction)


def _rows_of_zeros(schedule: Schedule) -> int:
    """Those that a column of tiles loads past the end of A."""
    past = schedule._counts[0] * schedule.tile[0] - schedule.shape[0]
    return past if past >= 0 else past % schedule.strip[0]


def _occupancy(problem: Problem, schedule: Schedule) -> int | None:
    """With an SM to itself, a small block has all of its shared memory for loads in flight."""
    is_small = schedule.tile[0] * schedule.tile[1] <= 64 * 128 and problem.dtype.bitwidth == 16
    are_few = problem.batch * schedule.blocks <= 2 * problem.workers
    return 1 if _only_streams(problem) or (is_small and are_few) else None


def _num_ctas(problem: Problem, schedule: Schedule) -> int | None:
    """Aligned rows gain nothing from clusters. Without, an SM that is late takes fewer tiles."""
    are_many = problem.batch * schedule.blocks > 2 * problem.workers
    return 1 if are_many and problem.row_alignment == CACHE_LINE else None


def _is_scalar(problem: Problem) -> bool:
    return problem.dtype in (ct.float32, ct.float64)


def _only_streams(problem: Problem) -> bool:
    """Whether the product takes as long as TMA does to read B, as in decoding."""
    m, _, k = problem.shape
    is_flat = problem.batch == 1 and m <= MOST_STREAMING_ROWS and k >= LEAST_STREAMING_DEPTH
    return is_flat and problem.dtype.bitwidth == 16 and problem.row_alignment >= 16


def _tiles(problem: Problem) -> list[ProductTile]:
    if _only_streams(problem):
        rows = max(_tilings.power_of_two(problem.shape[0]), 16)
        return [ProductTile(rows, columns, depth, 0.78) for columns, depth in STREAMING_TILES]
    if problem.dtype.bitwidth == 16:
        return [tile for tile in HALF_TILES if _suits(tile, problem)]
    if problem.is_block_scaled:
        tiles = _tilings.TWO_ACCUMULATOR_TILES
        return [tile._replace(depth_bytes=_tilings.SCALE_BLOCK) for tile in tiles]
    return _tilings.product_tiles(problem.dtype, problem.two_accumulators)


def _suits(tile: ProductTile, problem: Problem) -> bool:
    """Where rows straddle cache lines, only the largest tiles pay for a strip's third load."""
    if problem.is_gated and any(tile.strip):
        return False
    if problem.row_alignment == CACHE_LINE or not any(tile.strip):
        return True
    is_largest = (tile.rows, tile.columns, max(tile.strip)) == (128, 256, 64)
    return problem.row_alignment >= 16 and is_largest


def _schedules(problem: Problem, tile: ProductTile) -> Iterator[Schedule]:
    """Data-parallel, and with split-K of the last wave.

    Stream-K is left out: its blocks are at different steps, so they share no loads in L2.
    """
    is_short = problem.shape[0] <= TALLEST_GROUP * (tile.rows + tile.strip[0])
    whole = Schedule(
        problem.shape,
        tile.shape(problem.dtype),
        dtype=sum_dtype(problem.dtype),
        group=TALLEST_GROUP if is_short else GROUP_ROWS,
        strip=tile.strip,
    )
    yield whole
    if tile.columns + tile.strip[1] > WIDEST_SPLIT_TILE:
        return
    rest = whole.tiles % problem.workers
    # The model is not fitted to other dtypes, so they split only where the gain is plain.
    if rest and problem.batch == 1 and (problem.dtype.bitwidth == 16 or rest == whole.tiles):
        most = min(problem.workers // rest, whole.steps // FEWEST_STEPS_IN_A_SHARE, MOST_SPLITS)
        for splits in range(2, most + 1):
            yield dataclasses.replace(whole, split_tiles=rest, shares=rest * splits)
