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
from tilewire.ops._tilings import ProductTile
from tilewire.scheduler import Schedule

# The model, in microseconds and bytes.
FLOPS_OF_AN_SM = 5.8e6  # of the tensor cores on 16-bit operands; it goes inversely with the width
SCALAR_FLOPS_OF_AN_SM = 0.3e6
L2_BYTES_OF_AN_SM = 55e3
DRAM_BYTES = 3.6e6
TILE_TIME = 0.5  # between two mainloops
REDUCTION_TIME = 2.5

SPLITS = 2, 3, 4, 6, 8, 12, 16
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
    workers: int


class Plan(NamedTuple):
    schedule: Schedule
    rate: float = 1.0  # that of its `ProductTile`
    # The kernel's hints.
    occupancy: int | None = None
    num_ctas: int | None = None

    @property
    def scratch_bytes(self) -> int:
        slots, rows, columns = self.schedule._partials_shape
        return slots * rows * columns * element_bytes(dtype_of(self.schedule.dtype))


@functools.lru_cache(4096)
def choose(problem: Problem) -> Plan:
    return min(candidates(problem), key=functools.partial(estimated_time, problem))


def candidates(problem: Problem) -> list[Plan]:
    plans = [
        # With an SM to itself, a block has all of its shared memory for loads in flight.
        Plan(schedule, tile.rate, 1 if _only_streams(problem) else None)
        for tile in _tiles(problem)
        for schedule in dict.fromkeys(_schedules(problem, tile))
    ]
    return [plan for plan in plans if _is_legal(plan)]


def estimated_time(problem: Problem, plan: Plan) -> float:
    """In microseconds, less what every plan takes alike."""
    schedule, (m, n, k) = plan.schedule, problem.shape
    (tm, tn, tk), width = schedule.tile, element_bytes(problem.dtype)
    flops = SCALAR_FLOPS_OF_AN_SM if _is_scalar(problem) else FLOPS_OF_AN_SM * 2 / width
    loaded = (min(tm, m) + min(tn, n)) * tk * width
    step = max(2 * tm * tn * tk / (flops * plan.rate), loaded / L2_BYTES_OF_AN_SM)
    waves = ct.cdiv(problem.batch * (schedule.tiles - schedule.split_tiles), problem.workers)
    mainloops: float = waves * (schedule.steps * step + TILE_TIME)
    reduction = 0.0
    if schedule.shares:
        mainloops += ct.cdiv(schedule.split_tiles * schedule.steps, schedule.shares) * step
        # A share that crosses from one tile into the next has two partial sums.
        parts = schedule.shares + schedule.split_tiles * bool(
            schedule.shares % schedule.split_tiles
        )
        moved = 2 * parts * tm * tn * 4
        reduction = REDUCTION_TIME + moved / (L2_BYTES_OF_AN_SM * problem.workers)
    # The two overlap, but never perfectly.
    memory = problem.batch * (m * k + k * n + m * n) * width / DRAM_BYTES
    return float((mainloops**4 + memory**4) ** 0.25) + reduction


def _is_scalar(problem: Problem) -> bool:
    return problem.dtype in (ct.float32, ct.float64)


def _only_streams(problem: Problem) -> bool:
    """Whether the product takes as long as TMA does to read B, as in decoding."""
    m, _, k = problem.shape
    is_flat = problem.batch == 1 and m <= MOST_STREAMING_ROWS and k >= LEAST_STREAMING_DEPTH
    return is_flat and problem.dtype.bitwidth == 16 and problem.row_alignment >= 16


def _tiles(problem: Problem) -> list[ProductTile]:
    if not _only_streams(problem):
        return _tilings.product_tiles(problem.dtype, problem.two_accumulators)
    # TMA is slow to fill rows past an array's end with zeros, so the tile has few of those.
    rows = max(_tilings.power_of_two(problem.shape[0]), 16)
    return [ProductTile(rows, columns, depth, 0.5) for columns, depth in STREAMING_TILES]


def _schedules(problem: Problem, tile: ProductTile) -> Iterator[Schedule]:
    whole = Schedule(problem.shape, tile.shape(problem.dtype), dtype=sum_dtype(problem.dtype))
    yield whole
    if problem.batch == 1 and whole.steps and (rest := whole.tiles % problem.workers):
        yield whole.stream_k(problem.workers)
        # Split-K of the last wave alone keeps its blocks at the same steps, for L2 reuse.
        for splits in SPLITS:
            if rest * splits <= problem.workers and splits <= whole.steps:
                yield dataclasses.replace(whole, split_tiles=rest, shares=rest * splits)


def _is_legal(plan: Plan) -> bool:
    schedule = plan.schedule
    return (
        schedule.shares * FEWEST_STEPS_IN_A_SHARE <= schedule.split_tiles * schedule.steps
        and plan.scratch_bytes <= _tilings.SPARE_SCRATCH_BYTES
    )
