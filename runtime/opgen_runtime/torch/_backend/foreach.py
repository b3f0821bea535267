"""The `_foreach_` operators of single elements, of which optimisers are made, as one operator for each tensor."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from .values import name_of, origin, storage_of

aten = torch.ops.aten

_NAMES = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf exp expm1 floor frac lerp log
    log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
"""
_OVERLOADS = ("default", "Scalar", "List", "ScalarList", "Tensor", "ScalarAndTensor")


def _with_value(function: Callable[..., Any], x: Any, a: Any, b: Any, value: Any = 1) -> Any:
    return function(x, a, b, value=value)


# Those whose arguments differ from the plain operator's.
_SPECIAL: dict[str, Callable[..., Any]] = {
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "copy": aten.copy.default,
    **{name: functools.partial(_with_value, getattr(torch, name)) for name in ("addcdiv", "addcmul")},
}


def _for_each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    count = max(len(it) for it in args if isinstance(it, list | tuple))
    columns = (it if isinstance(it, list | tuple) else [it] * count for it in args)
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name in _NAMES.split():
        packet, function = getattr(aten, f"_foreach_{name}"), _SPECIAL.get(name) or getattr(torch, name)
        # There the tensor holds a number for each of the others, on the host.
        skipped = "Tensor" if name.startswith("addc") else None
        for overload in (it for it in packet.overloads() if it in _OVERLOADS and it != skipped):
            table[getattr(packet, overload)] = functools.partial(_for_each, function)
    return table


def is_from_foreach(node: Node) -> bool:
    return origin(node).startswith("_foreach_")


def _is_foreach_write(node: Node) -> bool:
    return node.op == "call_function" and (name := name_of(node.target)).startswith("_foreach_") and name.endswith("_")


def _turn(node: Node, index: int) -> tuple[tuple, dict[str, Any]]:
    """The arguments with which the operator does its work on one tensor of the list."""

    def narrowed(argument: Any) -> Any:
        return [argument[index]] if isinstance(argument, list | tuple) else argument

    return tuple(map(narrowed, node.args)), {name: narrowed(it) for name, it in node.kwargs.items()}


def _storages(arguments: Any) -> set[int]:
    values = (it.meta.get("example_value") for it in pytree.tree_leaves(arguments) if isinstance(it, Node))
    return {storage_of(it) for it in values if isinstance(it, torch.Tensor) and it.layout is torch.strided}


def order_foreach_writes(captured: GraphModule) -> None:
    """In eager, a tensor's turn sees what the earlier turns wrote. AOTAutograd would give each the old values."""
    graph = captured.graph
    for node in list(filter(_is_foreach_write, graph.nodes)):
        written: Any = node.args[0] if node.args else node.kwargs["self"]
        turns = [_turn(node, it) for it in range(len(written))]
        uses = collections.Counter(it for turn in turns for it in _storages(turn))
        if any(uses[it] > 1 for it in _storages(written)):
            with graph.inserting_before(node):
                for turn in turns:
                    part = graph.node_copy(node)
                    part.args, part.kwargs = turn
                node.replace_all_uses_with(graph.call_function(list, (written,)))
            graph.erase_node(node)
            captured.recompile()
