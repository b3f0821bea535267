"""Finding and adding nodes in a model's ATen graph."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opgen_runtime.torch._backend import tensors_of, value_of

from .lowering import AtenGraph

CONVERSIONS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)


def is_map(node: Node) -> bool:
    return node.target in CONVERSIONS or torch.Tag.pointwise in getattr(node.target, "tags", ())


def added(graph: AtenGraph, like: Node, target: Any, *args: Any) -> Node:
    """A new node before `like`."""
    with graph.graph.inserting_before(like), tensors_of(like)[0].fake_mode:
        node = graph.graph.call_function(target, args)
        node.meta = like.meta | {"val": target(*map_arg(args, value_of))}
    return node


def constant(graph: AtenGraph, like: Node, value: torch.Tensor | None) -> Node | None:
    if value is None:
        return None
    with graph.graph.inserting_before(like), tensors_of(like)[0].fake_mode:
        node = graph.graph.placeholder("constant")
        node.meta["val"] = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
    graph.constants[node] = value
    return node


def nodes_of(graph: AtenGraph, *targets: Any) -> list[Node]:
    graph.prune()
    return [it for it in graph.graph.nodes if it.target in targets]
