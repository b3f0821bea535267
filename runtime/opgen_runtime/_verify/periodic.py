"""Data that repeats after a prime number of rows, so that a large case needs only a small reference.

Every element of the result is still judged. Only a fault that moves data by a whole number of periods would hide.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Shape, View, dense, strided_array
from .._errors import InvalidArgument
from .._extents import ceil_div
from .._graph import Counting, Expected
from .._ops import Case
from .._problems import Plan, Problem
from .._tensors import check_distinct_elements
from .compare import reshaped
from .pieces import Box, boxes, for_each, raw

PERIOD_ELEMENTS = 2**17
FEWEST_ROWS = 31
# Below this many periods the reference is computed in full.
FEWEST_PERIODS = 3
PIECE_ELEMENTS = 2**20


class Period(NamedTuple):
    """Arrays of `shape` repeat after `length` rows, numbered along `axes`. `order` is that of all axes in memory."""

    shape: Shape
    axes: Shape
    order: Shape
    length: int

    @property
    def extents(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    def small(self, shape: Shape, rows: int | None = None) -> Shape:
        """The shape of one period, whose rows all lie along the last of the axes."""
        extents = dict.fromkeys(self.axes, 1) | {self.axes[-1]: self.length if rows is None else rows}
        return tuple(extents.get(axis, extent) for axis, extent in enumerate(shape))

    def head(self, period: np.ndarray, rows: int) -> np.ndarray:
        return period[(slice(None),) * self.axes[-1] + (slice(rows),)]

    def first(self, array: np.ndarray) -> np.ndarray:
        """The first period of a whole array."""
        rows = np.unravel_index(np.arange(self.length), self.extents)
        picked = np.moveaxis(array, self.axes, range(len(self.axes)))[rows]
        others_before = self.axes[-1] - sum(axis < self.axes[-1] for axis in self.axes)
        return np.moveaxis(picked, 0, others_before).reshape(self.small(array.shape))

    def fold(self, index: Sequence[Any]) -> tuple:
        """From indices of a whole array to those of the period."""
        row = np.ravel_multi_index([index[axis] for axis in self.axes], self.extents) % self.length
        folded = dict.fromkeys(self.axes, 0) | {self.axes[-1]: row}
        return tuple(folded.get(axis, at) for axis, at in enumerate(index))

    def unfold(self, index: Sequence[int]) -> tuple:
        """From an index of the period to its first place in a whole array."""
        places = dict(zip(self.axes, np.unravel_index(index[self.axes[-1]], self.extents)))
        return tuple(places.get(axis, at) for axis, at in enumerate(index))

    def visit(self, array: np.ndarray, period: np.ndarray, work: Callable[[Box, np.ndarray, np.ndarray], Any]) -> list:
        """Call `work` with each box of a whole array, the bits there, and the bits that repeating gives it."""
        along, bits = self.axes[-1], raw(array)
        rows = min(math.prod(self.extents), max(1, PIECE_ELEMENTS * self.length // period.size))
        # With the period repeated, any run of rows is a strided view.
        layout = dense(self.small(array.shape, self.length + rows), bits.dtype, self.order)
        memory = np.empty(layout.nbytes, np.uint8)
        repeated = np.concatenate([raw(period)] * (1 + ceil_div(rows, self.length)), along)
        strided_array(layout, memory)[...] = self.head(repeated, self.length + rows)
        steps = dict(zip(self.axes, dense(self.extents, np.dtype(np.uint8)).strides))
        row_bytes = layout.strides[along]
        strides = tuple(steps[axis] * row_bytes if axis in steps else it for axis, it in enumerate(layout.strides))

        def one(run: Box) -> Any:
            cuts = dict(zip(self.axes, run))
            box = tuple(cuts.get(axis, slice(0, extent)) for axis, extent in enumerate(array.shape))
            start = sum(cut.start * steps[axis] for axis, cut in cuts.items()) % self.length
            return work(box, bits[box], np.ndarray(bits[box].shape, bits.dtype, memory, start * row_bytes, strides))

        return for_each(one, boxes(self.extents, rows))

    def writer(self, period: np.ndarray) -> Callable[[np.ndarray], Any]:
        """What fills a whole array with a period."""
        return lambda array: self.visit(
            self.aligned(array, period), period, lambda box, bits, repeated: np.copyto(bits, repeated)
        )

    def aligned(self, array: np.ndarray, period: np.ndarray) -> np.ndarray:
        """A whole array with the rank of its period: a result may have dropped the reduced axis."""
        return array.reshape([self.shape[axis] if axis in self.axes else it for axis, it in enumerate(period.shape)])


def is_summed(case: Case, problem: Problem) -> bool:
    """Whether the last result is a sum, to which each period adds the same."""
    return case.definition.sums and problem.formula.reduces and any(problem.shape[it] > 1 for it in problem.reduced)


def _is_plain(view: View) -> bool:
    try:
        check_distinct_elements(view)
    except InvalidArgument:
        return False
    return not view.blocks and view.dtype.names is None


def _prime(at_least: int, extents: Shape) -> int:
    return next(
        number
        for number in itertools.count(at_least)
        if all(number % factor for factor in range(2, math.isqrt(number) + 1)) and all(it % number for it in extents)
    )


def period_of(case: Case, plan: Plan, elements: int = PERIOD_ELEMENTS) -> Period | None:
    """None where the case is small, or its rows differ in more than their data."""
    # Their problems' axes are not their arrays', and a function may hold their shapes.
    if case.op in ("fuse", "attention", "conv"):
        return None
    if len(plan.problems) != 1 or not all(map(_is_plain, (*case.views, *plan.outputs))):
        return None
    (problem,) = plan.problems
    shape, formula = problem.shape, problem.formula
    axes = {axis for axis, extent in enumerate(shape) if extent > 1}
    if formula.reduces:
        axes = axes & set(problem.reduced) if is_summed(case, problem) else axes - set(problem.reduced)
    long_axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    for slot, view in zip(formula.slots, problem.views):
        # Positions, and inputs that are broadcast, do not repeat along the axes that they follow.
        followed = {axis for axis in long_axes if view.strides[axis]}
        if slot.role == "position" or (slot.role == "input" and len(followed) < len(long_axes)):
            axes -= followed
    for it in case.arguments.get("inputs", ()):  # The same holds for those that a function does not use.
        if isinstance(it, Counting) or (isinstance(it, View) and it.shape != shape):
            axes -= {axis for axis, extent in enumerate(it.shape, len(shape) - len(it.shape)) if extent > 1}
    whole = [view for view in case.views if view.size == math.prod(shape)]
    if not axes or not whole or any(view.shape != shape for view in whole):
        return None
    rows, order = math.prod(shape[axis] for axis in axes), whole[0].order()
    length = _prime(max(FEWEST_ROWS, elements * rows // math.prod(shape)), shape)
    if rows < FEWEST_PERIODS * length:
        return None
    return Period(shape, tuple(axis for axis in order if axis in axes), order, length)


def period_case(case: Case, period: Period) -> Case:
    """The case for one period, for its data and its reference alone."""

    def shrink(name: str, view: View) -> View:
        return dense(period.small(view.shape), view.dtype) if view.shape == period.shape else view

    return Case(case.op, case.with_arrays(shrink))


def period_reference(case: Case, plan: Plan, period: Period, arrays: dict[str, Any]) -> list[Expected]:
    """From one period of the inputs: one period of each output, with all axes kept, but the whole of a sum."""
    (problem,) = plan.problems
    rows, dtypes = math.prod(period.extents), [view.dtype for view in plan.outputs]
    # A mean divides by the number of elements, of which the reference sees only a share.
    is_mean = case.definition.averages and case.arguments.get("reduction", "mean") == "mean"

    def reference(count: int) -> list[Expected]:
        small = period.small(period.shape)
        part = {name: period.head(it, count) if np.shape(it) == small else it for name, it in arrays.items()}
        results = case.definition.reference(**part, dtypes=dtypes) if count else []
        return [_scaled(it, count / rows) if is_mean else it for it in results]

    if is_summed(case, problem):
        periods, rest = divmod(rows, period.length)
        *others, total = reference(period.length)
        total = _scaled(total, periods)
        for last in reference(rest)[-1:]:
            total = Expected(total.value + last.value, np.add(total.error, last.error))  # type: ignore[arg-type]
        return [*others, total]
    results = reference(period.length) if is_mean else case.definition.reference(**arrays, dtypes=dtypes)
    one_each = tuple(1 if axis in problem.reduced else extent for axis, extent in enumerate(period.shape))
    shapes = [period.small(view.shape if len(view.shape) == len(period.shape) else one_each) for view in plan.outputs]
    return [reshaped(it, shape) for it, shape in zip(results, shapes, strict=True)]


def _scaled(expected: Expected, factor: float) -> Expected:
    assert expected.error is not None
    return Expected(expected.value * factor, expected.error * factor)
