"""Kernels that read each byte once, beside a copy and beside torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import tilewire as ct
from bench import kernels, tensors, whole_gpu
from bench.case import Case, Contender, close_to
from bench.mode import counted, sized
from bench.row import Row
from bench.tensors import noise
from tilewire import ops

TARGET = 0.92
ROW_COUNT = 32768
WIDTHS = range(1024, 16384 + 1, 512)
EPS = 1e-5

Function = Callable[..., torch.Tensor]

# Ours, torch's, and how many vectors they take after `x`.
ROW_FUNCTIONS: dict[str, tuple[Function, Function, int]] = {
    "RMSNorm": (
        partial(ops.rms_norm, eps=EPS),
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, EPS),
        1,
    ),
    "LayerNorm": (
        partial(ops.layer_norm, eps=EPS),
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias, EPS),
        2,
    ),
    "softmax": (ops.softmax, partial(torch.softmax, dim=-1), 0),
}


def copy_of(x: torch.Tensor, moved: int) -> Contender:
    action = partial(torch.empty_like(x).copy_, x)
    return Contender("a copy of as many bytes", action, TARGET, scale=moved / (2 * x.nbytes))


def along_rows(name: str, width: int) -> Row:
    ours, theirs, vectors = ROW_FUNCTIONS[name]
    x = noise(sized(ROW_COUNT), sized(width))
    args = x, *(noise(x.shape[1]) for _ in range(vectors))
    case = Case(
        partial(ours, *args, out=torch.empty_like(x)),
        close_to(lambda: theirs(*(each.float() for each in args))),
        copy_of(x, 2 * x.nbytes),
        Contender("torch", partial(theirs, *args)),
    )
    return whole_gpu.measure(case).with_rate("TB/s", 2 * x.nbytes / 1e12)


def worst_width(name: str) -> Row:
    rows = {width: along_rows(name, width) for width in WIDTHS[: counted(len(WIDTHS))]}

    def beside_a_copy(width: int) -> float:
        return (rows[width].comparisons[0].seconds or 0) / rows[width].seconds

    worst = min(rows, key=beside_a_copy)
    rows[worst].notes["width"] = worst
    return rows[worst]


def vector_add(length: int, tile: int = 1024) -> Row:
    a, b = (noise(sized(length), dtype=torch.float32) for _ in range(2))
    c = tensors.empty(len(a), dtype=a.dtype)
    case = Case(
        whole_gpu.launcher((ct.cdiv(len(a), tile),), kernels.vector_add, a, b, c, tile, result=c),
        close_to(lambda: a + b, 0),
        copy_of(a, 3 * a.nbytes),
        Contender("torch", partial(torch.add, a, b, out=torch.empty_like(a))),
    )
    return whole_gpu.measure(case).with_rate("TB/s", 3 * a.nbytes / 1e12)


ROWS = {
    "vector add, 2^26 float32": partial(vector_add, 1 << 26),
    **{
        f"{name}, {ROW_COUNT} x {width}": partial(along_rows, name, width)
        for width in (4096, 8192)
        for name in ROW_FUNCTIONS
    },
    **{f"{name}, the worst of 31 widths": partial(worst_width, name) for name in ROW_FUNCTIONS},
}
