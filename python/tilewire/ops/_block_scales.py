"""Scales that change along K, for 8-bit floats. Each step's product is scaled as it is added."""

from __future__ import annotations

from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire.ops import _gates, _views
from tilewire.ops._call import FLOAT8S, Call, as_number
from tilewire.ops._gates import UNGATED, Gating
from tilewire.ops._reshaping import reading
from tilewire.ops._tiles import ZERO, Index, Int, load
from tilewire.ops._tilings import SCALE_BLOCK

# None or one of (the scales of a, those of b, the columns of b that share one). Each of the two is
# a number, or an array with the axes of its operand, in which K counts blocks.
BlockScales = tuple[tuple[Any, Any, ct.Constant[int]], ...]


def of_rows(scales: Any, at: Index, k: Int, rows: tuple[int, ...], count: int) -> Any:
    """For step `k` of `count` rows of `a`, which start at `at` and have the shape `rows`."""
    if ct.static_eval(not isinstance(scales, ct.Array | ct.Tile)):
        return scales(k)
    if scales.ndim == 0:
        return scales
    steps = ct.static_eval((1,) * scales.ndim)
    view = scales.tiled_view((*rows, 1), padding_mode=ZERO, traversal_steps=steps)
    return view.load((*at, k)).reshape((count, 1))


def of_columns(scales: Any, at: Index, k: Int, count: int, sharing: int, gating: Gating) -> Any:
    """For step `k` of the `count` columns of `b` that are its tile `at`."""
    if scales.ndim == 0:
        return scales
    if sharing == 1:
        return _gates.load_columns(scales, (*at[:-1], k, at[-1]), (1, count), gating)
    if gating == UNGATED:
        return load(scales, (*at[:-1], k, at[-1] // (sharing // count)), (1, 1))
    block = at[-1] // (2 * sharing // count)
    gate, up = (
        load(scales, (*at[:-1], 0, k, block), (1, 1)),
        load(scales, (*at[:-1], 1, k, block), (1, 1)),
    )
    return ct.where(ct.arange(count, dtype=ct.int32)[None, :] < count // 2, gate, up)


def describe(
    call: Call, a: Array, b: Array, scale_a: Any, scale_b: Any, gating: Gating = UNGATED
) -> BlockScales:
    """Both scales if either is for blocks. Otherwise none: `describe_scales` then takes them."""
    shapes = [
        () if value is None or as_number(value) is not None else call.shape_of(name, value)
        for name, value in [("scale_a", scale_a), ("scale_b", scale_b)]
    ]
    if not are_for_blocks(b, *shapes):
        return ()
    of_a, of_b = _read(call, "scale_a", scale_a), _read(call, "scale_b", scale_b)
    sharing = columns_sharing(b, shapes[1])
    of_a, of_b = fitted(call, "", a, b, of_a, of_b, sharing)
    if gating != UNGATED and isinstance(of_b, Array):
        if b.shape[-1] // 2 % sharing:
            call.refuse(
                f"a block of scale_b must not span the gate and the other half, so with gated=True "
                f"N must be a multiple of {sharing}, not {b.shape[-1] // 2}"
            )
        of_b = _gates.in_halves(of_b)
    return ((of_a, of_b, sharing),)


def for_rows(call: Call, scales: BlockScales, rows: tuple[int, ...]) -> BlockScales:
    """For an `a` whose axes before K take the shape `rows`."""
    return tuple(
        (
            reading(call, of_a, (*rows, of_a.shape[-1])) if isinstance(of_a, Array) else of_a,
            of_b,
            sharing,
        )
        for of_a, of_b, sharing in scales
    )


def are_for_blocks(b: Array, of_a: tuple[int, ...], of_b: tuple[int, ...]) -> bool:
    """From the scales' shapes. One that a whole row or column may have means that."""
    return b.dtype in FLOAT8S and (
        (len(of_a) > 1 and of_a[-1] != 1)
        or (len(of_b) > 1 and of_b[-2:] not in [(1, 1), (1, b.shape[-1])])
    )


def columns_sharing(b: Array, of_b: tuple[int, ...]) -> int:
    is_for_squares = len(of_b) > 1 and of_b[-1] == -(-b.shape[-1] // SCALE_BLOCK) != b.shape[-1]
    return SCALE_BLOCK if is_for_squares else 1


def fitted(
    call: Call, suffix: str, a: Array, b: Array, of_a: Any, of_b: Any, sharing: int
) -> tuple[Any, Any]:
    """Broadcasts the scales that are arrays."""
    *batch, k, n = b.shape
    steps = -(-k // SCALE_BLOCK)

    def fit(name: str, scales: Any, shape: tuple[int, ...], forms: str) -> Any:
        if not isinstance(scales, Array):
            return scales
        view = _views.broadcast(scales, shape)
        if view is None:
            call.refuse(f"{name}{suffix} is {scales.shape}, but block scales must be {forms}")
        return view

    if isinstance(of_a, Array) and len(of_a.shape) == 1:
        of_a = _views.with_axis(of_a, 1)
    rows, lines = (*a.shape[:-1], steps), f"for blocks of 1 x {SCALE_BLOCK}"
    forms = (
        f"{(*batch, steps, -(-n // SCALE_BLOCK))} for blocks of {SCALE_BLOCK} x {SCALE_BLOCK}, "
        f"or {(*batch, steps, n)} {lines}"
    )
    return (
        fit("scale_a", of_a, rows, f"{rows} {lines}"),
        fit("scale_b", of_b, (*batch, steps, -(-n // sharing)), forms),
    )


def _read(call: Call, name: str, value: Any) -> Array | float:
    if value is None or as_number(value) is not None:
        return 1.0 if value is None else float(value)
    return call.input(name, value, [ct.float32])
