"""Our side of the rows that set `ops` beside another library's collectives, between processes."""

from collections.abc import Callable
from functools import partial

import torch

import tilewire as ct
from bench import processes
from bench.case import Case, Contender, close_to
from bench.mode import sized
from bench.row import Row
from bench.tensors import empty, noise, product
from tilewire import ops

WIDTH = 8192
ROW_COUNTS = 1, 8, 32, 128, 512, 3072  # The last is 48 MiB.
# Of a feed-forward layer, whose hidden width is split among the PEs.
TOKENS, MODEL, HIDDEN = 8192, 4096, 14336

# From this PE's inputs.
MakePeers = Callable[..., list[Contender]]


def all_reduce(
    rows: int,
    make_peers: MakePeers,
    symmetric: Callable[[ct.comm.World, torch.Size], torch.Tensor] | None = None,
    in_place: bool = False,
) -> Row:
    """With `symmetric`, which allocates a shape, our input is in such memory."""

    def make_case(world: ct.comm.World) -> Case:
        terms = noise(world.n_pes, sized(rows), sized(WIDTH))
        x = terms[world.my_pe]
        mine = x if symmetric is None else symmetric(world, x.shape).copy_(x)
        ours = partial(ops.all_reduce, mine, out=mine if in_place else torch.empty_like(x))
        case = Case(ours, close_to(lambda: terms.sum(0, dtype=torch.float32)), *make_peers(x))
        if in_place:
            case.ours = processes.InPlace(case.ours.name, ours, refill=partial(mine.copy_, x))
        return case

    return processes.measure(make_case, calls=50 if rows <= 128 else 10)


def all_gather_matmul(make_peers: MakePeers) -> Row:
    def make_case(world: ct.comm.World) -> Case:
        shards = noise(world.n_pes, sized(TOKENS) // world.n_pes, sized(MODEL))
        b = noise(world.n_pes, sized(MODEL), sized(HIDDEN) // world.n_pes)[world.my_pe]
        a, shard = shards.flatten(0, 1), shards[world.my_pe]
        ours = partial(ops.all_gather_matmul, shard, b, out=empty(len(a), b.shape[1]))
        return Case(ours, close_to(partial(product, a, b)), *make_peers(shard, b), _alone(a, b))

    return processes.measure(make_case, calls=3, in_graph=False)


def matmul_reduce_scatter(make_peers: MakePeers) -> Row:
    def make_case(world: ct.comm.World) -> Case:
        pes, me = world.n_pes, world.my_pe
        rows, inner = sized(TOKENS) // pes, sized(HIDDEN) // pes
        a, b = noise(pes, pes * rows, inner), noise(pes, inner, sized(MODEL))
        ours = partial(ops.matmul_reduce_scatter, a[me], b[me], out=empty(rows, b.shape[2]))
        check = close_to(lambda: sum(map(product, a[:, me * rows : (me + 1) * rows], b)))
        return Case(ours, check, *make_peers(a[me], b[me]), _alone(a[me], b[me]))

    return processes.measure(make_case, calls=3, in_graph=False)


def _alone(a: torch.Tensor, b: torch.Tensor) -> Contender:
    action = partial(torch.matmul, a, b, out=empty(len(a), b.shape[1]))
    return Contender("cuBLAS with no communication", action, scale=1)
