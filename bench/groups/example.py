"""The kernel of examples/all_gather_matmul.py: beside the GEMM alone, and under a timeline."""

from functools import partial

import torch

import tilewire as ct
from bench import kernels, partitions
from bench.case import Case, Contender, close_to
from bench.mode import REHEARSAL, sized
from bench.row import Comparison, Row
from bench.tensors import empty, noise, product
from examples.all_gather_matmul import TILE_K, TILE_M, TILE_N, launch

PES, ROWS_OF_A_PE, N, K = 4, 2048, 3584, 4096
MOST_COST_OF_TRACING = 1.05


def fused() -> Row:
    m, n, k = PES * (TILE_M if REHEARSAL else ROWS_OF_A_PE), sized(N), sized(K)
    a, weights = noise(m, k), noise(PES, k, n)

    def make_case(world: ct.comm.World) -> Case:
        shard, b, c, plain = (
            a.chunk(PES)[world.my_pe],
            weights[world.my_pe],
            empty(m, n),
            empty(m, n),
        )
        tiles = kernels.matmul_grid(c, TILE_M, TILE_N)

        def ours() -> torch.Tensor:
            launch(world, shard, b, c)
            return c

        tiling = TILE_M, TILE_N, TILE_K, 8
        alone = partial(ct.launch, world.stream, tiles, kernels.matmul, (a, b, plain, *tiling))
        return Case(
            ours,
            close_to(partial(product, a, b)),
            Contender("our GEMM with no communication", alone, scale=1),
            Contender("cuBLAS with no communication", partial(torch.matmul, a, b, out=plain)),
        )

    return partitions.measure(PES, make_case, calls=1)


def traced() -> Row:
    """A timeline records the whole process, so the two cannot be interleaved. cuBLAS, which is
    interleaved with each and not recorded, corrects for the clock's drift between them."""
    plain = fused()
    with ct.timeline():
        row = fused()
    drift = row.comparisons[-1].seconds / plain.comparisons[-1].seconds
    row.comparisons = [Comparison("untraced", plain.seconds * drift, 1 / MOST_COST_OF_TRACING)]
    return row


NAME = f"the example's all-gather + GEMM, {PES * ROWS_OF_A_PE} x {N} x {K}"
ROWS = {partitions.label(NAME, PES): fused, partitions.label(f"{NAME}, traced", PES): traced}
