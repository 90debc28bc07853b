"""A tile scheduler for GEMM-like kernels: data-parallel, split-K and stream-K.

A `Schedule` says which block sums which steps of which output tile. The kernel hands its mainloop
and its epilogue to `run`. The partial sums of a tile are always added in the same order.
"""

from __future__ import annotations

import dataclasses
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tilewire as ct
from tilewire import _core
from tilewire._annotations import Constant
from tilewire._dtypes import DType, float32
from tilewire._interop import dtype_of, fields_of, stream_handle
from tilewire._scratch import allocate

__all__ = ["Schedule", "Work", "run", "swizzle", "worker_count"]

_Int: TypeAlias = "ct.Tile | int"
_Mainloop: TypeAlias = "Callable[[_Int, _Int, range], ct.Tile]"
_Epilogue: TypeAlias = "Callable[[_Int, _Int, ct.Tile], None]"
_Allocate: TypeAlias = "Callable[[tuple[int, ...], DType, bool], _core.Array]"

GROUP_ROWS = 8

# What a launch does: whole tiles alone; shares too, whose last to finish reduces a tile; shares
# that leave their partial sums to the next launch; or that reduction.
_WHOLE, _FUSED, _PARTIAL, _REDUCE = range(4)
# A reduction loads a slab of a tile from several partial sums at once. A separate one has a block
# for each slab, and small blocks fill an SM better.
_FUSED_SLAB, _SEPARATE_SLAB, _PARTS_IN_FLIGHT = 4096, 1024, 4

Work = tuple[Constant[tuple[int, ...]], tuple[int, ...], tuple[Any, ...]]
"""The annotation of a scheduled kernel's first parameter, which `Schedule.launch` fills."""


def swizzle(number: _Int, rows: _Int, columns: _Int, group: _Int = GROUP_ROWS) -> tuple[_Int, _Int]:
    """The row and column of tile `number`, in an order that is good for L2 reuse.

    It goes through `group` rows of tiles at a time, column by column.
    """
    top = number // (group * columns) * group
    within = number % (group * columns)
    height = min(rows - top, group)
    return top + within % height, within // height


def worker_count(stream: object, array: object) -> int:
    """The SMs that would serve a launch with `array` on `stream`, or the processor's cores."""
    gpu, handle = _place_of(stream, [array])
    return len(os.sched_getaffinity(0)) if gpu is None else _core.sm_count_of(gpu, handle)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How blocks divide a product of `shape` (M, N, K) that is cut into tiles of `tile`.

    The steps along K of the last `split_tiles` output tiles are cut into `shares` equal runs, one
    for a block. Every other tile has a block to itself, so the default is data-parallel. `dtype` is
    that of the mainloop's sums, and `group` that of `swizzle`. With `separate_reduction` the kernel
    is launched a second time to add the partial sums; without, a tile's last block does.
    """

    shape: tuple[int, int, int]
    tile: tuple[int, int, int]
    split_tiles: int = 0
    shares: int = 0
    _: dataclasses.KW_ONLY
    dtype: object = float32
    group: int = GROUP_ROWS
    separate_reduction: bool = True

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or min(map(operator.index, self.shape)) < 0:
            raise ValueError(f"shape must be three sizes (M, N, K), not {self.shape}")
        if len(self.tile) != 3 or any(x < 1 or x & (x - 1) for x in self.tile):
            raise ValueError(f"tile must be three powers of two (M, N, K), not {self.tile}")
        _expect_positive("group", self.group)
        if not 0 <= operator.index(self.split_tiles) <= self.tiles:
            raise ValueError(f"split_tiles must be from 0 to {self.tiles}, not {self.split_tiles}")
        steps = self.split_tiles * self.steps
        if steps >= 1 << 31:
            raise ValueError(f"The split tiles have {steps} steps, and the limit is 2**31 - 1")
        if not min(self.split_tiles, 1) <= operator.index(self.shares) <= steps:
            raise ValueError(f"{steps} steps of split tiles cannot make {self.shares} shares")

    @property
    def tiles(self) -> int:
        """The number of output tiles."""
        return self._counts[0] * self._counts[1]

    @property
    def steps(self) -> int:
        """The number of tiles along K."""
        return self._counts[2]

    @property
    def blocks(self) -> int:
        """The number of blocks that run the mainloop."""
        return self.tiles - self.split_tiles + self.shares

    def split_k(self, splits: int) -> Schedule:
        """With K cut into `splits` parts for every tile, or into as many as it has steps."""
        _expect_positive("splits", splits)
        return self._split(self.tiles, self.tiles * splits)

    def stream_k(self, workers: int) -> Schedule:
        """Hybrid stream-K: full waves of whole tiles, and an equal share of the rest for each."""
        _expect_positive("workers", workers)
        return self._split(self.tiles % workers, workers)

    def launch(self, stream: object, kernel: ct.kernel, args: tuple[object, ...]) -> None:
        """As `ct.launch`, for a kernel that takes a `Work` and then `args`."""
        gpu, handle = _place_of(stream, args)
        launches = self._launches(
            lambda shape, dtype, zeroed: allocate(shape, dtype, gpu, handle, zeroed)
        )
        for index, (blocks, work) in enumerate(launches):
            ct.launch(
                stream, (blocks,), kernel, (work, *args), programmatic_dependent_launch=index > 0
            )

    @property
    def _counts(self) -> list[int]:
        return [
            -(-int(size) // int(step)) for size, step in zip(self.shape, self.tile, strict=True)
        ]

    @property
    def _partials_shape(self) -> tuple[int, int, int]:
        """Share s keeps its part of split tile t in slot s + t."""
        return max(self.shares + self.split_tiles - 1, 0), *self.tile[:2]

    def _split(self, tiles: int, shares: int) -> Schedule:
        shares = min(shares, tiles * self.steps)
        tiles, shares = (tiles, shares) if shares > tiles else (0, 0)
        return dataclasses.replace(self, split_tiles=tiles, shares=shares)

    def _launches(self, allocate: _Allocate) -> list[tuple[int, Work]]:
        """The blocks and the first argument of each launch. A second depends on the first."""
        if self.tiles == 0:
            return []
        rows, columns, steps = self._counts
        tile, order = tuple(map(int, self.tile[:2])), (rows, columns, min(self.group, rows), steps)
        if self.split_tiles == 0:
            return [(self.blocks, ((_WHOLE, *tile), order, ()))]
        splits = 1 if self.shares % self.split_tiles else self.shares // self.split_tiles
        sizes = *order, self.split_tiles, self.shares, splits, self.shape[0]
        partials = allocate(self._partials_shape, dtype_of(self.dtype), False)
        if not self.separate_reduction:
            arrivals = allocate((self.split_tiles,), ct.int32, True)
            return [(self.blocks, ((_FUSED, *tile), sizes, (partials, arrivals)))]
        slabs = self.split_tiles * tile[0] // _slab_rows(_REDUCE, *tile)
        return [
            (self.blocks, ((_PARTIAL, *tile), sizes, (partials,))),
            (slabs, ((_REDUCE, *tile), sizes, (partials,))),
        ]


def run(work: Work, mainloop: _Mainloop, epilogue: _Epilogue) -> None:
    """Does this block's part of a schedule. A kernel calls it once, and writes nothing outside it.

    `mainloop(row, column, steps)` returns an output tile's sum over a range of steps along K.
    `epilogue(row, column, sums)` is given every element's complete sum once. It may get a slab of a
    tile's rows, and `(row, column)` is then the index of a tile of that shape.
    """
    (phase, tm, tn), sizes, scratch = work
    ct.static_assert(
        isinstance(phase, int), "annotate the kernel's first parameter as ct.scheduler.Work"
    )
    if phase == _WHOLE:
        row, column = swizzle(ct.bid(0), *sizes[:3])
        epilogue(row, column, _checked(mainloop(row, column, range(sizes[3])), work))
    elif phase == _REDUCE:
        mine, slab = ct.divmod(ct.bid(0), tm // _slab_rows(phase, tm, tn))
        _reduce(work, mine, range(slab, slab + 1), epilogue)
    else:
        if phase == _PARTIAL:
            ct.grid_dependency_control_launch_dependents()
        share, begin, end = _my_steps(_Split(*sizes))
        _sum_steps(work, share, begin, end, mainloop, epilogue)
        # An acquire would stall the loads of a later mainloop, so the arrivals follow them all.
        if phase == _FUSED and share >= 0:
            for tile in range(begin // sizes[3], ct.cdiv(end, sizes[3])):
                first, last = _Split(*sizes).shares_of(tile)
                if ct.atomic_add(scratch[1], (tile,), 1) == last - first:
                    _reduce(work, tile, range(tm // _slab_rows(phase, tm, tn)), epilogue)
                    ct.store(scratch[1], (tile,), 0)


@dataclasses.dataclass(frozen=True)
class _Split:
    """A kernel's view of a schedule. Split tiles count from 0, and whole tiles are negative."""

    rows: Any
    columns: Any
    group: Any
    steps: Any
    tiles: Any
    shares: Any
    splits: Any  # of every tile, if the shares end where tiles do; else 1
    m: Any

    def position(self, tile: _Int) -> tuple[_Int, _Int]:
        number = self.rows * self.columns - self.tiles + tile
        return swizzle(number, self.rows, self.columns, self.group)

    def first_step(self, share: _Int) -> _Int:
        step: _Int = ct.int32(ct.int64(share) * (self.tiles * self.steps) // self.shares)
        return step

    def share_with(self, step: _Int) -> _Int:
        share: _Int = ct.int32((ct.int64(step + 1) * self.shares - 1) // (self.tiles * self.steps))
        return share

    def shares_of(self, tile: _Int) -> tuple[_Int, _Int]:
        """The first and the last."""
        return self.share_with(tile * self.steps), self.share_with((tile + 1) * self.steps - 1)


def _my_steps(split: _Split) -> tuple[_Int, _Int, _Int]:
    """This block's share and its steps. For a whole tile, that tile's number and its own steps."""
    number = ct.bid(0) - (split.rows * split.columns - split.tiles)
    if number < 0:
        return number, 0, split.steps
    # Neighbouring blocks take the same steps of neighbouring tiles, which share an operand.
    part, tile = ct.divmod(number, split.shares // split.splits)
    share = tile * split.splits + part
    return share, split.first_step(share), split.first_step(share + 1)


def _sum_steps(
    work: Work, share: _Int, begin: _Int, end: _Int, mainloop: _Mainloop, epilogue: _Epilogue
) -> None:
    split, partials = _Split(*work[1]), work[2][0]
    for tile in range(begin // split.steps, ct.cdiv(end, split.steps)):
        row, column = split.position(tile + min(share, 0))
        first, last = max(begin - tile * split.steps, 0), min(end - tile * split.steps, split.steps)
        sums = _checked(mainloop(row, column, range(first, last)), work)
        if last - first == split.steps:
            epilogue(row, column, sums)
        else:
            ct.store(partials, (share + tile, 0, 0), sums[None])


def _reduce(work: Work, tile: _Int, slabs: range, epilogue: _Epilogue) -> None:
    (phase, tm, tn), split = work[0], _Split(*work[1])
    height = _slab_rows(phase, tm, tn)
    (row, column), (first, last) = split.position(tile), split.shares_of(tile)
    parts = work[2][0].slice(0, first + tile, last + tile + 1)
    if phase == _REDUCE:
        ct.grid_dependency_control_wait()
    for slab in slabs:
        if first < last and slab * height < split.m - row * tm:
            sums = ct.zeros((height, tn), parts.dtype)
            for i in range(ct.cdiv(parts.shape[0], _PARTS_IN_FLIGHT)):
                shape = _PARTS_IN_FLIGHT, height, tn
                some = ct.load(parts, (i, slab, 0), shape, padding_mode=ct.PaddingMode.ZERO)
                sums = sums + ct.sum(some, axis=0)
            epilogue(row * (tm // height) + slab, column, sums)


def _checked(sums: ct.Tile, work: Work) -> ct.Tile:
    shape, scratch = work[0][1:], work[2]
    ct.static_assert(
        getattr(sums, "shape", None) == shape,
        f"the mainloop must return a tile of the schedule's shape, {shape}",
    )
    if len(scratch):
        ct.static_assert(
            sums.dtype == scratch[0].dtype,
            f"the mainloop returns {sums.dtype}, but the schedule's dtype is {scratch[0].dtype}",
        )
    return sums


def _slab_rows(phase: int, rows: int, columns: int) -> int:
    return min(max((_FUSED_SLAB if phase == _FUSED else _SEPARATE_SLAB) // columns, 1), rows)


def _expect_positive(name: str, value: int) -> None:
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


def _first_array(value: object) -> _core.Array | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = fields_of(value)
    if isinstance(value, tuple | list):
        return next((array for array in map(_first_array, value) if array is not None), None)
    return _core.read_array(value)


def _place_of(stream: object, args: Sequence[object]) -> tuple[int | None, int]:
    """The GPU of a launch, or None, and its stream's handle."""
    if (array := _first_array(args)) is None:
        raise TypeError("A schedule needs an array among the arguments, to choose the device")
    if array._gpu is None:
        return None, 0
    handle = getattr(stream, "cuda_stream", stream)
    return array._gpu, int(handle) if isinstance(handle, int) else stream_handle(stream)
