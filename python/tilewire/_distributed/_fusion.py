"""A pass of Inductor's: a collective of one of our groups, next to a matmul, becomes one operator.

It sees forward and backward graphs after their decomposition. There a matmul is `mm` or `addmm`
between reshapes, and a collective along another axis than the first has a split and a `cat`.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

from tilewire._distributed import _fused_operators as fused
from tilewire._distributed import _nodes, _padding
from tilewire._distributed._group import open_groups
from tilewire._distributed._nodes import add_call, are_equal, erase, is_call, shape_of

aten, collectives = torch.ops.aten, torch.ops._c10d_functional

_RESHAPES = aten.reshape.default, aten.view.default
_REARRANGEMENTS = (
    *_RESHAPES,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.cat.default,
    operator.getitem,
)
_PRODUCTS = aten.mm.default, aten.addmm.default
_HALVES = torch.float16, torch.bfloat16


class Fusion(CustomGraphPass):
    """Runs after the program's own pass, if it had set one."""

    def __init__(self, earlier: Any) -> None:
        self._earlier = (
            list(earlier) if isinstance(earlier, list | tuple) else [earlier] * bool(earlier)
        )

    def __call__(self, graph: Graph) -> None:
        for each in self._earlier:
            each(graph)
        sizes = _sizes_of_groups()
        # The reductions go first, since a product between two collectives can have only one.
        for target, fuse in [
            (collectives.reduce_scatter_tensor.default, _fuse_reduce_scatter),
            (collectives.all_reduce.default, _fuse_all_reduce),
            (collectives.all_gather_into_tensor.default, _fuse_all_gather),
        ]:
            for start in list(graph.find_nodes(op="call_function", target=target)):
                wait = next(iter(start.users), None)
                is_awaited = len(start.users) == 1 and is_call(
                    wait, collectives.wait_tensor.default
                )
                if is_awaited and (pes := sizes.get(start.args[-1], 1)) > 1:
                    _unpad_products_near(start, wait)
                    fuse(start, wait, pes)

    def uuid(self) -> Any:
        """Part of the key of a cached graph. None, as of a pass that has none, forbids caching."""
        theirs = [
            each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._earlier
        ]
        if None in theirs:
            return None
        files = __file__, fused.__file__, _nodes.__file__, _padding.__file__
        return get_hash_for_files(files, repr((theirs, _sizes_of_groups())))


def install() -> None:
    if not isinstance(earlier := config.post_grad_custom_post_pass, Fusion):
        config.post_grad_custom_post_pass = Fusion(earlier)


def _sizes_of_groups() -> dict[str, int]:
    return {group.group_name: group.size() for group in open_groups}


class _Product(NamedTuple):
    node: Node
    a: Node
    b: Node
    bias: Node | None


def _unpad_products_near(start: Node, wait: Node) -> None:
    """Those that feed the collective or read it, through steps that only rearrange or pad."""
    gathers = start.target is collectives.all_gather_into_tensor.default
    pending = [wait if gathers else start]
    products: set[Node] = set()
    while pending:
        node = pending.pop()
        for each in node.users if gathers else node.all_input_nodes:
            if is_call(each, *_PRODUCTS):
                if not gathers or each.args[-2] is node:
                    products.add(each)
            elif is_call(each, *_REARRANGEMENTS, *_padding.STEPS) and each not in pending:
                pending.append(each)
    for product in sorted(products):
        _padding.unpad(product)


def _as_product(node: Any, group: str) -> _Product | None:
    if not is_call(node, *_PRODUCTS) or node.kwargs:
        return None
    *bias, a, b = node.args
    value = node.meta["val"]
    # On a GPU the wider floats are better left to cuBLAS, which may be allowed TF32.
    dtypes = _HALVES if value.is_cuda else (*_HALVES, torch.float32, torch.float64)
    has_team = any(g.group_name == group and g._serves(value.device) for g in open_groups)
    if not has_team or value.dtype not in dtypes or (bias and len(shape_of(bias[0])) != 1):
        return None
    return _Product(node, a, b, bias[0] if bias else None)


def _regroups_rows(node: Any) -> bool:
    """Whether it is a reshape that leaves the last axis."""
    if not is_call(node, *_RESHAPES):
        return False
    before, after = shape_of(node.args[0]), shape_of(node)
    return len(before) > 1 and len(after) > 1 and are_equal(before[-1], after[-1])


def _rejoined(node: Any, pes: int) -> tuple[Node, int, int] | None:
    """For a `cat` of the `pes` equal parts of a tensor: that, and the axes of the two steps."""
    if not is_call(node, aten.cat.default) or node.kwargs or len(parts := node.args[0]) != pes:
        return None
    split: Any = parts[0].args[0] if is_call(parts[0], operator.getitem) else None
    if not is_call(split, aten.split.Tensor, aten.split_with_sizes.default) or split.kwargs:
        return None
    rank = len(shape_of(node))
    source, target = (*split.args, 0)[2] % rank, (*node.args, 0)[1] % rank
    is_whole = len(split.meta["val"]) == pes and all(
        is_call(part, operator.getitem)
        and part.args == (split, i)
        and are_equal(shape_of(part)[source], shape_of(parts[0])[source])
        for i, part in enumerate(parts)
    )
    return (split.args[0], source, target) if is_whole and max(source, target) < rank - 1 else None


def _feeds_only(node: Node, end: Node) -> bool:
    """Whether every path from `node` leads to `end`, through steps that only rearrange it."""
    return all(
        user is end or (is_call(user, *_REARRANGEMENTS) and _feeds_only(user, end))
        for user in node.users
    )


def _product_behind(node: Node, start: Node) -> _Product | None:
    """The product that `node` is a reshape of, if only the sum `start` needs it."""
    while _regroups_rows(node):
        node = node.args[0]
    product = _as_product(node, start.args[-1])
    return product if product and start.args[1] == "sum" and _feeds_only(node, start) else None


def _fuse_all_reduce(start: Node, wait: Node, _pes: int) -> None:
    if (product := _product_behind(start.args[0], start)) is None:
        return
    graph = start.graph
    # In the collective's place, so that the collectives keep their order.
    with graph.inserting_before(start):
        y = add_call(graph, fused.matmul_all_reduce, *product[1:], start.args[-1])
        if start.args[0] is not product.node:
            y = add_call(graph, aten.reshape.default, y, start.args[0].args[1])
    wait.replace_all_uses_with(y)
    erase(wait)


def _fuse_reduce_scatter(start: Node, wait: Node, pes: int) -> None:
    whole, axis, target = _rejoined(start.args[0], pes) or (start.args[0], 0, 0)
    if target != 0 or (product := _product_behind(whole, start)) is None:
        return
    rows = [-1] if whole is product.node else whole.args[1][:-1]
    with start.graph.inserting_before(start):
        args = *product[1:], rows, axis, start.args[-1]
        wait.replace_all_uses_with(add_call(start.graph, fused.matmul_reduce_scatter, *args))
    erase(wait)


def _products_of(node: Node, group: str) -> list[_Product]:
    """Those whose `a` is a reshape of `node`."""
    found = []
    for user in node.users:
        if _regroups_rows(user):
            found += _products_of(user, group)
        elif (product := _as_product(user, group)) and product.a is node:
            found.append(product)
    return found


def _fuse_all_gather(start: Node, wait: Node, pes: int) -> None:
    graph, group = start.graph, start.args[-1]
    joined = {wait: 0}
    for cat in {cat: None for split in wait.users for part in split.users for cat in part.users}:
        if (found := _rejoined(cat, pes)) and found[:2] == (wait, 0):
            joined[cat] = found[2]
    candidates = [(x, axis) for node, axis in joined.items() for x in _products_of(node, group)]
    if not candidates:
        return
    product, axis = min(candidates, key=lambda each: each[0].node)
    # The operator takes the place of the wait, so its other operands must be ready by then.
    if (late := _to_hoist(list(filter(None, product[2:])), wait)) is None:
        return
    for node in late:
        wait.prepend(node)
    keeps = not _feeds_only(wait, product.node)
    with graph.inserting_before(wait):
        both = add_call(
            graph, fused.all_gather_matmul, start.args[0], *product[2:], axis, keeps, group
        )
        product.node.replace_all_uses_with(add_call(graph, operator.getitem, both, 0))
        if keeps:
            wait.replace_all_uses_with(add_call(graph, operator.getitem, both, 1))
    erase(product.node)
    erase(wait)


def _to_hoist(operands: list[Node], place: Node) -> list[Node] | None:
    """What must move before `place` for `operands` to be known there, or None if that cannot."""
    late: set[Node] = set()
    while operands:
        node = operands.pop()
        if node < place or node in late:
            continue
        if node is place or node.is_impure():
            return None
        late.add(node)
        operands += node.all_input_nodes
    return sorted(late)
