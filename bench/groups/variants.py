"""Kernels as a user would write them, beside the plain operation's rate."""

from functools import partial

import torch
from torch.nn import functional

import tilewire as ct
from bench import kernels, partitions, tensors, variant_kernels, whole_gpu
from bench.case import Case, Contender, close_to
from bench.groups import attention
from bench.mode import REHEARSAL, counted, sized
from bench.row import Row
from bench.tensors import empty, noise, product
from bench.whole_gpu import launcher
from tilewire import ops

TARGET = 0.9
TILE = 128, 256
M, N, K = 8192, 14336, 4096


def weights(*shape: int) -> torch.Tensor:
    """Scaled so that a product is of the order of 1, where an activation bends."""
    return noise(*shape) * shape[-2] ** -0.5


def plain_matmul(a: torch.Tensor, b: torch.Tensor) -> Contender:
    action = partial(ops.matmul, a, b, out=empty(len(a), b.shape[1]))
    return Contender("ops.matmul", action, TARGET, scale=1)


def measure(case: Case, multiplications: int) -> Row:
    return whole_gpu.measure(case).with_rate("TFLOP/s", 2 * multiplications / 1e12)


def textbook(size: int) -> Row:
    size = sized(size)
    a, b, c = noise(size, size), noise(size, size), empty(size, size)
    args = a, b, c, *TILE, variant_kernels.TK, variant_kernels.GROUP
    case = Case(
        launcher(kernels.matmul_grid(c, *TILE), kernels.matmul, *args, result=c),
        close_to(partial(product, a, b)),
        plain_matmul(a, b),
        Contender("cuBLAS", partial(torch.matmul, a, b, out=torch.empty_like(c))),
    )
    return measure(case, size**3)


def bias_gelu() -> Row:
    m, n, k = map(sized, (M, N, K))
    a, b, bias, c = noise(m, k), weights(k, n), noise(n), empty(m, n)
    grid = kernels.matmul_grid(c, *TILE)
    case = Case(
        launcher(grid, variant_kernels.bias_gelu, a, b, bias, c, *TILE, result=c),
        close_to(lambda: functional.gelu(product(a, b) + bias, approximate="tanh")),
        plain_matmul(a, b),
    )
    return measure(case, m * n * k)


def swiglu(tile: tuple[int, int] = (128, 128)) -> Row:
    m, n, k = map(sized, (M, N, K))
    a, both, c = noise(m, k), weights(k, 2 * n), empty(m, n)
    gate, up = both.chunk(2, dim=1)
    grid = kernels.matmul_grid(c, *tile)
    case = Case(
        launcher(grid, variant_kernels.swiglu, a, gate, up, c, *tile, result=c),
        close_to(lambda: functional.silu(product(a, gate)) * product(a, up)),
        plain_matmul(a, both),
    )
    return measure(case, 2 * m * n * k)


def low_rank_update(rank: int = 128) -> Row:
    m, n, k = map(sized, (M, N, K))
    left, right, c = noise(m, k + rank), weights(k + rank, n), empty(m, n)
    parts = left[:, :k], right[:k], left[:, k:], right[k:]
    args = *(part.contiguous() for part in parts), c, *TILE
    as_one = partial(torch.matmul, left, right, out=torch.empty_like(c))
    case = Case(
        launcher(kernels.matmul_grid(c, *TILE), variant_kernels.low_rank_update, *args, result=c),
        close_to(partial(product, left, right)),
        Contender("cuBLAS, as one product", as_one, TARGET),
    )
    return measure(case, m * n * (k + rank))


def gathered_rows(experts: int = 8, tiles: int = 16) -> Row:
    """Each expert has so many `tiles` of rows."""
    experts, tiles, n, k = counted(experts), counted(tiles), sized(N), sized(K)
    rows = tiles * TILE[0]
    tokens, w, c = noise(sized(M), k), noise(experts, k, n), empty(experts * rows, n)
    integers = {"dtype": torch.int32, "device": c.device}
    chosen = torch.randint(len(tokens), (len(c),), **integers)
    expert_of_tile = torch.arange(experts * tiles, **integers) // tiles
    ends, gathered = torch.arange(1, experts + 1, **integers) * rows, tokens[chosen]
    args = tokens, chosen, expert_of_tile, w, c, *TILE
    plain = partial(ops.grouped_matmul, gathered, w, ends, out=torch.empty_like(c))
    case = Case(
        launcher(kernels.matmul_grid(c, *TILE), variant_kernels.gathered_rows, *args, result=c),
        close_to(lambda: product(gathered.view(experts, rows, k), w).flatten(0, 1)),
        Contender("ops.grouped_matmul, no gather", plain, TARGET),
    )
    return measure(case, c.numel() * k)


def sliding_window(tile: int = 128) -> Row:
    q, k, v = attention.operands()
    batch, heads, length, width = q.shape
    out, window = torch.empty_like(q), length // 2
    pairs, causal_pairs = (sum(min(i + 1, w) for i in range(length)) for w in (window, length))
    grid, args = (ct.cdiv(length, tile), heads, batch), (q, k, v, out, window, tile, width)
    plain = partial(ops.attention, q, k, v, True, out=torch.empty_like(q))
    case = Case(
        launcher(grid, variant_kernels.sliding_window, *args, result=out),
        close_to(partial(tensors.attended, q, k, v, True, window)),
        Contender("ops.attention, causal, at its rate", plain, TARGET, scale=pairs / causal_pairs),
    )
    return measure(case, 2 * batch * heads * pairs * width)


def behind_flags() -> Row:
    size = 256 if REHEARSAL else 4096
    shards, b = noise(2, size, size, dtype=torch.float16), noise(size, size, dtype=torch.float16)
    grid = 2 * size // 128, size // 256

    def make_case(world: ct.comm.World) -> Case:
        arrived = world.array(torch.ones(2, dtype=torch.int64))

        def launch(c: torch.Tensor, waits: bool) -> torch.Tensor:
            args = shards, b, c, arrived, waits
            ct.launch(world.stream, grid, variant_kernels.gemm_behind_flags, args)
            return c

        ours, plain = (
            partial(launch, empty(2 * size, size, dtype=torch.float32), waits)
            for waits in (True, False)
        )
        check = close_to(partial(product, shards.flatten(0, 1), b))
        return Case(ours, check, Contender("the same with no wait", plain, 0.95))

    return partitions.measure(1, make_case, calls=5).with_rate("TFLOP/s", 4 * size**3 / 1e12)


ROWS = {
    **{f"user's GEMM, {size}^3": partial(textbook, size) for size in (4096, 8192)},
    f"user's bias + GELU, {M} x {N} x {K}": bias_gelu,
    f"user's SwiGLU, {M} x {N} x {K}": swiglu,
    f"user's GEMM + second loop of 128, {M} x {N} x {K}": low_rank_update,
    f"user's gathered rows, 8 experts of 2048 x {N} x {K}": gathered_rows,
    f"user's sliding window, half of {attention.LENGTH}": sliding_window,
    "user's GEMM behind NVSHMEM's wait, 8192 x 4096 x 4096": behind_flags,
}
