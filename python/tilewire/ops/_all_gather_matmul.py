"""`all_gather_matmul`: a GEMM whose `a` is a gathered matrix."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tilewire as ct
from tilewire._language.teams import WORLD
from tilewire.ops import _block_scales, _gates, _products
from tilewire.ops._block_scales import BlockScales
from tilewire.ops._joint_call import JointCall
from tilewire.ops._products import Epilogue, GemmConfig, finish, gating_of, product
from tilewire.ops._reshaping import as_rows, reading, writing
from tilewire.ops._tiles import store

KEPT_TILE = 64, 256


@ct.kernel
def all_gather_matmul_kernel(
    a: ct.comm.Gathered,
    b: ct.Array,
    c: ct.Array,
    kept: tuple[ct.Array, ...],
    scales: BlockScales,
    config: ct.Constant[GemmConfig],
    epilogue: Epilogue,
) -> None:
    """With an array in `kept`, further blocks copy `a` to that."""
    (tm, tn, tk, _), gating = config, gating_of(epilogue)
    tile = tm, _gates.result_columns(tn, gating)
    tiles = ct.cdiv(c.shape[0], tile[0]) * ct.cdiv(c.shape[1], tile[1])
    if len(kept) and ct.bid(0) >= tiles:
        row = ct.bid(0) - tiles
        for j in range(ct.cdiv(a.shape[1], KEPT_TILE[1])):
            store(kept[0], (row, j), a.load((row, j), KEPT_TILE))
        return
    row, column = a.tile_order(c, tile)

    def rows(k: ct.Tile) -> ct.Tile:
        return a.load((row, k), (tm, tk))

    total = product(rows, (row * tm,), b, (column,), config, scales=scales, gating=gating)
    store(c, (row, column), finish(total, (row, column), epilogue))


def all_gather_matmul(
    a: Any,
    b: Any,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    precision: str = "exact",
    gated: bool = False,
    epilogue: Callable[..., ct.Tile] | None = None,
    epilogue_args: Sequence[Any] = (),
    out_dtype: object = None,
    team: Any = WORLD,
    out: Any = None,
    out_gathered: Any = None,
) -> Any:
    """`matmul(all_gather(a), b, ...)` in one kernel. `b` is a matrix, of any width on each PE.

    `out_gathered` is filled with `all_gather(a)`.
    """
    call = JointCall("all_gather_matmul", team)
    x, w = _products.describe_factors(call, a, b, precision)
    gating, n = _gates.describe(call, w, gated)
    rows = call.n_pes * x.shape[0], *x.shape[1:-1]
    m, k = as_rows((*rows, w.shape[0]))
    whole = x._view(0, (*rows, k), (0,) * len(x.shape))
    blocks = _block_scales.describe(call, whole, w, scale_a, scale_b, gating)
    scales = (
        [] if blocks else _products.describe_scales(call, scale_a, scale_b, (*rows, w.shape[1]))
    )
    operands = _products.describe_operands(call, epilogue_args, (*rows, n))
    is_plain = not (scales or blocks or gated) and epilogue is None
    dtype = _products.result_dtype(call, x, out, out_dtype, is_plain)
    out, result = call.output(out, (*rows, n), dtype)
    kept = []
    if out_gathered is not None:
        kept.append(call.output(out_gathered, whole.shape, x.dtype, name="out_gathered")[1])
    call.must_agree(x.shape, x.dtype)

    scales = _products.reshaped(call, scales, (m, w.shape[1]))
    operands = _products.reshaped(call, operands, (m, n))
    finishing = _products.make_epilogue(call, scales, epilogue, operands, gating)
    config = _products.choose_config(
        call, x.dtype, precision, (1, m, w.shape[1], k), block_scaled=bool(blocks)
    )
    tiles = -(-m // config[0]) * -(-w.shape[1] // config[1])
    gathered = call.channels().gathered(reading(call, x, as_rows(x.shape)))
    factor, blocks = _gates.in_halves(w) if gated else w, _block_scales.for_rows(call, blocks, (m,))
    with contextlib.ExitStack() as results:
        c = results.enter_context(writing(call, result, (m, n)))
        copies = tuple(results.enter_context(writing(call, each, (m, k))) for each in kept)
        grid = (tiles + len(copies) * -(-m // KEPT_TILE[0]),)
        args = gathered, factor, c, copies, blocks, config, finishing
        call.launch(grid, all_gather_matmul_kernel, *args)
    return call.result(out)
