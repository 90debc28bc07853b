"""`ops.attention` beside cuDNN and torch's flash attention."""

from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import mode, tensors, whole_gpu
from bench.case import Case, Contender, close_to
from bench.mode import counted, sized
from bench.row import Row
from tilewire import ops

BATCH, HEADS, LENGTH, WIDTH = 4, 32, 8192, 128


def operands() -> list[torch.Tensor]:
    return [tensors.noise(counted(BATCH), counted(HEADS), sized(LENGTH), WIDTH) for _ in "qkv"]


def attention(causal: bool) -> Row:
    q, k, v = operands()

    def theirs(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.MATH if mode.REHEARSAL else backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    case = Case(
        partial(ops.attention, q, k, v, causal, out=torch.empty_like(q)),
        close_to(partial(tensors.attended, q, k, v, causal)),
        Contender("cuDNN", partial(theirs, SDPBackend.CUDNN_ATTENTION), 0.9),
        Contender("torch's flash", partial(theirs, SDPBackend.FLASH_ATTENTION)),
    )
    work = (2 if causal else 4) * q.numel() * k.shape[2]
    return whole_gpu.measure(case).with_rate("TFLOP/s", work / 1e12)


NAME = f"attention, {BATCH} x {HEADS} x {LENGTH} x {WIDTH}"
ROWS = {NAME: partial(attention, False), f"{NAME}, causal": partial(attention, True)}
