"""`matmul`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tilewire as ct
from tilewire import scheduler
from tilewire._core import Array
from tilewire._strided_array import element_bytes
from tilewire.ops import (
    _block_scales,
    _few_rows,
    _gates,
    _matmul_plans,
    _products,
    _tilings,
    _views,
)
from tilewire.ops._block_scales import BlockScales
from tilewire.ops._call import Call, with_hints
from tilewire.ops._gates import UNGATED
from tilewire.ops._matmul_plans import Plan, Problem
from tilewire.ops._products import PRODUCT_DTYPES, Epilogue, GemmConfig, finish, product
from tilewire.ops._reshaping import with_aligned_rows
from tilewire.ops._tiles import Index, Int, store, unravel


def batch_of(array: ct.Array, batch: Index, is_in_halves: bool = False) -> Index:
    """Where an operand keeps this batch's matrix, if its leading axes broadcast."""
    own = batch[len(batch) - (array.ndim - (3 if is_in_halves else 2)) :]
    return tuple(own[axis] % array.shape[axis] for axis in ct.static_iter(range(len(own))))


@ct.kernel
def matmul_kernel(
    work: scheduler.Work,
    a: ct.Array,
    b: ct.Array,
    c: ct.Array,
    config: ct.Constant[GemmConfig],
    strip: ct.Constant[tuple[int, int]],
    scales: BlockScales,
    epilogue: Epilogue,
) -> None:
    batch, gating = unravel(ct.bid(1), c.shape[:-2]), _products.gating_of(epilogue)

    def mainloop(row: Int, column: Int, steps: range) -> ct.Tile:
        a_at = *batch_of(a, batch), row * config[0]
        b_at = *batch_of(b, batch, gating != UNGATED), column
        return product(a, a_at, b, b_at, config, steps, scales=scales, gating=gating)

    def mainloop_with_strip(row: Int, column: Int, steps: range, at: tuple[Int, Int]) -> Any:
        a_at, b_at = (*batch_of(a, batch), row), (*batch_of(b, batch), column)
        return _products.product_with_strip(a, a_at, b, b_at, config, steps, strip, at)

    def write(row: Int, column: Int, sums: ct.Tile) -> None:
        store(c, (*batch, row, column), finish(sums, (*batch, row, column), epilogue))

    scheduler.run(work, mainloop_with_strip if strip[0] + strip[1] else mainloop, write)


def matmul(
    a: Any,
    b: Any,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    precision: str = "exact",
    gated: bool = False,
    constant_b: bool = False,
    epilogue: Callable[..., ct.Tile] | None = None,
    epilogue_args: Sequence[Any] = (),
    out_dtype: object = None,
    out: Any = None,
) -> Any:
    """`a @ b`, with torch's rules for vectors and batches. Either operand may have any strides.

    The sums are multiplied by `scale_a` (a number, or float32 for each row) and `scale_b` (for each
    column), and then go through `epilogue(tile, *operands)`, a tile function that is given the same
    tile of each of `epilogue_args`. `precision` may be "tf32" for float32, and "fast" for 8-bit
    floats, whose sums then stay in the tensor cores.

    8-bit floats also take block scales: `scale_a` of (M, K / 128), and `scale_b` of
    (K / 128, N / 128) or (K / 128, N), all rounded up.

    With `gated`, `b` is (K, 2N) with the gate first, and the (M, N) result is
    `epilogue(gate, up, *operands)`. By default that is SwiGLU, `silu(gate) * up`.

    `constant_b` promises that no work that is still on the stream writes `b`. A product of up to 16
    rows may then load `b` while the kernels before it run.
    """
    call = Call("matmul")
    x, w = call.input("a", a, PRODUCT_DTYPES), call.input("b", b, PRODUCT_DTYPES)
    if not x.shape or not w.shape:
        call.refuse(f"a and b need an axis each, but their shapes are {x.shape} and {w.shape}")
    rows, columns = x.shape[-2:-1], w.shape[1:][-1:]  # A vector has none.
    x = x if rows else _views.with_axis(x, 0)
    w = w if columns else _views.with_axis(w, 1)
    _products.check_operands(call, x, w, precision)
    batch, (gating, width) = _batch_shape(call, x, w), _gates.describe(call, w, gated)
    columns = (width,) if columns else ()
    shape = *batch, *rows, *columns

    def as_matrices(array: Any) -> Any:
        if (rows and columns) or not isinstance(array, Array):
            return array
        array = array if columns else _views.with_axis(array, -1)
        return array if rows else _views.with_axis(array, -2)

    blocks = _block_scales.describe(call, x, w, scale_a, scale_b, gating)
    sums = *batch, x.shape[-2], w.shape[-1]
    scales = [] if blocks else _products.describe_scales(call, scale_a, scale_b, sums)
    operands = list(map(as_matrices, _products.describe_operands(call, epilogue_args, shape)))
    is_plain = not scales and epilogue is None and not gated
    out, c = call.output(out, shape, _products.result_dtype(call, x, out, out_dtype, is_plain))
    c, others = as_matrices(c), scales + operands
    if batch and len(w.shape) == 2 and blocks:
        x, c, of_a, *others = _stack_batches([x, c, blocks[0][0], *others])
        blocks = ((of_a, *blocks[0][1:]),)
    elif batch and len(w.shape) == 2:
        x, c, *others = _stack_batches([x, c, *others])
    finishing = _products.make_epilogue(
        call, others[: len(scales)], epilogue, others[len(scales) :], gating
    )
    is_flat = len(c.shape) == 2 and 0 < c.shape[0] <= _few_rows.MOST_ROWS
    if call.is_constant("constant_b", constant_b) and is_flat and _few_rows.can_stream(call, x, w):
        _few_rows.multiply(call, x, w, c, 2 if gated else 1, finishing)
    else:
        multiply(call, x, w, c, precision, blocks, finishing)
    return call.result(out)


def multiply(
    call: Call,
    a: Array,
    b: Array,
    c: Array,
    precision: str,
    scales: BlockScales,
    epilogue: Epilogue,
) -> None:
    *batch, m, n = c.shape
    shape, gated = (m, b.shape[-1], a.shape[-1]), _products.gating_of(epilogue) != UNGATED
    b = _gates.in_halves(b) if gated else b
    count = math.prod(batch)
    spare = _tilings.SPARE_SCRATCH_BYTES
    # The copies gain far more than split-K can, so they have the first claim to scratch.
    if call.on_gpu and min(m, n) >= _tilings.FEWEST_USES_OF_A_COPY and a.dtype.bitwidth <= 16:
        budget = spare + count * m * n * element_bytes(c.dtype)
        (a, b), left = with_aligned_rows(call, (a, b), budget)
        spare = min(spare, left)
    plan = _plan(call, a, b, (count, *shape), precision, spare, gated, bool(scales))

    kernel = with_hints(matmul_kernel, occupancy=plan.occupancy, num_ctas=plan.num_ctas)
    config = *plan.schedule.tile, precision != "exact"
    args = a, b, c, config, plan.schedule.strip, scales, epilogue
    # The caller's library can give the partial sums of a graph's products the same memory.
    for index, (blocks, work) in enumerate(plan.schedule._launches(call.temporary)):
        call.launch((blocks, count), kernel, work, *args, waits_itself=index > 0)


def _plan(
    call: Call,
    a: Array,
    b: Array,
    sizes: tuple[int, int, int, int],
    precision: str,
    spare: int,
    gated: bool,
    block_scaled: bool,
) -> Plan:
    batch, shape = sizes[0], sizes[1:]
    if not call.on_gpu:
        config = _products.choose_config(call, a.dtype, precision, sizes, block_scaled=block_scaled)
        return Plan(scheduler.Schedule(shape, config[:3]))
    alignment = max(
        size
        for size in (1, 16, _tilings.CACHE_LINE)
        if size == 1 or all(_views.has_aligned_rows(each, size) for each in (a, b))
    )
    multiplied = _products.multiplied_as(a.dtype, precision)
    layout = alignment, b.strides[-2] == 1
    problem = Problem(batch, shape, *multiplied, *layout, call.workers, gated, block_scaled)
    return _matmul_plans.choose(problem, spare)


def _batch_shape(call: Call, a: Array, b: Array) -> tuple[int, ...]:
    if len(b.shape) == 2:
        return a.shape[:-2]
    import numpy

    try:
        return numpy.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        shapes = f"a is {a.shape}, and b is {b.shape}"
        raise ValueError(f"{call.name}: the batch axes do not broadcast: {shapes}") from None


def _stack_batches(values: list[Any]) -> list[Any]:
    """Batches that share `b` are one taller product, where the strides allow."""
    stacked = iter(_views.folded([each for each in values if isinstance(each, Array)]))
    return [next(stacked) if isinstance(each, Array) else each for each in values]
