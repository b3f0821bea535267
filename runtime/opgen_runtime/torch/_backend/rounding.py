"""Keeping the backward pass from reading values that were rounded to f16 or bf16 only to be saved.

A gradient that cancels magnifies that rounding. Where it costs next to no memory, the backward pass gets a copy of the
node that rounds, which within a region keeps the bits of f32.
"""

import torch
from torch.fx import Graph, Node

from ..._revisions import in_force
from .aten import VIEWS
from .values import is_written, nominal_size, origin, tensors_of

aten = torch.ops.aten

_CONVERSIONS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_TAG = "partitioner_tag"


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
    """Of a norm's statistics, which are small, and of a power, whose operands are saved anyway."""
    if not in_force("gradients read unrounded statistics and powers"):
        return
    statistics = _statistics(joint)
    for node in list(joint.nodes):
        is_cheap = node.target is aten.pow.Tensor_Tensor or (node in statistics and node.target in _CONVERSIONS)
        is_narrow = any(it.dtype in (torch.float16, torch.bfloat16) for it in tensors_of(node))
        if is_cheap and is_narrow and node.meta.get(_TAG) == "is_forward" and "recompute" not in node.meta:
            _redo_in_backward(joint, node, {})
