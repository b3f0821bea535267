"""Verifying programs. Each stored case is played as a call would be, and again with each variant and kernel forced.

Only the player takes part, so the outcome owes nothing to this version's tracer, partitioner or rules.
"""

import functools
import math
import shlex
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from .._archive import StoredProgram, usable_targets
from .._arrays import DTYPES, dense
from .._devices import Device, Target
from .._errors import BundleError, InvalidArgument
from .._extents import evaluator
from .._program import (
    Alternative,
    Commands,
    Program,
    Refusal,
    Relayout,
    Step,
    Variant,
    add_copy,
    best_among,
    extents_text,
    input_view,
    kernel_numbers,
)
from .check import Outcome, reporting_outcome
from .compare import Verdict
from .guarded import FILLER, Guarded
from .locating import first_difference
from .playing import Altered, filled, play, with_fresh_state
from .runner import Check

# A longer program is played once for a case or a kernel, and not twice at every case that the kernel fits.
_FEW_STEPS = 24


class _Copying(Altered):
    def plan_for(self, rule: None, options: Any, inputs: tuple, outs: tuple, device: Device) -> Commands:
        commands = Commands(1, outs, device)
        add_copy(commands, self.program.relayouts, "an array", inputs[0], outs[0], [(0, 0), (1, 0)])
        return commands


def _copy(stored: StoredProgram, relayout: Relayout, device: Device) -> Outcome:
    """Between views with gaps, one of which is transposed and reversed. It needs no case."""
    dtype, outcome = DTYPES[f"u{8 * relayout.unit}"], Outcome("passed")
    for shape in ((3, 2, 2, 2, 2, 2, 2, 5)[-relayout.rank :], (37, 1027)):
        order = tuple(range(len(shape)))
        source, target = (
            dense(tuple(it + 1 for it in shape), dtype, each)._replace(shape=shape) for each in (order[::-1], order)
        )
        source = source._replace(strides=(-source.strides[0], *source.strides[1:])).rebased()
        values = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)
        given, out = Guarded(source, values, device), filled(target, FILLER, device, False)
        _Copying(stored, Program((), (relayout,)), 0).call(None, (), [given.tensor], [out.tensor], device.name)
        got, fault = out.read_output()
        outcome = outcome.worse(
            Outcome.of(Verdict(), fault, None if np.array_equal(got, values) else "it copies wrongly")
        )
    return outcome


class _Checks:
    """Those of one program on one target. Checks that come to the same choices on the same case share one run."""

    def __init__(self, stored: StoredProgram, target: Target, device: Device) -> None:
        self._stored, self._target, self._device = stored, target, device
        self._program, (self._cases, self._obstacle) = stored.program_on(target), stored.cases
        self._variants = [it for it in self._program.variants if isinstance(it, Variant)]
        self._values = [evaluator(it.extents) for it in self._cases]
        self._outcomes: dict[tuple, Outcome] = {}
        self._lock = threading.Lock()
        self._is_long = any(len(it.steps) > _FEW_STEPS for it in self._variants)
        self._sizes = [math.prod(it.extents.values()) for it in self._cases]
        # With state: the program as the last case that was played has left it, and the case that can follow.
        self._played_to: tuple[StoredProgram, int] = with_fresh_state(stored), -1

    def _choices(self, case: int, variant: Variant, module: Hashable = None) -> dict[int, Any] | None:
        """Among each step's alternatives. None if the variant, or in all its steps the module, is not right there."""
        value, own = self._values[case], self._device.targets[0]
        if not value(variant.guard):
            return None
        chosen: dict[int, Any] = {}
        for it in {
            id(step.alternatives): step.alternatives for step in variant.steps if isinstance(step, Step)
        }.values():
            usable = [each for each in it if isinstance(each, Refusal) or each.runs_on(own)]
            best = best_among(usable, value)
            forced = (each for each in usable if isinstance(each, Alternative) and each.module == module)
            chosen[id(it)] = best if isinstance(best, Refusal) else next((a for a in forced if value(a.guard)), best)
        if module is not None and all(getattr(it, "module", None) != module for it in chosen.values()):
            return None
        return chosen

    def _outcome(self, case: int, variant: Variant, chosen: dict[int, Any]) -> Outcome:
        with self._lock:
            if (key := (case, id(variant), *map(id, chosen.values()))) not in self._outcomes:
                only = {name: (it,) * (it is not None) for name, it in chosen.items()}
                steps = tuple(
                    it._replace(alternatives=only[id(it.alternatives)]) if isinstance(it, Step) else it
                    for it in variant.steps
                )
                self._outcomes[key] = self._played(
                    case, self._program._replace(variants=(variant._replace(steps=steps),))
                )
        return self._outcomes[key]

    def _ready_for(self, number: int) -> StoredProgram:
        """With the state that the cases before it leave."""
        (stored, following), self._played_to = self._played_to, (self._played_to[0], -1)
        first = next(it for it in range(number, -1, -1) if not it or not self._cases[it].continues)
        if not first < following <= number:
            stored.state.reset()
        for case in self._cases[following if first < following <= number else first : number]:
            play(Altered(stored, self._program, 0), case, self._device, {})
        return stored

    def _runs(self, number: int, program: Program) -> Outcome:
        """With other bytes in the outputs and temporaries each time, so that any element that is not written shows."""
        case, digests = self._cases[number], dict[int, list]()
        for filler in (FILLER, 0)[: 2 - self._is_long]:
            outcome = play(Altered(self._ready_for(number), program, filler), case, self._device, digests)
            if outcome.status == "failed":
                step = first_difference(Altered(self._ready_for(number), program, 0), case, self._device)
                return outcome._replace(message=f"{outcome.message}; {step}") if step else outcome
        self._played_to = self._played_to[0], number + 1
        return outcome

    def _played(self, number: int, program: Program) -> Outcome:
        case = self._cases[number]
        try:
            outcome = reporting_outcome(lambda: self._runs(number, program))
        except (BundleError, InvalidArgument) as error:
            outcome = Outcome("failed", message=str(error))
        if outcome.status == "passed" and not case.is_telling:
            return self._unchecked("no wrong result would show")
        return outcome._replace(message=outcome.message and f"at {extents_text(case.extents)}: {outcome.message}")

    def _unchecked(self, reason: str) -> Outcome:
        return Outcome("unsupported", message=f"unchecked: {reason}" + f"; {self._obstacle}" * bool(self._obstacle))

    def _as_called(self, case: int) -> Outcome:
        variant = best_among(self._program.variants, self._values[case])
        if not isinstance(variant, Variant):
            return Outcome("failed", message="the program refuses extents at which its source gave a result")
        return self._outcome(case, variant, self._choices(case, variant) or {})

    def _forced(self, variants: Sequence[Variant], module: Hashable = None) -> Outcome:
        trials = [(case, it, self._choices(case, it, module)) for case in range(len(self._cases)) for it in variants]
        trials = [it for it in trials if it[2] is not None]
        if self._is_long:  # The cases that choose it anyway, or else one of middling size.
            trials.sort(key=lambda it: (self._cases[it[0]].continues, self._sizes[it[0]]))
            best = (best_among(self._program.variants, self._values[it[0]]) for it in trials)
            usual = [it for it, own in zip(trials, best) if it[1] is own and it[2] == self._choices(*it[:2])]
            trials = usual or trials[len(trials) // 3 :][:1]
        ran = [self._outcome(*it) for it in trials]  # type: ignore[arg-type]
        conclusive = [it for it in ran if it.status != "unsupported"] or ran
        return functools.reduce(Outcome.worse, conclusive) if ran else self._unchecked("no stored case reaches it")

    def parts(self) -> Iterator[tuple[str, str, Callable[[], Outcome]]]:
        """Each check's name within the program, what it is, and how it runs."""
        if not self._cases:
            yield "case", "from end to end", lambda: self._unchecked("no case could be made")
        for number, case in enumerate(self._cases):
            yield (
                f"case{number}",
                f"at {extents_text(case.extents)}" + ", continuing" * case.continues,
                functools.partial(self._as_called, number),
            )
        for number, it in enumerate(self._program.variants):
            if isinstance(it, Variant) and len(self._variants) > 1:
                yield f"variant{number}", f"of {len(it.steps)} steps", functools.partial(self._forced, [it])
        for module, (number, step, alternative) in kernel_numbers(self._program).items():
            run: Callable[[], Outcome] = functools.partial(self._forced, self._variants, module)
            if not alternative.runs_on(self._device.targets[0]):
                message = "the device has no room for a cluster, and never gets this kernel"
                run = functools.partial(Outcome, "unsupported", message=message)
            yield f"kernel{number}", f"{step.name}; {alternative.description}", run
        for each in self._program.relayouts:
            run = functools.partial(_copy, self._stored, each, self._device)
            yield f"copy{each.unit}", f"of strided arrays, {each.unit} bytes at a time", run

    def nbytes(self) -> int:
        """Each array of the largest case, and a copy to compare it with."""
        inputs = self._stored.signature.inputs
        arrays = (
            [input_view(it, case.extents) for it in inputs] + [dense(*it) for it in case.outputs]
            for case in self._cases
        )
        return 2 * max((sum(it.nbytes for it in views) for views in arrays), default=0)


def program_checks(stored: StoredProgram, device: Device) -> list[Check]:
    """For each target that the device can run. Their names are PROGRAM/TARGET/PART."""
    found = []
    for target in usable_targets(stored.file, device.targets):
        checks = _Checks(stored, target, device)
        nbytes = checks.nbytes()
        for part, text, run in checks.parts():
            flags = shlex.join([stored.file.path, "--only", name := f"{stored.name}/{target}/{part}"])
            found.append(
                Check(
                    f"{name} {text}", (), lambda *_, run=run: run(), nbytes, flags, stored.name, part.startswith("copy")
                )
            )  # type: ignore[misc]
    return found
