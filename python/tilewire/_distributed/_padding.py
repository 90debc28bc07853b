"""Undoes Inductor's padding of a matmul to aligned sizes.

It pads where its own timing favours that, so the ranks may differ. They must fuse alike.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from tilewire._distributed._nodes import add_call, are_equal, erase, is_call, shape_of

aten = torch.ops.aten

STEPS = aten.constant_pad_nd.default, aten.slice.Tensor


def unpad(product: Node) -> None:
    """Of an `mm` or an `addmm`. One that is not padded stays as it is."""
    *bias, a, b = product.args
    a, b = _unpadded(a), _unpadded(b)
    (rows, depth), (other_depth, columns) = shape_of(a), shape_of(b)
    if (a, b) == product.args[-2:] or product.kwargs or not are_equal(depth, other_depth):
        return
    result = product
    for axis, size in enumerate((rows, columns)):
        while not are_equal(shape_of(result)[axis], size):
            if len(result.users) != 1 or not _takes_the_start(result := next(iter(result.users))):
                return
    if bias and not _is_vector(bias[0], columns):
        bias = bias[0].args[0][:1] if is_call(bias[0], aten.cat.default) else bias
        if not _is_vector(bias[0], columns):
            return
    if are_equal(shape_of(result)[0], rows):
        with product.graph.inserting_before(product):
            result.replace_all_uses_with(add_call(product.graph, product.target, *bias, a, b))
        erase(result)


def _unpadded(operand: Any) -> Any:
    """Without any zeros behind its rows and columns."""
    if not is_call(operand, aten.constant_pad_nd.default) or operand.kwargs:
        return operand
    source, widths, *value = operand.args
    is_plain = all(isinstance(each, int) and each >= 0 for each in widths)
    return source if is_plain and not any((*widths[::2], *value)) else operand


def _takes_the_start(node: Node) -> bool:
    is_slice = is_call(node, aten.slice.Tensor) and not node.kwargs
    return is_slice and node.args[2:3] in [(0,), (None,)] and node.args[4:] in [(), (1,)]


def _is_vector(node: Any, length: Any) -> bool:
    return len(shape_of(node)) == 1 and are_equal(shape_of(node)[0], length)
