"""Verifying programs. Each stored case is played as a call would be, and again with each variant and kernel forced.

Only the player takes part, so the outcome owes nothing to this version's tracer, partitioner or rules.
"""

import functools
import shlex
import threading
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from .._archive import Samples, StoredCase, StoredProgram, usable_targets
from .._arrays import DTYPES, View, dense, dtype_name, is_float, shape_text
from .._devices import Device, Launcher, Memory, Run, Target
from .._errors import BundleError, InvalidArgument
from .._extents import evaluator
from .._program import (
    Alternative,
    Commands,
    Program,
    Refusal,
    Relayout,
    Runnable,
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
from .runner import Check
from .timing import repeated


class _Poisoning:
    """A launcher whose temporaries start as `filler`, and not as what the last call left in them."""

    def __init__(self, device: Device, filler: int) -> None:
        self._device, self._filler = device, filler

    def allocate(self, nbytes: int) -> Memory:
        return repeated(bytes([self._filler]) * 2**16, nbytes, self._device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)


class _Altered(Runnable):
    """Plays `program` with a stored one's modules and weights."""

    def __init__(self, stored: StoredProgram, program: Program, filler: int) -> None:
        super().__init__(stored.name, stored.signature, stored.weights, stored._device)
        self._stored, self._program, self._filler = stored, program, filler

    def program_for(self, device: Device) -> Program:
        return self._program

    def _modules(self, keys: Collection[Hashable]) -> dict[Hashable, bytes]:
        return self._stored._modules(keys)

    def ready(self, planned: Commands, device: Device, launcher: Launcher) -> Run:
        poisoning: Any = _Poisoning(device, self._filler)
        modules = self._stored._load(planned.wanted, launcher)
        return planned.on(poisoning, modules, lambda name: self._weight(name, device, launcher))


def _filled(view: View, filler: int, device: Device, starts_buffer: bool = True) -> Guarded:
    element = np.frombuffer(bytes([filler]) * view.dtype.itemsize, view.dtype).reshape(())
    return Guarded(view, np.broadcast_to(element, view.shape), device, True, starts_buffer)


def _judged(output: np.ndarray, samples: Samples) -> Verdict:
    output = output if samples.field is None else output[output.dtype.names[samples.field]]  # type: ignore[index]
    index = np.unravel_index(samples.positions.astype(np.int64), output.shape or (1,))
    got, low, high = np.atleast_1d(output)[index], samples.low, samples.high
    if is_float(got.dtype):
        got, low, high = (it.astype(np.float64) for it in (got, low, high))
    with np.errstate(all="ignore"):
        wrong = ~np.where(low != low, got != got, (low <= got) & (got <= high))
        limits = np.nan_to_num(high / 2 - low / 2, posinf=0)
        errors = np.nan_to_num(abs(got - (low + limits)), nan=np.inf)
        errors = np.where(wrong, errors, np.minimum(errors, limits))
        at = np.argmax(np.minimum(np.nan_to_num(errors / limits), 1e30) + wrong)
    values = f"got {got[at]}, expected {low[at]}" + f" to {high[at]}" * bool(low[at] < high[at])
    count = int(wrong.sum())
    place = tuple(it[at] for it in index)[: output.ndim]
    return Verdict(count * (count > samples.misses), float(errors[at]), float(limits[at]), place, values)


def _digest(array: np.ndarray) -> list[int]:
    parts = [array[name] for name in array.dtype.names or ()] or [array]
    return [zlib.crc32(np.ravel(it, "K").view(np.uint8).data) for it in parts]


def _play(stored: StoredProgram, program: Program, case: StoredCase, device: Device) -> Outcome:
    """Twice, with other bytes in the outputs and temporaries, so that any element that is not written shows."""
    views = tuple(input_view(it, case.extents) for it in stored.signature.inputs)
    results = _Altered(stored, program, 0).plan_for(None, (), views, (None,) * len(case.outputs), device).outputs
    for number, (view, (shape, dtype)) in enumerate(zip(results, case.outputs)):
        if (view.shape, view.dtype) != (shape, dtype):
            found, wanted = (f"{shape_text(a)} {dtype_name(b)}" for a, b in (view[:2], (shape, dtype)))
            return Outcome("failed", message=f"result {number} is {found}, and the source gave {wanted}")
    inputs = [Guarded(view, it.array(view.shape), device, False, True) for it, view in zip(case.inputs, views)]
    outcome, digests = Outcome("passed"), dict[int, list]()
    for filler in (FILLER, 0):
        outputs = [_filled(it, filler, device) for it in results]
        given, outs = ([it.tensor for it in each] for each in (inputs, outputs))
        _Altered(stored, program, filler).call(None, (False,) * len(outputs), given, outs, device.name)
        for number, output in enumerate(outputs):
            values, fault = output.read_output()
            verdicts = (_judged(values, it) for it in case.samples if it.output == number and it.positions.size)
            differs = digests.setdefault(number, digest := _digest(values)) != digest
            stale = "it depends on memory that the program never wrote" if differs else None
            own = Outcome.of(functools.reduce(Verdict.worse, verdicts, Verdict()), fault, stale)
            outcome = outcome.worse(own._replace(message=own.message and f"result {number}: {own.message}"))
        if outcome.status == "failed":
            return outcome
    if not all(it.is_unchanged() for it in inputs):
        return Outcome("failed", message="an input was changed")
    return outcome


class _Copying(_Altered):
    def plan_for(self, rule: None, options: Any, inputs: tuple, outs: tuple, device: Device) -> Commands:
        commands = Commands(1, outs, device)
        add_copy(commands, self._program.relayouts, "an array", inputs[0], outs[0], [(0, 0), (1, 0)])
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
        given, out = Guarded(source, values, device), _filled(target, FILLER, device, False)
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

    def _outcome(self, case: int, variant: Variant, module: Hashable = None) -> Outcome | None:
        """None if the variant, or in each of its steps the module, is not right at the case."""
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

    def _played(self, number: int, program: Program) -> Outcome:
        case = self._cases[number]
        try:
            outcome = reporting_outcome(lambda: _play(self._stored, program, case, self._device))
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
        return self._outcome(case, variant)  # type: ignore[return-value]

    def _forced(self, variants: Sequence[Variant], module: Hashable = None) -> Outcome:
        outcomes = [self._outcome(case, it, module) for case in range(len(self._cases)) for it in variants]
        ran = [it for it in outcomes if it is not None]
        conclusive = [it for it in ran if it.status != "unsupported"] or ran
        return functools.reduce(Outcome.worse, conclusive) if ran else self._unchecked("no stored case reaches it")

    def parts(self) -> Iterator[tuple[str, str, Callable[[], Outcome]]]:
        """Each check's name within the program, what it is, and how it runs."""
        if not self._cases:
            yield "case", "from end to end", lambda: self._unchecked("no case could be made")
        for number, case in enumerate(self._cases):
            yield f"case{number}", f"at {extents_text(case.extents)}", functools.partial(self._as_called, number)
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
