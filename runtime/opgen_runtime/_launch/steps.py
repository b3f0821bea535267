"""From a call to its plan, and from each problem to its kernel and its launch."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .._arrays import View
from .._devices import Target
from .._extents import Number, stored
from .._problems import Plan, Problem, fill
from .._program import Alternative, low_words, scalar_encoder
from .._revisions import NEWEST
from .._schedule import Geometry, Kernel, Launch, Spread, check_reach, geometry_of, launch_for, uses_table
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
    compiles = False  # Whether it can make a kernel for any formula.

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


class Scheduled:
    """One problem, with the kernel that a source gives it and the launch of that kernel."""

    def __init__(self, problem: Problem, source: KernelSource, targets: Sequence[Target]) -> None:
        geometry = geometry_of(problem)
        check_reach(problem.formula, geometry, targets[0])
        self.problem, self.choice = problem, source.choose(problem, geometry, targets)
        self.launch = launch_for(problem, geometry, *self.choice)

    def words(self, scalars: Sequence[Any]) -> tuple[int, ...]:
        own = self.problem.scalars
        values = [it.value if it.argument is None else scalars[it.argument] for it in own]
        return low_words(self.launch.words) + scalar_encoder(tuple(it.dtype for it in own))(values)

    def alternative(self) -> Alternative:
        return alternative_of(1, self.choice.kernel, self.choice.target, self.launch)


def alternative_of(guard: Number, kernel: Kernel, target: Target, launch: Launch) -> Alternative:
    """Its module is named by the kernel and the target."""
    return Alternative(
        guard,
        (kernel, target),
        tuple(map(stored, launch.counts)),
        tuple(map(stored, launch.words)),
        stored(launch.workspace_bytes) if kernel.schedule.mode == "split" else None,
        uses_table(kernel, target),
        kernel.schedule.cluster > 1,
        uses_matrices=kernel.uses_matrices,
    )
