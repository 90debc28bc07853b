"""`grouped_matmul`: many products in one launch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._strided_array import as_numpy
from tilewire.ops import _block_scales, _products, _views
from tilewire.ops._call import FLOATS, Call, with_hints
from tilewire.ops._gates import UNGATED
from tilewire.ops._overlaps import find_overlap
from tilewire.ops._products import PRODUCT_DTYPES, GemmConfig, product
from tilewire.ops._tiles import Index, Int, positions, store, within
from tilewire.ops._tilings import (
    CACHE_LINE,
    MOST_ROWS_FOR_TAILS,
    SCALE_BLOCK,
    SHORTEST_TAIL,
    TALLEST_GROUP,
)
from tilewire.scheduler import swizzle

OFFSETS_IN_A_TILE = 256
# As `BlockScales`. Where no columns share one, they are those of whole rows and columns.
Scales = _block_scales.BlockScales
WHOLE = 0


def check_offsets(offsets: ct.Array, groups: ct.Tile, rows: Int) -> None:
    """Not for a product's kernel: outside a world an assertion is a call, which serialises WGMMA.

    In a world the product runs even so, and therefore keeps its offsets within the rows.
    """
    start, end = ct.gather(offsets, groups - 1), ct.gather(offsets, groups, padding_value=rows)
    is_valid = (start <= end) & (end <= rows)
    ct.assert_(
        is_valid, "grouped_matmul: offsets must not be negative, fall, or pass the rows of a"
    )


def rows_of(offsets: ct.Array, group: Int, rows: Int) -> tuple[ct.Tile, ct.Tile]:
    """Where a group starts and ends, within the rows whatever the offsets."""
    end = within(ct.gather(offsets, group), rows)
    return within(ct.gather(offsets, group - 1), end), end


@ct.kernel
def check_offsets_kernel(offsets: ct.Array, rows: int) -> None:
    check_offsets(offsets, positions(ct.bid(0), OFFSETS_IN_A_TILE), rows)


@ct.kernel
def count_tiles_kernel(offsets: ct.Array, tile_ends: ct.Array, rows: int, tm: int) -> None:
    """Checks the offsets, and gives them again in rows of tiles."""
    earlier: Int = 0
    for index in range(ct.cdiv(offsets.shape[0], OFFSETS_IN_A_TILE)):
        groups = positions(index, OFFSETS_IN_A_TILE)
        check_offsets(offsets, groups, rows)
        start, end = rows_of(offsets, groups, rows)
        tiles = ct.cdiv(end - start, tm)
        ct.store(tile_ends, (index,), earlier + ct.cumsum(tiles, 0))
        earlier = earlier + ct.sum(tiles)


def share_tiles(dealt: Int, rows: Int, columns: Int, work: Callable[[Int, Int], None]) -> Int:
    """Deals a group's tiles round the blocks, going on from the `dealt` tiles of earlier groups."""
    for number in range((ct.bid(0) - dealt) % ct.num_blocks(0), rows * columns, ct.num_blocks(0)):
        work(*swizzle(number, rows, columns))
    tiles: Int = ct.int32(rows * columns)  # The extents may be int64.
    return dealt + tiles


def upper_bound(rising: ct.Array, value: Int) -> Int:
    """The index of the first element that is greater, or else the length."""
    low: Int = 0
    high: Int = rising.shape[0]
    while low < high:
        middle = (low + high) // 2
        is_greater = ct.load(rising, (middle,), ()) > value
        low, high = ct.where(is_greater, low, middle + 1), ct.where(is_greater, middle, high)
    return low


def with_short_tail(
    row: Int, rows: Int, config: GemmConfig, work: Callable[[Int, GemmConfig], None]
) -> None:
    """Calls `work(row, config)` for a tile of a matrix of `rows`, or for a shorter one."""
    tm, tn, tk, is_inexact = config
    if tm > SHORTEST_TAIL and rows - row * tm <= tm // 2:
        with_short_tail(2 * row, rows, (tm // 2, tn, tk, is_inexact), work)
    else:
        work(row, config)


def for_my_tiles(
    offsets: ct.Array,
    c: ct.Array,
    config: GemmConfig,
    work: Callable[[Int, Int, Int, Int, Int], None],
) -> None:
    """Calls `work(group, start, end, row, column)` for this block's tiles of the rows of `c`."""
    tm, tn = config[:2]
    dealt: Int = 0
    start: Int = 0
    for group in range(offsets.shape[0]):
        end = ct.minimum(max(ct.load(offsets, (group,), ()), start), c.shape[0]).astype(ct.int32)
        dealt = share_tiles(
            dealt,
            ct.cdiv(end - start, tm),
            ct.cdiv(c.shape[1], tn),
            lambda row, column: work(group, start, end, row, column),  # noqa: B023
        )
        start = end


def scaled_product(
    a: ct.Array, a_at: Index, b: ct.Array, b_at: Index, config: GemmConfig, scales: Scales
) -> ct.Tile:
    if not len(scales) or scales[0][2] != WHOLE:
        return product(a, a_at, b, b_at, config, scales=scales)
    (tm, tn), (of_a, of_b, _) = config[:2], scales[0]
    total = product(a, a_at, b, b_at, config) * _block_scales.of_rows(of_a, a_at, 0, (tm,), tm)
    scaled: ct.Tile = total * _block_scales.of_columns(of_b, b_at, 0, tn, 1, UNGATED)
    return scaled


def multiply_tile(
    arrays: tuple[ct.Array, ct.Array, ct.Array],
    scales: Scales,
    where: tuple[Int, Int, Int, Int, Int],
    config: GemmConfig,
) -> None:
    (a, b, c), (group, start, end, row, column) = arrays, where
    total = scaled_product(a, (start + row * config[0],), b, (group, column), config, scales)
    store(c.slice(0, start, end), (row, column), total)


@ct.kernel
def grouped_matmul_kernel(
    a: ct.Array,
    b: ct.Array,
    c: ct.Array,
    offsets: ct.Array,
    scales: Scales,
    config: ct.Constant[GemmConfig],
) -> None:
    for_my_tiles(offsets, c, config, lambda *where: multiply_tile((a, b, c), scales, where, config))


@ct.kernel
def short_groups_kernel(
    a: ct.Array,
    b: ct.Array,
    c: ct.Array,
    offsets: ct.Array,
    tile_ends: ct.Array,
    scales: Scales,
    config: ct.Constant[GemmConfig],
) -> None:
    """A block for each tile, and a few to spare. Short tails pay only if the SMs draw their tiles.

    At a fixed stride, some SMs would get all of the short tiles, and others none.
    """
    tm, tn = config[:2]
    columns = ct.cdiv(c.shape[1], tn)
    group = upper_bound(tile_ends, ct.bid(0) // columns)
    if group < offsets.shape[0]:
        start, end = rows_of(offsets, group, c.shape[0])
        rows = ct.cdiv(end - start, tm)
        number = ct.bid(0) - (ct.load(tile_ends, (group,), ()) - rows) * columns
        row, column = swizzle(number, rows, columns, TALLEST_GROUP)

        def multiply(row: Int, config: GemmConfig) -> None:
            multiply_tile((a, b, c), scales, (group, start, end, row, column), config)

        with_short_tail(row, end - start, config, multiply)


@ct.kernel
def listed_matmul_kernel(
    a: list[ct.Array],
    b: list[ct.Array],
    c: list[ct.Array],
    scales: tuple[tuple[list[ct.Array], list[ct.Array], ct.Constant[int]], ...],
    config: ct.Constant[GemmConfig],
) -> None:
    tm, tn = config[:2]

    def multiply(row: Int, column: Int) -> None:
        own = tuple((each[0][group], each[1][group], each[2]) for each in ct.static_iter(scales))
        total = scaled_product(a[group], (row * tm,), b[group], (column,), config, own)
        store(c[group], (row, column), total)

    dealt: Int = 0
    for group in range(len(c)):
        m, n = c[group].shape
        dealt = share_tiles(dealt, ct.cdiv(m, tm), ct.cdiv(n, tn), multiply)


@ct.kernel
def outer_products_kernel(
    a: ct.Array, b: ct.Array, c: ct.Array, offsets: ct.Array, config: ct.Constant[GemmConfig]
) -> None:
    """`a` is (M, rows) and `b` (rows, N). Each group is a part of the sum over the rows."""
    group = ct.bid(1)
    start, end = rows_of(offsets, group, b.shape[0])
    row, column = swizzle(ct.bid(0), ct.cdiv(c.shape[1], config[0]), ct.cdiv(c.shape[2], config[1]))
    x, w = a.slice(1, start, end), b.slice(0, start, end)
    store(c, (group, row, column), product(x, (row * config[0],), w, (column,), config))


def grouped_outer_products(a: Any, b: Any, offsets: Any) -> Any:
    """`a[rows].T @ b[rows]` for each group of rows: the gradient of `grouped_matmul`'s weights."""
    call = Call("grouped_outer_products")
    x, w = _views.permuted(call.input("a", a, FLOATS, 2), (1, 0)), call.input("b", b, FLOATS, 2)
    _products.check_operands(call, x, w, "exact")
    ends = call.input("offsets", offsets, [ct.int32, ct.int64], 1)
    (groups,), (m, k), n = ends.shape, x.shape, w.shape[1]
    out, c = call.output(None, (groups, m, n), x.dtype)
    _check_offsets(call, ends, k)
    config = _products.choose_config(call, x.dtype, "exact", (groups, m, n, k))
    grid = -(-m // config[0]) * -(-n // config[1]), groups
    call.launch(grid, outer_products_kernel, x, w, c, ends, config)
    return call.result(out)


def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any = None,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    precision: str = "exact",
    out_dtype: object = None,
    maps_in_shared: bool = False,
    out: Any = None,
) -> Any:
    """Many products in one launch. The keywords are those of `matmul`.

    Without `offsets`, `a`, `b`, the scales, `out` and the result are lists of matrices.

    With them, `b` is (groups, K, N), and group g is the rows of `a` from `offsets[g - 1]` up to
    `offsets[g]`. They stay on the device. Rows past the last offset are not written. `scale_a` is
    then (M,) and `scale_b` (groups, N). Block scales for `b` also have the groups as a first axis.

    `maps_in_shared` is the kernel option of that name, which may be tuned.
    """
    call = Call("grouped_matmul")
    if (scale_a is None) != (scale_b is None):
        call.refuse("give both scale_a and scale_b, or neither")
    given = () if scale_a is None else (scale_a, scale_b)
    if offsets is None:
        return _multiply_lists(call, a, b, given, precision, out_dtype, out, maps_in_shared)

    x, w = call.input("a", a, PRODUCT_DTYPES, 2), call.input("b", b, PRODUCT_DTYPES, 3)
    _products.check_operands(call, x, w, precision)
    (m, k), (groups, _, n) = x.shape, w.shape
    ends = call.input("offsets", offsets, [ct.int32, ct.int64])
    call.expect_shape("offsets", ends, (groups,))
    scales: Scales = ()
    sharing = WHOLE
    if given:
        of_a, of_b = _read_scales(call, "", *given)
        if len(of_b.shape) == 2:
            of_b = _views.with_axis(call.broadcast("scale_b", of_b, (groups, n)), 1)
        sharing = _columns_sharing([(w, of_a, of_b)])
        scales = ((*_fitted(call, "", x, w, of_a, of_b, sharing), sharing),)
    dtype = _products.result_dtype(call, x, out, out_dtype, not scales)
    out, c = call.output(out, (m, n), dtype)
    if not (groups and m and n):
        _check_offsets(call, ends, m)
        return call.result(out)
    shape, block_scaled = typical_group(groups, m, n, k), sharing != WHOLE
    config = _products.choose_config(call, x.dtype, precision, shape, block_scaled=block_scaled)
    hinted = functools.partial(with_hints, maps_in_shared=bool(maps_in_shared))
    if call.on_gpu and m <= groups * MOST_ROWS_FOR_TAILS:
        (tm, tn), tile_ends = config[:2], call.scratch((groups,), ct.int32)
        call.launch((1,), count_tiles_kernel, ends, tile_ends, m, tm)
        blocks = (m // tm + min(groups, m)) * -(-n // tn)
        call.launch(
            (blocks,), hinted(short_groups_kernel), x, w, c, ends, tile_ends, scales, config
        )
    else:
        _check_offsets(call, ends, m)
        call.launch((call.workers,), hinted(grouped_matmul_kernel), x, w, c, ends, scales, config)
    return call.result(out)


def typical_group(groups: int, m: int, n: int, k: int) -> tuple[int, int, int, int]:
    """The shape to choose a tile for, since the host does not know how the rows are split."""
    return min(groups, m), math.ceil(m / groups), n, k


def _check_offsets(call: Call, offsets: Array, rows: int) -> None:
    if call.on_gpu:
        call.launch(
            (-(-offsets.shape[0] // OFFSETS_IN_A_TILE),), check_offsets_kernel, offsets, rows
        )
        return
    call.forbid_replay()
    ends = as_numpy(offsets, offsets).tolist()
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if not start <= end <= rows:
            call.refuse(f"offsets[{group}] is {end}, but must be from {start} to {rows}")


def _read_scales(call: Call, suffix: str, scale_a: Any, scale_b: Any) -> tuple[Array, Array]:
    of_a = call.input(f"scale_a{suffix}", scale_a, [ct.float32])
    return of_a, call.input(f"scale_b{suffix}", scale_b, [ct.float32])


def _columns_sharing(products: Sequence[tuple[Array, Array, Array]]) -> int:
    """Each is (b, the scales of a, those of b). One kernel serves them, so they have one form."""
    if not any(_block_scales.are_for_blocks(b, x.shape, w.shape) for b, x, w in products):
        return WHOLE
    # One value for all columns fits either form.
    telling = [(b, w.shape) for b, _, w in products if w.shape[-1:] not in [(), (1,)]]
    return _block_scales.columns_sharing(*telling[0]) if telling else SCALE_BLOCK


def _fitted(
    call: Call, suffix: str, a: Array, b: Array, of_a: Array, of_b: Array, sharing: int
) -> tuple[Array, Array]:
    if sharing != WHOLE:
        return _block_scales.fitted(call, suffix, a, b, of_a, of_b, sharing)
    of_a = _views.with_axis(of_a, 1) if len(of_a.shape) == 1 else of_a
    return (
        call.broadcast(f"scale_a{suffix}", of_a, (a.shape[0], 1)),
        call.broadcast(f"scale_b{suffix}", of_b, (*b.shape[:-2], 1, b.shape[-1])),
    )


def _multiply_lists(
    call: Call,
    a: Any,
    b: Any,
    scales: Sequence[Any],
    precision: str,
    out_dtype: object,
    out: Any,
    maps_in_shared: bool,
) -> list[Any]:
    given = {"a": a, "b": b, **dict(zip(["scale_a", "scale_b"], scales, strict=False))}
    for name, items in (given if out is None else given | {"out": out}).items():
        if not isinstance(items, list | tuple):
            kind = type(items).__name__
            call.refuse(f"without offsets, {name} must be a list of arrays, not {kind}", TypeError)
        if len(items) != len(a):
            call.refuse(f"a has {len(a)} items, but {name} has {len(items)}")
    if not a:
        return []

    xs: list[Array] = []
    ws: list[Array] = []
    for i, (left, right) in enumerate(zip(a, b, strict=True)):
        xs.append(call.input(f"a[{i}]", left, [xs[0].dtype] if i else PRODUCT_DTYPES, 2))
        ws.append(call.input(f"b[{i}]", right, [ws[0].dtype] if i else PRODUCT_DTYPES, 2))
        _products.check_operands(call, xs[i], ws[i], precision)
    shapes = [(1, x.shape[0], w.shape[1], x.shape[1]) for x, w in zip(xs, ws, strict=True)]
    read = [_read_scales(call, f"[{i}]", *pair) for i, pair in enumerate(zip(*scales, strict=True))]
    sharing = _columns_sharing([(ws[i], *pair) for i, pair in enumerate(read)])
    pairs = [_fitted(call, f"[{i}]", xs[i], ws[i], *pair, sharing) for i, pair in enumerate(read)]
    outs = [None] * len(a) if out is None else out
    dtype = _products.result_dtype(call, xs[0], outs[0], out_dtype, not scales)
    results = [
        call.output(outs[i], shapes[i][1:3], dtype, name=f"out[{i}]", checks_overlap=False)
        for i in range(len(a))
    ]
    block_scaled = sharing != WHOLE
    config = _products.choose_config(
        call, xs[0].dtype, precision, *shapes, block_scaled=block_scaled
    )
    cs, scale_lists = [c for _, c in results], tuple(map(list, zip(*pairs, strict=True)))
    if out is not None and (found := find_overlap(list(chain(xs, ws, *scale_lists)), cs)):
        names = [f"{name}[{i}]" for name in (*given, "out") for i in range(len(a))]
        call.refuse(f"{names[found[0]]} overlaps {names[found[1]]}")
    # A launch cannot see for itself that the rows of a list's items straddle cache lines.
    pairs_pay = not all(_views.has_aligned_rows(x, CACHE_LINE) for x in (*xs, *ws))
    kernel = with_hints(
        listed_matmul_kernel, maps_in_shared=bool(maps_in_shared), num_ctas=2 if pairs_pay else None
    )
    listed = ((*scale_lists, sharing),) if scales else ()
    call.launch((call.workers,), kernel, xs, ws, cs, listed, config)
    return [call.result(filled) for filled, _ in results]
