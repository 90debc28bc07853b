"""Questions about the nodes of Inductor's graphs, and edits to them."""

from __future__ import annotations

from typing import Any

from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_map_only


def is_call(node: Any, *targets: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def shape_of(node: Node) -> Any:
    return node.meta["val"].shape


def are_equal(first: Any, second: Any) -> bool:
    """Of two sizes, without a guard on one that is dynamic."""
    return bool(statically_known_true(first == second))


def add_call(graph: Graph, target: Any, *args: Any) -> Node:
    node = graph.call_function(target, args)
    with V.fake_mode:
        node.meta["val"] = target(*tree_map_only(Node, lambda x: x.meta["val"], args))
    return node


def erase(node: Node) -> None:
    """With all that only it needed. Dead-code elimination would spare a collective."""
    if node.users or node.op != "call_function" or node._erased:
        return
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for each in inputs:
        erase(each)
