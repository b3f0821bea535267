"""What became of a graph's operators, for people to read."""

import collections
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ..._ops import explanation_of
from ..._problems import Plan
from .aten import LOOKUPS, VIEWS
from .kinds import Kinds
from .schedule import Cut
from .values import hints, is_written, name_of, operator_of, origin, tensors_of

_CALL = "opgen_call"
_NO_KERNELS = "the bundle has no kernels for the region"
_RECOMPUTED = ("is_forward", "must_be_in_backward")
_SHAPE_READERS = (torch.ops.aten.full_like.default, torch.ops.aten.copy.default)


class Report(NamedTuple):
    """One graph at the extents of its first call. `kind` is inference, forward or backward.

    `fused` counts the model's operators by name, and `left` those that torch runs by name and reason.
    `bytes_unfused` is what the fused ones would move if each read what it needs and wrote its results once.
    """

    kind: str
    fused: dict[str, int]
    left: dict[tuple[str, str], int]
    regions: int
    kernels: int
    bytes_moved: int
    bytes_unfused: int

    def __repr__(self) -> str:
        lines = [
            f"opgen, {self.kind} graph: {_counted(sum(self.fused.values()), 'operator')} in "
            f"{_counted(self.regions, 'region')}, as {_counted(self.kernels, 'kernel')}.",
            f"They move {self.bytes_moved:,} bytes, and save {self.bytes_unfused - self.bytes_moved:,}.",
            f"Fused: {_listed(self.fused) or 'nothing'}",
        ]
        for reason in dict.fromkeys(reason for _, reason in self.left):
            names = {name: count for (name, why), count in self.left.items() if why == reason}
            lines.append(f"Left to torch ({reason}): {_listed(names)}")
        return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(name + f" x{count}" * (count > 1) for name, count in counts.items())


def _bytes(nodes: Iterable[Node]) -> int:
    total = 0
    for tensor in itertools.chain(*map(tensors_of, nodes)):
        count = tensor.element_size()
        for extent, stride in zip(hints(tensor.shape), hints(tensor.stride())):
            count *= extent if stride else 1
        total += count
    return total


def number_calls(graph: Graph) -> None:
    """Note which nodes one operator was decomposed into, while they still follow each other."""
    nodes = (it for it in graph.nodes if it.op == "call_function" and tensors_of(it))
    previous, number = None, 0
    for node in nodes:
        call = origin(node), [it.name for it in node.meta.get("from_node", ())]
        number += node.target is not operator.getitem and (call != previous or is_written(node))
        previous, node.meta[_CALL] = call, number


def _bytes_read(source: Node, call: set[Node]) -> int:
    """By the nodes of one operator, which may look up or slice only a part of it."""

    def read_by(user: Node) -> int:
        if user.args and user.args[0] is source:
            if user.target in VIEWS:
                return _bytes_read(user, call)
            if user.target in LOOKUPS:
                return _bytes([user])
            if user.target in _SHAPE_READERS:
                return 0
        return _bytes([source])

    return min(sum(map(read_by, call.intersection(source.users))), _bytes([source]))


def _calls(nodes: Iterable[Node]) -> dict[tuple[str, int], set[Node]]:
    """By the name and number of the model's operator that they stand for."""
    calls = collections.defaultdict(set)
    for node in nodes:
        calls[origin(node), node.meta.get(_CALL, -1)].add(node)
    return calls


def report_of(kind: str, graph: Graph, kinds: Kinds, cuts: Sequence[tuple[Cut, Plan | None]]) -> Report:
    """A region has no plan if torch runs it for want of its kernels."""
    explained = [explanation_of(plan) for _, plan in cuts if plan is not None]
    missed = kinds.fused & {node for cut, plan in cuts if plan is None for node in cut.nodes}
    launched = kinds.fused & {node for cut, plan in cuts if plan is not None for node in cut.nodes}
    # Unfused, a backward pass would read what the forward pass saved, and compute none of it again.
    own = [it for it in graph.nodes if kind != "backward" or it.meta.get("partitioner_tag") not in _RECOMPUTED]
    fused, unfused = collections.Counter[str](), 0
    for (name, _), call in _calls(it for it in own if it in launched or it in kinds.views).items():
        if not launched.isdisjoint(call):
            fused[name] += 1
            sources = {it for node in call for it in node.all_input_nodes} - call
            unfused += sum(_bytes_read(it, call) for it in sources)
            unfused += _bytes(it for it in call if not call.issuperset(it.users))
    left = collections.Counter((name_of(operator_of(node)), reason) for node, reason in kinds.left.items())
    left.update((name, _NO_KERNELS) for name, _ in _calls(it for it in graph.nodes if it in missed))
    kernels, moved = sum(len(it.kernels) for it in explained), sum(it.bytes_moved for it in explained)
    return Report(kind, fused, left, len(explained), kernels, moved, unfused)
