"""Triton's side of the launch and compile rows: the kernels of kernels.py, tile for tile."""

import triton
import triton.language as tl


@triton.jit
def vector_add(a, b, c, length, tile: tl.constexpr):
    at = tl.program_id(0) * tile + tl.arange(0, tile)
    inside = at < length
    tl.store(c + at, tl.load(a + at, inside) + tl.load(b + at, inside), inside)


@triton.jit
def square_matmul(
    a, b, c, size, tm: tl.constexpr, tn: tl.constexpr, tk: tl.constexpr, group: tl.constexpr
):
    """`size` is a multiple of every tile extent."""
    blocks_in_group = group * (size // tn)
    first_row = tl.program_id(0) // blocks_in_group * group
    within = tl.program_id(0) % blocks_in_group
    height = tl.minimum(size // tm - first_row, group)
    rows = (first_row + within % height) * tm + tl.arange(0, tm)[:, None]
    columns = within // height * tn + tl.arange(0, tn)[None, :]
    total = tl.zeros((tm, tn), tl.float32)
    for start in range(0, size, tk):
        k = start + tl.arange(0, tk)
        x = tl.load(a + rows * size + k[None, :])
        w = tl.load(b + k[:, None] * size + columns)
        total = tl.dot(x, w, total)
    tl.store(c + rows * size + columns, total.to(c.dtype.element_ty))
