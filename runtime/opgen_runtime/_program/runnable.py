"""A program that can be called."""

import abc
from collections.abc import Sequence
from typing import Any

from .._arrays import View, dtype_name, shape_text
from .._devices import Device, Launcher, Memory, Place, Run
from .._errors import BundleError, InvalidArgument
from .._extents import evaluator
from .._tensors import Array, as_array, as_output, check_distinct_elements, is_same_array
from .arguments import extents_of, input_text, input_view, inputs_of, range_text
from .commands import Commands, Evaluate, chosen_among
from .memories import State
from .nesting import array_numbers, builder, gather
from .player import Player
from .record import Program, Signature
from .relayout import add_copy, lies_as


def _output_view(view: View, value: Evaluate) -> View:
    found = view._replace(shape=tuple(map(value, view.shape)), strides=tuple(map(value, view.strides)))
    if min((*found.shape, *found.strides), default=0) < 0:
        raise BundleError(f"the program is inconsistent: a result has the shape {shape_text(found.shape)}")
    return found


class Runnable(Player):
    """Call it with the arrays of the exported function, and `out=` and `device=` as for an operator."""

    def __init__(self, name: str, signature: Signature, state: State, device: str) -> None:
        super().__init__(device)
        self.name, self.signature, self.state = name, signature, state
        self._nested = builder(signature.results)
        self._no_outs = (None,) * len(set(array_numbers(signature.results)))
        self._names = [it.name for it in signature.inputs]
        self._is_flat = [it[:2] for _, it in signature.parameters if it[0] != "fixed"] == [
            ["array", number] for number in range(len(self._names))
        ]

    @abc.abstractmethod
    def program_for(self, device: Device) -> Program: ...

    def __repr__(self) -> str:
        inputs = ", ".join(f"{it.name}: {input_text(it)}" for it in self.signature.inputs)
        ranges = "".join(f"; {range_text(*it)}" for it in self.signature.extents.items())
        return f"<program {self.name}({inputs}){ranges}>"

    def __call__(self, /, *arguments: Any, out: Any = None, device: str | None = None, **keywords: Any) -> Any:
        is_plain = self._is_flat and not keywords and len(arguments) == len(self._names)
        inputs = [
            *map(as_array, self._names, arguments if is_plain else inputs_of(self.signature, arguments, keywords))
        ]
        for a, b in self.signature.apart:
            if is_same_array(inputs[a], inputs[b]):
                raise InvalidArgument(
                    f"the source writes into {self._names[a]}, which shares memory with {self._names[b]}"
                )
        if out is None:
            return self._nested(self.call(None, (), inputs, self._no_outs, device))
        outs = self._outs(out)
        in_place = tuple(it is not None and any(is_same_array(it, array) for array in inputs) for it in outs)
        return self._nested(self.call(None, in_place, inputs, outs, device))

    def _outs(self, out: Any) -> list[Array | None]:
        """Nested as the results are, or else one for each of them in a row."""
        outs: list = [*self._no_outs]
        if (
            isinstance(out, tuple | list)
            and len(out) == len(outs)
            and not any(isinstance(it, tuple | list | dict) for it in out)
        ):
            outs = [*out]
        else:
            gather(self.signature.results, out, "out", outs)
        return [*map(as_output, outs)]

    def plan_for(
        self,
        rule: None,
        options: Sequence[bool],
        inputs: tuple[View, ...],
        outs: tuple[View | None, ...],
        device: Device,
    ) -> Commands:
        """`options` says of each given output whether it is an input too, and must then be written last."""
        extents, program = extents_of(self.signature, inputs), self.program_for(device)
        value = evaluator(extents)
        variant = chosen_among(program.variants, value, extents)
        outputs = [_output_view(it, value) for it in variant.outputs]
        commands = Commands(len(inputs), [out or own for out, own in zip(outs, outputs)], device)
        sources: list[Place] = []
        for number, (declared, view) in enumerate(zip(self.signature.inputs, inputs)):
            sources.append((number, 0))
            if not lies_as(view, wanted := input_view(declared, extents)):
                sources[-1] = commands.temporary(wanted.nbytes)
                add_copy(commands, program.relayouts, declared.name, view, wanted, [(number, 0), sources[-1]])
        targets, copied = [], []
        for place, (out, own) in enumerate(zip(outs, outputs)):
            targets.append((len(inputs) + place, 0))
            if out is None:
                continue
            if out[:2] != own[:2]:
                found, result = (f"shape {shape_text(it.shape)} and type {dtype_name(it.dtype)}" for it in (out, own))
                raise InvalidArgument(f"out has {found}, but the result has {result}")
            check_distinct_elements(out)
            if own.size and (options[place] or not lies_as(out, own)):
                copied.append((own, out, [commands.temporary(own.nbytes), targets[-1]]))
                targets[-1] = copied[-1][2][0]
        commands.add_variant(variant, value, extents, sources, targets)
        for own, out, places in copied:
            add_copy(commands, program.relayouts, "out", own, out, places)
        return commands

    def ready(self, planned: Commands, device: Device, launcher: Launcher) -> Run:
        self.state.load(planned.weights, device)
        run = self._play(planned, device, launcher)
        return self.state.in_turn(run, device) if self.signature.state else run

    def _weight(self, name: str, device: Device, launcher: Launcher) -> Memory:
        return self.state.on(name, device, launcher)
