"""Compiling the kernels of many checks at once, ahead of running them or for another machine."""

import functools
from collections.abc import Callable, Hashable, Sequence

import opgen
from opgen_runtime._engine import Step
from opgen_runtime._targets import Target
from opgen_runtime._verify.check import Outcome, reporting_outcome
from opgen_runtime._verify.runner import Check

from ._compiler import in_parallel
from ._progress import shown

_COMPILED = Outcome("compiled")


def compile_checks(checks: Sequence[Check], target: Target, progress: bool = False) -> list[Outcome]:
    """For each check: compiled, unsupported or failed."""
    compiler = opgen._operators._source
    builders: dict[Hashable, Callable[[], object]] = {}

    def plan(check: Check, needs: list[Hashable]) -> Outcome:
        for problem in (problem for case in check.cases for problem in case.planned()[0].problems):
            kernel = Step(problem, compiler, [target]).choice.kernel
            builders[kernel] = functools.partial(compiler.module, kernel, target)
            needs.append(kernel)
        return _COMPILED

    def build(key: Hashable) -> Outcome:
        builders[key]()
        return _COMPILED

    needed: list[list[Hashable]] = [[] for _ in checks]
    planned = [reporting_outcome(functools.partial(plan, *it)) for it in zip(checks, needed)]
    results = in_parallel(lambda key: reporting_outcome(functools.partial(build, key)), builders)
    built = dict(shown(results, len(builders), "compiling", progress))
    return [functools.reduce(Outcome.worse, map(built.__getitem__, needs), it) for it, needs in zip(planned, needed)]
