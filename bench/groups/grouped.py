"""`ops.grouped_matmul` beside torch's, and beside a loop of cuBLAS."""

import itertools
import math
import random
from functools import partial

import torch

from bench import tensors, whole_gpu
from bench.case import Case, Contender, close_to
from bench.mode import counted, sized
from bench.row import Row
from bench.tensors import empty, noise
from tilewire import ops


def grouped(groups: int, rows: int, n: int, k: int) -> Row:
    groups, rows, n, k = counted(groups), sized(rows), sized(n), sized(k)
    dice = random.Random(0)
    heights = [dice.randint(rows * 3 // 4, rows * 5 // 4) for _ in range(groups)]
    a, b = noise(sum(heights), k), noise(groups, n, k).mT
    c, looped = empty(len(a), n), empty(len(a), n)
    ends = torch.tensor(list(itertools.accumulate(heights)), dtype=torch.int32, device=a.device)
    products = list(zip(a.split(heights), b, looped.split(heights), strict=True))

    def loop() -> torch.Tensor:
        for x, w, out in products:
            torch.mm(x, w, out=out)
        return looped

    case = Case(
        partial(ops.grouped_matmul, a, b, ends, out=c),
        close_to(lambda: torch.cat([tensors.product(x, w) for x, w, _ in products])),
        Contender("torch._grouped_mm", lambda: torch._grouped_mm(a, b, ends), 1.0),
        Contender("a loop of cuBLAS", loop, 1.0),
    )
    row = whole_gpu.measure(case).with_rate("TFLOP/s", 2 * a.numel() * n / 1e12)
    row.family = "grouped GEMM", 1.1
    return row


def listed(groups: int, unit: int) -> Row:
    """Each product has its own M, N and K, which are multiples of `unit`."""
    dice = random.Random(0)
    shapes = [
        [sized(dice.randrange(1024, 4096, unit)) for _ in "mnk"] for _ in range(counted(groups))
    ]
    a, b = [noise(m, k) for m, _, k in shapes], [noise(n, k).T for _, n, k in shapes]

    def outputs() -> list[torch.Tensor]:
        return [empty(m, n) for m, n, _ in shapes]

    def ours(in_shared: bool, out: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(ops.grouped_matmul(a, b, maps_in_shared=in_shared, out=out))

    def loop(out: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(torch.mm(x, w, out=c) for x, w, c in zip(a, b, out, strict=True))

    def check(results: tuple[torch.Tensor, ...]) -> None:
        for x, w, c in zip(a, b, results, strict=True):
            tensors.assert_close(c, tensors.product(x, w))

    case = Case(
        partial(ours, False, outputs()),
        check,
        Contender("a loop of cuBLAS", partial(loop, outputs())),
        Contender("with maps_in_shared", partial(ours, True, outputs())),
    )
    return whole_gpu.measure(case).with_rate("TFLOP/s", 2 * sum(map(math.prod, shapes)) / 1e12)


ROWS = {
    "grouped GEMM, {} groups of about {} x {} x {}".format(*shape): partial(grouped, *shape)
    for shape in [(8, 2048, 14336, 4096), (32, 512, 4096, 7168), (128, 128, 1536, 2048)]
} | {
    f"listed GEMM, 16 shapes in multiples of {unit}": partial(listed, 16, unit) for unit in (64, 8)
}
