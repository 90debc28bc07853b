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
    """Of an `mm` or an `addmm`. It takes off all that it can, since some may be the program's."""
    a, b = given = product.args[-2:]
    for factors in (_unpadded(a), _unpadded(b)), (_unpadded(a), b), (a, _unpadded(b)):
        if factors != given and (smaller := _with_factors(product, *factors)) is not None:
            return unpad(smaller)
    return None


def _with_factors(product: Node, a: Any, b: Any) -> Node | None:
    """Puts the product of `a` and `b` in its place, if the graph uses no more of it than that."""
    (rows, depth), (other_depth, columns) = shape_of(a), shape_of(b)
    if product.kwargs or not are_equal(depth, other_depth):
        return None
    result = product
    for axis, size in enumerate((rows, columns)):
        while not are_equal(shape_of(result)[axis], size):
            if len(result.users) != 1 or not _takes_the_start(result := next(iter(result.users))):
                return None
    bias: Any = product.args[:-2]
    if bias and not _is_bias(bias[0], columns) and is_call(bias[0], aten.cat.default):
        bias = bias[0].args[0][:1] if _has_length(bias[0].args[0][0], columns) else bias
    if (bias and not _is_bias(bias[0], columns)) or not are_equal(shape_of(result)[0], rows):
        return None
    with product.graph.inserting_before(product):
        smaller = add_call(product.graph, product.target, *bias, a, b)
    result.replace_all_uses_with(smaller)
    erase(result)
    return smaller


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


def _is_bias(node: Node, columns: Any) -> bool:
    return _has_length(node, columns) or _has_length(node, 1)


def _has_length(node: Node, length: Any) -> bool:
    return len(shape_of(node)) == 1 and are_equal(shape_of(node)[0], length)
