"""`ops.all_reduce_rms_norm` beside its three steps, and a large `ops.all_reduce` beside a copy."""

from functools import partial

import torch
from torch.nn import functional

import tilewire as ct
from bench import partitions, tensors
from bench.case import Case, Contender, close_to, copy_of
from bench.mode import sized
from bench.row import Row
from bench.tensors import noise
from tilewire import ops

WIDTH = 8192
LARGE_ROWS = 3072  # 48 MiB
EPS = 1e-6

Pair = tuple[torch.Tensor, torch.Tensor]


def with_rms_norm(pes: int, rows: int) -> Row:
    shape = sized(rows), sized(WIDTH)
    terms, residuals, weight = noise(pes, *shape), noise(pes, *shape), noise(shape[1])

    def make_case(world: ct.comm.World) -> Case:
        x, residual = terms[world.my_pe], residuals[world.my_pe]
        reduced, summed, *out = (torch.empty_like(x) for _ in range(4))

        def unfused() -> Pair:
            torch.add(ops.all_reduce(x, out=reduced), residual, out=summed)
            return functional.rms_norm(summed, weight.shape, weight, EPS), summed

        def check(result: Pair) -> None:
            total = terms.float().sum(0) + residual
            normed = functional.rms_norm(total, weight.shape, weight.float(), EPS)
            tensors.assert_close(result[1], total)
            # A large weight magnifies the rounding of the sum.
            tensors.assert_close(result[0], normed, 2 * tensors.ROUNDING)

        ours = partial(ops.all_reduce_rms_norm, x, residual, weight, EPS, out=tuple(out))
        target = 1.3 if rows <= 128 else None
        return Case(ours, check, Contender("all_reduce, torch's add and RMSNorm", unfused, target))

    return partitions.measure(pes, make_case, calls=50)


def large(pes: int, is_symmetric: bool) -> Row:
    terms = noise(pes, sized(LARGE_ROWS), sized(WIDTH))
    check = close_to(lambda: terms.sum(0, dtype=torch.float32))

    def make_case(world: ct.comm.World) -> Case:
        x = terms[world.my_pe]
        if is_symmetric:
            mine, out = (torch.from_dlpack(world.empty(x.shape, x.dtype)) for _ in range(2))
            ours = partial(ops.all_reduce, mine.copy_(x), out=out)
        else:
            ours = partial(ops.all_reduce, x, out=torch.empty_like(x))
        return Case(ours, check, copy_of(x.nbytes, 0.8))

    row = partitions.measure(pes, make_case, calls=10)
    return row.with_rate("TB/s in all", 2 * terms.nbytes / 1e12)


ROWS = {
    partitions.label(name, pes): measure
    for pes in (4, 8)
    for name, measure in {
        **{
            f"all_reduce_rms_norm, {rows} x {WIDTH}": partial(with_rms_norm, pes, rows)
            for rows in (1, 8, 32, 128, 512)
        },
        "all_reduce, 48 MiB": partial(large, pes, False),
        "all_reduce, 48 MiB, symmetric": partial(large, pes, True),
    }.items()
}
