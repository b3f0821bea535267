"""Padding large matrix products, whose fast kernels need rows that are a multiple of 16 bytes.

A vocabulary of 50,257 makes them several times slower. The padding of a computed operand costs nothing, since its
region writes it. A result that the caller gets would need a copy to lose its padding, so it is staggered instead.
"""

import functools

import torch
from torch.fx import Graph, Node

from ..._revisions import in_force
from .rewrites import added, returned_nodes
from .staggering import MULTIPLE
from .values import identity, nominal, value_of

aten = torch.ops.aten

# In a smaller product the copies cost more than they save.
_LEAST_EXTENT = 512


def _missing(extent: int | torch.SymInt) -> int:
    return -extent % MULTIPLE if type(extent) is int else 0


def _is_transposition(node: Node) -> bool:
    return node.target is aten.t.default or (node.target is aten.permute.default and list(node.args[1]) == [1, 0])  # type: ignore[arg-type]


def _is_misaligned(matrix: torch.Tensor) -> bool:
    return any(_missing(extent) and step == 1 for extent, step in zip(matrix.shape, identity(matrix.stride())))


def _gains(node: Node) -> bool:
    matrices = [value_of(it) for it in (*node.args[-2:], node)]  # type: ignore[arg-type]
    is_large = all(nominal(extent) >= _LEAST_EXTENT for it in matrices for extent in it.shape)
    is_half = matrices[-1].dtype in (torch.float16, torch.bfloat16)
    return is_half and is_large and not node.kwargs and any(map(_is_misaligned, matrices))


def _can_stagger(node: Node) -> bool:
    """Only the result is misaligned, and any row of the left operand or column of the right one can come first."""
    left, right = (value_of(it) for it in node.args[-2:])  # type: ignore[arg-type]
    is_by_dots = identity((left.stride(1), right.stride(0))) == (1, 1)
    is_known = node.target is aten.mm.default or in_force("a bias joins a staggered product")
    return is_known and is_by_dots and not _missing(left.shape[1])


def _with_bias_as_terms(graph: Graph, node: Node) -> tuple[Node, Node]:
    """The factors of an `addmm` with eight further terms, each an eighth of the bias, so that rows stay aligned."""
    (bias, left, right), add = node.args, functools.partial(added, graph, node)
    more = add(aten.expand.default, add(aten.unsqueeze.default, bias, 1), [-1, MULTIPLE])
    weights = add(aten.cat.default, [add(aten.t.default, right), more], 1)
    return add(aten.constant_pad_nd.default, left, [0, MULTIPLE], 1 / MULTIPLE), add(aten.t.default, weights)


def pad_products(graph: Graph) -> None:
    copies: dict[Node, Node] = {}
    returned = returned_nodes(graph)

    def padded(operand: Node, user: Node) -> Node:
        amounts = [it for extent in reversed(value_of(operand).shape) for it in (0, _missing(extent))]
        if not any(amounts):
            return operand
        if _is_transposition(operand):
            return added(graph, user, aten.t.default, padded(operand.args[0], user))  # type: ignore[arg-type]
        if operand not in copies:
            copies[operand] = added(graph, user, aten.constant_pad_nd.default, operand, amounts)
        return copies[operand]

    for node in list(graph.nodes):
        is_product = node.target is aten.mm.default or (
            node.target is aten.addmm.default
            and identity(value_of(node.args[0]).shape) == identity(value_of(node).shape[1:])  # type: ignore[arg-type]
        )
        if not (is_product and _gains(node)):
            continue
        if node in returned and _can_stagger(node):
            node.args = _with_bias_as_terms(graph, node) if node.target is aten.addmm.default else node.args
            node.target = torch.ops.opgen.staggered_mm.default
        else:
            add, (rows, columns) = functools.partial(added, graph, node), value_of(node).shape
            product = add(node.target, *(padded(it, node) for it in node.args))  # type: ignore[arg-type]
            if _missing(rows):
                product = add(aten.slice.Tensor, product, 0, 0, rows)
            if _missing(columns):
                narrowed = add(aten.slice.Tensor, product, 1, 0, columns)
                product = add(aten.clone.default, narrowed, memory_format=torch.contiguous_format)
            node.replace_all_uses_with(product)
            graph.erase_node(node)
