"""From a plan to its launches."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import View
from .._devices import Launcher, Memory, Run, Runner, Target
from .._problems import Plan, Problem, fill
from .._revisions import NEWEST
from .._schedule import Geometry, Kernel, Spread, check_reach, geometry_of, launch_for, scalar_encoder, uses_table
from .._tensors import check_distinct_elements

# An operator's rules: from its options, its inputs' views and those of any given outputs, to a plan.
Rule = Callable[[Any, tuple[View, ...], tuple[View | None, ...]], Plan]


class Choice(NamedTuple):
    kernel: Kernel
    spread: Spread
    target: Target


class KernelSource(abc.ABC):
    """The compiler with its cache, or a bundle."""

    revision = NEWEST  # Of the planner whose formulas it has.

    @abc.abstractmethod
    def choose(self, problem: Problem, geometry: Geometry, targets: Sequence[Target]) -> Choice:
        """Pick a kernel that fits, for one of the targets, which come best first. Compiles nothing."""

    @abc.abstractmethod
    def module(self, kernel: Kernel, target: Target) -> bytes: ...

    def serves(self, problems: Sequence[Problem], targets: Sequence[Target]) -> bool:
        """Whether `choose` would find a kernel for each."""
        return True

    def prefetch(self, wanted: Iterable[tuple[Kernel, Target]]) -> None:  # noqa: B027
        """A chance to make these modules side by side, before each is asked for."""


def make_plan(rule: Rule, options: Any, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    """Apply an operator's rules, drop empty problems and add those that zero the outputs' padding."""
    plan = rule(options, inputs, outs)
    for view in filter(None, outs):
        check_distinct_elements(view)
    padding = (fill(box, array, 0) for array, view in enumerate(plan.outputs, len(inputs)) for box in view.padding())
    return plan._replace(problems=(*(it for it in plan.problems if 0 not in it.shape), *padding), inputs=inputs)


class Step:
    """One problem, ready to launch."""

    def __init__(self, problem: Problem, source: KernelSource, targets: Sequence[Target]) -> None:
        geometry = geometry_of(problem)
        check_reach(problem.formula, geometry, targets[0])
        self.problem, self.choice = problem, source.choose(problem, geometry, targets)
        kernel, spread, target = self.choice
        self.launch = launch_for(problem, geometry, kernel, spread, target)
        self.workspace_bytes = self.launch.workspace_bytes + sum(it.packed_bytes for it in problem.bindings)
        self.runner: Runner
        self._encode = scalar_encoder([scalar.dtype for scalar in problem.scalars])
        self._table = uses_table(kernel, target)
        self._arrays: list[Any] = [binding.array for binding in problem.bindings]
        self._in_order = len(self._arrays) if self._arrays == list(range(len(self._arrays))) else None
        self._latest: tuple[Sequence[Any] | None, tuple[int, ...], bool] = None, (), False
        self._plain = not self.workspace_bytes and not self._table

    def words(self, scalars: Sequence[Any]) -> tuple[int, ...]:
        values = [it.value if it.argument is None else scalars[it.argument] for it in self.problem.scalars]
        return self.launch.words + self._encode(values)

    def run(self, device: Launcher, memories: list[Memory], scalars: Sequence[Any]) -> None:
        latest, numbers, has_zero = self._latest
        if scalars is not latest and (has_zero or scalars != latest):  # 0.0 equals -0.0.
            numbers = self.launch.counts + self.words(scalars)
            self._latest = scalars, numbers, not all(scalars)
        if self._plain:
            self.runner(
                memories if self._in_order == len(memories) else map(memories.__getitem__, self._arrays), numbers
            )
            return
        bound = []
        for binding in self.problem.bindings:
            bound.append(device.allocate(binding.packed_bytes) if binding.array is None else memories[binding.array])
            for array, start, at, nbytes in binding.packed:
                device.copy(memories[array], start, bound[-1], at, nbytes)
        if self.launch.workspace_bytes:
            bound.append(device.allocate(self.launch.workspace_bytes))
        if self._table:
            bound.append(device.constant(np.array(numbers[len(self.launch.counts) :], np.int32).view(np.uint8)))
            numbers = self.launch.counts
        self.runner(bound, numbers)


def _lifetimes(plan: Plan) -> dict[int, tuple[int, int, int]]:
    """For each temporary's number: the first problem that uses it, the last, and its bytes."""
    first, lives = len(plan.inputs) + len(plan.outputs), {}  # type: ignore[var-annotated]
    for place, problem in enumerate(plan.problems):
        for binding in problem.bindings:
            for array in [it[0] for it in binding.packed] if binding.array is None else [binding.array]:
                if array >= first:
                    born, _, nbytes = lives.get(array) or (place, place, plan.temporaries[array - first].nbytes)
                    lives[array] = born, place, nbytes
    return lives


def in_sequence(plan: Plan, steps: Sequence[Step], launcher: Launcher) -> Run:
    """A function that runs the steps on the memories of the inputs and outputs, and the call's scalars.

    Each temporary is allocated for its first use and dropped after its last.
    """
    return launcher.watching(_launches(plan, steps, launcher), len(plan.inputs), len(plan.outputs), plan.checks)


def _launches(plan: Plan, steps: Sequence[Step], launcher: Launcher) -> Run:
    if len(steps) == 1 and not plan.temporaries:
        return lambda memories, scalars: steps[0].run(launcher, memories, scalars)
    stages: list[tuple[list, Step, list]] = [([], step, []) for step in steps]
    for array, (born, last, nbytes) in _lifetimes(plan).items():
        stages[born][0].append((array, nbytes))
        stages[last][2].append(array)
    unborn, allocate, first = [None] * len(plan.temporaries), launcher.allocate, len(plan.inputs) + len(plan.outputs)

    def run(memories: list[Memory], scalars: Sequence[Any]) -> None:
        memories[first:first] = unborn  # A status stays last.
        for needed, step, spent in stages:
            for array, nbytes in needed:
                memories[array] = allocate(nbytes)
            step.run(launcher, memories, scalars)
            for array in spent:
                memories[array] = None

    return run


def workspace_bytes(plan: Plan, steps: Sequence[Step]) -> int:
    """The most memory that a call holds at once beside its inputs and outputs."""
    held = [step.workspace_bytes for step in steps]
    for born, last, nbytes in _lifetimes(plan).values():
        for place in range(born, last + 1):
            held[place] += nbytes
    return max(held, default=0)
