"""Timing a stored program: whole calls, and each of its steps beside the time that its bytes would take to copy."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._archive import StoredCase, StoredProgram
from .._arrays import DTYPES, View, dense
from .._devices import Device
from .._errors import BadValue
from .._extents import ceil_div, evaluator
from .._program import Commands, Step, Variant, best_among, input_view
from .._tensors import Tensor
from .playing import Altered, with_fresh_state
from .timing import Timing, copy_seconds_for, repeated, seconds_per_call

# A call has at least so many launches of the steps that are timed, so that its own cost hardly counts.
_LAUNCHES = 32
_SECONDS_FOR_A_KIND = 0.05


class StepTiming(NamedTuple):
    """Of the steps that do the same work on other arrays, as a model's layers do. All numbers are for one of them."""

    steps: list[int]
    name: str
    origin: str
    seconds: float
    limit_seconds: float
    terms: int

    def line(self) -> str:
        rate = f"{2 * self.terms / self.seconds / 1e9:9,.0f}" if self.terms else " " * 9
        times = f"{len(self.steps):5} {self.seconds * 1e6:10.1f} {self.limit_seconds * 1e6:10.1f} {rate}"
        return f"{self.steps[0]:5} {times}  {self.name}" + f" in {self.origin}" * bool(self.origin)


STEP_HEADINGS = " step count    us each   limit us   GFLOP/s"


def _arrays(stored: StoredProgram, extents: Mapping[str, int], outputs: Sequence[View], device: Device) -> tuple:
    """The inputs have the tiles of the largest stored case within the extents, whose indices are therefore in range."""

    def suitability(case: StoredCase) -> tuple:
        return all(it <= extents[name] for name, it in case.extents.items()), math.prod(case.extents.values())

    views = [input_view(it, extents) for it in stored.signature.inputs]
    case = max(stored.cases.cases, key=suitability, default=None)
    tiles = [it.tile.tobytes() for it in case.inputs] if case else [bytes(2**12)] * len(views)
    inputs = [Tensor(it, repeated(tile * 4, it.nbytes, device), device.name) for it, tile in zip(views, tiles)]
    return inputs, [Tensor(it, device.allocate(it.nbytes), device.name) for it in outputs]


def time_program(
    stored: StoredProgram, extents: Mapping[str, int], outputs: Sequence[View], weight_bytes: int, device: Device
) -> Timing:
    inputs, outs = _arrays(stored, extents, outputs, device)
    call = functools.partial(with_fresh_state(stored).call, None, (False,) * len(outs), inputs, outs, device.name)
    nbytes = weight_bytes + sum(it._view.nbytes for it in (*inputs, *outs))
    return Timing(seconds_per_call(call, device), copy_seconds_for(None, max(4, nbytes // 2), device), nbytes)


class _Excerpt(Altered):
    """Plays some `steps` of a variant, on temporaries that stay as a whole call has left them."""

    def __init__(self, stored: StoredProgram, variant: Variant, extents: Mapping[str, int], device: Device) -> None:
        super().__init__(stored, stored.program_for(device), 0)
        self._variant, self._extents, self.steps = variant, extents, variant.steps

    def plan_for(self, rule: None, options: Any, inputs: tuple, outs: tuple, device: Device) -> Commands:
        commands, numbered = Commands(len(inputs), outs, device), [(it, 0) for it in range(len(inputs) + len(outs))]
        value = evaluator(self._extents)
        places = commands.places_for(
            self._variant._replace(buffers=()), value, numbered[: len(inputs)], numbered[len(inputs) :]
        )
        commands.add_steps(self.steps, value, self._extents, places)
        return commands

    def ready(self, planned: Commands, device: Device, launcher: Any) -> Any:
        return self.stored.ready(planned, device, launcher)


def time_steps(
    stored: StoredProgram,
    variant: Variant,
    extents: Mapping[str, int],
    outputs: Sequence[View],
    whole: Timing,
    device: Device,
) -> list[StepTiming]:
    """The slowest kinds first. `whole` gives the speed of a copy."""
    value, kinds = evaluator(extents), collections.defaultdict(list)
    for number, it in enumerate(variant.steps):
        if isinstance(it, Step):
            kernel = getattr(best_among(it.alternatives, value), "module", None)
            kinds[kernel, value(it.elements), value(it.traffic), value(it.terms)].append(number)
    buffers = [dense((value(it),), DTYPES["u8"]) for it in variant.buffers]
    inputs, outs = _arrays(stored, extents, [*outputs, *buffers], device)
    excerpt, found = _Excerpt(with_fresh_state(stored), variant, extents, device), []

    def call_of(steps: Sequence[Any]) -> Callable[[], object]:
        excerpt.steps = tuple(steps)
        return functools.partial(excerpt.call, None, object(), inputs, outs, device.name)

    for numbers in kinds.values():
        first: Any = variant.steps[numbers[0]]
        with contextlib.suppress(BadValue):  # So that the steps find what they would in a call.
            call_of(variant.steps[: numbers[0]] or [first])()
        turns = ceil_div(_LAUNCHES, len(numbers)) if whole.seconds < _SECONDS_FOR_A_KIND else 1
        call = call_of([variant.steps[it] for it in numbers] * turns)
        seconds = seconds_per_call(call, device, _SECONDS_FOR_A_KIND) / len(numbers) / turns
        limit = value(first.traffic) * whole.copy_seconds / max(whole.nbytes, 1)
        found.append(StepTiming(numbers, first.name, first.origin, seconds, limit, value(first.terms)))
    return sorted(found, key=lambda it: -it.seconds * len(it.steps))
