"""The kernels of one step for one target: which to store, where each is right, and where each is the best."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen_runtime._bundle import likeness, schedule_text, why_unusable
from opgen_runtime._devices import Target
from opgen_runtime._errors import Unimplemented
from opgen_runtime._extents import (
    Facts,
    Guard,
    Number,
    Point,
    Trial,
    all_of,
    evaluator,
    every_branch,
    expression,
    stored,
    with_numbers,
)
from opgen_runtime._launch import Scheduled, alternative_of
from opgen_runtime._problems import Problem
from opgen_runtime._program import Alternative, Refusal
from opgen_runtime._schedule import (
    Geometry,
    Kernel,
    check_reach,
    default_kernel,
    default_spread,
    general_kernel,
    launch_for,
    why_invalid,
)

from .._jit import operators

# Up to this size, on a CPU and on a GPU, a call takes as long as its launch with any kernel that fits.
_LAUNCH_ELEMENTS = (2**12, 2**17)
# From this size on, a call's speed matters as much as any.
_LARGE_ELEMENTS = 2**22
# About how many times as long a kernel for any strides takes.
_SLOWEST = 8

Alternatives = tuple[Alternative | Refusal, ...]


class _Sample(NamedTuple):
    point: Point
    geometry: Geometry
    wanted: Kernel

    @property
    def size(self) -> int:
        return self.geometry.rows * self.geometry.length

    @property
    def worth(self) -> float:
        return min(1, self.size / _LARGE_ELEMENTS) ** 0.5


class _Tree:
    """The ways through the rules that samples took. One that none took counts as its neighbour."""

    def __init__(self) -> None:
        self._flag: Number = None
        self._branches: dict[bool, _Tree] = {}
        self._leaf: int | None = None

    def knows(self, value: Callable[[Number], Any]) -> bool:
        if self._flag is None:
            return self._leaf is not None
        return (branch := self._branches.get(bool(value(self._flag)))) is not None and branch.knows(value)

    def add(self, guards: Sequence[Guard], leaf: int) -> None:
        tree = self
        for condition, outcome in guards:
            tree._flag = condition.flag.expression
            tree = tree._branches.setdefault(outcome, _Tree())
        tree._leaf = leaf

    def number(self) -> Number:
        if self._flag is None:
            return self._leaf
        sides = [self._branches[it].number() for it in (True, False) if it in self._branches]
        return sides[0] if sides[0] == sides[-1] else expression("select", self._flag, *sides)


def at_point(record: Any, point: Point) -> Any:
    value = evaluator(point)
    return with_numbers(record, lambda it: value(stored(it)))


def is_open(geometry: Geometry) -> bool:
    return with_numbers(geometry, lambda it: None) != geometry


def _described(alternative: Alternative) -> Alternative:
    return alternative._replace(description=schedule_text(alternative.module[0]))  # type: ignore[index]


def starting_early(alternatives: Alternatives) -> Alternatives:
    def early(it: Any) -> Alternative:
        kernel, target = it.module
        return it._replace(module=(kernel._replace(starts_early=True), target))

    return tuple(it if isinstance(it, Refusal) else early(it) for it in alternatives)


def fixed_alternatives(problem: Problem, target: Target) -> Alternatives:
    """The compiler's own choice, which may be a tuned one; and one more for a device that cannot run it."""
    found = [Scheduled(problem, operators._source, [target]).alternative()]
    if not found[0].runs_on(target.plainest()):
        other = Scheduled(problem, operators._source, [target.plainest()])
        found.append(alternative_of(1, other.choice.kernel, target, other.launch))
    return tuple(map(_described, found))


class OpenStep:
    """A problem with open extents, of which `facts` are known. `points` are samples, and the first is the example."""

    def __init__(self, problem: Problem, geometry: Geometry, facts: Facts, target: Target) -> None:
        self._problem, self._geometry, self._facts, self._target = problem, geometry, facts, target
        # Only Mesa's software driver limits the length of a loop.
        self._why_not = why_unusable if target.kind == "vulkan" and not target.is_nvidia else why_invalid

    def _within_reach(self, points: Sequence[Point]) -> list[Refusal]:
        """What the device cannot address is refused at the call, as the operators refuse it."""
        message = f"{self._target} cannot address so large a call"
        for point in points:
            try:
                with Trial(self._facts, point).running() as trial:
                    check_reach(self._problem.formula, self._geometry, self._target)
            except Unimplemented:
                continue
            self._facts = trial.facts
            return [Refusal(expression("equal", all_of(trial.guards), 0), "Unimplemented", message)] * bool(
                trial.guards
            )
        return [Refusal(1, "Unimplemented", message)]

    def _samples(self, points: Sequence[Point]) -> list[_Sample]:
        samples = []
        for point in points:
            geometry = at_point(self._geometry, point)
            try:
                check_reach(self._problem.formula, geometry, self._target)
            except Unimplemented:
                continue
            samples.append(_Sample(point, geometry, default_kernel(self._problem.formula, geometry, self._target)))
        return samples

    def _fits(self, kernel: Kernel) -> Number:
        return stored(every_branch(lambda: self._why_not(kernel, self._geometry, self._target) is None, self._facts))

    def _worth_storing(self, samples: Sequence[_Sample], most: int) -> list[Kernel]:
        """The example's, and then each time the one that saves the samples most, given those before it."""
        wanting: dict[Kernel, list[_Sample]] = {}
        for it in samples:
            if it.size > _LAUNCH_ELEMENTS[self._target.is_gpu]:
                wanting.setdefault(it.wanted, []).append(it)
        if len(kernels := [*wanting]) <= most:
            return kernels
        # Two samples speak for all that want one kernel.
        speakers = [own[end] for own in wanting.values() for end in (0, -1)]
        worths = np.repeat([sum(it.worth for it in own) for own in wanting.values()], 2)
        times = np.array([[self._time(kernel, it) for it in speakers] for kernel in kernels])
        chosen = [0] * (speakers[0] is samples[0])
        while len(chosen) < most:
            chosen.append(int((np.minimum(times, times[chosen].min(0, initial=_SLOWEST)) @ worths).argmin()))
        return [kernels[it] for it in dict.fromkeys(chosen)][:most]

    def _time(self, kernel: Kernel, sample: _Sample) -> float:
        """Roughly, as a multiple of the wanted kernel's."""
        return _SLOWEST if self._why_not(kernel, sample.geometry, self._target) else 1 / likeness(kernel, sample.wanted)

    def _twins(self, samples: Sequence[_Sample], kernels: Sequence[Kernel]) -> list[Kernel]:
        """For a device that lacks the matrix instructions of the best kernel. It takes the first one that fits."""
        wanting = (it for kernel in kernels if kernel.uses_matrices for it in samples if it.wanted == kernel)
        plainest = self._target.plainest()
        return [default_kernel(self._problem.formula, it.geometry, plainest) for it in itertools.islice(wanting, 1)]

    def _last_resort(self, samples: Sequence[_Sample], guards: dict[Kernel, Number]) -> Kernel:
        """One that is right for every extent, at best one that is stored anyway."""
        general = general_kernel(self._problem.formula, self._geometry, self._target, 1)
        usual = [it.wanted for it in sorted(samples, key=lambda it: -it.size)]
        for narrow in dict.fromkeys([*guards, *usual[:1], general._replace(wide=False)]):
            if narrow.runs_on(self._target.plainest()) and (guards.get(narrow) or self._fits(narrow)) == 1:
                return narrow
        for kernel in dict.fromkeys([*usual[:1], general]):
            wide = kernel._replace(wide=True, inverts=False)
            if wide.runs_on(self._target.plainest()) and self._fits(wide) == 1:
                return wide
        if self._fits(general) == 1:
            return general
        raise Unimplemented(f"no kernel for {self._target} serves every extent in range; narrow the ranges")

    def _best(self, samples: Sequence[_Sample], kernels: Sequence[Kernel]) -> Number:
        """The place among the kernels of the one that is most like the rules' own choice."""
        tree = _Tree()
        for it in sorted(samples, key=lambda it: it is not samples[0]):
            if not tree.knows(evaluator(it.point)):
                with Trial(self._facts, it.point).running() as trial:
                    default_kernel(self._problem.formula, self._geometry, self._target)
                fitting = (each for each in kernels if not self._why_not(each, it.geometry, self._target))
                tree.add(trial.guards, kernels.index(max(fitting, key=lambda each: likeness(each, it.wanted))))
        return tree.number()

    def _alternative(self, kernel: Kernel, guard: Number) -> Alternative:
        def launch() -> Any:
            try:
                spread = default_spread(kernel, self._geometry, self._target)
                return launch_for(self._problem, self._geometry, kernel, spread, self._target)
            except ZeroDivisionError:  # On a way that no call takes for which the kernel is right.
                return None

        return _described(alternative_of(guard, kernel, self._target, every_branch(launch, self._facts)))

    def alternatives(self, points: Sequence[Point], most: int) -> Alternatives:
        """The last is right wherever the facts hold, which proves that every extent has a kernel."""
        refusals, samples = self._within_reach(points), self._samples(points)
        if not samples:
            return tuple(refusals)
        kernels = self._worth_storing(samples, most)
        guards = {it: self._fits(it) for it in (*self._twins(samples, kernels), *kernels)}
        guards[self._last_resort(samples, guards)] = 1
        found = [self._alternative(*it) for it in guards.items()]
        if len(found) > 1:
            best = self._best(samples, [*guards])
            found = [it._replace(preferred=expression("equal", best, place)) for place, it in enumerate(found)]
        return (*refusals, *found)
