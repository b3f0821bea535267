"""Work on the CPU that needs no input, in a graph for a GPU, is done once as the graph is compiled.

Models make tables of positions so, and keep them under `lru_cache`, which torch.compile sees through. Each call would
otherwise make them again, and wait for their copy to the GPU.
"""

import operator
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from ..._graph import postorder
from ..._revisions import in_force
from .regions import LEAST_REUSED_BYTES
from .rewrites import added, returned_nodes
from .values import is_mutating, is_static, name_of, tensors_of, value_of

aten = torch.ops.aten

_INDEXING = (aten.index.Tensor, aten.index_put.default)


def _has_gpu(module: GraphModule) -> bool:
    return any(it.is_cuda for node in module.graph.nodes for it in tensors_of(node))


def _is_small(it: torch.Tensor) -> bool:
    """No region writes over so small an input."""
    return it.layout is torch.strided and is_static(it) and it.untyped_storage().nbytes() < LEAST_REUSED_BYTES


def _is_repeatable(node: Node) -> bool:
    if node.target is operator.getitem:
        return True
    target: Any = node.target
    is_builtin = getattr(target, "namespace", None) == "aten" and not is_mutating(node)
    return is_builtin and "empty" not in name_of(target) and torch.Tag.nondeterministic_seeded not in target.tags


def _constants(module: GraphModule) -> dict[Node, None]:
    """With their copies to the GPU, but not what the GPU does with those."""
    found, returned = dict[Node, None](), returned_nodes(module.graph)
    for node in module.graph.nodes:
        if node.op != "call_function" or node in returned or not tensors_of(node) or not _is_repeatable(node):
            continue
        is_literal = node.target is aten.lift_fresh_copy.default and node.args[0].op == "get_attr"
        is_known = is_literal or all(it in found and tensors_of(it)[0].is_cpu for it in node.all_input_nodes)
        is_of_cpu = all(it.is_cpu for it in tensors_of(node)) or node.target is aten._to_copy.default
        if is_known and is_of_cpu and all(map(_is_small, tensors_of(node))):
            found[node] = None
    return found


def _move_indices(module: GraphModule, constants: dict[Node, None]) -> None:
    """torch lets indices on the CPU select from a GPU's tensor, and copies them itself."""
    for node in [it for it in module.graph.nodes if it.target in _INDEXING]:

        def moved(index: Node, node: Node = node) -> Node:
            device, at = value_of(node).device, value_of(index)
            if index not in constants or at.device == device or not at.dim() or at.element_size() == 1:  # A mask.
                return index
            constants[copy := added(module.graph, node, aten._to_copy.default, index, device=device)] = None
            return copy

        node.update_arg(1, map_arg(node.args[1], moved))


def fold_constants(module: GraphModule) -> None:
    graph = module.graph
    if not in_force("the CPU's constants are made once") or not _has_gpu(module):
        return
    if any(is_mutating(it) and it.all_input_nodes[0].op != "placeholder" for it in graph.nodes):
        return
    _move_indices(module, constants := _constants(module))
    wanted = [it for it in constants if isinstance(value_of(it), torch.Tensor) and it.users.keys() - constants.keys()]
    values: dict[Node, Any] = {}
    with unset_fake_temporarily(), _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
        for node in postorder(wanted, lambda it: it.all_input_nodes):
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)  # type: ignore[arg-type]
            else:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)  # type: ignore[misc]
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    for node in wanted:
        module.register_buffer(name := f"_folded_{node.name}", values[node])
        with graph.inserting_before(node):
            stored = graph.get_attr(name)
        stored.meta = {key: node.meta[key] for key in ("val", "partitioner_tag") if key in node.meta}
        node.replace_all_uses_with(stored)
    for node in reversed(graph.nodes):
        if node in constants and not node.users:
            graph.erase_node(node)
