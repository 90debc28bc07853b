"""The fused GEMMs, beside the same GEMM with no communication and beside the unfused steps."""

from collections.abc import Callable
from functools import cache, partial

import torch

import tilewire as ct
from bench import comm_kernels, partitions
from bench.case import Case, Contender, close_to
from bench.mode import sized
from bench.partitions import MakeCase
from bench.row import Row
from bench.tensors import copy, empty, noise, product
from tilewire import ops

UNFUSED = "copies, a barrier and cuBLAS"
LARGEST_M = 8192
# The most time that the communication may add at that M, by the number of PEs.
MOST_OVERHEAD = {4: 1.08, 8: 1.15}


def barrier(world: ct.comm.World) -> None:
    ct.launch(world.stream, (1,), comm_kernels.barrier, ())


def ring_order(world: ct.comm.World) -> list[int]:
    return [(world.my_pe + step) % world.n_pes for step in range(world.n_pes)]


def alone(a: torch.Tensor, b: torch.Tensor, target: float | None) -> list[Contender]:
    c = empty(len(a), b.shape[1])
    return [
        Contender(f"{name} with no communication", partial(multiply, a, b, out=c), target, scale=1)
        for name, multiply in [("ops.matmul", ops.matmul), ("cuBLAS", torch.matmul)]
    ]


def all_gather_matmul(pes: int, m: int, n: int, k: int, target: float | None) -> MakeCase:
    a, weights, gathered = noise(m, k), noise(pes, k, n), empty(pes, m, k)
    shards, places = a.view(pes, -1, k), gathered.view(pes, pes, -1, k)

    def make_case(world: ct.comm.World) -> Case:
        me, b, c = world.my_pe, weights[world.my_pe], empty(m, n)

        def unfused() -> torch.Tensor:
            for pe in ring_order(world):
                copy(places[pe, me], shards[me])
            barrier(world)
            return torch.matmul(gathered[me], b, out=c)

        return Case(
            partial(ops.all_gather_matmul, shards[me], b, out=empty(m, n)),
            close_to(partial(product, a, b)),
            *alone(a.clone(), b, target),
            Contender(UNFUSED, unfused, 1.0),
        )

    return make_case


def matmul_and_reduce(
    pes: int, m: int, n: int, k: int, target: float | None, scatters: bool
) -> MakeCase:
    a, b, parts = noise(pes, m, k), noise(pes, k, n), empty(pes, pes, m // pes, n)
    inboxes, sums = torch.empty_like(parts), torch.empty_like(parts)
    total = cache(lambda: sum(map(product, a, b)))
    fused = ops.matmul_reduce_scatter if scatters else ops.matmul_all_reduce

    def make_case(world: ct.comm.World) -> Case:
        me = world.my_pe

        def unfused() -> torch.Tensor:
            torch.matmul(a[me], b[me], out=parts[me].view(m, n))
            for pe in ring_order(world):
                copy(inboxes[pe, me], parts[me, pe])
            barrier(world)
            share = torch.sum(inboxes[me], 0, out=sums[me, me])
            if scatters:
                return share
            for pe in ring_order(world)[1:]:
                copy(sums[pe, me], share)
            barrier(world)
            return sums[me].view(m, n)

        return Case(
            partial(fused, a[me], b[me], out=empty(m // pes if scatters else m, n)),
            close_to(lambda: total().chunk(pes)[me] if scatters else total()),
            *alone(a[me], b[me], target if scatters else None),
            Contender(UNFUSED, unfused, 1.0),
        )

    return make_case


def measure(prepare: Callable[..., MakeCase], pes: int, shape: tuple[int, int, int]) -> Row:
    """`shape` is the (M, N, K) of one PE's GEMM."""
    is_large, (m, n, k) = shape[0] == LARGEST_M, map(sized, shape)
    make_case = prepare(pes, m, n, k, 1 / MOST_OVERHEAD[pes] if is_large else None)
    row = partitions.measure(pes, make_case, calls=3 if is_large else 10)
    return row.with_rate("TFLOP/s in all", 2 * pes * m * n * k / 1e12)


ROWS = {
    partitions.label("{}, {} x {} x {}".format(name, *shape), pes): partial(
        measure, prepare, pes, shape
    )
    for m in (LARGEST_M, 1024, 128)
    for pes in (4, 8)
    for split, whole in [(14336 // pes, 4096), (28672 // pes, 8192)]
    for name, prepare, shape in [
        ("all_gather_matmul", all_gather_matmul, (m, split, whole)),
        ("matmul_reduce_scatter", partial(matmul_and_reduce, scatters=True), (m, whole, split)),
        ("matmul_all_reduce", partial(matmul_and_reduce, scatters=False), (m, whole, split)),
    ]
}
