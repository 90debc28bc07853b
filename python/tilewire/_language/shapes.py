"""Making tiles, and changing their shape or dtype."""

from __future__ import annotations

from tilewire._core import Operand
from tilewire._dtypes import DType
from tilewire._enums import RoundingMode
from tilewire._errors import TileTypeError
from tilewire._language import expect
from tilewire._language.tracing import ArgumentError, arithmetic_builtin, builder, builtin
from tilewire._language.values import Index, Scalar, Shape, Tile, TileLike, describe, wrap


@builtin
def arange(size: int, /, *, dtype: DType, start: Scalar = 0, step: Scalar = 1) -> Tile:
    """The 1-D tile `start, start + step, ...` with `size` elements."""
    [extent] = expect.shape(expect.integer(size, "size"), "size")
    first, stride = expect.tile(start, "start"), expect.tile(step, "step")
    return Tile(builder().arange(extent, expect.dtype(dtype), first, stride))


@builtin
def full(shape: Shape, fill_value: Scalar, dtype: DType) -> Tile:
    """A tile with `fill_value`, converted to `dtype`, in every element."""
    value = expect.tile(fill_value, "fill_value")
    return Tile(builder().full(expect.shape(shape), value, expect.dtype(dtype)))


@builtin
def zeros(shape: Shape, dtype: DType) -> Tile:
    """A tile of zeros."""
    return Tile(builder().full(expect.shape(shape), Operand.literal(0), expect.dtype(dtype)))


@builtin
def ones(shape: Shape, dtype: DType) -> Tile:
    """A tile of ones."""
    return Tile(builder().full(expect.shape(shape), Operand.literal(1), expect.dtype(dtype)))


@builtin
def astile(value: object, /, *, dtype: DType) -> Tile:
    """A tile from a scalar, or from evenly nested tuples of scalars."""
    shape: list[int] = []
    level = [value]
    while level and isinstance(first := level[0], tuple):
        rows = [row for row in level if isinstance(row, tuple) and len(row) == len(first)]
        if len(rows) != len(level):
            raise ArgumentError("value", f"The tuples along axis {len(shape)} differ in length")
        shape.append(len(first))
        level = [item for row in rows for item in row]
    elements = [expect.tile(item, "value") for item in level]
    return Tile(
        builder().astile(elements, expect.shape(tuple(shape), "value"), expect.dtype(dtype))
    )


@arithmetic_builtin
def reshape(x: TileLike, /, shape: tuple[int, ...]) -> Tile:
    """The same elements in row-major order, with another shape. One extent may be -1."""
    return wrap(builder().reshape(expect.tile(x, "x"), expect.integers(shape, "shape")))


@builtin
def broadcast_to(x: TileLike, /, shape: tuple[int, ...]) -> Tile:
    """Repeats `x` along its axes of extent 1, and along new leading axes."""
    return wrap(builder().broadcast_to(expect.tile(x, "x"), expect.shape(shape)))


@builtin
def expand_dims(x: TileLike, /, axis: int) -> Tile:
    """Adds an axis of extent 1, which becomes `axis` of the result."""
    return Tile(builder().expand_dims(expect.tile(x, "x"), expect.integer(axis, "axis")))


def add_axes(x: Tile, key: object) -> Tile:
    """`x[key]`."""
    items = list(key) if isinstance(key, tuple) else [key]

    def keeps_axis(item: object) -> bool:
        return isinstance(item, slice) and item.start is item.stop is item.step is None

    gaps = [i for i, item in enumerate(items) if item is ...]
    known = all(item is None or item is ... or keeps_axis(item) for item in items)
    if len(gaps) > 1 or not known:
        raise TileTypeError(
            f"A tile's subscript can only add axes, as in tile[:, None], but is {describe(key)}; "
            "extract() takes a part of a tile"
        )
    unnamed = x.ndim - sum(map(keeps_axis, items))
    if unnamed < 0:
        raise TileTypeError(f"The subscript has more : than the tile's {x.ndim} axes")
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [slice(None)] * unnamed
    extents = iter(x.shape)
    shape = [1 if item is None else next(extents) for item in items]
    return wrap(builder().reshape(x._operand, shape))


@builtin
def permute(x: TileLike, /, axes: tuple[int, ...]) -> Tile:
    """Reorders the axes: axis `k` of the result is axis `axes[k]` of `x`."""
    return wrap(builder().permute(expect.tile(x, "x"), expect.integers(axes, "axes")))


@builtin
def transpose(x: TileLike, /, axis0: int | None = None, axis1: int | None = None) -> Tile:
    """Swaps two axes. A 2-D tile needs neither named."""
    source = expect.tile(x, "x")
    if source.rank < 2:
        expect.refuse(x, "x", "a tile with two axes or more")
    if axis0 is None and axis1 is None and source.rank == 2:
        axis0, axis1 = 0, 1
    if axis0 is None or axis1 is None:
        raise TileTypeError("transpose() needs both axis0 and axis1, or a 2-D tile and neither")
    axes = expect.integer(axis0, "axis0"), expect.integer(axis1, "axis1")
    return Tile(builder().transpose(source, *axes))


@builtin
def cat(tiles: tuple[Tile, ...], /, axis: int) -> Tile:
    """Joins two tiles of one shape and dtype along `axis`."""
    return Tile(builder().cat(expect.tiles(tiles, "tiles"), expect.integer(axis, "axis")))


@builtin
def extract(x: TileLike, /, index: Index, shape: Shape) -> Tile:
    """Cuts `x` into parts of `shape`, and gives the one at `index`, which counts parts."""
    source = expect.tile(x, "x")
    return wrap(builder().extract(source, expect.tiles(index, "index"), expect.shape(shape)))


@builtin
def insert(x: TileLike, /, index: Index, value: TileLike) -> Tile:
    """A copy of `x` with `value` as its part at `index`, which counts parts of that shape."""
    source, part = expect.tile(x, "x"), expect.tile(value, "value")
    return Tile(builder().insert(source, expect.tiles(index, "index"), part))


@builtin
def astype(x: TileLike, dtype: DType, /, *, rounding_mode: RoundingMode | None = None) -> Tile:
    """Converts each element. Floats truncate to integers, and integers wrap."""
    mode = expect.rounding(rounding_mode)
    return Tile(builder().astype(expect.tile(x, "x"), expect.dtype(dtype), mode))


@builtin
def bitcast(x: TileLike, /, dtype: DType) -> Tile:
    """Reads each element's bits as another dtype of the same width."""
    return Tile(builder().bitcast(expect.tile(x, "x"), expect.dtype(dtype)))


@builtin
def pack_to_bytes(x: TileLike, /) -> Tile:
    """The bits of `x` in row-major order, as a 1-D tile of uint8."""
    return Tile(builder().pack_to_bytes(expect.tile(x, "x")))


@builtin
def unpack_from_bytes(x: Tile, /, dtype: DType) -> Tile:
    """Reads a 1-D tile of uint8 as a 1-D tile of `dtype`."""
    return Tile(builder().unpack_from_bytes(expect.tile(x, "x"), expect.dtype(dtype)))
