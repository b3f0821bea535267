"""Gathering the nodes that opgen runs into regions, and ordering those among torch's calls.

A node is computed when something needs it in memory. Its region takes along the later work on the same data that
could run by then. torch's calls keep their order, and so do its random draws.
"""

import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ..._graph import postorder
from ..._revisions import in_force
from .aten import COSTLY, REDUCTIONS
from .choices import is_written_in_parts, reads_repeatedly
from .foreach import is_from_foreach
from .kinds import Kinds
from .rounding import widened
from .updates import results_and_updates
from .values import is_mutating, is_written, nominal_bytes, nominal_size, tensors_of

_MOMENTS = (torch.ops.aten.var_mean.correction, torch.ops.aten.var.correction)
_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)
# Work is moved up past at most this many of torch's calls, since its results then live longer.
_CALLS_AHEAD = 6
_NODES_AHEAD = 600
# A costly value that is broadcast this many times is stored first.
_REPEATS = 8
_MAX_RECOMPUTED = 24
# Operands that are so many times smaller than a value, as biases are, cost next to nothing to read again.
_BIAS_SHARE = 64
# So many unrelated updates share a region, which is one submission. Planning more at once would take too long.
_BATCH = 256


class Cut(NamedTuple):
    """A region: its nodes in order, views included; what it reads from outside; and what it stores."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]


def _is_reduction(node: Node) -> bool:
    return node.target in REDUCTIONS or node.target is operator.getitem


def _is_number(node: Node) -> bool:
    return nominal_size(node) == 1


def _device(node: Node) -> object:
    return tensors_of(node)[0].device


def _reads_all(node: Node, source: Node) -> bool:
    is_here = any(it.device == tensors_of(node)[0].device for it in tensors_of(source))
    return is_here and nominal_size(source) >= nominal_size(node)


class _Scheduler:
    def __init__(self, graph: Graph, kinds: Kinds, early: set[Node] | None = None) -> None:
        self._kinds, self._fused = kinds, kinds.fused
        self._nodes = [it for it in graph.nodes if it not in kinds.views]
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._sources = {it: self._sources_of(it) for it in self._nodes}
        self._readers: dict[Node, list[Node]] = {it: [] for it in self._nodes}
        # Nothing moves past a call that writes into a tensor.
        self._epochs: dict[Node, int] = {}
        epoch = 0
        for node in self._nodes:
            self._epochs[node] = epoch = epoch + is_mutating(node)
            for source in self._sources[node]:
                self._readers[source].append(node)
        self._stored: set[Node] = set()
        self._done: set[Node] = set()  # Computed by some region, if only in registers.
        updates = results_and_updates(graph)[1]
        self._early = self._costly_broadcasts(updates) if early is None else early
        # What windows slide over is stored first too.
        windowed = {self._sources[it][0] for it in self._fused if reads_repeatedly(it)} & self._fused
        self._awaited = (
            self._early | windowed | self._normalised_windows() | {*filter(is_written_in_parts, self._fused)}
        )
        self._needed = {it for it in self._fused if it in self._awaited or self._leaves_opgen(it)}
        self._batched = {it for it in self._fused if is_from_foreach(it)} | self._fused.intersection(updates.values())
        # Without a call of torch's, as in an optimiser's step, there is nothing to move past.
        self._uncounted = self._fused if updates and not kinds.left else self._batched
        self._wanted = self._needed | {it for it in self._fused if _is_reduction(it)}

    def _sources_of(self, node: Node) -> list[Node]:
        """What it reads, through any views, and the numbers that those take."""
        views = self._kinds.views
        reached = postorder(node.all_input_nodes, lambda it: it.all_input_nodes if it in views else ())
        return [it for it in reached if it not in views]

    def _leaves_opgen(self, node: Node) -> bool:
        return any(it not in self._fused or self._epochs[it] != self._epochs[node] for it in self._readers[node])

    def _costly_broadcasts(self, changed: Iterable[Node]) -> set[Node]:
        """What follows a reduction is left alone, since a kernel computes it once for each row.

        So are the numbers that follow from a changed one, such as a count of steps, which a region's plan stores.
        """
        costly, reduced, found, counted = set[Node](), set[Node](), set[Node](), {*filter(_is_number, changed)}
        for node in filter(self._fused.__contains__, self._nodes):
            if _is_reduction(node) or not reduced.isdisjoint(self._sources[node]):
                reduced.add(node)
            elif _is_number(node) and not counted.isdisjoint(self._sources[node]):
                counted.add(node)
            elif node.target in COSTLY or not costly.isdisjoint(self._sources[node]):
                readers = [it for it in self._readers[node] if it in self._fused]
                is_repeated = any(nominal_size(it) >= _REPEATS * nominal_size(node) for it in readers)
                (found if is_repeated else costly).add(node)
        return found

    def _normalised_windows(self) -> set[Node]:
        """A norm sweeps its input twice, and would pool or interpolate it both times."""
        windowed, found = set[Node](), set[Node]()
        for node in filter(self._fused.__contains__, self._nodes):
            if node.target in _MOMENTS and (source := self._sources[node][0]) in windowed:
                while source.target in _COPIES and not is_written(source) and self._sources[source][0] in windowed:
                    source = self._sources[source][0]
                found.add(source)
            elif not _is_reduction(node) and (reads_repeatedly(node) or not windowed.isdisjoint(self._sources[node])):
                windowed.add(node)
        return found

    def _ancestors(self, nodes: Iterable[Node]) -> list[Node]:
        return list(postorder(nodes, lambda it: [each for each in self._sources[it] if each not in self._stored]))

    def _ready(self, start: int) -> list[Node]:
        """The wanted nodes from here on that wait for no call of torch's."""
        ready, waiting, calls, seen = [], set[Node](), 0, 0
        for node in itertools.islice(self._nodes, start, None):
            calls, seen = calls + (node in self._kinds.left), seen + (node not in self._uncounted)
            if calls > _CALLS_AHEAD or seen > _NODES_AHEAD or is_mutating(node):
                break
            if node in self._stored or node in self._done:
                continue
            is_ready = node in self._fused and waiting.isdisjoint(self._sources[node])
            if is_ready and node in self._wanted:
                ready.append(node)
            if not is_ready or node in self._awaited:
                waiting.add(node)
        return ready

    def _connected(self, seed: Node, candidates: list[Node]) -> set[Node]:
        """Nodes belong together if one reads the other, or both read all of the same tensor."""
        neighbours: dict[Node, list[Node]] = {it: [] for it in candidates}
        for node in candidates:
            for source in self._sources[node]:
                if source not in self._stored or _reads_all(node, source):
                    neighbours[node].append(source)
                    neighbours.setdefault(source, []).append(node)
        found = set[Node]()
        batch = [it for it in candidates if it in self._batched] if seed in self._batched else []
        others = (it for it in batch if it not in found and _device(it) == _device(seed))
        for first in itertools.islice(itertools.chain([seed], others), _BATCH):
            found.add(first)
            fresh = [first]
            while fresh:
                new = set(neighbours[fresh.pop()]) - found
                found |= new
                fresh += new
        return found - self._stored

    def _is_worth_storing(self, node: Node) -> bool:
        """Otherwise the later regions compute it again, from no more bytes."""
        redone = self._ancestors([node])
        if len(redone) > _MAX_RECOMPUTED or any(_is_reduction(it) or it.target in COSTLY for it in redone):
            return True
        read = {source for it in redone for source in self._sources[it] if source in self._stored}
        spare = nominal_bytes(node) // _BIAS_SHARE if in_force("a convolution's bias joins the regions") else 0
        return sum(map(nominal_bytes, read)) > nominal_bytes(node) + spare

    def _is_read_later(self, node: Node) -> bool:
        return not self._done.issuperset(self._readers[node])

    def _cut(self, start: int, seed: Node) -> Cut:
        members = self._connected(seed, self._ancestors(self._ready(start)))
        members |= {
            user for it in members for user in it.users if user.target is operator.getitem and user in self._fused
        }
        ordered, outside = sorted(members, key=self._places.__getitem__), set(self._stored)
        self._stored |= members & self._needed
        self._done |= members
        for node in ordered:
            if node not in self._stored and self._is_read_later(node) and self._is_worth_storing(node):
                self._stored.add(node)
        outputs = [it for it in ordered if it in self._stored]
        nodes = list(postorder(outputs, lambda it: () if it in outside else it.all_input_nodes))
        return Cut([it for it in nodes if it not in outside], [it for it in nodes if it in outside], outputs)

    def with_wide_broadcasts(self, graph: Graph) -> "_Scheduler":
        """What is stored only because it is broadcast is small, and so keeps the bits of f32."""
        early = set(self._early)
        for node in [it for it in self._nodes if it in early and not self._leaves_opgen(it)]:
            if conversions := widened(graph, node):
                self._fused.update(conversions)
                early ^= {node, conversions[0]}
        return self if early == self._early else _Scheduler(graph, self._kinds, early)

    def order(self) -> list[Node | Cut]:
        items: list[Node | Cut] = []
        for place, node in enumerate(self._nodes):
            if node not in self._fused:
                items.append(node)
                self._stored.add(node)
            elif node in self._wanted and node not in self._done:
                items.append(self._cut(place, node))
        return items


def schedule(graph: Graph, kinds: Kinds) -> list[Node | Cut]:
    """Every node but the views, alone or in a region, in the order of running."""
    return _Scheduler(graph, kinds).with_wide_broadcasts(graph).order()
