"""Changes to an ATen graph that leave its results, their strides and their aliases as they were."""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_arg
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ..._graph import postorder
from ..._revisions import in_force
from .aten import VIEWS
from .choices import is_translated, why_left
from .values import SYMBOLS, identity, is_mutating, is_written, name_of, tensors_of, value_of

aten = torch.ops.aten

_MEASURES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)
_COPIES = (aten.clone.default, aten._to_copy.default, aten.cat.default)
# These see where a tensor lies in its storage.
_PRYING = (aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default)
# These refuse an offset that is no multiple of their wider elements.
_REINTERPRETING = (aten.view.dtype, aten.view_copy.dtype, aten.view_as_complex.default)


def _may_alias(node: Node) -> bool:
    """Whether its result may share an argument's memory."""
    schema = getattr(node.target, "_schema", None)
    return node.target in VIEWS or schema is None or any(it.alias_info for it in schema.returns)


def sharing_memory(values: Any) -> set[Node]:
    """The nodes among nested values, and those whose memory they may share."""
    nodes: list[Node] = []
    map_arg(values, nodes.append)
    return set(postorder(nodes, lambda it: it.all_input_nodes if _may_alias(it) else ()))


def returned_nodes(graph: Graph) -> set[Node]:
    """The nodes whose memory the caller may get."""
    return sharing_memory(graph.output_node().args)


def _is_pure(graph: Graph) -> bool:
    return not any(is_mutating(it) or it.target in _PRYING for it in graph.nodes)


def _before_updates(graph: Graph) -> list[Node]:
    """Without the copies into inputs with which it ends."""
    nodes = [it for it in graph.nodes if it.op != "output"]
    while nodes and nodes[-1].target is aten.copy_.default and nodes[-1].all_input_nodes[0].op == "placeholder":
        nodes.pop()
    return nodes


def merge_repeats(graph: Graph) -> None:
    """Compute equal nodes once. torch's own pass would also merge some random draws."""
    if any(map(is_mutating, _before_updates(graph))):
        return
    returned, first = returned_nodes(graph), dict[str, Node]()
    for node in list(graph.nodes):
        if node.op == "call_function" and is_translated(node.target) and node not in returned:
            # A checkpoint marks the nodes that it recomputes.
            key = repr((node.target, node.args, node.kwargs, is_written(node), node.meta.get("recompute")))
            if first.setdefault(key, node) is not node:
                node.replace_all_uses_with(first[key])
                graph.erase_node(node)


def _layout(node: Node) -> list[tuple]:
    return [(it.dtype, it.device, identity(it.shape), identity(it.stride())) for it in tensors_of(node)]


def _realigns(copy: Node, source: Node) -> bool:
    """Whether torch needs the copy for its offset of 0. The source's may be another in each call."""
    if not in_force("copies that realign memory are kept"):
        return False
    readers = postorder(copy.users, lambda it: list(it.users) if _may_alias(it) or it.target in _COPIES else ())
    is_offset = identity([value_of(source).storage_offset()]) != (0,)
    return any(it.target in _REINTERPRETING or (is_offset and _needs_alignment(it)) for it in readers)


def _needs_alignment(node: Node) -> bool:
    """A GPU's attention does, and a kernel of the user's may."""
    return "attention" in name_of(node.target) or getattr(node.target, "namespace", "aten") not in ("aten", "prims")


def _drop_copies(graph: Graph) -> None:
    """Dropout in evaluation is one, as is joining keys to an empty cache."""
    returned = returned_nodes(graph)
    for node in list(graph.nodes):
        if node.target in _COPIES and node not in returned and not node.kwargs.get("pin_memory"):
            tensors = [it for it in node.all_input_nodes if _layout(it) == _layout(node)]
            if not tensors or value_of(tensors[0]).is_neg() or value_of(tensors[0]).is_conj():
                continue
            if not _realigns(node, tensors[0]):
                node.replace_all_uses_with(tensors[0])


def _compute_extents(graph: Graph) -> None:
    """From the graph's symbols, so that no tensor is stored only to be measured."""
    given = [it for it in graph.find_nodes(op="placeholder") if isinstance(value_of(it), torch.SymInt)]
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    known: dict[Any, Any] = {value_of(it).node.expr: Proxy(it, tracer) for it in given}
    for node in list(graph.nodes):
        if node.target in _MEASURES and isinstance(value_of(node), torch.SymInt):
            expression = value_of(node).node.expr
            if expression.free_symbols and expression.free_symbols <= known.keys():
                with graph.inserting_before(node):
                    computed = sympy_interp(PythonReferenceAnalysis, known, expression).node
                computed.meta["val"] = value_of(node)
                node.replace_all_uses_with(computed)


def _hoist_numbers(graph: Graph) -> None:
    """Constants, and arithmetic on extents, go first, so that they hold back no region."""
    early = set(graph.find_nodes(op="placeholder"))
    body = [it for it in graph.nodes if it not in early]
    first = None
    for node in body:
        is_number = isinstance(value_of(node), SYMBOLS) or getattr(node.target, "__module__", "") == "_operator"
        is_number = is_number and node.target is not aten._local_scalar_dense.default and not tensors_of(node)
        if node.op == "get_attr" or (is_number and early.issuperset(node.all_input_nodes)):
            early.add(node)
            if first is not None:
                first.prepend(node)
        elif first is None:
            first = node


def _is_needed(node: Node) -> bool:
    return node.target is not aten._assert_tensor_metadata.default and node.is_impure()


def tidy(graph: Graph) -> None:
    """Prepare a graph that is about to be scheduled."""
    if _is_pure(graph):
        _drop_copies(graph)
    _compute_extents(graph)
    graph.eliminate_dead_code(_is_needed)
    merge_repeats(graph)
    _hoist_numbers(graph)


def added(graph: Graph, like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node before `like`, with its fake value."""
    with graph.inserting_before(like), tensors_of(like)[0].fake_mode:  # type: ignore[attr-defined]
        node = graph.call_function(target, args, kwargs)
        node.meta = like.meta | {"val": target(*map_arg(args, value_of), **kwargs)}
    node.meta.pop("tensor_meta", None)
    return node


def narrow_places(joint: Graph) -> None:
    """A pooling's gradient reads where each maximum was. Saved as int64, that is four times a bf16 result."""
    gradients = joint.find_nodes(op="call_function", target=aten.max_pool2d_with_indices_backward.default)
    for gradient in gradients if in_force("the places of maxima are saved narrow") else ():
        places: Any = gradient.args[-1]
        if places.target is not operator.getitem or why_left(gradient) or why_left(places.args[0]):
            continue
        if gradient.meta.get("partitioner_tag") != "is_backward":  # The model itself may take a gradient.
            continue
        size = math.prod(value_of(gradient).shape[-2:])
        dtype = torch.int16 if size <= 2**15 else torch.int32 if size <= 2**31 else torch.int64
        narrow = added(joint, places, aten._to_copy.default, places, dtype=dtype)
        places.append(narrow)
        wide = added(joint, gradient, aten._to_copy.default, narrow, dtype=torch.int64)
        wide.meta["partitioner_tag"] = "must_be_in_backward"
        gradient.replace_input_with(places, wide)
