"""Whole numbers that go through a logarithm or a root and are rounded again, as buckets of relative positions are.

Some land exactly on a boundary, where a device's last bit would choose another bucket than torch. So torch's own
results are looked up, for the numbers that are small enough for a table.
"""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opgen_runtime._graph import postorder
from opgen_runtime.torch._backend import identity, value_of

from .editing import CONVERSIONS, added, constant, is_map, nodes_of
from .lowering import AtenGraph

aten = torch.ops.aten

_REACH = 4096
_ROUNDINGS = (aten.floor.default, aten.ceil.default, aten.trunc.default, aten.round.default)
_INEXACT = (aten.log, aten.log2, aten.log10, aten.log1p, aten.sqrt)


def _is_float(node: Any) -> bool:
    return isinstance(value_of(node), torch.Tensor) and value_of(node).is_floating_point()


def _tabulate(graph: AtenGraph, top: Node) -> None:
    def is_inside(it: Node) -> bool:
        return it is top or (is_map(it) and _is_float(it))

    nodes = [*postorder([top], lambda it: it.all_input_nodes if is_inside(it) else ())]
    inside = [*filter(is_inside, nodes)]
    values = {it: graph.constants[it] for it in nodes if it in graph.constants and not value_of(it).dim()}
    sources = [it for it in nodes if not is_inside(it) and it not in values]
    if len(sources) != 1 or not any(getattr(it.target, "overloadpacket", None) in _INEXACT for it in inside):
        return
    source, like = sources[0], value_of(sources[0])
    if getattr(like, "dtype", None) not in (torch.int32, torch.int64):
        return
    if not like.dim() or identity(like.shape) != identity(value_of(top).shape):
        return
    values[source] = torch.arange(-_REACH, _REACH + 1, dtype=like.dtype)
    for it in inside:
        values[it] = it.target(*map_arg(it.args, values.get), **it.kwargs)  # type: ignore[operator]
    near = added(graph, top, aten.clamp.default, source, -_REACH, _REACH)
    places = added(graph, top, aten.add.Tensor, near, _REACH)
    looked_up = added(graph, top, aten.index.Tensor, constant(graph, top, values[top]), [places])
    is_near = added(graph, top, aten.eq.Tensor, near, source)
    with graph.graph.inserting_before(top):
        computed = graph.graph.node_copy(top)
    top.replace_all_uses_with(added(graph, top, aten.where.self, is_near, looked_up, computed))


def tabulate_buckets(graph: AtenGraph) -> None:
    for node in nodes_of(graph, *_ROUNDINGS, *CONVERSIONS):
        is_rounding = node.target in _ROUNDINGS or value_of(node).dtype in (torch.int32, torch.int64)
        if is_rounding and _is_float(node.args[0]):
            _tabulate(graph, node)
