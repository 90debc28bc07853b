"""`ops.all_reduce` and the fused GEMMs, beside the operators of PyTorch's symmetric memory."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import distributed
from torch.distributed import _symmetric_memory

import tilewire as ct
from bench import collectives, mode, processes
from bench.case import Contender
from bench.collectives import HIDDEN, MODEL, ROW_COUNTS, TOKENS, WIDTH, MakePeers

THEIRS = torch.ops.symm_mem
FUSED_TARGET = 1.2


def group() -> str:
    return distributed.group.WORLD.group_name


def symmetric(shape: Sequence[int]) -> torch.Tensor:
    tensor = _symmetric_memory.empty(shape, dtype=torch.bfloat16, device="cuda")
    _symmetric_memory.rendezvous(tensor, group())
    return tensor


@cache
def buffer_of(_operator: str) -> torch.Tensor:
    """All rows use its start."""
    return symmetric((max(ROW_COUNTS), WIDTH))


def registered(world: ct.comm.World, shape: Sequence[int]) -> torch.Tensor:
    if mode.REHEARSAL:
        return torch.from_dlpack(world.empty(shape, torch.bfloat16))
    world.register(tensor := symmetric(shape))
    return tensor


def from_symmetric_memory(in_place: bool, x: torch.Tensor) -> list[Contender]:
    """One shot cannot work in place, so it has a plain result either way."""
    target = 1.5 if len(x) == 1 else 1.0
    read, replaced = (buffer_of(name)[: len(x)].copy_(x) for name in ("one shot", "two shots"))
    one_shot = partial(THEIRS.one_shot_all_reduce_out, read, "sum", group(), torch.empty_like(x))
    two_shot = partial(THEIRS.two_shot_all_reduce_, replaced, "sum", group())
    if not in_place:
        out = torch.empty_like(x)
        two_shot = partial(THEIRS.two_shot_all_reduce_out, replaced, "sum", group(), out)
    refill = partial(replaced.copy_, x)
    return [
        Contender("one_shot_all_reduce", one_shot, target),
        processes.InPlace("two_shot_all_reduce", two_shot, target, refill=refill),
    ]


def from_plain_memory(x: torch.Tensor) -> list[Contender]:
    """They copy `x` into symmetric memory, and write a plain result."""
    first, second = (buffer_of(name)[: len(x)] for name in ("one shot", "two shots"))
    outs = torch.empty_like(x), torch.empty_like(x)
    one_shot = partial(THEIRS.one_shot_all_reduce_copy_out, first, x, "sum", group(), outs[0])

    def two_shot() -> torch.Tensor:
        return THEIRS.two_shot_all_reduce_out(second.copy_(x), "sum", group(), outs[1])

    return [
        Contender("one_shot_all_reduce_copy", one_shot, 1.0),
        Contender("a copy, then two_shot_all_reduce", two_shot, 1.0),
    ]


def all_gather_matmuls(shard: torch.Tensor, b: torch.Tensor) -> list[Contender]:
    def theirs() -> torch.Tensor:
        _, (result,) = THEIRS.fused_all_gather_matmul(shard, [b], 0, group(), return_A=False)
        return result

    return [Contender("fused_all_gather_matmul", theirs, FUSED_TARGET)]


def matmul_reduce_scatters(a: torch.Tensor, b: torch.Tensor) -> list[Contender]:
    theirs = partial(THEIRS.fused_matmul_reduce_scatter, a, b, "sum", 0, group())
    return [Contender("fused_matmul_reduce_scatter", theirs, FUSED_TARGET)]


def on_gpus(make_peers: MakePeers) -> MakePeers:
    return (lambda *inputs: []) if mode.REHEARSAL else make_peers


SPLIT = HIDDEN // processes.COUNT
ROWS = {
    processes.label(name): measure
    for name, measure in {
        f"all_gather_matmul, {TOKENS} x {SPLIT} x {MODEL}": partial(
            collectives.all_gather_matmul, on_gpus(all_gather_matmuls)
        ),
        f"matmul_reduce_scatter, {TOKENS} x {MODEL} x {SPLIT}": partial(
            collectives.matmul_reduce_scatter, on_gpus(matmul_reduce_scatters)
        ),
        **{
            f"all_reduce, {rows} x {WIDTH}{place}": partial(
                collectives.all_reduce, rows, on_gpus(make_peers), *options
            )
            for place, make_peers, *options in [
                ("", from_plain_memory),
                (" from symmetric memory", partial(from_symmetric_memory, False), registered),
                (" in place, symmetric", partial(from_symmetric_memory, True), registered, True),
            ]
            for rows in ROW_COUNTS
        },
    }.items()
}
