"""Keeping the channels last, in images between convolutions and in a residual stream between norms.

cuDNN's tensor cores and oneDNN work in that layout, and otherwise transpose each operand and each result. Here the
regions around a convolution write and read it instead. A stream that starts as a convolution's transposed result would
stay transposed through every layer. The caller, and any operator that may care, get eager's strides.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..._revisions import in_force
from .aten import TRANSLATIONS, VIEWS
from .kinds import is_dense, memory_order
from .rewrites import added
from .values import hints, identity, is_mutating, nominal_size, storage_of, tensors_of, value_of

aten = torch.ops.aten

# The places of the images, of the weights and of the number of groups among the arguments.
_CONVOLUTIONS = {aten.convolution.default: ((0,), 1, 8), aten.convolution_backward.default: ((0, 1), 2, 9)}
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_TOWARDS_STATISTICS = (aten.clone.default, aten._to_copy.default, aten.pow.Tensor_Scalar)
_STATISTICS = (aten.var_mean.correction, aten.mean.dim)
# With no more channels than this, both layouts are as quick.
_FEW_CHANNELS = 32
# Of all terms of an inference graph's convolutions. Below it, the others gain more than the grouped ones lose.
_GROUPED_SHARE = 1 / 3


def _weights(convolution: Node) -> torch.Tensor:
    return value_of(convolution.args[_CONVOLUTIONS[convolution.target][1]])  # type: ignore[arg-type, index]


def _is_of_images(node: Node) -> bool:
    if node.target not in _CONVOLUTIONS or _weights(node).dim() != 4 or _weights(node).dtype not in _TYPES:
        return False
    tensors = [it for source in node.all_input_nodes for it in tensors_of(source)]
    return all(it.device.type in ("cpu", "cuda") and all(hints(it.shape)) for it in tensors)


def _gains(convolutions: list[Node]) -> bool:
    """Groups of several channels are quicker with the channels first, and their gradients are by far."""
    shapes = [hints(_weights(it).shape) for it in convolutions]
    groups = [it.args[_CONVOLUTIONS[it.target][2]] for it in convolutions]  # type: ignore[index]
    terms = [nominal_size(it) * math.prod(shape[1:]) for it, shape in zip(convolutions, shapes)]
    grouped = sum(it for it, count, shape in zip(terms, groups, shapes) if count != 1 and shape[1] > 1)
    trains = any(it.target is aten.convolution_backward.default for it in convolutions)
    is_grouped = grouped > (0 if trains else _GROUPED_SHARE * sum(terms))
    return not is_grouped and any(max(shape[:2]) > _FEW_CHANNELS for shape in shapes)


def _is_normalised(node: Node) -> bool:
    """Along its last axis."""
    last = ([-1], [value_of(node).dim() - 1])
    return any(
        _is_normalised(it)
        if it.target in _TOWARDS_STATISTICS
        else it.target in _STATISTICS and it.args[1:] and it.args[1] in last
        for it in node.users
    )


def _is_transposed_stream(node: Node) -> bool:
    if node.target is not aten.add.Tensor or not tensors_of(node) or not in_force("residual streams lie in rows"):
        return False
    x = value_of(node)
    is_plain = x.layout is torch.strided and not x.is_nested and x.dtype in _TYPES and x.device.type in ("cpu", "cuda")
    if not (is_plain and x.dim() > 1 and all(hints(x.shape)) and is_dense(x)):
        return False
    return hints(x.shape)[-1] > 1 and hints(x.stride())[-1] > 1 and _is_normalised(node)


def _strides(node: Node) -> list[tuple]:
    return [identity(it.stride()) for it in tensors_of(node)]


def _base(node: Node) -> Node | None:
    """What it is a view of."""
    source: Any = node.args[0] if node.target in VIEWS else None
    return None if node.target is operator.getitem and source.target not in VIEWS else source


class _Relayout:
    def __init__(self, graph: Graph, turns_images: bool) -> None:
        self._graph, self._turns_images = graph, turns_images
        # The former values of the nodes that now have other strides, and those nodes' stand-ins with the former ones.
        self._former: dict[Node, Any] = {}
        self._restored: dict[Node, Node] = {}
        self._turned: dict[Node, Node] = {}

    def _after(self, source: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = added(self._graph, source, target, source, *args, **kwargs)
        source.append(node)
        node.meta["original_aten"] = target
        return node

    def _channels_last(self, image: Node, user: Node) -> Node:
        if value_of(image).is_contiguous(memory_format=torch.channels_last):
            return image
        if image not in self._turned:
            node = added(self._graph, user, aten.clone.default, image, memory_format=torch.channels_last)
            node.meta["original_aten"], self._turned[image] = aten.clone.default, node
        return self._turned[image]

    def _as_before(self, node: Node) -> Node:
        """Views are taken again of the restored base, so that they share memory as they did."""
        if node in self._former and node not in self._restored:
            if base := _base(node):
                with self._graph.inserting_after(node):
                    copy = self._graph.node_copy(node, lambda it: self._as_before(it) if it is base else it)
                copy.meta["val"] = self._former[node]
            else:
                copy, order = node, memory_order(self._former[node])
                is_permuted = list(order) != sorted(order)
                copy = self._after(copy, aten.permute.default, list(order)) if is_permuted else copy
                copy = self._after(copy, aten.clone.default, memory_format=torch.contiguous_format)
                inverse = [order.index(axis) for axis in range(len(order))]
                copy = self._after(copy, aten.permute.default, inverse) if is_permuted else copy
            self._restored[node] = copy
        return self._restored.get(node, node)

    def _takes_any_layout(self, node: Node) -> bool:
        if node.target in _RESHAPES:
            x, shape = map_arg(node.args, value_of)  # type: ignore[misc]
            return storage_of(x.reshape(shape)) == storage_of(x)
        if node.target in VIEWS or node.target in (aten.sym_size.int, aten.sym_numel.default):
            return True
        results = tensors_of(node)
        return node.target in TRANSLATIONS and all(all(hints(it.shape)) and is_dense(it) for it in results)

    def _rerun(self, node: Node) -> None:
        before, former = _strides(node), value_of(node)
        if not before:
            return
        target: Callable[..., Any] = node.target  # type: ignore[assignment]
        with tensors_of(node)[0].fake_mode:  # type: ignore[attr-defined]
            node.meta["val"] = target(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))
        node.meta.pop("tensor_meta", None)
        if _strides(node) != before or _base(node) in self._former:
            self._former[node] = former

    def _put_in_rows(self, stream: Node) -> None:
        rows = self._after(stream, aten.clone.default, memory_format=torch.contiguous_format)
        stream.replace_all_uses_with(rows, lambda it: it is not rows)
        self._former[rows] = self._former.get(stream, value_of(stream))

    def visit(self, node: Node) -> None:
        self._follow(node)
        if _is_transposed_stream(node):
            self._put_in_rows(node)

    def _follow(self, node: Node) -> None:
        if self._turns_images and _is_of_images(node):
            for place in _CONVOLUTIONS[node.target][0]:  # type: ignore[index]
                node.update_arg(place, self._channels_last(node.args[place], node))  # type: ignore[arg-type]
            self._rerun(node)
        elif changed := [it for it in node.all_input_nodes if it in self._former]:
            if node.op != "output" and self._takes_any_layout(node):
                self._rerun(node)
                return
            for it in changed:
                node.replace_input_with(it, self._as_before(it))


def put_channels_last(graph: Graph) -> None:
    """Of an inference graph, or of a joint one, whose saved images then keep the layout."""
    turns_images = in_force("channels last around convolutions") and _gains([*filter(_is_of_images, graph.nodes)])
    if not turns_images and not any(map(_is_transposed_stream, graph.nodes)):
        return
    if any(is_mutating(it) and it.all_input_nodes[0].op != "placeholder" for it in graph.nodes):
        return
    relayout = _Relayout(graph, turns_images)
    with enable_python_dispatcher():
        for node in list(graph.nodes):
            relayout.visit(node)
