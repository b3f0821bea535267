"""The arguments and results of a plain form's function, and where their data lives."""

import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from opgen_runtime._arrays import DTYPES, Shape, View
from opgen_runtime._problems import Problem, Slot

# A buffer can be bound from any multiple of this on every device.
BINDING_ALIGNMENT = 256


class Port(NamedTuple):
    """A row-major operand is a tensor of its own shape. Any other is its flat storage, and has a `view` of that.

    `axes` are those of the problem along which it varies. The data is at byte `start` of the call's array
    number `source`, or is the call's scalar of that number. Storage holds bytes if `element` is not `dtype`.
    """

    name: str
    role: Literal["input", "scalar", "output"]
    dtype: str
    axes: Shape
    shape: Shape
    element: str
    source: int
    start: int = 0
    view: View | None = None
    is_table: bool = False  # The function computes where it reads.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.element].itemsize

    @property
    def is_argument(self) -> bool:
        """An output's storage is passed in too, for what lies between the elements."""
        return self.role != "output" or self.view is not None


def identifier(name: str, number: int) -> str:
    """A name that cannot alter the IR, nor collide with the numbered values in it."""
    return name if re.fullmatch(r"(?![acitv][0-9])[a-z][a-z_]*[0-9]*", name) else f"operand_{number}"


def _unpacked(problem: Problem, binding: int, view: View) -> tuple[int, View]:
    """The array that holds an operand, and its view of that array alone."""
    array, packed = problem.bindings[binding]
    if array is not None:
        return array, view
    array, start, at, _ = next(it for it in reversed(packed) if it[2] <= view.bounds()[0])
    return array, view._replace(offset=view.offset - at + start)


def _port(problem: Problem, number: int, slot: Slot, arrays: Sequence[View]) -> Port:
    assert slot.binding is not None
    array, view = _unpacked(problem, slot.binding, problem.views[number])
    name, role = identifier(slot.name, number), "input" if slot.role == "input" else "output"
    axes = tuple(axis for axis, extent in enumerate(view.shape) if extent > 1 and view.strides[axis])
    own = view._replace(shape=tuple(extent if axis in axes else 1 for axis, extent in enumerate(view.shape)))
    low, high = view.bounds()
    spans = [(extent - 1) * stride for place, extent, stride in problem.lookups if place == number]
    low, high = low + sum(min(it, 0) for it in spans), high + sum(max(it, 0) for it in spans)
    if own.is_row_major() and not spans:
        shape = arrays[array].shape if arrays[array].size == own.size else tuple(view.shape[axis] for axis in axes)
        return Port(name, role, slot.dtype, axes, shape, slot.dtype, array, low)  # type: ignore[arg-type]
    # An output is bound where it lies; an input is copied to the start of a buffer.
    start = low if role == "input" else low - low % BINDING_ALIGNMENT
    view = view._replace(offset=view.offset - start)
    steps = (view.offset, *(view.strides[axis] for axis in axes))
    element = "u8" if any(step % view.dtype.itemsize for step in steps) else slot.dtype
    shape = ((high - start) // DTYPES[element].itemsize,)
    return Port(name, role, slot.dtype, axes, shape, element, array, start, view, bool(spans))  # type: ignore[arg-type]


def ports_of(problem: Problem, arrays: Sequence[View]) -> dict[int | str, Port]:
    """By an operand's number or a scalar's name: inputs, then scalars, then outputs. `arrays` are the call's."""
    slots = problem.formula.slots
    ports: dict[int | str, Port] = {
        number: _port(problem, number, slot, arrays) for number, slot in enumerate(slots) if slot.binding is not None
    }
    for number, (name, dtype, _, argument) in enumerate(problem.scalars, len(slots)):
        if argument is not None:
            ports[name] = Port(identifier(name, number), "scalar", dtype, (), (), dtype, argument)
    return dict(sorted(ports.items(), key=lambda it: ("input", "scalar", "output").index(it[1].role)))
