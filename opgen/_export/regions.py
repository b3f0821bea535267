"""Planning a call for every extent in range: plan at one point, find a point that no plan serves yet, and repeat."""

import functools
import math
import traceback
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from opgen_runtime._errors import InvalidArgument, OpgenError, Unimplemented
from opgen_runtime._extents import (
    Facts,
    Guard,
    Number,
    Point,
    Trial,
    Undecided,
    at_least_zero,
    evaluator,
    holds_at,
    is_symbolic,
    on_open_extents,
    settled,
    uncovered,
    whole_operation,
)
from opgen_runtime._graph import LOCATION, MAX_COUNT, is_pure_package
from opgen_runtime._partition import SMALL_ELEMENTS
from opgen_runtime._problems import Problem
from opgen_runtime._program import Input, input_shape, input_view

from .dims import Limits
from .samples import sample_points
from .subject import PlannedCall, Refused, Subject

MAX_REGIONS = 96
# With fewer, a second plan for GPUs is not worth its kernels.
_FEWEST_SMALL_STEPS = 4
# An array this large, where no limit was declared, may be refused at the call.
_HUGE_ELEMENTS = 2**31 - 2**20


class Region(NamedTuple):
    """Wherever the guards hold, `outcome` is a right plan, or the error that the source raises."""

    guards: list[Guard]
    preferences: list[Number]
    point: Point
    outcome: PlannedCall | OpgenError
    place: str  # The end of a message, with the user's line that made the last guard.

    def is_preferred_at(self, point: Point) -> bool:
        return holds_at(self.guards, point) and all(map(evaluator(point), self.preferences))


def _problems(region: Region) -> Sequence[Problem]:
    return region.outcome.plan.problems if isinstance(region.outcome, PlannedCall) else ()


def point_text(point: Point) -> str:
    return ", ".join(f"{name}={it}" for name, it in point.items())


def _message(error: Exception) -> str:
    """With the user's line, which opgen's own errors have already."""
    if isinstance(error, OpgenError):
        return str(error)
    frames = [
        it for it in traceback.walk_tb(error.__traceback__) if not is_pure_package(it[0].f_globals.get("__name__"))
    ]
    where = "".join(f"{LOCATION}{frame.f_code.co_filename}, line {line}" for frame, line in frames[-1:])
    return f"{type(error).__name__}: {error}{where}"


def _tightest(guards: Sequence[Guard]) -> list[Guard]:
    """Without the bounds that others imply. A loop that counts an extent down makes one at each turn."""
    kept: dict[Hashable, Guard] = {}
    for guard in guards:
        subject, is_equality, value = guard.condition
        side = subject.expression, guard.outcome, value if is_equality else None
        if side not in kept or (value > kept[side].condition.value) == guard.outcome:
            kept[side] = guard
    return [*kept.values()]


class Regions:
    """`found` covers the ranges, and so does `for_gpus`. `points` are the samples, with the example first."""

    def __init__(self, subject: Subject, inputs: Sequence[Input], limits: dict[str, Limits], example: Point) -> None:
        self._subject, self._inputs, self._limits = subject, inputs, limits
        distinct = {it.shape: it for it in inputs}.values()
        self._open_inputs = [it for it in distinct if any(type(axis) is not int for axis in it.shape)]
        self._fixed_size = max((math.prod(input_shape(it, example)) for it in distinct), default=1)
        self.ranges = {name: (low, MAX_COUNT if high is None else high) for name, (low, high) in limits.items()}
        self.premises = self._premises()
        self.points = sample_points(self.ranges, example, self.size)
        self.found = [self._plan_at(example, is_example=True)]
        try:
            while (point := uncovered([it.guards for it in self.found], self.ranges)) is not None:
                if len(self.found) == MAX_REGIONS:
                    raise self._too_many(f"needs more than {MAX_REGIONS} different plans")
                self.found.append(self._plan_at(point))
        except Undecided:
            raise self._too_many("has conditions on its extents that export cannot work out") from None
        for point in sorted(self.points, key=self.size, reverse=True):
            is_wanted = len(self.found) < subject.plans and self.size(point) >= SMALL_ELEMENTS
            if is_wanted and not any(it.is_preferred_at(point) for it in self.found):
                self.found.append(self._plan_at(point))
        self.for_gpus = [each for it in self.found for each in self._with_fewer_launches(it)]

    def _with_fewer_launches(self, region: Region) -> list[Region]:
        """What serves a GPU in its place. A CPU starts a kernel so quickly that it would only lose."""
        problems = _problems(region)
        small = [it for it in problems if not any(map(is_symbolic, it.shape)) and math.prod(it.shape) <= SMALL_ELEMENTS]
        if len(small) < _FEWEST_SMALL_STEPS:
            return [region]
        sparing = self._plan_at(region.point, spares_launches=True)
        if not 0 < len(_problems(sparing)) < len(problems):
            return [region]
        return [sparing] if set(sparing.guards) <= set(region.guards) else [sparing, region]

    def _premises(self) -> Facts:
        """The ranges, and that no memory holds a larger input than the largest extent."""
        facts = Facts.of_extents(self.ranges)
        with Trial(facts).running():
            extents = {name: whole_operation("extent", name) for name in self.ranges}
            sizes = [math.prod(input_shape(it, extents)) for it in self._open_inputs]
        for size in filter(is_symbolic, sizes):
            facts = facts.given(at_least_zero((MAX_COUNT - size).form))  # type: ignore[attr-defined]
        return facts

    def size(self, point: Point) -> int:
        """The elements of the largest input that is open, or else of the largest."""
        return max((math.prod(input_shape(it, point)) for it in self._open_inputs), default=self._fixed_size)

    def on(self, is_gpu: bool) -> list[Region]:
        return self.for_gpus if is_gpu else self.found

    def at(self, point: Point, is_gpu: bool = False) -> Region:
        """The one that a call gets."""
        serving = [it for it in self.on(is_gpu) if holds_at(it.guards, point)]
        return next((it for it in serving if it.is_preferred_at(point)), serving[0])

    def _too_many(self, reason: str) -> Unimplemented:
        return Unimplemented(
            f"the function {reason}; narrow the ranges of its extents, or leave some fixed{self.found[-1].place}"
        )

    def _planned(self, spares_launches: bool, extents: dict[str, Any]) -> PlannedCall:
        for declared in self._inputs:
            for axis in declared.shape:
                if not isinstance(axis, int):
                    settled(axis.factor * extents[axis.extent] + axis.offset)
        return self._subject.planned([input_view(it, extents) for it in self._inputs], extents, spares_launches)

    def _plan_at(self, point: Point, is_example: bool = False, spares_launches: bool = False) -> Region:
        trial = Trial(self.premises, point, is_generic=True)
        outcome: PlannedCall | OpgenError
        try:
            outcome = on_open_extents(trial, functools.partial(self._planned, spares_launches))
        except Exception as error:
            if is_example:
                raise
            outcome = (Unimplemented if isinstance(error, Unimplemented) else InvalidArgument)(_message(error))
            if not isinstance(error, Refused) and not self._may_refuse(point):
                raise type(outcome)(
                    f"the function fails at {point_text(point)}, which dynamic_shapes allows. Narrow the ranges with "
                    f"min and max, give equal axes one Dim, or declare a multiple as in 2 * Dim(...). {outcome}"
                ) from error
        place = f"{LOCATION}{trial.line}" if trial.line else ""
        return Region(_tightest(trial.guards), trial.preferences, point, outcome, place)

    def _may_refuse(self, point: Point) -> bool:
        """Only at the ends that were left unsaid: an empty array, or a huge one."""
        is_unlimited = any(high is None for _, high in self._limits.values())
        return 0 in point.values() or (
            is_unlimited and max(self.size(point), math.prod(point.values())) >= _HUGE_ELEMENTS
        )
