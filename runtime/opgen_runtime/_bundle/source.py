"""A bundle as a source of kernels."""

from collections.abc import Sequence

from .._archive import usable_targets
from .._devices import Target
from .._errors import KernelNotFound
from .._launch import Choice, KernelSource
from .._problems import Formula, Problem
from .._revisions import NEWEST
from .._schedule import Geometry, Kernel, default_kernel, default_spread, geometry_of, why_invalid
from .archive import Archive
from .describe import formula_text, schedule_text
from .fitting import likeness, why_unusable
from .records import Stored, formula_key, problem_key

NEAREST_SHOWN = 3


def _difference(have: Formula, want: Formula) -> str:
    if (have.family, have.op) != (want.family, want.op):
        return "is another operation"
    if [slot.name for slot in have.slots] != [slot.name for slot in want.slots]:
        return "has other inputs or outputs"
    types = [f"{a.name} as {a.dtype}, not {b.dtype}" for a, b in zip(have.slots, want.slots) if a.dtype != b.dtype]
    return f"takes {'; '.join(types)}" if types else "has other options or another function"


class BundleSource(KernelSource):
    def __init__(self, archive: Archive) -> None:
        self.archive, self.revision = archive, min(archive.revision, NEWEST)  # A look-up refuses a later one.
        self._kernels: dict[tuple[Target, str], list[Stored]] = {}

    def _stored(self, target: Target, formula: Formula) -> list[Stored]:
        key = target, formula_key(formula)
        if key not in self._kernels:
            self.archive.check_revision()
            self._kernels[key] = self.archive.kernels(target, formula)
        return self._kernels[key]

    def choose(self, problem: Problem, geometry: Geometry, targets: Sequence[Target]) -> Choice:
        """The kernel that the recipe pinned, or else the one most like the compiler's own choice."""
        usable, key = usable_targets(self.archive, targets), problem_key(problem)
        for target in usable:
            stored = self._stored(target, problem.formula)
            for kernel, _, _, pins in stored:
                if key in pins and not why_invalid(kernel, geometry, target):
                    return Choice(kernel, pins[key], target)
            if fitting := [it.kernel for it in stored if not why_unusable(it.kernel, geometry, target)]:
                wanted = default_kernel(problem.formula, geometry, target)
                kernel = max(fitting, key=lambda it: likeness(it, wanted))
                return Choice(kernel, default_spread(kernel, geometry, target), target)
        raise self._miss(problem.formula, geometry, usable[0])

    def serves(self, problems: Sequence[Problem], targets: Sequence[Target]) -> bool:
        usable = usable_targets(self.archive, targets)

        def fits(problem: Problem) -> bool:
            geometry = geometry_of(problem)
            stored = ((it.kernel, target) for target in usable for it in self._stored(target, problem.formula))
            return any(not why_unusable(kernel, geometry, target) for kernel, target in stored)

        return all(map(fits, problems))

    def module(self, kernel: Kernel, target: Target) -> bytes:
        stored = self._stored(target, kernel.formula)
        return self.archive.module(next(it.module for it in stored if it.kernel[1:] == kernel[1:]))

    def _miss(self, formula: Formula, geometry: Geometry, target: Target) -> KernelNotFound:
        import difflib  # Only an error needs it, so it does not slow the start.

        text = formula_text(formula)
        if kernels := [it.kernel for it in self._stored(target, formula)]:
            wanted = default_kernel(formula, geometry, target)
            kernels.sort(key=lambda it: -likeness(it, wanted))
            reasons = [f"{schedule_text(it)}: {why_unusable(it, geometry, target)}" for it in kernels]
        else:
            others = sorted(
                self.archive.formulas,
                key=lambda it: (it[:2] != formula[:2], -difflib.SequenceMatcher(None, formula_text(it), text).ratio()),
            )
            reasons = [f"{formula_text(it)} {_difference(it, formula)}" for it in others]
        nearest = "".join(f"\n  {reason}" for reason in reasons[:NEAREST_SHOWN])
        return KernelNotFound(f"{self.archive.path} has no {target} kernel for this {text}. The nearest:{nearest}")
