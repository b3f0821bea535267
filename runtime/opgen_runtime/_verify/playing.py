"""Playing a stored case, and judging what the program gives."""

import functools
import zlib
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from .._archive import Samples, StoredCase, StoredProgram
from .._arrays import View, dtype_name, is_float, shape_text
from .._devices import Device, Launcher, Memory, Run
from .._program import Commands, Program, Runnable, State, input_view
from .check import Outcome
from .compare import Verdict
from .guarded import Guarded
from .timing import repeated


class _Poisoning:
    """A launcher whose temporaries start as `filler`, and not as what the last call left in them."""

    def __init__(self, device: Device, filler: int) -> None:
        self._device, self._filler = device, filler

    def allocate(self, nbytes: int) -> Memory:
        return repeated(bytes([self._filler]) * 2**16, nbytes, self._device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)


class Altered(Runnable):
    """Plays `program` with a stored one's modules, weights and state."""

    def __init__(self, stored: StoredProgram, program: Program, filler: int) -> None:
        super().__init__(stored.name, stored.signature, stored.state, stored._device)
        self.stored, self.program, self.filler = stored, program, filler

    def program_for(self, device: Device) -> Program:
        return self.program

    def _modules(self, keys: Collection[Hashable]) -> dict[Hashable, bytes]:
        return self.stored._modules(keys)

    def ready(self, planned: Commands, device: Device, launcher: Launcher) -> Run:
        poisoning: Any = _Poisoning(device, self.filler)
        self.state.load(planned.weights, device)
        modules = self.stored._load(planned.wanted, launcher)
        run = planned.on(poisoning, modules, lambda name: self._weight(name, device, launcher))
        return self.state.in_turn(run, device) if self.signature.state else run


def filled(view: View, filler: int, device: Device, starts_buffer: bool = True) -> Guarded:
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


def with_fresh_state(stored: StoredProgram) -> StoredProgram:
    return stored.with_state(State(stored.state.arrays, stored.state.weights))


def inputs_for(stored: StoredProgram, case: StoredCase, device: Device) -> list[Guarded]:
    views = (input_view(it, case.extents) for it in stored.signature.inputs)
    return [Guarded(view, it.array(view.shape), device, False, True) for it, view in zip(case.inputs, views)]


def play(runnable: Altered, case: StoredCase, device: Device, digests: dict[int, list]) -> Outcome:
    """`digests` gets those of the results, which must be the ones that it has already."""
    inputs = inputs_for(runnable.stored, case, device)
    views = tuple(it.view for it in inputs)
    results = runnable.plan_for(None, (), views, (None,) * len(case.outputs), device).outputs
    for number, (view, (shape, dtype)) in enumerate(zip(results, case.outputs)):
        if (view.shape, view.dtype) != (shape, dtype):
            found, wanted = (f"{shape_text(a)} {dtype_name(b)}" for a, b in (view[:2], (shape, dtype)))
            return Outcome("failed", message=f"result {number} is {found}, and the source gave {wanted}")
    outcome, outputs = Outcome("passed"), [filled(it, runnable.filler, device) for it in results]
    given, outs = ([it.tensor for it in each] for each in (inputs, outputs))
    runnable.call(None, (False,) * len(outputs), given, outs, device.name)
    for number, output in enumerate(outputs):
        values, fault = output.read_output()
        verdicts = (_judged(values, it) for it in case.samples if it.output == number and it.positions.size)
        differs = digests.setdefault(number, digest := _digest(values)) != digest
        stale = "it depends on memory that the program never wrote" if differs else None
        own = Outcome.of(functools.reduce(Verdict.worse, verdicts, Verdict()), fault, stale)
        outcome = outcome.worse(own._replace(message=own.message and f"result {number}: {own.message}"))
    if outcome.status != "failed" and not all(it.is_unchanged() for it in inputs):
        return Outcome("failed", message="an input was changed")
    return outcome
