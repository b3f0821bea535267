"""An embedding's gradient, with the same bits at every call, as torch has them for all but tiny tables.

A CPU adds at indices in their order. A GPU would add atomically, so there the indices are sorted first.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .aten import is_supported
from .rewrites import added
from .values import hints, identity, value_of

aten = torch.ops.aten

Add = Callable[..., Node]


@torch.library.impl("opgen::sum_runs", "default")
def _in_eager(rows: Tensor, keys: Tensor, order: Tensor, count: int, means: bool) -> Tensor:
    return aten.embedding_dense_backward(rows[order], keys.long(), count + 1, 0, means)[1:].clone()


@torch.library.register_fake("opgen::sum_runs")
def _fake(rows: Tensor, keys: Tensor, order: Tensor, count: int, means: bool) -> Tensor:
    return rows.new_empty(count, rows.shape[1])


def _adds_in_order(node: Node) -> bool:
    return value_of(node).is_cpu


def _is_taken(node: Node) -> bool:
    dy, indices, *numbers = (value_of(it) if isinstance(it, Node) else it for it in node.args)
    if len(numbers) < 3 or not (dy.is_floating_point() and is_supported(dy.dtype) and all(hints(dy.shape))):
        return False
    if _adds_in_order(node):
        return (
            type(dy.shape[-1]) is int and type(numbers[1]) is int and not torch.are_deterministic_algorithms_enabled()
        )
    # The kernels depend on the number of indices, and planning them anew would take longer than torch's do.
    is_fixed = all(type(it) in (int, bool) for it in identity([*dy.shape, *numbers]))
    return dy.device.type in ("cpu", "cuda") and is_fixed and indices.numel() < 2**31


def embedding_gradients(graph: Graph) -> list[Node]:
    """Those that opgen runs."""
    return [*filter(_is_taken, graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default))]


def _added_in_order(add: Add, rows: Node, indices: Node, count: Any, padding: int, means: bool) -> Node:
    like = value_of(rows)

    def zeros(*shape: Any, dtype: torch.dtype = like.dtype) -> Node:
        return add(aten.full.default, [*shape], 0, dtype=dtype, device=like.device)

    if means:
        ones = add(aten.full_like.default, indices, 1)
        counts = add(aten.index_add.default, zeros(count, dtype=torch.int64), 0, indices, ones)
        counts = add(aten.unsqueeze.default, add(aten.index_select.default, counts, 0, indices), 1)
        rows = add(aten.div.Tensor, rows, counts)
    if padding >= 0:
        is_padding = add(aten.unsqueeze.default, add(aten.eq.Scalar, indices, padding), 1)
        rows = add(aten.where.self, is_padding, zeros(), rows)
    return add(aten.index_add.default, zeros(count, like.shape[1]), 0, indices, rows)


def _added_by_runs(add: Add, rows: Node, indices: Node, count: int, padding: int, means: bool) -> Node:
    """The lookup has refused any index that is out of range."""
    is_inside = add(aten.bitwise_and.Tensor, add(aten.ge.Scalar, indices, 0), add(aten.lt.Scalar, indices, count))
    is_kept = add(aten.bitwise_and.Tensor, is_inside, add(aten.ne.Scalar, indices, padding))
    # A GPU's sort makes a pass for each byte of a key.
    dtype = next(it for it in (torch.int16, torch.int32, torch.int64) if count <= torch.iinfo(it).max)
    keys = add(aten._to_copy.default, add(aten.mul.Tensor, add(aten.add.Tensor, indices, 1), is_kept), dtype=dtype)
    both = add(aten.sort.stable, keys, stable=True)
    return add(
        torch.ops.opgen.sum_runs.default, rows, *(add(operator.getitem, both, it) for it in (0, 1)), count, means
    )


def take_apart(graph: Graph, gradient: Node) -> None:
    add: Add = functools.partial(added, graph, gradient)
    dy, indices, *numbers = gradient.args
    indices = add(aten._to_copy.default, indices, dtype=torch.int64, memory_format=torch.contiguous_format)
    rows = add(aten.clone.default, dy, memory_format=torch.contiguous_format)
    rows, indices = add(aten.view.default, rows, [-1, value_of(rows).shape[-1]]), add(aten.view.default, indices, [-1])
    whole = (_added_in_order if _adds_in_order(gradient) else _added_by_runs)(add, rows, indices, *numbers)
    gradient.replace_all_uses_with(whole)
    graph.erase_node(gradient)
