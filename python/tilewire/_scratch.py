"""Memory of Tilewire's own, for a launch's scratch and for results that no library allocates."""

from __future__ import annotations

import math

from tilewire import _core
from tilewire._dtypes import DType
from tilewire._interop import row_major_strides
from tilewire._strided_array import element_bytes


def allocate(shape: tuple[int, ...], dtype: DType, gpu: int | None, stream: int) -> _core.Array:
    """Packed memory for use on `stream`."""
    layout = _core.Array(0, dtype, shape, row_major_strides(shape), gpu, False)
    size = math.prod(shape) * element_bytes(dtype)
    if gpu is not None:
        return _core.allocate_on_gpu(layout, size, stream)
    return _core.allocate_on_host(layout, size)
