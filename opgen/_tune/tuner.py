"""Timing the candidate schedules of a case on a device."""

from collections.abc import Sequence
from typing import NamedTuple

from opgen_runtime._devices import Target, get_device
from opgen_runtime._errors import CompileError, DeviceError, InvalidArgument
from opgen_runtime._launch import Choice, KernelSource
from opgen_runtime._ops import Case, Operators
from opgen_runtime._problems import Problem
from opgen_runtime._schedule import Geometry, Kernel, geometry_of
from opgen_runtime._verify import check_case, seconds_per_call, timing_arguments

from .._jit import Compiler, candidates, in_parallel, problem_key, save_choice

# A candidate must beat the default by more than timings wander.
MARGIN = 0.98
FINALISTS = 4


class Tuned(NamedTuple):
    choice: Choice
    seconds: float
    default_seconds: float
    tried: int
    rejected: int


class Forcing(KernelSource):
    """Gives one choice for one problem, and the compiler's for the others."""

    def __init__(self, compiler: KernelSource, geometry: Geometry, choice: Choice) -> None:
        self._compiler, self._choice = compiler, choice
        self._key = problem_key(choice.kernel.formula, geometry, choice.target)

    def choose(self, problem: Problem, geometry: Geometry, targets: Sequence[Target]) -> Choice:
        mine = problem_key(problem.formula, geometry, targets[0]) == self._key
        return self._choice if mine else self._compiler.choose(problem, geometry, targets)

    def module(self, kernel: Kernel, target: Target) -> bytes:
        return self._compiler.module(kernel, target)


def _compiles(compiler: Compiler, kernel: Kernel, target: Target) -> bool:
    try:
        return bool(compiler.module(kernel, target))
    except CompileError:
        return False


def _tune_problem(case: Case, problem: Problem, device_name: str, compiler: Compiler) -> Tuned:
    device, geometry = get_device(device_name), geometry_of(problem)
    target, arguments = device.targets[0], timing_arguments(case, device)
    choices = candidates(problem.formula, geometry, target)
    compiled = dict(in_parallel(lambda kernel: _compiles(compiler, kernel, target), {it.kernel for it in choices}))

    def operators(choice: Choice) -> Operators:
        return Operators(Forcing(compiler, geometry, choice), device.name)

    def seconds(choice: Choice, budget: float) -> float:
        return seconds_per_call(case.bound(operators(choice), arguments), device, budget)

    default, *others = choices
    ranked = sorted((it for it in others if compiled[it.kernel]), key=lambda it: seconds(it, 0.02))
    times = {choice: seconds(choice, 0.2) for choice in (default, *ranked[:FINALISTS])}
    for rejected, choice in enumerate(sorted(times, key=lambda it: times[it] * (MARGIN if it == default else 1))):
        if check_case(operators(choice), case, device.name).status == "passed":
            notes = {"case": case.flags(), "device": device.model, "microseconds": round(times[choice] * 1e6, 1)}
            save_choice(geometry, choice, notes | {"entry": case.entry()})
            return Tuned(choice, times[choice], times[default], len(choices), rejected)
    raise DeviceError(f"no schedule passed verification; see opgen verify {case.flags()} --device {device.name}")


def tune(case: Case, device: str, compiler: Compiler) -> list[Tuned]:
    """Find and store the fastest verified schedule for each of the case's launches."""
    problems = [problem for problem in case.planned()[0].problems if problem.formula.op != "fill"]
    if not problems:
        raise InvalidArgument("the case is empty, so there is nothing to tune")
    return [_tune_problem(case, problem, device, compiler) for problem in problems]
