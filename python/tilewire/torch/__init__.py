"""`tilewire.ops` as PyTorch operators, which `torch.compile` can trace, and parallel layers.

Most have derivatives. The gradients are of the sum of every PE's loss, as in
`torch.distributed.nn`. Importing this also registers the backend "tilewire" of `torch.distributed`.
"""

import _tilewire_backend
from tilewire.torch._all_reduce_rms_norm import all_reduce_rms_norm
from tilewire.torch._attention import attention, paged_attention
from tilewire.torch._communicating import all_gather, all_reduce, all_to_all, reduce_scatter
from tilewire.torch._decoding import matmul_all_reduce_rms_norm, sharded_paged_attention
from tilewire.torch._linear import ColumnParallelLinear, RowParallelLinear
from tilewire.torch._moe import Dispatched, moe, moe_combine, moe_dispatch
from tilewire.torch._products import (
    all_gather_matmul,
    grouped_matmul,
    matmul,
    matmul_all_reduce,
    matmul_reduce_scatter,
)
from tilewire.torch._ring_attention import ring_attention
from tilewire.torch._rows import layer_norm, rms_norm, softmax
from tilewire.torch._styles import ColwiseParallel, RowwiseParallel

__all__ = [
    "ColumnParallelLinear",
    "ColwiseParallel",
    "Dispatched",
    "RowParallelLinear",
    "RowwiseParallel",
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
    "matmul_all_reduce_rms_norm",
    "matmul_reduce_scatter",
    "moe",
    "moe_combine",
    "moe_dispatch",
    "paged_attention",
    "reduce_scatter",
    "ring_attention",
    "rms_norm",
    "sharded_paged_attention",
    "softmax",
]

_tilewire_backend.register()
