"""`ops.all_reduce` and the fused GEMMs with a GPU for each process, beside NCCL and cuBLAS."""

from functools import cache, partial

import torch
from torch import distributed

from bench import collectives, mode, processes
from bench.case import Contender
from bench.collectives import HIDDEN, MODEL, ROW_COUNTS, TOKENS, WIDTH
from bench.tensors import empty


@cache
def group() -> distributed.ProcessGroup:
    return distributed.new_group(backend="gloo" if mode.REHEARSAL else "nccl")


def all_reduces(x: torch.Tensor) -> list[Contender]:
    total = x.clone()

    def theirs() -> torch.Tensor:
        distributed.all_reduce(total, group=group())
        return total

    return [processes.InPlace("NCCL", theirs, refill=partial(total.copy_, x))]


def all_gather_matmuls(shard: torch.Tensor, b: torch.Tensor) -> list[Contender]:
    a = empty(processes.COUNT * len(shard), shard.shape[1])
    c = empty(len(a), b.shape[1])

    def theirs() -> torch.Tensor:
        distributed.all_gather_into_tensor(a, shard, group())
        return torch.matmul(a, b, out=c)

    return [Contender("NCCL, then cuBLAS", theirs)]


def matmul_reduce_scatters(a: torch.Tensor, b: torch.Tensor) -> list[Contender]:
    c, share = empty(len(a), b.shape[1]), empty(len(a) // processes.COUNT, b.shape[1])

    def theirs() -> torch.Tensor:
        distributed.reduce_scatter_tensor(share, torch.matmul(a, b, out=c), group=group())
        return share

    return [Contender("cuBLAS, then NCCL", theirs)]


ROWS = {
    f"{name}, a GPU for each process": measure
    for name, measure in {
        **{
            f"all_reduce, {rows} x {WIDTH}": partial(collectives.all_reduce, rows, all_reduces)
            for rows in ROW_COUNTS
        },
        f"all_gather_matmul, {TOKENS} x {HIDDEN} x {MODEL} in all": partial(
            collectives.all_gather_matmul, all_gather_matmuls
        ),
        f"matmul_reduce_scatter, {TOKENS} x {MODEL} x {HIDDEN} in all": partial(
            collectives.matmul_reduce_scatter, matmul_reduce_scatters
        ),
    }.items()
}
