"""The changes that a graph makes to its inputs, as an optimiser or a cache does. A region may make them in place."""

from typing import Any

import torch
from torch.fx import Graph, Node

from .values import is_mutating, storage_of, tensors_of, value_of

aten = torch.ops.aten

_UPDATED = "opgen_updated"


def _is_an_update(node: Node) -> bool:
    is_strided = all(it.layout is torch.strided for source in node.all_input_nodes for it in tensors_of(source))
    return node.target is aten.copy_.default and node.all_input_nodes[0].op == "placeholder" and is_strided


def set_updates_aside(graph: Graph) -> None:
    """Return the new values beside the results, in place of the closing copies into inputs. The graph is then pure."""
    body, output = [it for it in graph.nodes if it.op != "output"], graph.output_node()
    copies = [it for it in body if is_mutating(it)]
    is_plain = all(map(_is_an_update, copies))
    changed = {it.all_input_nodes[0]: it for it in copies if is_plain}
    places = {node: place for place, node in enumerate(body)}
    readers = ((user, copy) for it, copy in changed.items() for user in (*it.users, *copy.users) if user is not output)
    if not changed or len(changed) < len(copies) or any(places[user] > places[copy] for user, copy in readers):
        return
    if not {*map(_storage, changed)}.isdisjoint(_storage(it.args[1]) for it in copies):
        return
    output.args = ((output.args[0], [it.args[1] for it in copies]),)
    output.meta[_UPDATED] = [*changed]
    for it, copy in changed.items():
        copy.replace_all_uses_with(it)
        graph.erase_node(copy)


def _storage(node: Any) -> int:
    return storage_of(value_of(node))


def results_and_updates(graph: Graph) -> tuple[Any, dict[Node, Node]]:
    """What it returns, and each changed input's new value."""
    output = graph.output_node()
    if _UPDATED not in output.meta:
        return output.args[0], {}
    results, values = output.args[0]  # type: ignore[misc]
    return results, dict(zip(output.meta[_UPDATED], values))  # type: ignore[arg-type]
