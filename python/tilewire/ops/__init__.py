"""Common operations, each a plain tile kernel that runs on both back ends.

They take any library's arrays, run on the current stream, and return an array of the same library
or fill `out=`.
"""

from tilewire.ops._attention import attention
from tilewire.ops._grouped_matmul import grouped_matmul
from tilewire.ops._local_array import LocalArray
from tilewire.ops._matmul import matmul
from tilewire.ops._rows import layer_norm, rms_norm, softmax

__all__ = [
    "LocalArray",
    "attention",
    "grouped_matmul",
    "layer_norm",
    "matmul",
    "rms_norm",
    "softmax",
]
