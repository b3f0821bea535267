"""Finding the first step at which a model differs from what torch gave."""

from typing import Any, cast

import numpy as np

from .._archive import StoredCase, fingerprint
from .._arrays import View, dense
from .._devices import Device
from .._extents import evaluator
from .._program import Commands, Landmark, Step, Transfer, Variant, best_among
from .._tensors import Tensor
from .playing import Altered, inputs_for


class _Watching(Altered):
    """Each landmark is copied into an output of its own as soon as its step has run."""

    def watch(self, case: StoredCase) -> list[tuple[int, Landmark]]:
        """Gives them with the numbers of their steps, and views of the outputs that follow the case's."""
        self._case, self._value = case, evaluator(case.extents)
        self._variant = cast(Variant, best_among(self.program.variants, self._value))
        return [
            (place, it._replace(view=self._at_extents(it.view)))
            for place, step in enumerate(self._variant.steps)
            for it in getattr(step, "landmarks", ())
            if it.number < len(case.fingerprints)
        ]

    def _at_extents(self, view: View) -> View:
        return view._replace(shape=tuple(map(self._value, view.shape)), strides=tuple(map(self._value, view.strides)))

    def plan_for(self, rule: None, options: Any, inputs: tuple, outs: tuple, device: Device) -> Commands:
        commands, numbered = Commands(len(inputs), outs, device), [(it, 0) for it in range(len(inputs) + len(outs))]
        last = len(inputs) + len(self._case.outputs)
        places = commands.places_for(self._variant, self._value, numbered[: len(inputs)], numbered[len(inputs) : last])
        steps = [*self._variant.steps]
        for number, (place, it) in reversed([*enumerate(self.watch(self._case), len(places))]):
            steps.insert(place + 1, Transfer(it.array, 0, number, 0, it.view.nbytes))
        commands.add_steps(steps, self._value, self._case.extents, places + numbered[last:])
        return commands

    def step(self, place: int) -> Step:
        return cast(Step, self._variant.steps[place])


def first_difference(runnable: Altered, case: StoredCase, device: Device) -> str | None:
    """It plays the case once more. None if the case has no landmarks, or all of them are right."""
    watching = _Watching(runnable.stored, runnable.program, 0)
    if not (landmarks := watching.watch(case)):
        return None
    views = [*(dense(*it) for it in case.outputs), *(it.view for _, it in landmarks)]
    outs = [Tensor(it, device.allocate(it.nbytes), device.name) for it in views]
    watching.call(None, (), [it.tensor for it in inputs_for(runnable.stored, case, device)], outs, device.name)
    sound = -1
    for (place, landmark), out in zip(landmarks, outs[len(case.outputs) :]):
        *expected, bound = case.fingerprints[landmark.number]
        if np.linalg.norm(fingerprint(out.numpy()) - expected) > bound:
            step = watching.step(place)
            between = f", or one of those after step {sound}" if 0 <= sound < place - 1 else ""
            return f"the first to differ is step {place} ({step.name}) in {step.origin or 'the model'}{between}"
        sound = place
    return None
