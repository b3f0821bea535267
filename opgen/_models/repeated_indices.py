"""Finding the writes at indices that may name a place twice. Their kernels must see to it that the last value wins."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opgen_runtime.torch._backend import arguments_by_name, value_of

from .editing import CONVERSIONS, nodes_of
from .lowering import AtenGraph

aten = torch.ops.aten

_PARTS = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.slice, aten.select, aten.alias, aten.clone)
_ORDERS = (aten.topk, aten.sort)


def _kind(node: Any) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_single(it: Any) -> bool:
    value = value_of(it) if isinstance(it, Node) else it
    return not torch.is_tensor(value) or statically_known_true(value.numel() == 1)


def _all_differ(graph: AtenGraph, node: Any) -> bool:
    """As the positions in a cache do, which count on from some start."""
    if (known := graph.constants.get(node)) is not None:
        return known.unique().numel() == known.numel() and bool((known >= 0).all())
    if _is_single(node) or _kind(node) is aten.arange:
        return True
    if _kind(node) in (aten.add, aten.sub) and not node.kwargs:
        many = [it for it in node.args if not _is_single(it)]
        return len(many) == 1 and _all_differ(graph, many[0])
    is_widened = node.target in CONVERSIONS and not value_of(node.args[0]).is_floating_point()
    if _kind(node) in _PARTS or is_widened:
        return _all_differ(graph, node.args[0])
    return value_of(node).dim() == 1 and _is_an_order(node, 0)


def _is_an_order(node: Any, dim: int) -> bool:
    """Whether it is the indices of a sort or a top-k along that axis."""
    if len(node.args) != 2 or node.args[1] != 1 or _kind(source := node.args[0]) not in _ORDERS:
        return False
    return (arguments_by_name(source.target, source.args, source.kwargs)["dim"] - dim) % value_of(node).dim() == 0


def mark_repeated_indices(graph: AtenGraph) -> None:
    for write in nodes_of(graph, aten.index_copy.default, aten.scatter.src):
        dim, index = write.args[1:3]
        write.meta["may_repeat"] = not (_all_differ(graph, index) or _is_an_order(index, dim))  # type: ignore[arg-type]
    for write in nodes_of(graph, aten.index_put.default, aten._unsafe_index_put.default):
        indices = (it for it in write.args[1] if it is not None)  # type: ignore[union-attr]
        many = [it for it in indices if not _is_single(it)]
        write.meta["may_repeat"] = not all(_all_differ(graph, it) for it in many)
