"""What the source gives at one point. Nothing here knows of open extents, or of the program."""

import abc
import contextlib
import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opgen_runtime._archive import POSITION
from opgen_runtime._arrays import Shape, View, is_float
from opgen_runtime._errors import InvalidArgument, Unimplemented
from opgen_runtime._extents import Point
from opgen_runtime._graph import Node, evaluate, fields, first_fault, is_narrow_float
from opgen_runtime._ops import (
    Case,
    Fused,
    Planner,
    expected_values,
    input_data,
    moderate_values,
    stand_in,
    stored_as,
    without_synonyms,
)
from opgen_runtime._problems import Plan
from opgen_runtime._verify import reshaped

from .._export import Snapshot, SnapshotGraph, traced
from .._jit import operators
from .data import matrix_scales
from .ensemble import Ensemble, work_of
from .ranges import Ranges, estimated_ranges, exact_ranges

# Up to so much work, each rounding is bounded. An ensemble does some times more in the same time.
_EXACT_WORK, _ENSEMBLE_SPEED = 2**24, 8
# An operator's reference counts as so many operations for each element, and may take so many as a last resort.
_REFERENCE_WORK, _MOST_FOR_REFERENCE = 8, 2**27
_ROWS_ELEMENTS = 2**18


class Reference(abc.ABC):
    """`outputs` has the shape and the type of each, and `cost` counts operations on intervals."""

    outputs: tuple[tuple[Shape, np.dtype], ...]
    cost: int

    @abc.abstractmethod
    def data(self, number: int, view: View, random: np.random.Generator) -> np.ndarray:
        """Values that suit an input."""

    @abc.abstractmethod
    def attempts(self, arrays: Sequence[np.ndarray]) -> Iterator[list[Ranges]]:
        """The ranges of the results that are not empty, by one method after another."""


def _unrounded(it: Node) -> Node:
    """The ends of a range are rounded instead."""
    return it.args[0] if it.op == "astype" and is_narrow_float(it.dtype) and is_float(it.args[0].dtype) else it


class _GraphReference(Reference):
    def __init__(self, trace: SnapshotGraph) -> None:
        self._graph, self._sources = trace
        self.outputs = tuple((it.shape, it.dtype) for it in self._graph.results)
        self._parts = [it.args if it.op == "record" else (it,) for it in self._graph.results]
        self._nodes = [it for parts in self._parts for it in parts]
        self._work = work_of(self._nodes) + sum(it.size for it in self._nodes)
        self.cost = self._work if self._work <= _EXACT_WORK else self._work // _ENSEMBLE_SPEED

    @functools.cached_property
    def _scales(self) -> dict[int, float]:
        return matrix_scales(self._graph)

    def data(self, number: int, view: View, random: np.random.Generator) -> np.ndarray:
        place = next((at for at, it in enumerate(self._sources) if isinstance(it, int) and it == number), -1)
        values = input_data(self._graph, place, view, random)
        if self._scales and is_float(view.dtype) and view.dtype.itemsize > 1:
            # Layer after layer would magnify large numbers' roundings, or a tile's mean, until they hid a fault.
            mild = values.astype(np.float64).clip(-1, 1)
            return stored_as((mild - mild.mean() * (mild.min() < 0)) * self._scales.get(place, 1), view.dtype)
        return values

    def _by_intervals(self, inputs: Sequence[np.ndarray]) -> Iterator[Ranges]:
        if fault := first_fault(self._nodes, inputs, self._graph.scalars):
            raise InvalidArgument(f"the made-up data gives no result to compare: {fault.message}")
        values = iter(evaluate(self._nodes, inputs, self._graph.scalars))
        for output, ((shape, dtype), parts) in enumerate(zip(self.outputs, self._parts)):
            (expected,) = expected_values([next(values) for _ in parts], [dtype], [shape])
            yield from exact_ranges(output, dtype, expected) if math.prod(shape) else ()

    def attempts(self, arrays: Sequence[np.ndarray]) -> Iterator[list[Ranges]]:
        inputs = [arrays[it] if isinstance(it, int) else it for it in self._sources]
        if self._work <= _EXACT_WORK:
            with contextlib.suppress(Unimplemented):  # Every result hangs on a rounding, as far as intervals can tell.
                yield [*self._by_intervals(inputs)]
        ensemble = Ensemble([*map(_unrounded, self._nodes)], inputs, self._graph.scalars)
        yield [
            estimated_ranges((output, field if dtype.names else None), kind, *ensemble.sampled(_unrounded(it)))
            for output, ((shape, dtype), parts) in enumerate(zip(self.outputs, self._parts))
            for field, (it, (kind, _)) in enumerate(zip(parts, fields(dtype)))
            if math.prod(shape)
        ]


class _Typed(Planner):
    """Keeps the arrays that an operator passes on, in which lists and numbers have got their types."""

    def call(self, rule: Any, options: Any, inputs: Sequence, *others: Any) -> list:  # type: ignore[override]
        self.arrays = inputs
        return super().call(rule, options, inputs, *others)


def _independent_rows(plan: Plan, inputs: Sequence[Any]) -> tuple[int, np.ndarray] | None:
    """An axis along which each result needs only the inputs at the same index, and a few indices with both ends."""
    first, *others = plan.problems
    shape = first.shape
    is_plain = all(it.formula.op == "fill" for it in others) and all(
        it.role != "position" for it in first.formula.slots
    )
    is_aligned = all(len(it.shape) == len(shape) for it in plan.inputs if it.size > 1)
    is_aligned &= sum(it.size > 1 for it in plan.inputs) == sum(math.prod(it.shape) > 1 for it in inputs)
    if not is_plain or not is_aligned or any(it.shape != shape for it in plan.outputs):
        return None
    axis = max((it for it in range(len(shape)) if it not in first.reduced), key=shape.__getitem__, default=None)
    if axis is None:
        return None
    count = np.clip(_ROWS_ELEMENTS * shape[axis] // math.prod(shape), 2, shape[axis])
    return axis, np.linspace(0, shape[axis] - 1, count).round().astype(np.int64)


class _OperatorReference(Reference):
    def __init__(self, source: Snapshot, point: Point) -> None:
        self._source, self._definition = source, source.function.definition
        given = [*map(stand_in, source.views(point))]
        self._plan, bound = self._bound(given)
        self._names = [next((name for name, it in bound.items() if it is each), "") for each in given]
        self._case = Case.from_call(source.function.__name__, *source.with_arrays(given))
        self.outputs = tuple((it.shape, it.dtype) for it in self._plan.outputs)
        is_own = all(it.formula.family != "fused" for it in self._plan.problems)
        sizes = [math.prod(it.shape) for it in (*self._plan.problems, *given)]
        self.cost = _REFERENCE_WORK * max(sizes, default=1)
        # The problems of an operator that is written on the Graph have other axes than its arrays.
        self._rows = _independent_rows(self._plan, given) if self.cost > _EXACT_WORK and is_own else None
        if self._rows:
            self.cost = self.cost // self._plan.outputs[0].shape[self._rows[0]] * len(self._rows[1])

    def _bound(self, arrays: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """The plain plan, and the arguments by name."""
        function, (arguments, keywords), planner = self._source.function, self._source.with_arrays(arrays), _Typed()
        function(planner, *arguments, **keywords)
        signature = inspect.signature(function)
        bound = dict([*signature.bind(None, *arguments, **without_synonyms(keywords)).arguments.items()][1:])
        if "inputs" not in bound:
            defaults = self._definition.arrays(planner.plan.inputs[0], bound)
            bound.update(zip([it for it in signature.parameters if isinstance(defaults.get(it), View)], planner.arrays))
        return planner.plan, bound

    def data(self, number: int, view: View, random: np.random.Generator) -> np.ndarray:
        """Only indices are the operator's own: its hard rows would, once repeated, fill every row with NaN."""
        if self._plan.checks and view.dtype.kind in "iu":
            return self._definition.data(self._names[number], view, self._case.arguments, random)
        return moderate_values(view.shape, view.dtype, random)

    def attempts(self, arrays: Sequence[np.ndarray]) -> Iterator[list[Ranges]]:
        if self.cost > _MOST_FOR_REFERENCE:
            raise Unimplemented(f"NumPy would need too long for {self._case.flags()}")
        axis, picked = self._rows or (0, None)
        if picked is not None:
            cut = (slice(None),) * axis + (picked,)
            arrays = [it[cut] if it.size > 1 and it.shape[axis] > 1 else it for it in arrays]
        plan, arguments = self._bound(arrays)
        results = self._definition.reference(**arguments, dtypes=[it.dtype for it in plan.outputs])
        found = []
        for output, (view, expected) in enumerate(zip(plan.outputs, results, strict=True)):
            for it in exact_ranges(output, view.dtype, reshaped(expected, view.shape)) if view.size else ():
                if picked is not None:
                    index = [*np.unravel_index(it.samples.positions.astype(np.int64), view.shape)]
                    index[axis] = picked[index[axis]]
                    positions = np.ravel_multi_index(index, self.outputs[output][0]).astype(POSITION)
                    it = it._replace(samples=it.samples._replace(positions=positions))
                found.append(it)
        yield found


def reference_at(source: Snapshot, place: int) -> Reference:
    """At one of the source's points. An operator whose reference costs too much is traced as a fused function."""
    if source.traces:
        return _GraphReference(source.traces[place])
    own = _OperatorReference(source, source.points[place])
    if own.cost <= _EXACT_WORK:
        return own

    def call(*arrays: Any) -> Any:
        arguments, keywords = source.with_arrays(arrays)
        return source.function(operators, *arguments, **{name: it for name, it in keywords.items() if name != "layout"})

    given = [stand_in(View(it.shape, it.dtype, (0,) * len(it.shape))) for it in source.views(source.points[place])]
    try:
        inlined = _GraphReference(traced(Fused(operators, call), tuple(given), {}, given))
    except (InvalidArgument, Unimplemented):
        return own
    return inlined if inlined.outputs == own.outputs else own
