"""The kernels under test: plain tile source, with no hints."""

from typing import Any

import tilewire as ct

Int = ct.Constant[int]
ZERO = ct.PaddingMode.ZERO


@ct.kernel
def vector_add(a: ct.Array, b: ct.Array, c: ct.Array, tile: Int) -> None:
    at = (ct.bid(0),)
    ct.store(c, at, ct.load(a, at, (tile,)) + ct.load(b, at, (tile,)))


def grouped_tile(rows: ct.Tile, columns: ct.Tile, group: int) -> tuple[ct.Tile, ct.Tile]:
    """Blocks that run together cover `group` rows of tiles, so they share operands in L2."""
    first_row = ct.bid(0) // (group * columns) * group
    within = ct.bid(0) % (group * columns)
    height = min(rows - first_row, group)
    return first_row + within % height, within // height


@ct.kernel
def matmul(a: ct.Array, b: ct.Array, c: ct.Array, tm: Int, tn: Int, tk: Int, group: Int) -> None:
    row, column = grouped_tile(ct.cdiv(c.shape[0], tm), ct.cdiv(c.shape[1], tn), group)
    total = ct.zeros((tm, tn), ct.float32)
    for k in range(ct.cdiv(a.shape[1], tk)):
        x = ct.load(a, (row, k), (tm, tk), padding_mode=ZERO)
        w = ct.load(b, (k, column), (tk, tn), padding_mode=ZERO)
        total = ct.mma(x, w, total)
    ct.store(c, (row, column), total.astype(c.dtype))


def matmul_grid(c: Any, tm: int, tn: int) -> tuple[int]:
    return (ct.cdiv(c.shape[0], tm) * ct.cdiv(c.shape[1], tn),)


@ct.kernel
def softmax(x: ct.Array, out: ct.Array, width: Int) -> None:
    row = ct.load(x, (ct.bid(0), 0), (1, width), padding_mode=ct.PaddingMode.NEG_INF)
    weights = ct.exp(row - ct.max(row))
    ct.store(out, (ct.bid(0), 0), weights / ct.sum(weights))


@ct.kernel
def rms_norm(x: ct.Array, weight: ct.Array, out: ct.Array, eps: float, width: Int) -> None:
    row = ct.load(x, (ct.bid(0), 0), (1, width), padding_mode=ZERO)
    scale = ct.rsqrt(ct.sum(row * row) / x.shape[1] + eps)
    ct.store(out, (ct.bid(0), 0), row * scale * ct.load(weight, (0,), (width,)))
