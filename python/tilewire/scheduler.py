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
from tilewire._interop import dtype_of, leaves_of, stream_handle
from tilewire._scratch import allocate

__all__ = ["Schedule", "Work", "run", "swizzle", "worker_count"]

_Int: TypeAlias = "ct.Tile | int"
_Pair: TypeAlias = "tuple[_Int, _Int]"
_Mainloop: TypeAlias = "Callable[..., Any]"
_Epilogue: TypeAlias = "Callable[[_Int, _Int, ct.Tile], None]"
_Allocate: TypeAlias = "Callable[[tuple[int, ...], DType], _core.Array]"

GROUP_ROWS = 8

# What a launch does: whole tiles alone; shares too, which leave their partial sums to the next
# launch; or that reduction.
_WHOLE, _PARTIAL, _REDUCE = range(3)
# A block of the reduction loads a slab of a tile from several partial sums at once. Small blocks
# fill an SM better.
_SLAB_ELEMENTS, _PARTS_IN_FLIGHT = 1024, 4

Work = tuple[Constant[tuple[Any, ...]], tuple[int, ...], tuple[Any, ...]]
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
    that of the mainloop's sums, and `group` that of `swizzle`.

    A `strip` of (rows, 0) or (0, columns) gives each tile that many more, for sizes between the
    powers of two. The strips lie together, past the last tile.
    """

    shape: tuple[int, int, int]
    tile: tuple[int, int, int]
    split_tiles: int = 0
    shares: int = 0
    _: dataclasses.KW_ONLY
    dtype: object = float32
    group: int = GROUP_ROWS
    strip: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or min(map(operator.index, self.shape)) < 0:
            raise ValueError(f"shape must be three sizes (M, N, K), not {self.shape}")
        if len(self.tile) != 3 or any(x < 1 or x & (x - 1) for x in self.tile):
            raise ValueError(f"tile must be three powers of two (M, N, K), not {self.tile}")
        if len(self.strip) != 2 or all(self.strip) or not all(map(_fits, self.strip, self.tile)):
            raise ValueError(
                "strip must be (rows, 0) or (0, columns), with a power of two that is less than "
                f"the tile's, not {self.strip}"
            )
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
        launches = self._launches(lambda shape, dtype: allocate(shape, dtype, gpu, handle))
        for index, (blocks, work) in enumerate(launches):
            ct.launch(
                stream, (blocks,), kernel, (work, *args), programmatic_dependent_launch=index > 0
            )

    @property
    def _span(self) -> tuple[int, int, int]:
        """A tile with its strip."""
        return self.tile[0] + self.strip[0], self.tile[1] + self.strip[1], self.tile[2]

    @property
    def _counts(self) -> list[int]:
        return [
            -(-int(size) // int(step)) for size, step in zip(self.shape, self._span, strict=True)
        ]

    @property
    def _pieces(self) -> tuple[tuple[int, int], ...]:
        """The shapes of a mainloop's sums."""
        tm, tn, rows, columns = map(int, (*self.tile[:2], *self.strip))
        return ((tm, tn), (rows or tm, columns or tn))[: 1 + any(self.strip)]

    @property
    def _strips(self) -> int:
        """How many start inside the result, down a column of tiles or along a row."""
        axis = 0 if self.strip[0] else 1
        rest = self.shape[axis] - self._counts[axis] * self.tile[axis]
        return int(max(-(-rest // self.strip[axis]), 0)) if any(self.strip) else 0

    @property
    def _slots(self) -> int:
        """For partial sums. Share s keeps its part of split tile t in slot s + t."""
        return max(self.shares + self.split_tiles - 1, 0)

    def _split(self, tiles: int, shares: int) -> Schedule:
        shares = min(shares, tiles * self.steps)
        tiles, shares = (tiles, shares) if shares > tiles else (0, 0)
        return dataclasses.replace(self, split_tiles=tiles, shares=shares)

    def _launches(self, allocate: _Allocate) -> list[tuple[int, Work]]:
        """The blocks and the first argument of each launch. A second depends on the first."""
        if self.tiles == 0:
            return []
        rows, columns, steps = self._counts
        pieces, order = self._pieces, (rows, columns, min(self.group, rows), steps, self._strips)
        if self.split_tiles == 0:
            return [(self.blocks, ((_WHOLE, *pieces), order, ()))]
        splits = 1 if self.shares % self.split_tiles else self.shares // self.split_tiles
        sizes = *order, self.shape[0], self.split_tiles, self.shares, splits
        partials = tuple(allocate((self._slots, *each), dtype_of(self.dtype)) for each in pieces)
        return [
            (self.blocks, ((_PARTIAL, *pieces), sizes, partials)),
            (self.split_tiles * _slabs(pieces), ((_REDUCE, *pieces), sizes, partials)),
        ]


def run(work: Work, mainloop: _Mainloop, epilogue: _Epilogue) -> None:
    """Does this block's part of a schedule. A kernel calls it once, and writes nothing outside it.

    `mainloop(row, column, steps)` returns an output tile's sum over a range of steps along K.
    `epilogue(row, column, sums)` is given every element's complete sum once. It may get a slab of a
    tile's rows, and `(row, column)` is then the index of a tile of that shape.

    With a strip, the mainloop is also given the strip's `(row, column)`, and returns both sums.
    """
    phase, sizes = work[0][0], _Sizes(*work[1])
    ct.static_assert(
        isinstance(phase, int), "annotate the kernel's first parameter as ct.scheduler.Work"
    )
    if phase == _WHOLE:
        places = _places(work, ct.bid(0))
        _finish(work, places, _sum(work, places, range(sizes.steps), mainloop), epilogue)
    elif phase == _PARTIAL:
        ct.grid_dependency_control_launch_dependents()
        _sum_my_steps(work, mainloop, epilogue)
    else:
        tile, slab = ct.divmod(ct.bid(0), ct.static_eval(_slabs(work[0][1:])))
        of_the_tile = ct.static_eval(_slabs(work[0][1:2]))
        if len(work[2]) == 1 or slab < of_the_tile:
            _reduce(work, 0, tile, slab, epilogue)
        else:
            _reduce(work, -1, tile, slab - of_the_tile, epilogue)


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """A kernel's view of a schedule. Split tiles count from 0, and whole tiles are negative."""

    rows: Any
    columns: Any
    group: Any
    steps: Any
    strips: Any
    m: Any = 0
    tiles: Any = 0  # that are split
    shares: Any = 0
    splits: Any = 1  # of every tile, if the shares end where tiles do; else 1

    def whole_tiles(self) -> _Int:
        count: _Int = self.rows * self.columns - self.tiles
        return count

    def first_step(self, share: _Int) -> _Int:
        step: _Int = ct.int32(ct.int64(share) * (self.tiles * self.steps) // self.shares)
        return step

    def share_with(self, step: _Int) -> _Int:
        share: _Int = ct.int32((ct.int64(step + 1) * self.shares - 1) // (self.tiles * self.steps))
        return share

    def shares_of(self, tile: _Int) -> tuple[_Int, _Int]:
        """The first and the last."""
        return self.share_with(tile * self.steps), self.share_with((tile + 1) * self.steps - 1)


def _my_steps(split: _Sizes) -> tuple[_Int, _Int, _Int]:
    """This block's share and its steps. For a whole tile, that tile's number and its own steps."""
    number = ct.bid(0) - split.whole_tiles()
    if number < 0:
        return number, 0, split.steps
    # Neighbouring blocks take the same steps of neighbouring tiles, which share an operand.
    part, tile = ct.divmod(number, split.shares // split.splits)
    share = tile * split.splits + part
    return share, split.first_step(share), split.first_step(share + 1)


def _places(work: Work, number: _Int) -> tuple[_Pair, ...]:
    """The index of a tile, and that of its strip."""
    sizes = _Sizes(*work[1])
    row, column = swizzle(number, sizes.rows, sizes.columns, sizes.group)
    if len(work[0]) == 2:
        return ((row, column),)
    (tm, tn), (height, width) = work[0][1:]
    if height < tm:
        return (row, column), (sizes.rows * (tm // height) + row, column)
    return (row, column), (row, sizes.columns * (tn // width) + column)


def _has_its_strip(work: Work, places: tuple[_Pair, ...]) -> Any:
    is_of_rows = work[0][2][0] < work[0][1][0]
    return places[0][0 if is_of_rows else 1] < _Sizes(*work[1]).strips


def _sum(
    work: Work, places: tuple[_Pair, ...], steps: range, mainloop: _Mainloop
) -> tuple[ct.Tile, ...]:
    shapes, partials = work[0][1:], work[2]
    if len(places) == 1:
        sums = (mainloop(*places[0], steps),)
    else:
        # TMA is slow to fill with zeros, so a strip past the edge sums rows that exist, in vain.
        sums = mainloop(*places[0], steps, places[1] if _has_its_strip(work, places) else places[0])
    ct.static_assert(
        isinstance(sums, tuple) and tuple(getattr(each, "shape", None) for each in sums) == shapes,
        f"the mainloop must return a tile of the schedule's shape, {shapes[0]}, "
        "and then the sums of any strip",
    )
    if len(partials):
        ct.static_assert(
            sums[0].dtype == partials[0].dtype,
            f"the mainloop returns {sums[0].dtype}, "
            f"but the schedule's dtype is {partials[0].dtype}",
        )
    return sums


def _finish(
    work: Work, places: tuple[_Pair, ...], sums: tuple[ct.Tile, ...], epilogue: _Epilogue
) -> None:
    epilogue(*places[0], sums[0])
    if len(sums) > 1 and _has_its_strip(work, places):
        epilogue(*places[1], sums[1])


def _sum_my_steps(work: Work, mainloop: _Mainloop, epilogue: _Epilogue) -> None:
    split, partials = _Sizes(*work[1]), work[2]
    share, begin, end = _my_steps(split)
    for tile in range(begin // split.steps, ct.cdiv(end, split.steps)):
        places = _places(work, split.whole_tiles() + tile + min(share, 0))
        first, last = max(begin - tile * split.steps, 0), min(end - tile * split.steps, split.steps)
        sums = _sum(work, places, range(first, last), mainloop)
        if last - first == split.steps:
            _finish(work, places, sums, epilogue)
        else:
            for piece in ct.static_iter(range(len(sums))):
                ct.store(partials[piece], (share + tile, 0, 0), sums[piece][None])


def _reduce(work: Work, piece: int, tile: _Int, slab: _Int, epilogue: _Epilogue) -> None:
    (rows, width), split = work[0][1:][piece], _Sizes(*work[1])
    height = _slab_rows(rows, width)
    places = _places(work, split.whole_tiles() + tile)
    row, column = places[piece]
    place, (first, last) = (row * (rows // height) + slab, column), split.shares_of(tile)
    parts = work[2][piece].slice(0, first + tile, last + tile + 1)
    ct.grid_dependency_control_wait()
    is_inside = place[0] < ct.cdiv(split.m, height) and (piece == 0 or _has_its_strip(work, places))
    if first < last and is_inside:
        sums = ct.zeros((height, width), parts.dtype)
        for i in range(ct.cdiv(parts.shape[0], _PARTS_IN_FLIGHT)):
            shape = _PARTS_IN_FLIGHT, height, width
            some = ct.load(parts, (i, slab, 0), shape, padding_mode=ct.PaddingMode.ZERO)
            sums = sums + ct.sum(some, axis=0)
        epilogue(*place, sums)


def _slab_rows(rows: int, columns: int) -> int:
    return min(max(_SLAB_ELEMENTS // columns, 1), rows)


def _slabs(pieces: Sequence[tuple[int, int]]) -> int:
    return sum(rows // _slab_rows(rows, columns) for rows, columns in pieces)


def _fits(strip: int, tile: int) -> bool:
    return 0 <= strip < tile and not strip & (strip - 1)


def _expect_positive(name: str, value: int) -> None:
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


def _place_of(stream: object, args: Sequence[object]) -> tuple[int | None, int]:
    """The GPU of a launch, or None, and its stream's handle."""
    arrays = (leaf for leaf in leaves_of(args) if isinstance(leaf, _core.Array))
    if (array := next(arrays, None)) is None:
        raise TypeError("A schedule needs an array among the arguments, to choose the device")
    return array._gpu, 0 if array._gpu is None else stream_handle(stream)
