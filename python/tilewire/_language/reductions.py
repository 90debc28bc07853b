"""Reductions, scans and matrix products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewire._core import Operand
from tilewire._enums import RoundingMode
from tilewire._errors import TileTypeError
from tilewire._language import expect
from tilewire._language.tracing import arithmetic_builtin, builder, builtin, current
from tilewire._language.values import Tile, TileLike, describe

_Axes = int | tuple[int, ...] | None


def _reduce(code: str, x: object, axis: object, keepdims: object, **options: object) -> Tile:
    axes = None if axis is None else expect.integers(axis, "axis")
    keep = expect.boolean(keepdims, "keepdims")
    return Tile(
        builder().reduce(code, expect.tile(x, "x"), axes, keep, expect.float_options(**options))
    )


def _arg_reduce(
    code: str, x: object, axis: object, keepdims: object, propagate_nan: object
) -> Tile:
    flags = expect.boolean(keepdims, "keepdims"), expect.boolean(propagate_nan, "propagate_nan")
    along = expect.optional_integer(axis, "axis")
    return Tile(builder().arg_reduce(code, expect.tile(x, "x"), along, *flags))


def _scan(code: str, x: object, axis: object, reverse: object, **options: object) -> Tile:
    along, backward = expect.integer(axis, "axis"), expect.boolean(reverse, "reverse")
    return Tile(
        builder().scan(code, expect.tile(x, "x"), along, backward, expect.float_options(**options))
    )


@builtin
def sum(
    x: TileLike,
    /,
    axis: _Axes = None,
    *,
    keepdims: bool = False,
    rounding_mode: RoundingMode | None = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The sum along `axis`, or of all elements, in the dtype of `x`. Booleans count as int32."""
    return _reduce(
        "add", x, axis, keepdims, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero
    )


@builtin
def prod(
    x: TileLike,
    /,
    axis: _Axes = None,
    *,
    keepdims: bool = False,
    rounding_mode: RoundingMode | None = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The product along `axis`, or of all elements, in the dtype of `x`."""
    return _reduce(
        "mul", x, axis, keepdims, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero
    )


@builtin
def max(
    x: TileLike,
    /,
    axis: _Axes = None,
    *,
    keepdims: bool = False,
    flush_to_zero: bool = False,
    propagate_nan: bool = False,
) -> Tile:
    """The greatest element along `axis`, or of all. NaNs are skipped unless `propagate_nan`."""
    return _reduce(
        "max", x, axis, keepdims, flush_to_zero=flush_to_zero, propagate_nan=propagate_nan
    )


@builtin
def min(
    x: TileLike,
    /,
    axis: _Axes = None,
    *,
    keepdims: bool = False,
    flush_to_zero: bool = False,
    propagate_nan: bool = False,
) -> Tile:
    """The least element along `axis`, or of all. NaNs are skipped unless `propagate_nan`."""
    return _reduce(
        "min", x, axis, keepdims, flush_to_zero=flush_to_zero, propagate_nan=propagate_nan
    )


@builtin
def argmax(
    x: TileLike, /, axis: int | None = None, *, keepdims: bool = False, propagate_nan: bool = False
) -> Tile:
    """The int32 index of the first greatest element along `axis`, or in row-major order."""
    return _arg_reduce("max", x, axis, keepdims, propagate_nan)


@builtin
def argmin(
    x: TileLike, /, axis: int | None = None, *, keepdims: bool = False, propagate_nan: bool = False
) -> Tile:
    """The int32 index of the first least element along `axis`, or in row-major order."""
    return _arg_reduce("min", x, axis, keepdims, propagate_nan)


@builtin
def cumsum(
    x: TileLike,
    /,
    axis: int = 0,
    *,
    reverse: bool = False,
    rounding_mode: RoundingMode | None = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The running sums along `axis`, each including its own element."""
    return _scan("add", x, axis, reverse, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero)


@builtin
def cumprod(
    x: TileLike,
    /,
    axis: int = 0,
    *,
    reverse: bool = False,
    rounding_mode: RoundingMode | None = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The running products along `axis`, each including its own element."""
    return _scan("mul", x, axis, reverse, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero)


def _with_function(
    emit: Callable[..., list[Operand]],
    x: object,
    axis: object,
    func: object,
    identity: object,
    flag: bool,
) -> Any:
    def combine(scalars: list[Operand]) -> list[Operand]:
        result = current.get().call(func, *map(Tile, scalars))
        items = result if isinstance(result, tuple) else (result,)
        if not all(isinstance(item, Tile | int | float) for item in items):
            raise TileTypeError(f"func must return scalars, but returned {describe(result)}")
        return expect.tiles(items, "func")

    along, identities = expect.integer(axis, "axis"), expect.tiles(identity, "identity")
    results = tuple(map(Tile, emit(expect.tiles(x, "x"), along, combine, identities, flag)))
    return results if isinstance(x, tuple) else results[0]


@builtin
def reduce(
    x: Tile | tuple[Tile, ...],
    /,
    axis: int,
    func: Callable[..., Any],
    identity: Any,
    *,
    keepdims: bool = False,
) -> Any:
    """Combines the elements along `axis` with `func`, in no set order.

    For a tuple of N tiles, `func` takes 2N scalars, the left group first, and returns N.
    """
    keep = expect.boolean(keepdims, "keepdims")
    return _with_function(builder().reduce_with, x, axis, func, identity, keep)


@builtin
def scan(
    x: Tile | tuple[Tile, ...],
    /,
    axis: int,
    func: Callable[..., Any],
    identity: Any,
    *,
    reverse: bool = False,
) -> Any:
    """The inclusive prefixes along `axis` under `func`, which is called as by `reduce`."""
    backward = expect.boolean(reverse, "reverse")
    return _with_function(builder().scan_with, x, axis, func, identity, backward)


@builtin
def mma(x: Tile, y: Tile, /, acc: Tile, *, use_fast_acc: bool = False) -> Tile:
    """`acc + x @ y`, summed in the dtype of `acc`. Tiles are 2-D, or 3-D with a batch axis.

    An integer sum saturates, after every 32 products.
    """
    operands = expect.tile(x, "x"), expect.tile(y, "y"), expect.tile(acc, "acc")
    return Tile(builder().mma(*operands, expect.boolean(use_fast_acc, "use_fast_acc")))


@arithmetic_builtin
def matmul(x: Tile, y: Tile, /) -> Tile:
    """`x @ y`, in the promoted dtype of the two. `mma` can sum in a wider one."""
    return Tile(builder().matmul(expect.tile(x, "x"), expect.tile(y, "y")))


@builtin
def mma_scaled(x: Tile, x_scale: Tile, y: Tile, y_scale: Tile, /, acc: Tile) -> Tile:
    """`mma` of 8- or 4-bit floats, where each run of 16 or 32 elements along K shares a scale."""
    left = expect.tile(x, "x"), expect.tile(x_scale, "x_scale")
    right = expect.tile(y, "y"), expect.tile(y_scale, "y_scale")
    return Tile(builder().mma_scaled(*left, *right, expect.tile(acc, "acc")))
