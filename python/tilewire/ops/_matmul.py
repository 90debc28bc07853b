"""`matmul`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tilewire as ct
from tilewire._core import Array
from tilewire._strided_array import element_bytes
from tilewire.ops import _products, _tilings, _views
from tilewire.ops._call import HALVES, Call
from tilewire.ops._products import PRODUCT_DTYPES, Epilogue, Method, banded, finish, product
from tilewire.ops._reshaping import with_aligned_rows
from tilewire.ops._tiles import Index, load, store, sum_dtype, unravel


def batch_of(array: ct.Array, batch: Index) -> Index:
    """Where an operand keeps this batch's matrix, if its leading axes broadcast."""
    own = batch[len(batch) - (array.ndim - 2) :]
    return tuple(own[axis] % array.shape[axis] for axis in ct.static_iter(range(len(own))))


@ct.kernel
def matmul_kernel(
    a: ct.Array, b: ct.Array, c: ct.Array, method: ct.Constant[Method], epilogue: Epilogue
) -> None:
    tm, tn = method[:2]
    batch = unravel(ct.bid(1), c.shape[:-2])
    row, column = banded(ct.bid(0), ct.cdiv(c.shape[-2], tm), ct.cdiv(c.shape[-1], tn))
    total = product(a, (*batch_of(a, batch), row * tm), b, (*batch_of(b, batch), column), method)
    store(c, (*batch, row, column), finish(total, (*batch, row, column), epilogue))


# With an SM to itself, a block has all of its shared memory for loads in flight.
streaming_matmul_kernel = matmul_kernel.replace_hints(occupancy=1)


@ct.kernel
def split_matmul_kernel(
    a: ct.Array,
    b: ct.Array,
    c: ct.Array,
    parts: ct.Array,
    arrived: ct.Array,
    method: ct.Constant[Method],
    epilogue: Epilogue,
) -> None:
    """Each block sums a part of K. The last to finish adds the parts, always in the same order."""
    tm, tn, tk = method[:3]
    row, column, part, count = ct.bid(0), ct.bid(1), ct.bid(2), ct.num_blocks(2)
    steps = ct.cdiv(a.shape[1], tk)
    mine = steps * part // count, steps * (part + 1) // count
    store(parts, (part, row, column), product(a, (row * tm,), b, (column,), method, mine))
    if ct.atomic_add(arrived, (row, column), 1) == count - 1:
        total = ct.zeros((tm, tn), parts.dtype)
        for each in range(count):
            total = total + load(parts, (each, row, column), (tm, tn))
        store(c, (row, column), finish(total, (row, column), epilogue))
        ct.store(arrived, (row, column), 0)


def matmul(
    a: Any,
    b: Any,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    precision: str = "exact",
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
    """
    call = Call("matmul")
    x, w = call.input("a", a, PRODUCT_DTYPES), call.input("b", b, PRODUCT_DTYPES)
    if not x.shape or not w.shape:
        call.refuse(f"a and b need an axis each, but their shapes are {x.shape} and {w.shape}")
    rows, columns = x.shape[-2:-1], w.shape[1:][-1:]  # A vector has none.
    x = x if rows else _views.with_axis(x, 0)
    w = w if columns else _views.with_axis(w, 1)
    _products.check_operands(call, x, w, precision)
    batch = _batch_shape(call, x, w)
    shape = *batch, *rows, *columns

    def as_matrices(array: Any) -> Any:
        if (rows and columns) or not isinstance(array, Array):
            return array
        array = array if columns else _views.with_axis(array, -1)
        return array if rows else _views.with_axis(array, -2)

    scales = _products.describe_scales(call, scale_a, scale_b, (*batch, x.shape[-2], w.shape[-1]))
    operands = list(map(as_matrices, _products.describe_operands(call, epilogue_args, shape)))
    dtype = _products.result_dtype(call, x, out, out_dtype, not scales and epilogue is None)
    out, c = call.output(out, shape, dtype)
    c, others = as_matrices(c), scales + operands
    if batch and len(w.shape) == 2:
        x, c, *others = _stack_batches([x, c, *others])
    finishing = _products.make_epilogue(
        call, others[: len(scales)], epilogue, others[len(scales) :]
    )
    multiply(call, x, w, c, precision, finishing)
    return call.result(out)


def multiply(call: Call, a: Array, b: Array, c: Array, precision: str, epilogue: Epilogue) -> None:
    *batch, m, n = c.shape
    count, k = math.prod(batch), a.shape[-1]
    if call.on_gpu and count == 1 and _only_streams(a, b):
        kernel = streaming_matmul_kernel
        method = *_tilings.streaming_tile(call.workers, m, n), precision
    else:
        kernel = matmul_kernel
        method = _products.choose_method(call, a.dtype, precision, (count, m, n, k))
    rows, columns, steps = -(-m // method[0]), -(-n // method[1]), -(-k // method[2])
    splits = 1 if batch else _tilings.depth_splits(call.on_gpu, call.workers, rows * columns, steps)
    parts_shape = splits if splits > 1 else 0, m, columns * method[1]
    if call.on_gpu and min(m, n) >= _tilings.FEWEST_USES_OF_A_COPY and a.dtype.bitwidth <= 16:
        room = _tilings.SPARE_SCRATCH_BYTES + count * m * n * element_bytes(c.dtype)
        a, b = with_aligned_rows(call, (a, b), room - 4 * math.prod(parts_shape))
    if splits == 1:
        call.launch((rows * columns, count), kernel, a, b, c, method, epilogue)
        return
    parts = call.scratch(parts_shape, sum_dtype(a.dtype))
    arrived = call.scratch((rows, columns), ct.int32, zeroed=True)
    grid = rows, columns, splits
    call.launch(grid, split_matmul_kernel, a, b, c, parts, arrived, method, epilogue)


def _only_streams(a: Array, b: Array) -> bool:
    """Whether the product takes as long as TMA does to read `b`, as in decoding."""
    m, k = a.shape[-2:]
    is_flat = m <= _tilings.MOST_STREAMING_ROWS and k >= _tilings.LEAST_STREAMING_DEPTH
    return is_flat and a.dtype in HALVES and all(_views.has_aligned_rows(x, 16) for x in (a, b))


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
