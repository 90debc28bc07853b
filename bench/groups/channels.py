"""The examples that use channels, beside their compute alone and beside the matching operation."""

from collections.abc import Callable
from functools import cache, partial

import torch

import tilewire as ct
from bench import partitions, tensors
from bench.case import Case, Contender, close_to
from bench.mode import REHEARSAL, counted, sized
from bench.partitions import MakeCase
from bench.row import Row
from bench.tensors import empty, noise, product
from examples import all_gather_swiglu, matmul_reduce_scatter, ring_attention
from tilewire import ops

TOKENS, HEADS = 8192, 16
ALONE = {4: 0.93, 8: 0.88}
MATCHING = 1 / 1.03


def launching(example: object, world: ct.comm.World, *arrays: torch.Tensor) -> Callable[[], object]:
    def action() -> torch.Tensor:
        example.launch(world, *arrays)
        return arrays[-1]

    return action


def swiglu(pes: int, model: int, hidden: int) -> MakeCase:
    m, n, k = sized(TOKENS), sized(hidden // pes), sized(model)
    x, weights = noise(m, k), noise(pes, k, 2 * n) * k**-0.5

    def make_case(world: ct.comm.World) -> Case:
        shard, both = x.chunk(pes)[world.my_pe], weights[world.my_pe]
        gate, up = both.chunk(2, 1)
        alone = partial(ops.matmul, x.clone(), both, gated=True, out=empty(m, n))
        matching = partial(ops.all_gather_matmul, shard, both, gated=True, out=empty(m, n))
        return Case(
            launching(all_gather_swiglu, world, shard, gate, up, empty(m, n)),
            close_to(lambda: torch.nn.functional.silu(product(x, gate)) * product(x, up)),
            Contender("ops.matmul with no communication", alone, ALONE[pes]),
            Contender("ops.all_gather_matmul", matching, MATCHING),
        )

    return make_case


def reduce_scatter(pes: int, model: int, hidden: int) -> MakeCase:
    m, n, k = sized(TOKENS), sized(model), sized(hidden // pes)
    x, weights = noise(pes, m, k), noise(pes, k, n)
    total = cache(lambda: sum(map(product, x, weights)))

    def make_case(world: ct.comm.World) -> Case:
        a, b = x[world.my_pe], weights[world.my_pe]
        alone = partial(ops.matmul, a, b, out=empty(m, n))
        matching = partial(ops.matmul_reduce_scatter, a, b, out=empty(m // pes, n))
        return Case(
            launching(matmul_reduce_scatter, world, a.view(pes, -1, k), b, empty(m // pes, n)),
            close_to(lambda: total().chunk(pes)[world.my_pe]),
            Contender("ops.matmul with no communication", alone, ALONE[pes], scale=1),
            Contender("ops.matmul_reduce_scatter", matching, MATCHING),
        )

    return make_case


def ring(pes: int, positions: int) -> MakeCase:
    length = ring_attention.T if REHEARSAL else positions
    whole = [noise(1, counted(HEADS), pes * length, ring_attention.D) for _ in "qkv"]

    def make_case(world: ct.comm.World) -> Case:
        q, k, v = (each.chunk(pes, 2)[world.my_pe].contiguous() for each in whole)
        keys, values = (each.clone() for each in whole[1:])
        example = launching(ring_attention, world, q[0], k[0], v[0], torch.empty_like(q[0]))
        alone = partial(ops.attention, q, keys, values, out=torch.empty_like(q))
        matching = partial(ops.ring_attention, q, k, v, out=torch.empty_like(q))
        return Case(
            lambda: example()[None],
            close_to(partial(tensors.attended, q, keys, values, False)),
            Contender("ops.attention with no communication", alone, ALONE[pes]),
            Contender("ops.ring_attention", matching, MATCHING),
        )

    return make_case


def measure(prepare: Callable[..., MakeCase], pes: int, *sizes: int) -> Row:
    return partitions.measure(pes, prepare(pes, *sizes), calls=1 if prepare is ring else 3)


ROWS = {
    partitions.label(name, pes): partial(measure, prepare, pes, *sizes)
    for pes in ALONE
    for name, prepare, *sizes in [
        ("the example's all-gather + SwiGLU, width 4096", swiglu, 4096, 14336),
        ("the example's all-gather + SwiGLU, width 8192", swiglu, 8192, 28672),
        ("the example's GEMM + reduce-scatter, width 4096", reduce_scatter, 4096, 14336),
        ("the example's GEMM + reduce-scatter, width 8192", reduce_scatter, 8192, 28672),
        ("the example's ring attention, 2048 positions a PE", ring, 2048),
        ("the example's ring attention, 8192 positions a PE", ring, 8192),
    ]
}
