"""What became of a graph's operators, for people to read."""

import collections
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from ..._ops import explanation_of
from ..._problems import Plan
from .kinds import Kinds
from .program import RegionCall
from .regions import Region
from .values import hints, is_written, name_of, origin, tensors_of

_CALL = "opgen_call"


class Report(NamedTuple):
    """One graph at the extents of its first call. `kind` is inference, forward or backward.

    `fused` counts the model's operators by name, and `left` those that torch runs by name and reason.
    `bytes_unfused` is what the fused ones would move if each read its operands and wrote its results once.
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


def report_of(
    kind: str, graph: Graph, kinds: Kinds, launches: Sequence[RegionCall], plans: Mapping[Region, Plan]
) -> Report:
    calls: dict[tuple, set[Node]] = collections.defaultdict(set)
    for node in graph.nodes:
        is_recomputed = kind == "backward" and node.meta.get("partitioner_tag") == "is_forward"
        if (node in kinds.fused or node in kinds.views) and not is_recomputed:
            calls[origin(node), node.meta.get(_CALL)].add(node)
    fused = {call: nodes for call, nodes in calls.items() if not kinds.views.issuperset(nodes)}
    unfused = 0
    for nodes in fused.values():
        unfused += _bytes({it for node in nodes for it in node.all_input_nodes} - nodes)
        unfused += _bytes(it for it in nodes if not nodes.issuperset(it.users))
    explained = {region: explanation_of(plan) for region, plan in plans.items()}
    return Report(
        kind,
        collections.Counter(name for name, _ in fused),
        collections.Counter((name_of(node.target), reason) for node, reason in kinds.left.items()),
        len(launches),
        sum(len(explained[it.region].kernels) for it in launches),
        sum(explained[it.region].bytes_moved for it in launches),
        unfused,
    )
