"""Verifying a bundle: each kernel is forced onto its witnesses, whatever a call would otherwise get."""

import functools
import shlex
from collections.abc import Sequence

from .._archive import usable_targets
from .._arrays import shape_text
from .._bundle import (
    Archive,
    BundleSource,
    Stored,
    formula_key,
    formula_text,
    numbered_kernels,
    problem_key,
    read_problem,
    schedule_text,
    why_unusable,
)
from .._devices import Target
from .._launch import Choice
from .._ops import Case, Operators
from .._problems import Problem
from .._revisions import planning_as
from .._schedule import Geometry, default_spread
from .check import Outcome, check_case, reporting_outcome, subnormal_rule
from .fused_problem import check_problem
from .runner import Check, case_check


class Forced(BundleSource):
    """Gives one kernel every problem that it fits, and leaves the others to the bundle."""

    def __init__(self, archive: Archive, stored: Stored, target: Target) -> None:
        super().__init__(archive)
        self.stored, self.target, self.uses = stored, target, 0

    def choose(self, problem: Problem, geometry: Geometry, targets: Sequence[Target]) -> Choice:
        kernel, target = self.stored.kernel, self.target
        if formula_key(problem.formula) != formula_key(kernel.formula) or why_unusable(kernel, geometry, target):
            return super().choose(problem, geometry, [target])
        self.uses += 1
        spread = self.stored.pins.get(problem_key(problem)) or default_spread(kernel, geometry, target)
        return Choice(kernel, spread, target)


def witnesses_of(archive: Archive, stored: Stored) -> list[Case | Problem]:
    entries = (archive.cases["witnesses"][number] for number in stored.witnesses)
    return [read_problem(it, stored.kernel.formula) if "problem" in it else Case.from_entry(it) for it in entries]


def _check(archive: Archive, name: str, stored: Stored, target: Target) -> Check:
    witnesses = witnesses_of(archive, stored)
    cases = tuple(it for it in witnesses if isinstance(it, Case))

    def run(_: Operators, device: str, seed: int) -> Outcome:
        if not stored.kernel.runs_on(target):
            lacks = "lacks its matrix instructions" if stored.kernel.uses_matrices else "has no room for a cluster"
            return Outcome("unsupported", message=f"the device {lacks}, and never gets this kernel")
        source = Forced(archive, stored, target)
        operators = Operators(source, device)

        def one(it: Case | Problem) -> Outcome:
            if isinstance(it, Case):
                outcome, where = check_case(operators, it, device, seed), it.flags()
            else:
                outcome = reporting_outcome(lambda: check_problem(operators, it, device, seed, stored.kernel.tuples))
                where = f"over {shape_text(it.shape)}"
            return outcome._replace(message=f"{where}: {outcome.message}") if outcome.message else outcome

        with planning_as(source.revision), subnormal_rule(operators, device):
            outcomes = [*map(one, witnesses)]
        # On a row of one or two elements, every result of a fused kernel may hang on a rounding.
        telling = [it for it in outcomes if cases or it.status != "unsupported"] or outcomes
        outcome = functools.reduce(Outcome.worse, telling, Outcome("passed"))
        if outcome.status == "passed" and not source.uses:
            return Outcome("failed", message="the kernel was not run, since none of its witnesses fits it")
        return outcome

    title = f"{name} {formula_text(stored.kernel.formula)}; {schedule_text(stored.kernel)}"
    nbytes = max((case_check(case, name).nbytes for case in cases), default=0)
    return Check(title, cases, run, nbytes, shlex.join([archive.path, "--only", name]))


def bundle_checks(archive: Archive, targets: Sequence[Target]) -> list[Check]:
    """One for each kernel that a device with these targets can run. Targets may share one."""
    archive.check_revision()
    checks, seen = [], set()
    for target in usable_targets(archive, targets):
        for name, stored in numbered_kernels(archive, target):
            if (key := (stored.module, stored.kernel)) not in seen:
                seen.add(key)
                with planning_as(archive.revision):
                    checks.append(_check(archive, name, stored, target))
    return checks
