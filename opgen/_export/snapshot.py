"""The source as it is at export, at plain extents. `save` makes the cases from it, whatever changes meanwhile."""

import itertools
import math
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen_runtime._arrays import View, host_bytes, strided_array, view_of
from opgen_runtime._extents import Point, holds_at, round_up
from opgen_runtime._graph import Graph, postorder
from opgen_runtime._ops import Case, Fused, map_leaves, split_arguments, stand_in
from opgen_runtime._program import Input, input_view
from opgen_runtime._tensors import Array

from .alternatives import at_point
from .regions import Regions
from .subject import Function, PlannedCall, without_gaps

_ODD = (3, 17, 61, 127, 251, 509, 1027, 2047, 4099, 16381, 65521, 2**18 + 5)
_ALIGNED = tuple(2**power for power in range(3, 19))
# The most elements of a step: at a point that may exercise one more kernel, and at one that nothing else replaces.
_SMALL_ELEMENTS, _LARGE_ELEMENTS = 2**19, 2**24
# Tracing at further points stops after so many nodes, of which a copied KiB counts as one.
_TRACED_NODES = 4000


class SnapshotGraph(NamedTuple):
    """`sources` has, for each input of the graph, the number of the program's input or else a captured array."""

    graph: Graph
    sources: list[int | np.ndarray]


class _Slot(int):
    """The number of an input."""


def traced(function: Fused, arguments: tuple, keywords: dict[str, Any], given: Sequence[Array]) -> SnapshotGraph:
    """`given` are the arrays among the arguments that stand for the program's inputs."""
    graph, arrays = function._traced(*split_arguments(arguments, keywords))
    numbers = {id(it): number for number, it in enumerate(given)}
    return SnapshotGraph(graph, [numbers.get(id(it), it) for it in arrays])  # type: ignore[arg-type]


def _points(regions: Regions) -> tuple[list[Point], list[Point]]:
    """Those that every program is tried at, and others, of which the first few matter most."""
    ranges = regions.ranges

    def point(values: Any) -> Point:
        return {
            name: min(high, it if it >= low else round_up(low, 64) + it)
            for (name, (low, high)), it in zip(ranges.items(), values)
        }

    small = [(5, 3, 7), (8, 16, 4), (1,)]
    usual = [point(itertools.cycle(it)) for it in ((19, 37, 7, 5, 3), (16, 64, 8, 4))]
    usual += [{name: min(high, max(low, least)) for name, (low, high) in ranges.items()} for least in (1, 0, 2**62)]
    others = [point(itertools.repeat(it)) for it in (2, *_ODD, *_ALIGNED)]
    for place, value, background in itertools.product(range(len(ranges)), _ODD + _ALIGNED, small):
        others.append(point(value if at == place else it for at, it in enumerate(itertools.cycle(background))))
    random.Random(0).shuffle(others)
    # A plan for special extents has kernels for aligned ones too.
    within = []
    for value, region in itertools.product((16, 128, 4), regions.found):
        within.append(region.point)
        for name, aligned in point(itertools.repeat(value)).items():
            if holds_at(region.guards, changed := {**within[-1], name: aligned}):
                within[-1] = changed
    return [*usual, regions.points[0]], within + others


class Snapshot:
    """`points` are those at which it can be evaluated, and `usual` the odd, aligned, least, greatest and example ones.

    A fused function has a trace for each of the points. An operator needs none.
    `kept` has the captured memories that the program has copied already, by their address and length.
    """

    def __init__(
        self, subject: Function, inputs: Sequence[Input], regions: Regions, kept: dict[tuple, np.ndarray]
    ) -> None:
        self.function, self.inputs, self._regions, self._kept = subject.function, inputs, regions, kept
        self._memories = [it.view(np.uint8) for it in kept.values()]
        self._cost = 0
        self.points: list[Point] = []
        self.traces: list[SnapshotGraph] = []
        self.obstacle = ""
        if not isinstance(self.function, Fused):
            self._freeze(subject)
        for point in self._affordable():
            if isinstance(self.function, Fused):
                try:
                    self.traces.append(self._trace(subject, point))
                except Exception as error:
                    self.obstacle = f"the function cannot be traced at {point}: {error}"
                    continue
            self.points.append(point)

    def _freeze(self, subject: Function) -> None:
        """The function of a transform becomes its text."""
        self._arguments, self._keywords = subject.with_arrays([*map(_Slot, range(len(self.inputs)))])
        if self._arguments and callable(self._arguments[0]):
            case = Case.from_call(self.function.__name__, *subject.with_arrays([*subject.arrays.values()]))
            self._arguments = case.arguments["function"], *self._arguments[1:]

    def with_arrays(self, arrays: Sequence[Any]) -> tuple[tuple, dict[str, Any]]:
        """An operator's positional arguments and keywords, with these as the program's inputs."""

        def filled(tree: Any) -> Any:
            return map_leaves(lambda it: arrays[it] if type(it) is _Slot else it, tree)

        return filled(self._arguments), {name: filled(it) for name, it in self._keywords.items()}

    def views(self, point: Point) -> list[View]:
        return [input_view(it, point) for it in self.inputs]

    def _elements(self, point: Point) -> float:
        """Of the largest step or input."""
        if not isinstance(planned := self._regions.at(point).outcome, PlannedCall):
            return math.inf
        shapes = at_point(tuple(it.shape for it in planned.plan.problems), point)
        return max([self._regions.size(point), *map(math.prod, shapes)])

    def _affordable(self) -> Iterator[Point]:
        self.usual, others = _points(self._regions)
        sizes = [*map(self._elements, self.usual)]
        needed = [(it, max(_LARGE_ELEMENTS, sizes[-1])) for it in self.usual + [it.point for it in self._regions.found]]
        seen = set()
        for place, (point, most) in enumerate(needed + [(it, max(_SMALL_ELEMENTS, 2 * sizes[0])) for it in others]):
            if place >= len(needed) and self._cost > _TRACED_NODES:
                return
            if (key := frozenset(point.items())) not in seen and self._elements(point) <= min(most, 2**62):
                seen.add(key)
                yield point

    def _trace(self, subject: Function, point: Point) -> SnapshotGraph:
        given = [*map(stand_in, self.views(point))]
        with warnings.catch_warnings(action="ignore"):  # About extents that the user never gave.
            graph, sources = traced(self.function, *subject.with_arrays(given), given)
        self._cost += sum(1 for _ in postorder(graph.results))
        return SnapshotGraph(
            graph._replace(captured=()), [it if isinstance(it, int) else self._copy(it) for it in sources]
        )

    def _copy(self, captured: Any) -> np.ndarray:
        """Its values as they are now. Traces share them with each other, and with the program's weights."""
        array: Any = captured if isinstance(captured, np.ndarray) else without_gaps(captured)
        if not array.size:
            return array
        data, view = host_bytes(array), view_of(array)
        for (address, nbytes), memory in self._kept.items():
            if 0 <= (start := data.ctypes.data - address) <= nbytes - data.nbytes:
                return strided_array(view._replace(offset=view.offset + start), memory.view(np.uint8))
        self._cost += array.nbytes >> 10
        array = without_gaps(array)
        data, view = host_bytes(array), view_of(array)
        alike = (it for it in self._memories if it.size == data.size and np.array_equal(it[:64], data[:64]))
        if (same := next((it for it in alike if np.array_equal(it, data)), None)) is None:
            self._memories.append(same := data.copy())
        return strided_array(view, same)
