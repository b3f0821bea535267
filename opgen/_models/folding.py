"""What depends only on weights is done here, once: constants, factors after a product, joined projections, layouts."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from opgen_runtime._graph import postorder
from opgen_runtime.torch._backend import LOOKUPS, VIEWS, hint, identity, is_supported, tensors_of, value_of

from .arrays import memory_of, packed
from .editing import CONVERSIONS, added, constant, is_map, nodes_of
from .lowering import AtenGraph
from .numbers import SYMBOLS
from .tabulating import tabulate_buckets
from .translations import TRANSLATIONS
from .whole_operators import CONVOLUTION, LINEAR

aten = torch.ops.aten

# A constant that is larger than this and than its sources, as unpacked weights are, is left to the kernels.
_SMALL_BYTES = 1 << 20
_COLOURS = 4
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_SELECTIONS = (aten.alias.default, aten.slice.Tensor, aten.select.int)
_SIGNS = {aten.add: 1, aten.sub: -1}
_POWERS = {aten.mul: 1, aten.div: -1}


def call(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """On real tensors. Without writes a view is as good as a copy, so strides need not be those of the trace."""
    return (aten.reshape.default if target in _RESHAPES else target)(*args, **kwargs)


def _bytes(node: Node) -> float:
    shapes = ([extent for extent, stride in zip(it.shape, it.stride()) if stride != 0] for it in tensors_of(node))
    return sum(math.prod(shape) * it.element_size() for shape, it in zip(shapes, tensors_of(node)))


def _evaluated(graph: AtenGraph, top: Node) -> Any:
    values: dict[Node, Any] = {}
    for it in postorder([top], lambda it: () if it in graph.constants else it.all_input_nodes):
        is_leaf = it in graph.constants
        values[it] = graph.constants[it] if is_leaf else call(it.target, *map_arg((it.args, it.kwargs), values.get))
    return values[top]


def _fold_constants(graph: AtenGraph) -> None:
    sources = {it: {it} for it in graph.constants}
    for node in graph.graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_plain = node.op == "call_function" and not is_random and not isinstance(value_of(node), SYMBOLS)
        if is_plain and all(it in sources for it in node.all_input_nodes):
            sources[node] = set().union(*map(sources.__getitem__, node.all_input_nodes))
    needed = {arg for it in graph.graph.nodes if it not in sources for arg in it.all_input_nodes}
    for node in [it for it in reversed(graph.graph.nodes) if it in sources and it not in graph.constants]:
        if node not in needed:
            continue
        is_small = _bytes(node) <= max(_SMALL_BYTES, sum(map(_bytes, sources[node])))
        is_possible = node.target in TRANSLATIONS and all(
            isinstance(value_of(it), torch.Tensor) and is_supported(value_of(it).dtype) for it in node.all_input_nodes
        )
        if is_small or not is_possible:
            node.replace_all_uses_with(constant(graph, node, _evaluated(graph, node)))
        else:
            needed.update(node.all_input_nodes)
    for node in [it for it in graph.graph.nodes if it in sources and value_of(it) is None and it.op == "call_function"]:
        _evaluated(graph, node)  # An assertion.
        graph.graph.erase_node(node)


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _as_map(graph: AtenGraph, node: Node) -> None:
    """An outer product sums nothing. Rotary embeddings have one, whose positions `dtype=` must not round."""
    a: Any = node.args[0]
    if statically_known_true(value_of(a).shape[-1] == 1):
        node.replace_all_uses_with(added(graph, node, aten.mul.Tensor, *node.args))


def _as_linear(graph: AtenGraph, node: Node) -> None:
    """A product with a constant matrix gets its rows' own axes back."""
    *bias, x, matrix = node.args
    if (
        node.kwargs
        or matrix not in graph.constants
        or any(value_of(it).shape != value_of(matrix).shape[1:] for it in bias)
    ):
        return
    weight, last, user = constant(graph, node, graph.constants[matrix].T), node, _only_user(node)
    if x.target in _RESHAPES and user is not None and user.target in _RESHAPES:
        before, after = identity(value_of(x.args[0]).shape), identity(value_of(user).shape)
        if before[:-1] == after[:-1] and before[-1:] == value_of(matrix).shape[:1]:
            x, last = x.args[0], user
    last.replace_all_uses_with(added(graph, node, LINEAR, x, weight, *bias or [None]))


def _skip_unused_rows(graph: AtenGraph, product: Node) -> None:
    """As where only the last token's logits are returned."""
    node, (x, weight, *bias) = product, product.args
    while (user := _only_user(node)) is not None and user.target in _SELECTIONS and value_of(weight).dim() == 2:
        rank = value_of(node).dim()
        if user.kwargs or (user.target is not aten.alias.default and (*user.args, 0)[1] % rank == rank - 1):
            break
        x, node = added(graph, user, user.target, x, *user.args[1:]), user
    if node is not product and all(it is None or value_of(it).dim() == 1 for it in bias):
        node.replace_all_uses_with(shorter := added(graph, node, LINEAR, x, weight, *bias))
        shorter.meta["place"] = product.meta.get("place")


def _parameters(graph: AtenGraph, product: Node) -> tuple[torch.Tensor, torch.Tensor | None] | None:
    """The weight and the bias, if they are constants whose first axis is that of the results."""
    _, weight, bias = (*product.args, None)[:3]
    if weight not in graph.constants or (bias is not None and bias not in graph.constants):
        return None
    weight, bias = graph.constants[weight], graph.constants.get(bias)
    is_plain = weight.dim() == 2 if product.target is LINEAR else not product.args[6]
    return (weight, bias) if is_plain and (bias is None or bias.shape == weight.shape[:1]) else None


def _by_channel(graph: AtenGraph, operand: Any, product: Node) -> torch.Tensor | None:
    """A number, or a constant that has one for each of the product's channels."""
    if isinstance(operand, int | float):
        return torch.tensor([operand], dtype=torch.float64)
    value, rank = graph.constants.get(operand), value_of(product).dim()
    if value is None or value.dim() > rank:
        return None
    channel = -1 if product.target is LINEAR else 1 - rank
    is_flat = all(extent == 1 for axis, extent in enumerate(value.shape, -value.dim()) if axis != channel)
    return value.reshape(-1).double() if is_flat else None


def _affine_maps(graph: AtenGraph, product: Node) -> Iterator[tuple[Node, torch.Tensor, torch.Tensor]]:
    """Each node that follows, and is only the product times a scale plus a shift."""
    node, result = product, value_of(product)
    scale, shift = torch.ones(1, dtype=torch.float64), torch.zeros(1, dtype=torch.float64)
    while (user := _only_user(node)) is not None and user.op == "call_function":
        kind = getattr(user.target, "overloadpacket", None)
        if kind in (*_SIGNS, *_POWERS) and len(user.args) == 2 and not user.kwargs:
            first, other = user.args if user.args[0] is node or kind in (aten.sub, aten.div) else user.args[::-1]
            if first is not node or (value := _by_channel(graph, other, product)) is None:
                return
            factor = value ** _POWERS.get(kind, 0)
            scale, shift = scale * factor, shift * factor + value * _SIGNS.get(kind, 0)
        elif user.target not in CONVERSIONS:
            return
        node, own = user, value_of(user)
        if identity(own.shape) != identity(result.shape) or torch.promote_types(own.dtype, result.dtype) != own.dtype:
            return
        if own.dtype == result.dtype:
            yield node, scale, shift


def _fold_affine(graph: AtenGraph, product: Node, tables: set[tuple]) -> None:
    """Batch norms are such. A weight that is also an embedding's table stays as it is, and so is stored once."""
    parameters, maps = _parameters(graph, product), [*_affine_maps(graph, product)]
    if not parameters or not maps or not parameters[0].is_floating_point():
        return
    (weight, bias), (last, scale, shift) = parameters, maps[-1]
    if (scale != 1).any():
        if memory_of(weight) in tables:
            return
        wide = torch.promote_types(weight.dtype, torch.float32)
        weight = (weight.to(wide) * scale.to(wide).reshape(-1, *[1] * (weight.dim() - 1))).to(weight.dtype)
    if bias is not None or shift.any():
        bias = (shift + (0 if bias is None else bias * scale)).expand(len(weight)).to(weight.dtype).contiguous()
    if weight.isfinite().all() and (bias is None or bias.isfinite().all()):
        x, rest = product.args[0], product.args[3:]
        product.args = (x, constant(graph, product, weight), constant(graph, product, bias), *rest)
        last.replace_all_uses_with(product)


def _mapped_from(node: Node) -> set[Node]:
    return set(postorder([node], lambda it: [*filter(is_map, it.users)]))


def _join(graph: AtenGraph, projections: Sequence[Node]) -> None:
    """Those whose results meet in a map, as a gate's do, stay apart, since that map then needs no kernel."""
    reached = collections.Counter(each for it in projections for each in _mapped_from(it))
    joined = [it for it in projections if all(reached[each] == 1 for each in _mapped_from(it))]
    if len(joined) < 2:
        return
    (first, *_), (weights, biases) = joined, zip(*(_parameters(graph, it) for it in joined))  # type: ignore[arg-type]
    filled = [weight.new_zeros(len(weight)) if it is None else it for weight, it in zip(weights, biases)]
    bias = torch.cat(filled) if any(it is not None for it in biases) else None
    constants = constant(graph, first, torch.cat(weights)), constant(graph, first, bias)
    whole, start = added(graph, first, LINEAR, first.args[0], *constants), 0
    for it, weight in zip(joined, weights):
        it.replace_all_uses_with(added(graph, it, aten.slice.Tensor, whole, -1, start, start := start + len(weight)))


def _shown(node: Node) -> Node:
    return _shown(node.args[0]) if node.target in VIEWS else node  # type: ignore[arg-type]


def has_channels_last(graph: AtenGraph, convolution: Node) -> bool:
    """Whether its image is to be stored so. The program's own inputs stay as they are, and so do a few colours."""
    x: Any = convolution.args[0]
    return _shown(x) not in graph.inputs and hint(value_of(x).shape[1]) > _COLOURS


def _with_channels_last(weights: torch.Tensor) -> torch.Tensor:
    """A filter has its terms in the order of its image's. A depthwise one's channels are its first axis."""
    axis = int(weights.shape[1] > 1)
    return packed(weights.movedim(axis, -1)).movedim(-1, axis)


def fold(graph: AtenGraph) -> None:
    _fold_constants(graph)
    tabulate_buckets(graph)
    for node in nodes_of(graph, aten.mm.default, aten.bmm.default):
        _as_map(graph, node)
    for node in nodes_of(graph, aten.mm.default, aten.addmm.default):
        _as_linear(graph, node)
    for node in nodes_of(graph, LINEAR):
        _skip_unused_rows(graph, node)
    looked_up = (graph.constants.get(_shown(it.args[0])) for it in nodes_of(graph, *LOOKUPS))  # type: ignore[arg-type]
    tables = {memory_of(it) for it in looked_up if it is not None}
    for node in nodes_of(graph, LINEAR, CONVOLUTION):
        _fold_affine(graph, node, tables)
    by_input = collections.defaultdict(list)
    for node in nodes_of(graph, LINEAR):
        if (parameters := _parameters(graph, node)) and memory_of(parameters[0]) not in tables:
            by_input[node.args[0]].append(node)
    for projections in by_input.values():
        _join(graph, projections)
    filters = {it.args[1] for it in nodes_of(graph, CONVOLUTION) if not it.args[6] and has_channels_last(graph, it)}
    for node, value in graph.constants.items():
        graph.constants[node] = _with_channels_last(value) if node in filters else packed(value)
