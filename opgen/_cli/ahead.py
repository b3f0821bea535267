"""Compiling the kernels of many checks at once, ahead of running them or for another machine."""

import functools
from collections.abc import Callable, Hashable, Sequence

from opgen_runtime._devices import Target
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops import Case
from opgen_runtime._verify import Check, Outcome, reporting_outcome

from .._jit import cached_module, in_parallel, operators, sources
from .._progress import shown

_COMPILED = Outcome("compiled")


def _builders(case: Case, form: str, target: Target) -> dict[Hashable, Callable[[], object]]:
    """What builds each module of a case. Many cases share a scheduled kernel, so its IR is written only then."""
    if form != "scheduled":
        return {source: functools.partial(cached_module, source) for source in sources(case, form, target)}
    compiler = operators._source
    kernels = (Scheduled(problem, compiler, [target]).choice.kernel for problem in case.planned()[0].problems)
    return {kernel: functools.partial(compiler.module, kernel, target) for kernel in kernels}


def compile_checks(
    checks: Sequence[Check], target: Target, form: str = "scheduled", progress: bool = False
) -> list[Outcome]:
    """For each check: compiled, unsupported or failed."""
    builders: dict[Hashable, Callable[[], object]] = {}

    def plan(check: Check, needs: list[Hashable]) -> Outcome:
        for case in check.cases:
            modules = _builders(case, form, target)
            builders.update(modules)
            needs += modules
        return _COMPILED

    def build(key: Hashable) -> Outcome:
        builders[key]()
        return _COMPILED

    needed: list[list[Hashable]] = [[] for _ in checks]
    planned = [reporting_outcome(functools.partial(plan, *it)) for it in zip(checks, needed)]
    results = in_parallel(lambda key: reporting_outcome(functools.partial(build, key)), builders)
    built = dict(shown(results, len(builders), "compiling", progress))
    return [functools.reduce(Outcome.worse, map(built.__getitem__, needs), it) for it, needs in zip(planned, needed)]
