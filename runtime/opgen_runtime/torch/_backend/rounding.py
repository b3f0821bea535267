"""Sparing values of f16 and bf16 the roundings that only storing them would cause, where that costs next to no memory.

A sum that cancels, as a gradient's often does, magnifies such a rounding. Within a region, a conversion that the model
did not write keeps the bits of f32.
"""

import torch
from torch.fx import Graph, Node

from ..._revisions import in_force
from .aten import VIEWS
from .rewrites import added
from .values import is_written, nominal_size, origin, tensors_of, value_of

aten = torch.ops.aten

_CONVERSIONS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_TAG = "partitioner_tag"


def _is_narrow(node: Node) -> bool:
    return any(it.dtype in (torch.float16, torch.bfloat16) for it in tensors_of(node))


def widened(graph: Graph, node: Node) -> list[Node]:
    """Let its readers read it by way of f32. Gives the two conversions, or none if the node has no bits to lose."""
    is_rounded = node.target in _CONVERSIONS and is_written(node)
    if is_rounded or not _is_narrow(node) or not in_force("values stored for broadcasting are not rounded"):
        return []
    wide = added(graph, node, aten._to_copy.default, node, dtype=torch.float32)
    narrow = added(graph, node, aten._to_copy.default, wide, dtype=value_of(node).dtype)
    wide.prepend(node)
    node.replace_all_uses_with(narrow, lambda it: it is not wide)
    for it in (wide, narrow):
        it.meta["original_aten"] = node.meta.get("original_aten") or node.target
    return [wide, narrow]


def _statistics(graph: Graph) -> set[Node]:
    """The means and variances of norms, and what a norm derives from them that is no larger."""
    found: set[Node] = set()
    for node in graph.nodes:
        sources = (it for it in node.all_input_nodes if it in found and origin(it) == origin(node))
        is_first = node.target is aten.var_mean.correction and not is_written(node)
        if is_first or any(nominal_size(node) <= nominal_size(it) for it in sources):
            found.add(node)
    return found


def _redo_in_backward(graph: Graph, node: Node, copies: dict[Node, Node]) -> None:
    """With the views through which the backward pass reads it. Copies that nothing reads end up in neither graph."""
    with graph.inserting_after(node):
        copy = copies[node] = graph.node_copy(node, lambda it: copies.get(it, it))
    copy.meta[_TAG] = "must_be_in_backward"
    for user in list(node.users):
        if user.meta.get(_TAG) == "is_backward":
            user.replace_input_with(node, copy)
        elif user.target in VIEWS:
            _redo_in_backward(graph, user, copies)


def spare_roundings(joint: Graph) -> None:
    """Have the backward pass round a norm's statistics for itself, and compute a power from its saved operands."""
    if not in_force("gradients read unrounded statistics and powers"):
        return
    statistics = _statistics(joint)
    for node in list(joint.nodes):
        is_cheap = node.target is aten.pow.Tensor_Tensor or (node in statistics and node.target in _CONVERSIONS)
        if is_cheap and _is_narrow(node) and node.meta.get(_TAG) == "is_forward" and "recompute" not in node.meta:
            _redo_in_backward(joint, node, {})
