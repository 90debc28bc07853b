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
from tilewire.ops import _products, _views
from tilewire.ops._call import FLOATS, Call, with_hints
from tilewire.ops._overlaps import find_overlap
from tilewire.ops._products import PRODUCT_DTYPES, GemmConfig, product
from tilewire.ops._tiles import Int, load, positions, store, within
from tilewire.ops._tilings import CACHE_LINE, MOST_ROWS_FOR_TAILS, SHORTEST_TAIL, TALLEST_GROUP
from tilewire.scheduler import swizzle

OFFSETS_IN_A_TILE = 256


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


def multiply_tile(
    arrays: tuple[ct.Array, ct.Array, ct.Array],
    scales: tuple[ct.Array, ...],
    where: tuple[Int, Int, Int, Int, Int],
    config: GemmConfig,
) -> None:
    (a, b, c), (group, start, end, row, column), (tm, tn) = arrays, where, config[:2]
    total = product(a, (start + row * tm,), b, (group, column), config)
    if len(scales):
        total = total * load(scales[0].slice(0, start, end), (row, 0), (tm, 1))
        total = total * load(scales[1], (group, column), (1, tn))
    store(c.slice(0, start, end), (row, column), total)


@ct.kernel
def grouped_matmul_kernel(
    a: ct.Array,
    b: ct.Array,
    c: ct.Array,
    offsets: ct.Array,
    scales: tuple[ct.Array, ...],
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
    scales: tuple[ct.Array, ...],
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
    scales: tuple[list[ct.Array], ...],
    config: ct.Constant[GemmConfig],
) -> None:
    tm, tn = config[:2]

    def multiply(row: Int, column: Int) -> None:
        total = product(a[group], (row * tm,), b[group], (column,), config)
        if len(scales):
            total = total * load(scales[0][group], (row, 0), (tm, 1))
            total = total * load(scales[1][group], (0, column), (1, tn))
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
    then (M,) and `scale_b` (groups, N).

    `maps_in_shared` is the kernel option of that name, which may be tuned.
    """
    call = Call("grouped_matmul")
    if (scale_a is None) != (scale_b is None):
        call.refuse("give both scale_a and scale_b, or neither")
    scales = () if scale_a is None else (scale_a, scale_b)
    if offsets is None:
        return _multiply_lists(call, a, b, scales, precision, out_dtype, out, maps_in_shared)

    x, w = call.input("a", a, PRODUCT_DTYPES, 2), call.input("b", b, PRODUCT_DTYPES, 3)
    _products.check_operands(call, x, w, precision)
    (m, k), (groups, _, n) = x.shape, w.shape
    ends = call.input("offsets", offsets, [ct.int32, ct.int64])
    call.expect_shape("offsets", ends, (groups,))
    if scales:
        scales = _scales(call, "", scale_a, scale_b, m, (groups, n))
    dtype = _products.result_dtype(call, x, out, out_dtype, not scales)
    out, c = call.output(out, (m, n), dtype)
    if not (groups and m and n):
        _check_offsets(call, ends, m)
        return call.result(out)
    config = _products.choose_config(call, x.dtype, precision, typical_group(groups, m, n, k))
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


def _scales(
    call: Call, suffix: str, scale_a: Any, scale_b: Any, rows: int, columns: tuple[int, int]
) -> tuple[Array, Array]:
    a_name, b_name = f"scale_a{suffix}", f"scale_b{suffix}"
    of_a, of_b = (
        call.input(a_name, scale_a, [ct.float32]),
        call.input(b_name, scale_b, [ct.float32]),
    )
    of_a = _views.with_axis(of_a, 1) if len(of_a.shape) == 1 else of_a
    return call.broadcast(a_name, of_a, (rows, 1)), call.broadcast(b_name, of_b, columns)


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
    pairs = [
        _scales(call, f"[{i}]", of_a, of_b, shapes[i][1], (1, shapes[i][2]))
        for i, (of_a, of_b) in enumerate(zip(*scales, strict=True))
    ]
    outs = [None] * len(a) if out is None else out
    dtype = _products.result_dtype(call, xs[0], outs[0], out_dtype, not scales)
    results = [
        call.output(outs[i], shapes[i][1:3], dtype, name=f"out[{i}]", checks_overlap=False)
        for i in range(len(a))
    ]
    config = _products.choose_config(call, xs[0].dtype, precision, *shapes)
    cs, scale_lists = [c for _, c in results], tuple(map(list, zip(*pairs, strict=True)))
    if out is not None and (found := find_overlap(list(chain(xs, ws, *scale_lists)), cs)):
        names = [f"{name}[{i}]" for name in (*given, "out") for i in range(len(a))]
        call.refuse(f"{names[found[0]]} overlaps {names[found[1]]}")
    # A launch cannot see for itself that the rows of a list's items straddle cache lines.
    pairs_pay = not all(_views.has_aligned_rows(x, CACHE_LINE) for x in (*xs, *ws))
    kernel = with_hints(
        listed_matmul_kernel, maps_in_shared=bool(maps_in_shared), num_ctas=2 if pairs_pay else None
    )
    call.launch((call.workers,), kernel, xs, ws, cs, scale_lists, config)
    return [call.result(filled) for filled, _ in results]
