"""Tiles, operands and loops of the forms that other people's kernels have."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import tilewire as ct
from bench import form_kernels, tensors, whole_gpu
from bench.case import Case, Contender, close_to, copy_of
from bench.groups.gemm import tf32_allowed
from bench.mode import counted, sized
from bench.row import Row
from bench.tensors import empty, noise, product
from bench.whole_gpu import launcher
from tilewire import ops

Triple = tuple[int, int, int]
LARGE, CUBE = (16384, 14336, 4096), (4096, 4096, 4096)
SMS = 132


def operands(shape: Triple, dtype: torch.dtype = torch.bfloat16) -> tuple[torch.Tensor, ...]:
    m, n, k = map(sized, shape)
    return noise(m, k, dtype=dtype), noise(k, n, dtype=dtype)


def measure(
    factors: tuple[torch.Tensor, ...],
    tile: Triple,
    peer: Contender,
    prepare: Callable[[ct.Tile], ct.Tile] = form_kernels.as_loaded,
    stored_as: torch.dtype | None = None,
) -> Row:
    a, b = factors
    c = empty(len(a), b.shape[1])
    grid = ct.cdiv(len(a), tile[0]), ct.cdiv(b.shape[1], tile[1])
    args = *(each.view(stored_as or each.dtype) for each in factors), c, *tile, prepare
    ours = launcher(grid, form_kernels.grid_matmul, *args, result=c)
    case = Case(ours, close_to(partial(product, a, b)), peer)
    return whole_gpu.measure(case).with_rate("TFLOP/s", 2 * c.numel() * len(b) / 1e12)


def cublas(a: torch.Tensor, b: torch.Tensor, target: float | None = None) -> Contender:
    out = empty(len(a), b.shape[1], dtype=a.dtype)
    return Contender("cuBLAS", tf32_allowed()(partial(torch.matmul, a, b, out=out)), target)


def tiled(shape: Triple, tile: Triple, target: float | None = None) -> Row:
    a, b = operands(shape)
    return measure((a, b), tile, cublas(a, b, target))


def transposed_left() -> Row:
    a, b = operands(CUBE)
    return measure((a.T, b), (128, 256, 64), cublas(a.T, b))


def bitcast() -> Row:
    a, b = operands(CUBE)
    return measure((a, b), (128, 256, 64), cublas(a, b), form_kernels.bits_as_bfloat16, torch.int16)


def moving_indices(tile: Triple = (128, 256, 64)) -> Row:
    a, b = operands(CUBE)
    c = empty(len(a), b.shape[1])
    grid = ct.cdiv(len(a), tile[0]), ct.cdiv(b.shape[1], tile[1])
    ours = launcher(grid, form_kernels.moving_matmul, a, b, c, *tile, result=c)
    return whole_gpu.measure(Case(ours, close_to(partial(product, a, b)), cublas(a, b)))


def split_by_atomics(splits: int = 4, tile: Triple = (128, 256, 64)) -> Row:
    a, b = operands((2048, 2048, 8192))
    c = empty(len(a), b.shape[1], dtype=torch.float32)
    grid = ct.cdiv(len(a), tile[0]), ct.cdiv(b.shape[1], tile[1]), splits
    add = launcher(grid, form_kernels.split_matmul, a, b, c, *tile, result=c)

    def ours() -> torch.Tensor:
        c.zero_()
        return add()

    return whole_gpu.measure(Case(ours, close_to(partial(product, a, b)), cublas(a, b)))


def row_major_tf32() -> Row:
    a, b = operands(CUBE, torch.float32)
    return measure((a, b), (128, 256, 32), cublas(a, b), form_kernels.as_tfloat32)


def row_major_fp8(tile: Triple) -> Row:
    a, b = operands(CUBE, torch.float8_e4m3fn)
    one = torch.ones((), device=a.device)
    theirs = partial(torch._scaled_mm, a, b.T.contiguous().T, one, one, out_dtype=torch.bfloat16)
    return measure((a, b), tile, Contender("torch._scaled_mm, K-major", theirs))


def weighted_rows(count: int = 128, width: int = 64) -> Row:
    batch = counted(4096)
    weights, rows = (
        noise(batch, *shape, dtype=torch.float32) for shape in [(1, count), (count, width)]
    )
    out = empty(batch, 1, width, dtype=torch.float32)
    ours = launcher((batch,), form_kernels.weigh_rows, weights, rows, out, count, width, result=out)
    case = Case(
        ours, close_to(lambda: (weights.mT * rows).sum(1, True)), copy_of(rows.nbytes // 2, None)
    )
    return whole_gpu.measure(case).with_rate("TB/s", rows.nbytes / 1e12)


def wide_attention(heads: int = 16, keys: int = 128, width: int = 512) -> Row:
    batch, length = counted(SMS), keys * counted(16)
    q, k, v = noise(batch, heads, width), *(noise(batch, length, width) for _ in range(2))
    out = torch.empty_like(q)
    args = q, k, v, out, heads, keys, width
    case = Case(
        launcher((batch,), form_kernels.wide_attention, *args, result=out),
        close_to(lambda: tensors.attended(q[None], k[None], v[None], causal=False)[0]),
        copy_of(k.nbytes, None),
    )
    return whole_gpu.measure(case).with_rate("TB/s", 2 * k.nbytes / 1e12)


def tall_attention() -> Row:
    batch, length = counted(4 * SMS), 128 * counted(16)
    q, k, v = heads = [noise(1, batch, each, 64) for each in (256, length, length)]
    out = torch.empty_like(q)
    case = Case(
        launcher((batch,), form_kernels.tall_attention, q[0], k[0], v[0], out[0], result=out),
        close_to(lambda: tensors.attended(q, k, v, causal=True)),
        Contender("ops.attention", partial(ops.attention, *heads, True)),
    )
    return whole_gpu.measure(case).with_rate("TFLOP/s", 4 * q.numel() * length / 1e12)


def scalar_loop(steps: int = 256, kinds: int = 32) -> Row:
    words, counts = noise(steps, dtype=torch.int32) % kinds, empty(kinds, dtype=torch.int32)
    ours = launcher((1,), form_kernels.count_one_by_one, words, counts, result=counts)
    expected = close_to(lambda: words.bincount(minlength=kinds), 0)
    return whole_gpu.measure(Case(ours, expected, copy_of(words.nbytes, None)))


def persistent_rms_norm(rows: int, width: int) -> Row:
    x = noise(sized((1 << 28) // width), width)
    y = torch.empty_like(x)
    case = Case(
        launcher((SMS,), form_kernels.persistent_rms_norm, x, y, rows, width, result=y),
        close_to(lambda: functional.rms_norm(x.float(), (width,), eps=1e-5)),
        copy_of(x.nbytes, None),
    )
    return whole_gpu.measure(case).with_rate("TB/s", 2 * x.nbytes / 1e12)


def rotation(tokens: int = 32, width: int = 128) -> Row:
    q, k, sines = noise(tokens, 2, width), noise(tokens, 2, width), noise(tokens, width)
    out = empty(tokens, 4, width)

    def expected() -> torch.Tensor:
        pairs = (each.float().unbind(1) for each in (q, k))
        return torch.stack([z for x, y in pairs for z in (x - y * sines, y + x * sines)], 1)

    ours = launcher((tokens,), form_kernels.rotate, q, k, sines, out, width, result=out)
    return whole_gpu.measure(Case(ours, close_to(expected), copy_of(out.nbytes, None)))


ROWS: dict[str, Callable[[], Row]] = {
    "2-D grid, 16384 x 14336 x 4096, tiles of 128 x 256": partial(
        tiled, LARGE, (128, 256, 64), 0.97
    ),
    **{
        f"2-D grid, 16384 x 14336 x 4096, tiles of {n} x {n}": partial(tiled, LARGE, (n, n, 64))
        for n in (128, 64, 256)
    },
    **{
        f"tiles of {m} rows, {m} x 16384 x 8192": partial(tiled, (m, 16384, 8192), (m, 128, 128))
        for m in (8, 32)
    },
    "A transposed, 4096^3": transposed_left,
    "operands through a bitcast, 4096^3": bitcast,
    "gathers whose indices the loop moves, 4096^3": moving_indices,
    "split-K in 4 by atomics, 2048 x 2048 x 8192": split_by_atomics,
    "row-major tf32, 4096^3": row_major_tf32,
    "row-major fp8, 4096^3": partial(row_major_fp8, (128, 128, 128)),
    "row-major fp8, 4096^3, tiles of 128 x 256": partial(row_major_fp8, (128, 256, 128)),
    "a product of one row in each block": weighted_rows,
    "a short kernel: rotary embedding of 32 tokens": rotation,
    "a scalar loop of 256 steps": scalar_loop,
    "attention of width 64, tiles of 256 x 128": tall_attention,
    "attention of width 512 for 16 heads": wide_attention,
    **{
        f"persistent RMSNorm, tiles of {rows} x {width}": partial(persistent_rms_norm, rows, width)
        for rows, width in ((8, 1024), (16, 1024), (4, 8192))
    },
}
