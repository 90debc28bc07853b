"""`tilewire.ops` as PyTorch operators, which `torch.compile` can trace, and parallel layers.

The products and the collectives have derivatives. Their gradients are of the sum of every PE's
loss, as in `torch.distributed.nn`.
"""

from tilewire.torch._communicating import (
    all_gather,
    all_gather_matmul,
    all_reduce,
    all_reduce_rms_norm,
    all_to_all,
    matmul_all_reduce,
    matmul_reduce_scatter,
    moe,
    reduce_scatter,
    ring_attention,
)
from tilewire.torch._linear import ColumnParallelLinear, RowParallelLinear
from tilewire.torch._local import attention, grouped_matmul, layer_norm, matmul, rms_norm, softmax

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all",
    "attention",
    "grouped_matmul",
    "layer_norm",
    "matmul",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "moe",
    "reduce_scatter",
    "ring_attention",
    "rms_norm",
    "softmax",
]
