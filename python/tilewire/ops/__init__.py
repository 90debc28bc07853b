"""Common operations, each made of plain tile kernels that run on both back ends.

They take any library's arrays, run on the current stream, and return an array of the same library
or fill `out=`. Those that communicate are called by every member of `team=`, or of the world.
They record no gradients, and refuse a tensor that needs them: `tilewire.torch` is for those.
"""

from tilewire.ops import _replay
from tilewire.ops._all_gather_matmul import all_gather_matmul
from tilewire.ops._all_reduce import all_reduce
from tilewire.ops._all_reduce_rms_norm import all_reduce_rms_norm
from tilewire.ops._attention import attention
from tilewire.ops._attention_backward import attention_backward
from tilewire.ops._broadcast import broadcast
from tilewire.ops._exchange import all_gather, all_to_all, reduce_scatter
from tilewire.ops._grouped_matmul import grouped_matmul
from tilewire.ops._local_array import LocalArray
from tilewire.ops._matmul import matmul
from tilewire.ops._matmul_all_reduce_rms_norm import matmul_all_reduce_rms_norm
from tilewire.ops._matmul_reduce import matmul_all_reduce, matmul_reduce_scatter
from tilewire.ops._moe import Dispatched, moe_combine, moe_dispatch
from tilewire.ops._moe_layer import moe
from tilewire.ops._paged_attention import paged_attention
from tilewire.ops._point_to_point import connect, recv, send
from tilewire.ops._ring_attention import ring_attention
from tilewire.ops._rows import layer_norm, rms_norm, softmax
from tilewire.ops._rows_backward import layer_norm_backward, rms_norm_backward, softmax_backward
from tilewire.ops._sharded_paged_attention import sharded_paged_attention

__all__ = [
    "Dispatched",
    "LocalArray",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all",
    "attention",
    "attention_backward",
    "broadcast",
    "connect",
    "grouped_matmul",
    "layer_norm",
    "layer_norm_backward",
    "matmul",
    "matmul_all_reduce",
    "matmul_all_reduce_rms_norm",
    "matmul_reduce_scatter",
    "moe",
    "moe_combine",
    "moe_dispatch",
    "paged_attention",
    "recv",
    "reduce_scatter",
    "ring_attention",
    "rms_norm",
    "rms_norm_backward",
    "send",
    "sharded_paged_attention",
    "softmax",
    "softmax_backward",
]

globals().update(
    {name: _replay.with_plan_cache(globals()[name]) for name in __all__ if name.islower()}
)
