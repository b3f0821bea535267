"""Verifying that a bundle's kernels can be found: each entry of its recipe is planned and looked up as a call is."""

import itertools
import shlex
from collections.abc import Sequence

from .._bundle import Archive, BundleSource, Entry, formula_key, formula_text
from .._devices import Target
from .._errors import InvalidArgument, KernelNotFound, Unimplemented
from .._ops import Case, Operators
from .._revisions import planning_as
from .._schedule import check_reach, geometry_of
from .check import Outcome
from .runner import Check


def _look_up(source: BundleSource, case: Case, targets: Sequence[Target], formulas: set[str]) -> None:
    plans = case.plans()
    tried = [next(plans)]
    if any(it.formula.tallies for it in tried[0].problems):  # Open extents need not have a kernel with a tally.
        tried += itertools.islice(plans, 1)
    # A dynamic bundle would serve the call all the same, with a kernel for each operation.
    lost = [[it.formula for it in plan.problems if formula_key(it.formula) not in formulas] for plan in tried]
    if all(lost):
        raise KernelNotFound(f"it now plans to a formula that the bundle lacks: {formula_text(lost[0][0])}")
    if not any(source.serves(plan.problems, targets) for plan in itertools.chain(tried, plans)):
        for problem in tried[0].problems:
            check_reach(problem.formula, geometry := geometry_of(problem), targets[0])
            source.choose(problem, geometry, targets)


def entry_checks(archive: Archive, targets: Sequence[Target]) -> list[Check]:
    """One for each entry. They run nothing."""
    source, formulas = BundleSource(archive), set(map(formula_key, archive.formulas))

    def check(name: str, entry: Entry) -> Check:
        def run(operators: Operators, device: str, seed: int) -> Outcome:
            try:
                with planning_as(source.revision):
                    _look_up(source, Case.from_entry(entry), targets, formulas)
            except Unimplemented as error:  # No kernel could serve it on this device.
                return Outcome("unsupported", message=str(error))
            except (InvalidArgument, KernelNotFound) as error:
                return Outcome("failed", message=f"{error}\n    Build the bundle again with this version of opgen.")
            return Outcome("passed")

        title = f"{name} {entry.get('op')} of {entry.get('shape')} {entry.get('dtype')}: the look-up of its kernels"
        return Check(title, (), run, 0, shlex.join([archive.path, "--only", name]), is_auxiliary=True)

    return [check(f"entry/{number}", entry) for number, entry in enumerate(archive.cases["benchmarks"])]
