"""A plan as a variant of a program, whether its extents are fixed or open."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._arrays import View
from .._extents import Number, largest, magnitude, stored
from .._problems import Plan, Problem, name_of
from .._program import Alternative, Refusal, ScalarOperand, Step, Transfer, Variant


class _Buffers:
    """Gives a temporary the free buffer that is nearest to its size."""

    def __init__(self, first: int) -> None:
        self.sizes: list[int] = []
        self._first = first
        self._free: list[int] = []

    def take(self, nbytes: int) -> int:
        if not self._free:
            self.sizes.append(nbytes)
            return self._first + len(self.sizes) - 1
        place = min(self._free, key=lambda it: abs(magnitude(self.sizes[it]) - magnitude(nbytes)))
        self._free.remove(place)
        self.sizes[place] = largest(self.sizes[place], nbytes)
        return self._first + place

    def release(self, arrays: Iterable[int]) -> None:
        self._free += [it - self._first for it in arrays]


def _arrays_of(problem: Problem) -> list[int]:
    bindings = ([it[0] for it in each.packed] if each.array is None else [each.array] for each in problem.bindings)
    return [*dict.fromkeys(array for arrays in bindings for array in arrays)]


def stored_view(view: View) -> View:
    return view._replace(shape=tuple(map(stored, view.shape)), strides=tuple(map(stored, view.strides)))


def variant_of(
    plan: Plan,
    alternatives: Callable[[Problem], tuple[Alternative | Refusal, ...]],
    guard: Number = 1,
    weights: Sequence[str] = (),
    scalars: Sequence[Any] | None = None,
) -> Variant:
    """The last of the plan's inputs are the `weights`. Without `scalars`, each call brings its own."""
    first = len(plan.inputs) + len(plan.outputs)
    last_uses = {array: place for place, it in enumerate(plan.problems) for array in _arrays_of(it)}
    buffers, homes = _Buffers(first), dict[int, int]()
    steps: list[Step | Transfer] = []
    for place, problem in enumerate(plan.problems):
        temporaries = [it for it in _arrays_of(problem) if it >= first]
        for array in temporaries:
            if array not in homes:
                homes[array] = buffers.take(plan.temporaries[array - first].nbytes)
        bindings, spent = [], [homes[it] for it in temporaries if last_uses[it] == place]
        for binding in problem.bindings:
            if binding.array is None:
                spent.append(buffers.take(binding.packed_bytes))
                for array, start, at, nbytes in binding.packed:
                    steps.append(
                        Transfer(homes.get(array, array), stored(start), spent[-1], stored(at), stored(nbytes))
                    )
            bindings.append(spent[-1] if binding.array is None else homes.get(binding.array, binding.array))
        operands = tuple(
            ScalarOperand(it.dtype, stored(it.value), it.argument)
            if scalars is None or it.argument is None
            else ScalarOperand(it.dtype, stored(scalars[it.argument]))
            for it in problem.scalars
        )
        name, elements = name_of(problem.formula), stored(problem.work)
        steps.append(Step(name, tuple(bindings), operands, alternatives(problem), elements, problem.light))
        buffers.release(spent)
    outputs = tuple(map(stored_view, plan.outputs))
    return Variant(guard, tuple(weights), outputs, tuple(map(stored, buffers.sizes)), tuple(steps))
