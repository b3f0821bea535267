"""The gradient of an embedding or of indexed rows, with the same bits at every call, as torch mostly has them.

A CPU adds at indices in their order. A GPU would add atomically, so there the indices are sorted first.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .aten import is_supported
from .rewrites import added
from .values import hints, identity, value_of

aten = torch.ops.aten

Add = Callable[..., Node]
# Places among them have 32 bits, and may overshoot.
_MOST_SORTED = 2**30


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
    return dy.device.type in ("cpu", "cuda") and is_fixed and indices.numel() < _MOST_SORTED


def _adds_rows(node: Node) -> bool:
    """Whether an `index_put` adds whole rows to zeros. A CPU leaves that to torch, which needs no sort there."""
    start: Any = node.args[0]
    if start.target is not aten.full.default or repr(start.args[1]) not in ("0", "0.0"):
        return False
    x, indices, values, *accumulates = map_arg(node.args, value_of)  # type: ignore[misc]
    if accumulates != [True] or len(indices) != 1 or indices[0].dtype not in (torch.int32, torch.int64):
        return False
    extents = identity([*x.shape, *indices[0].shape, *values.shape])
    if _adds_in_order(node) or not all(type(it) is int and it for it in extents) or indices[0].numel() >= _MOST_SORTED:
        return False
    is_whole = values.shape == indices[0].shape + x.shape[1:] and x.is_contiguous() and values.dtype == x.dtype
    is_here = x.device == values.device == indices[0].device and x.device.type in ("cpu", "cuda")
    return is_whole and is_here and x.is_floating_point() and is_supported(x.dtype)


def embedding_gradients(graph: Graph) -> list[Node]:
    """Those that opgen runs."""
    tests = {aten.embedding_dense_backward.default: _is_taken, aten.index_put.default: _adds_rows}
    return [it for it in graph.nodes if it.target in tests and tests[it.target](it)]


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


def _summed(add: Add, is_in_order: bool, dy: Node, indices: Node, *numbers: Any) -> Node:
    indices = add(aten._to_copy.default, indices, dtype=torch.int64, memory_format=torch.contiguous_format)
    rows = add(aten.clone.default, dy, memory_format=torch.contiguous_format)
    rows, indices = add(aten.view.default, rows, [-1, value_of(rows).shape[-1]]), add(aten.view.default, indices, [-1])
    return (_added_in_order if is_in_order else _added_by_runs)(add, rows, indices, *numbers)


def _put(add: Add, x: Node, indices: list[Node], values: Node, accumulate: bool) -> Node:
    """Looking the indices up counts negative ones from the end, and refuses those that are out of range."""
    like, count = value_of(x), value_of(indices[0]).numel()
    places = add(aten.index.Tensor, add(aten.arange.default, len(like), device=like.device), indices)
    rows = add(aten.view.default, add(aten.clone.default, values, memory_format=torch.contiguous_format), [count, -1])
    return add(aten.view.default, _summed(add, False, rows, places, len(like), -1, False), [*like.shape])


def take_apart(graph: Graph, gradient: Node) -> None:
    add: Add = functools.partial(added, graph, gradient)
    if gradient.target is aten.index_put.default:
        whole = _put(add, *gradient.args)  # type: ignore[arg-type]
    else:
        whole = _summed(add, _adds_in_order(gradient), *gradient.args)  # type: ignore[arg-type]
    gradient.replace_all_uses_with(whole)
    graph.erase_node(gradient)
