"""cuTile's samples, unedited, on Tilewire and on NVIDIA's cuTile.

`CUTILE_SAMPLES` names the folder that holds them. Their own shapes are too small to time.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from torch.nn import functional

import tilewire as ct
import tilewire.tune
from bench import mode, tensors, whole_gpu
from bench.case import Case, Contender, close_to
from bench.places import needed
from bench.row import Row, Unavailable
from bench.tensors import noise, product

# From a sample, the call to time.
Prepare = Callable[[ModuleType], Callable[[], torch.Tensor]]


def _imported(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def both_versions(name: str) -> tuple[ModuleType, ModuleType]:
    """A sample with Tilewire as its `cuda.tile`, and with cuTile."""
    path = Path(os.getenv("CUTILE_SAMPLES", ""), f"{name}.py")
    if mode.REHEARSAL or not path.is_file():
        raise Unavailable("needs a GPU, and cuTile's samples folder in CUTILE_SAMPLES")
    needed("cuda.tile")
    with mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        theirs = _imported(path)
    with (
        mock.patch.dict(sys.modules, {"cuda.tile": ct, "cuda.tile.tune": tilewire.tune}),
        mock.patch.object(sys.modules["cuda"], "tile", ct),
    ):
        return _imported(path), theirs


def measure(
    name: str, prepare: Prepare, expected: Callable[[], torch.Tensor], tolerance: float = 0.03
) -> Row:
    ours, theirs = map(prepare, both_versions(name))
    peer = Contender("cuTile", theirs, 1.0)
    return whole_gpu.measure(Case(ours, close_to(expected, tolerance), peer))


def vector_add(shape: tuple[int, ...], gathers: bool) -> Row:
    a, b = (noise(*shape, dtype=torch.float32) for _ in range(2))
    return measure("VectorAddition", lambda s: partial(s.vec_add, a, b, gathers), lambda: a + b, 0)


def transpose(dtype: torch.dtype) -> Row:
    x = noise(8192, 8192, dtype=dtype)
    return measure("Transpose", lambda s: partial(s.cutile_transpose, x), lambda: x.T, 0)


def matmul(dtype: torch.dtype, persistent: bool) -> Row:
    a, b = (noise(4096, 4096, dtype=dtype) for _ in range(2))
    return measure(
        "MatMul", lambda s: partial(s.cutile_matmul, a, b, persistent), partial(product, a, b)
    )


def batch_matmul(dtype: torch.dtype) -> Row:
    a, b = (noise(16, 2048, 2048, dtype=dtype) for _ in range(2))
    return measure(
        "BatchMatMul", lambda s: partial(s.bmm, a, b, torch.bfloat16), partial(product, a, b)
    )


def attention(width: int, causal: bool) -> Row:
    q, k, v = (noise(2, 16, 4096, width, dtype=torch.float16) for _ in "qkv")
    return measure(
        "AttentionFMHA",
        lambda s: partial(s.cutile_fmha, q, k, v, causal=causal),
        partial(tensors.attended, q, k, v, causal),
    )


def layer_norm(backward: bool) -> Row:
    x, gradient = noise(8192, 4096).requires_grad_(backward), noise(8192, 4096)
    weight, bias = noise(4096), noise(4096)

    def step(norm: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        y = norm(x, weight.to(x.dtype), bias.to(x.dtype), 1e-5)
        return torch.autograd.grad(y, x, gradient.to(x.dtype))[0] if backward else y

    def reference(x: torch.Tensor, *rest: object) -> torch.Tensor:
        return functional.layer_norm(x, weight.shape, *rest)

    return measure(
        "LayerNorm",
        lambda s: partial(step, s.cutile_layer_norm, x),
        lambda: step(reference, x.float()),
    )


def moe(tokens: int = 8192, experts: int = 8, n: int = 4096, k: int = 4096) -> Row:
    """Its gathering GEMM alone, since the sample sorts the tokens on the host."""
    x, w, weights = noise(tokens, k), noise(experts, n, k), noise(tokens, 1)
    ids = torch.randint(experts, (tokens, 1), device=x.device)

    def prepare(sample: ModuleType) -> Callable[[], torch.Tensor]:
        order = sample.moe_align_tile_size_torch(ids, 128, experts)
        out = tensors.empty(tokens, 1, n)

        def multiply() -> torch.Tensor:
            sample.invoke_fused_moe_kernel(x, w, out, weights, *order, True, 1, 128, 128, 64)
            return out[:, 0]

        return multiply

    def expected() -> torch.Tensor:
        return weights * sum(product(x, w[e].T) * (ids == e) for e in range(experts))

    return measure("MoE", prepare, expected)


def fft() -> Row:
    """Its tile holds the whole batch, which must therefore be small."""
    x = torch.view_as_complex(noise(4, 512, 2, dtype=torch.float32))

    def prepare(sample: ModuleType) -> Callable[[], torch.Tensor]:
        sample.make_twiddles = functools.cache(sample.make_twiddles)  # It runs on the host.
        return lambda: torch.view_as_real(sample.cutile_fft(x, (8, 8, 8))).flatten(1)

    return measure("FFT", prepare, lambda: torch.view_as_real(torch.fft.fft(x)).flatten(1), 0.01)


ROWS = {
    "VectorAddition, 2^26": partial(vector_add, (1 << 26,), False),
    "VectorAddition, 8192 x 8192, gathered": partial(vector_add, (8192, 8192), True),
    "Transpose, float16, 8192 x 8192": partial(transpose, torch.float16),
    "Transpose, float32, 8192 x 8192": partial(transpose, torch.float32),
    "MatMul, float16, 4096^3": partial(matmul, torch.float16, False),
    "MatMul, float16, 4096^3, persistent": partial(matmul, torch.float16, True),
    "MatMul, tf32, 4096^3": partial(matmul, torch.float32, False),
    "BatchMatMul, bfloat16, 16 of 2048^3": partial(batch_matmul, torch.bfloat16),
    "BatchMatMul, fp8, 16 of 2048^3": partial(batch_matmul, torch.float8_e4m3fn),
    "AttentionFMHA, 2 x 16 x 4096 x 64": partial(attention, 64, False),
    "AttentionFMHA, 2 x 16 x 4096 x 128, causal": partial(attention, 128, True),
    "LayerNorm, 8192 x 4096": partial(layer_norm, False),
    "LayerNorm and its gradient, 8192 x 4096": partial(layer_norm, True),
    "MoE, 8192 tokens x 4096 x 4096": moe,
    "FFT, 4 of 512": fft,
}
