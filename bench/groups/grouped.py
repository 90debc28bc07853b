"""`ops.grouped_matmul` beside torch's, and beside a loop of cuBLAS."""

import itertools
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


ROWS = {
    "grouped GEMM, {} groups of about {} x {} x {}".format(*shape): partial(grouped, *shape)
    for shape in [(8, 2048, 14336, 4096), (32, 512, 4096, 7168), (128, 128, 1536, 2048)]
}
