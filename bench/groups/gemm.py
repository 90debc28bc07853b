"""`ops.matmul` beside cuBLAS."""

import contextlib
import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from bench import mode, tensors, whole_gpu
from bench.case import Case, Contender, close_to
from bench.mode import counted, sized
from bench.row import Row
from bench.tensors import empty, noise
from tilewire import ops

# The tensor cores keep few bits of a sum of 8-bit floats.
FAST_ACCUMULATION = 0.15


def operands(
    shape: tuple[int, int, int], dtype: torch.dtype, k_major: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`shape` is (M, N, K). A `k_major` B lies as the weight of a linear layer does."""
    m, n, k = map(sized, shape)
    return noise(m, k, dtype=dtype), noise(n, k, dtype=dtype).T if k_major else noise(
        k, n, dtype=dtype
    )


def measure(case: Case, a: torch.Tensor, b: torch.Tensor) -> Row:
    return whole_gpu.measure(case).with_rate("TFLOP/s", 2 * a.numel() * b.shape[1] / 1e12)


def halves(
    shape: tuple[int, int, int],
    target: float,
    dtype: torch.dtype = torch.bfloat16,
    k_major: bool = False,
) -> Row:
    a, b = operands(shape, dtype, k_major)
    c, theirs = (empty(len(a), b.shape[1], dtype=dtype) for _ in range(2))
    cublas = Contender("cuBLAS", partial(torch.matmul, a, b, out=theirs), target)
    check = close_to(partial(tensors.product, a, b))
    return measure(Case(partial(ops.matmul, a, b, out=c), check, cublas), a, b)


def large(shape: tuple[int, int, int]) -> Row:
    row = halves(shape, 0.95)
    row.family = "bfloat16 GEMM", 1.0
    return row


def random_shapes(count: int) -> list[tuple[int, int, int]]:
    """M is log-uniform from 1 to 11585, and N and K are multiples of 128 from 1024 to 16384."""
    dice = random.Random(0)
    return [
        (round(2 ** dice.uniform(0, 13.5)), 128 * dice.randint(8, 128), 128 * dice.randint(8, 128))
        for _ in range(count)
    ]


def untuned(shape: tuple[int, int, int]) -> Row:
    row = halves(shape, 0.9)
    row.family = "GEMM of random shapes", 1.0
    return row


@contextlib.contextmanager
def tf32_allowed() -> Iterator[None]:
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def tf32(size: int) -> Row:
    a, b = operands((size,) * 3, torch.float32, k_major=True)
    c, theirs = torch.empty_like(a), torch.empty_like(a)
    cublas = Contender("cuBLAS", tf32_allowed()(partial(torch.matmul, a, b, out=theirs)))
    check = close_to(partial(tensors.product, a, b), 0.01)
    return measure(Case(partial(ops.matmul, a, b, precision="tf32", out=c), check, cublas), a, b)


def fp8(size: int, precision: str) -> Row:
    a, b = operands((size,) * 3, torch.float8_e4m3fn, k_major=True)
    scale_a, scale_b = (torch.tensor(each, device=a.device) for each in (0.75, 0.125))
    scales, is_fast = {"scale_a": scale_a, "scale_b": scale_b}, precision == "fast"
    ours = partial(ops.matmul, a, b, **scales, precision=precision, out=empty(*a.shape))
    theirs = partial(
        torch._scaled_mm, a, b, **scales, out_dtype=torch.bfloat16, use_fast_accum=is_fast
    )
    tolerance = FAST_ACCUMULATION if is_fast else tensors.ROUNDING
    check = close_to(lambda: tensors.product(a, b) * scale_a * scale_b, tolerance)
    return measure(Case(ours, check, Contender("torch._scaled_mm", theirs, 0.9)), a, b)


def fp8_in_blocks(size: int, columns: int) -> Row:
    """So many `columns` of B share a scale. The scales lie as `torch._scaled_mm` needs them."""
    a, b = operands((size,) * 3, torch.float8_e4m3fn, k_major=True)
    (m, k), n = a.shape, b.shape[1]
    steps, across = -(-k // 128), -(-n // columns)
    scale_a = 0.5 + torch.rand(steps, m, device=a.device).T
    scale_b = 0.5 + torch.rand(across, steps, device=a.device).T
    scales = {"scale_a": scale_a, "scale_b": scale_b.contiguous() if columns == 1 else scale_b}
    ours = partial(ops.matmul, a, b, **scales, out=empty(m, n))
    theirs = partial(torch._scaled_mm, a, b, **scales, out_dtype=torch.bfloat16)

    def expected() -> torch.Tensor:
        of_b = scale_b.repeat_interleave(128, 0).repeat_interleave(columns, 1)[:k, :n]
        return (a.float() * scale_a.repeat_interleave(128, 1)[:, :k]) @ (b.float() * of_b)

    # On the CPU torch takes no block scales.
    peers = [] if mode.REHEARSAL else [Contender("torch._scaled_mm", theirs, 0.9)]
    return measure(Case(ours, close_to(expected), *peers), a, b)


def swiglu_of(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, dim=1)
    return functional.silu(gate) * up


def gated(shape: tuple[int, int, int], k_major: bool) -> Row:
    """The N of `shape` counts both halves."""
    a, b = operands(shape, torch.bfloat16, k_major)
    b *= len(b) ** -0.5  # which keeps the gates where SiLU bends
    both = empty(len(a), b.shape[1])
    fused = swiglu_of if mode.REHEARSAL else torch.compile(swiglu_of, dynamic=False)
    cublas = partial(torch.matmul, a, b, out=both)
    case = Case(
        partial(ops.matmul, a, b, gated=True, out=empty(len(a), b.shape[1] // 2)),
        close_to(lambda: swiglu_of(tensors.product(a, b)), 2 * tensors.ROUNDING),
        Contender("cuBLAS, then a fused SwiGLU", lambda: fused(cublas()), 1.0),
        Contender("cuBLAS alone", cublas, scale=1),
    )
    return measure(case, a, b)


def int8(size: int) -> Row:
    a, b = operands((size,) * 3, torch.int8, k_major=True)
    ours = partial(ops.matmul, a, b, out=empty(*a.shape, dtype=torch.int32))
    peer = Contender("torch._int_mm", partial(torch._int_mm, a, b), 0.9)
    return measure(Case(ours, close_to(lambda: a.double() @ b.double(), 0), peer), a, b)


ROWS: dict[str, Callable[[], Row]] = {
    **{f"GEMM, bfloat16, {n}^3": partial(large, (n, n, n)) for n in (2048, 4096, 8192)},
    "GEMM, bfloat16, 8192 x 28672 x 8192": partial(large, (8192, 28672, 8192)),
    "GEMM, bfloat16, 4096^3, B K-major": partial(halves, (4096,) * 3, 0.95, k_major=True),
    "GEMM, float16, 4096^3": partial(halves, (4096,) * 3, 0.95, torch.float16),
    "GEMM, tf32, 4096^3": partial(tf32, 4096),
    **{f"GEMM, fp8, 8192^3, {how} sums": partial(fp8, 8192, how) for how in ("exact", "fast")},
    **{
        f"GEMM, fp8, 8192^3, scales for {n} x 128 of B": partial(fp8_in_blocks, 8192, n)
        for n in (128, 1)
    },
    **{
        f"gated GEMM, {m} x 14336 x 4096{major}": partial(gated, (m, 28672, 4096), bool(major))
        for m, major in [(8192, ""), (8192, ", B K-major"), (16, ", B K-major")]
    },
    "GEMM, int8, 8192^3": partial(int8, 8192),
    "odd GEMM, 5000 x 3000 x 1000": partial(halves, (5000, 3000, 1000), 0.9),
    "odd GEMM, 4097 x 4104 x 4104": partial(halves, (4097, 4104, 4104), 0.9),
    "odd GEMM, 2049 x 2056 x 8200": partial(halves, (2049, 2056, 8200), 0.9),
    "odd GEMM, 3001^3, unaligned rows": partial(halves, (3001,) * 3, 0.9),
    **{
        f"decoding GEMM, {m} x {n} x {n}": partial(halves, (m, n, n), 0.9, k_major=True)
        for n in (4096, 8192)
        for m in (1, 16, 64)
    },
    **{
        "random GEMM, {} x {} x {}".format(*shape): partial(untuned, shape)
        for shape in random_shapes(counted(50))
    },
}
