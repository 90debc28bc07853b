"""The pieces of every GEMM kernel: the mainloop and the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._frontend.elementwise import call_elementwise
from tilewire.ops import _block_scales, _gates, _tilings, _views
from tilewire.ops._block_scales import BlockScales
from tilewire.ops._call import FLOAT8S, FLOATS, Call, as_number
from tilewire.ops._gates import GATED, UNGATED, Gating
from tilewire.ops._reshaping import reading
from tilewire.ops._tiles import ZERO, Index, Int, load, sum_dtype

EPILOGUE_RULE = (
    "an epilogue must return a tile of elements that each depend only on the same element of its "
    "arguments, since the operation chooses the tiles"
)

# The tile's M, N and K, and whether the precision is "tf32" or "fast".
GemmConfig = tuple[int, int, int, bool]
# A number or an array of the result's shape, and whether it varies down the rows and along them.
Operand = tuple[Any, ct.Constant[bool], ct.Constant[bool]]
# The scales, then one function or none, that function's operands, and the product's gating.
Epilogue = tuple[tuple[Operand, ...], ct.Constant[Any], tuple[Operand, ...], ct.Constant[Gating]]


def product(
    a: ct.Array | Callable[[Any], ct.Tile],
    a_at: Index,
    b: ct.Array,
    b_at: Index,
    config: GemmConfig,
    steps: range | None = None,
    matrices: int = 1,
    scales: BlockScales = (),
    gating: Gating = UNGATED,
) -> ct.Tile:
    """A tile of `a @ b`, over all of K or over those `steps` of its tiles.

    `a_at` is (batch..., first row), where the row is counted in elements so that a group of rows
    may start anywhere. `b_at` is (batch..., column of tiles). The tile's rows may come from
    several `matrices` of the last batch axis, an equal number from each. In place of an array, `a`
    or its scales may be a function that gives the tile of step k.

    `scales` are indexed as their operands are. With a `gating`, `b` is `in_halves`, and `finish`
    makes a tile of half the width from this one.
    """
    tm, tn, tk, is_inexact = config
    ones = ct.static_eval((1,) * (len(a_at) - 1))
    shape = (*ones, matrices, tm // matrices, tk)[-len(a_at) - 1 :]
    total = ct.zeros((tm, tn), sum_dtype(b.dtype))
    steps = range(ct.cdiv(b.shape[-2], tk)) if steps is None else steps

    def rows_of(k: Int) -> Any:
        source: Any = a
        if ct.static_eval(not isinstance(a, ct.Array)):
            return source(k)
        rows = source.tiled_view(shape, padding_mode=ZERO, traversal_steps=(*ones, 1, tk))
        return rows.load((*a_at, k)).reshape((tm, tk))

    def scales_of(k: Int) -> tuple[Any, ...]:
        if not len(scales):
            return ()
        of_a, of_b, sharing = scales[0]
        of_rows = _block_scales.of_rows(of_a, a_at, k, shape[:-1], tm)
        return of_rows, _block_scales.of_columns(of_b, b_at, k, tn, sharing, gating)

    # Loaded a step ahead, which the compiler would not do in a kernel that waits.
    ahead = scales_of(steps.start)
    for k in steps:
        factors, ahead = ahead, scales_of(k + 1)
        x = rows_of(k)
        w = _gates.load_columns(b, (*b_at[:-1], k, b_at[-1]), (tk, tn), gating)
        if is_inexact and b.dtype == ct.float32:
            x, w = x.astype(ct.tfloat32), w.astype(ct.tfloat32)
        if len(scales):
            # An exact sum also leaves so many terms to the tensor cores.
            part = ct.mma(x, w, ct.zeros((tm, tn), ct.float32), use_fast_acc=True)
            total = total + part * (factors[0] * factors[1])
        else:
            total = ct.mma(x, w, total, use_fast_acc=is_inexact and b.dtype in FLOAT8S)
    return _gates.with_gate_first(total, gating)


def product_with_strip(
    a: ct.Array,
    a_at: Index,
    b: ct.Array,
    b_at: Index,
    config: GemmConfig,
    steps: range,
    strip: tuple[int, int],
    strip_at: tuple[Int, Int],
) -> tuple[ct.Tile, ct.Tile]:
    """A tile of a 16-bit `a @ b` and its `Schedule.strip`, which share the loads of one operand.

    `a_at` is (batch..., row of tiles) and `b_at` (batch..., column of tiles).
    """
    (tm, tn, tk, _), (rows, columns) = config, strip
    total = ct.zeros((tm, tn), ct.float32)
    extra = ct.zeros((rows, tn) if rows else (tm, columns), ct.float32)
    for k in steps:
        x, w = load(a, (*a_at, k), (tm, tk)), load(b, (*b_at[:-1], k, b_at[-1]), (tk, tn))
        y = load(a, (*a_at[:-1], strip_at[0], k), (rows, tk)) if rows else x
        v = load(b, (*b_at[:-1], k, strip_at[1]), (tk, columns)) if columns else w
        total, extra = ct.mma(x, w, total), ct.mma(y, v, extra)
    return total, extra


def gating_of(epilogue: Epilogue) -> Gating:
    return epilogue[3]


def finish(total: ct.Tile, at: Index, epilogue: Epilogue) -> ct.Tile:
    """Applies the scales and the user's function to tile `at` of the result."""

    def tile_of(operand: Operand, like: ct.Tile, is_in_halves: bool = False) -> Any:
        values, down, along = operand
        if values.ndim == 0:
            return values
        index = *at[:-2], at[-2] if down else 0, at[-1] if along else 0
        batch, (rows, columns) = like.shape[:-2], like.shape[-2:]
        shape = *batch, rows if down else 1, columns if along else 1
        return _gates.load_columns(
            values, index, shape, GATED if is_in_halves and along else UNGATED
        )

    scales, functions, operands, gating = epilogue
    gated = gating != UNGATED
    for scale in ct.static_iter(scales):
        total = total * tile_of(scale, total, gated)
    sums = _gates.gate_and_up(total) if gated else (total,)
    if not len(functions):
        return _gates.swiglu(*sums) if gated else total
    whole = tuple((each, True, True) for each in ct.static_iter(sums))
    tiles = tuple((tile_of(each, sums[0]), each[1], each[2]) for each in ct.static_iter(operands))
    finished: ct.Tile = call_elementwise(EPILOGUE_RULE, functions[0], *whole, *tiles)
    ct.static_assert(
        getattr(finished, "shape", None) == sums[0].shape,
        f"an epilogue must return a tile of the shape that it is given, {sums[0].shape}",
    )
    return finished


PRODUCT_DTYPES = *FLOATS, *FLOAT8S, ct.int8, ct.uint8
RESULT_DTYPES = *FLOATS, *FLOAT8S, ct.int32, ct.int8, ct.uint8


def check_operands(call: Call, a: Array, b: Array, precision: str) -> None:
    eight_bits = [FLOAT8S, (ct.int8, ct.uint8)]
    if a.dtype is not b.dtype and not any(a.dtype in e and b.dtype in e for e in eight_bits):
        call.refuse(f"{a.dtype} cannot be multiplied with {b.dtype}", TypeError)
    if a.shape[-1] != b.shape[-2]:
        call.refuse(f"the inner sizes differ: a is {a.shape}, and b is {b.shape}")
    if precision == "exact":
        return
    if precision not in ("tf32", "fast"):
        call.refuse(f'precision must be "exact", "tf32" or "fast", not {precision!r}')
    if a.dtype not in (FLOAT8S if precision == "fast" else (ct.float32,)):
        served = "8-bit floats" if precision == "fast" else "float32"
        call.refuse(f'precision="{precision}" is for {served}, not {a.dtype}', TypeError)


def result_dtype(call: Call, a: Array, out: Any, asked: object, is_plain: bool) -> ct.DType:
    default = ct.bfloat16 if a.dtype in FLOAT8S else a.dtype
    if a.dtype in (ct.int8, ct.uint8):
        default = ct.int32 if is_plain else ct.float32
    if out is None and asked is None:
        return default
    # A bare sum is never narrowed to an integer that cannot hold it.
    allowed = (*FLOATS, *FLOAT8S, default) if is_plain else RESULT_DTYPES
    return call.output_dtype(out, asked, default, dict.fromkeys(allowed))


def choose_config(
    call: Call,
    dtype: ct.DType,
    precision: str,
    *shapes: tuple[int, ...],
    twice: bool = False,
    block_scaled: bool = False,
) -> GemmConfig:
    """Each shape is (how many, M, columns of `b`, K). `twice` is for a kernel with two sums."""
    dtype, has_two = multiplied_as(dtype, precision)
    tile = _tilings.product_tile(
        call.on_gpu, call.workers, dtype, twice or has_two or block_scaled, *shapes
    )
    if block_scaled:
        tile = tile[0], min(tile[1], _tilings.SCALE_BLOCK), min(tile[2], _tilings.SCALE_BLOCK)
    return *tile, precision != "exact"


def multiplied_as(dtype: ct.DType, precision: str) -> tuple[ct.DType, bool]:
    """The dtype that the multiplier sees, and whether the sum takes a second accumulator."""
    return ct.tfloat32 if precision == "tf32" else dtype, dtype in FLOAT8S and precision == "exact"


def describe_factors(call: Call, a: Any, b: Any, precision: str) -> tuple[Array, Array]:
    """For the products of any number of rows with one matrix."""
    x, w = call.input("a", a, PRODUCT_DTYPES), call.input("b", b, PRODUCT_DTYPES, 2)
    if len(x.shape) < 2:
        call.refuse(f"a needs at least two axes, but its shape is {x.shape}")
    check_operands(call, x, w, precision)
    return x, w


def describe_operands(call: Call, values: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
    """An epilogue's numbers as they are, and its arrays broadcast to `shape`."""
    if not isinstance(values, list | tuple):
        call.refuse(f"epilogue_args must be a tuple, not {type(values).__name__}", TypeError)
    named = [(f"epilogue_args[{i}]", value, as_number(value)) for i, value in enumerate(values)]
    return [
        call.broadcast(name, call.input(name, x), shape) if number is None else number
        for name, x, number in named
    ]


def reshaped(call: Call, operands: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
    return [reading(call, x, shape) if isinstance(x, Array) else x for x in operands]


def describe_scales(call: Call, scale_a: Any, scale_b: Any, shape: tuple[int, ...]) -> list[Any]:
    """Each is a number, or an array of one, or of one for each row of `a` or column of `b`."""
    scales: list[Any] = []
    for name, value, across in [("scale_a", scale_a, -1), ("scale_b", scale_b, -2)]:
        if as_number(value) is not None:
            scales.append(float(value))
        elif value is not None:
            scale = call.input(name, value, [ct.float32])
            if len(scale.shape) == 1:
                scale = _views.with_axis(scale, across)
            if scale.shape and scale.shape[across] != 1:
                each = "row of a" if across == -1 else "column of b"
                call.refuse(
                    f"{name} needs one value, or one for each {each}; it is {scale.shape}, and "
                    "block scales are for 8-bit floats"
                )
            scales.append(call.broadcast(name, scale, shape))
    return scales


def make_epilogue(
    call: Call,
    scales: Sequence[Any],
    function: Any,
    operands: Sequence[Any],
    gating: Gating = UNGATED,
) -> Any:
    """The scales have the columns of `b`, and the operands those of the result."""

    def with_directions(values: Any, is_in_halves: bool = False) -> Operand:
        if not isinstance(values, Array):
            return values, False, False
        down, along = values.strides[-2] != 0, values.strides[-1] != 0
        return _gates.in_halves(values) if is_in_halves and along else values, down, along

    if function is None and operands:
        call.refuse("epilogue_args needs an epilogue")
    if function is not None and not isinstance(function, FunctionType):
        call.refuse(f"epilogue must be a function, not {type(function).__name__}", TypeError)
    functions = () if function is None else (function,)
    factors = tuple(with_directions(scale, gating != UNGATED) for scale in scales)
    return factors, functions, tuple(map(with_directions, operands)), gating
