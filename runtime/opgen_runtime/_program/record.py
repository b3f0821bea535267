"""A program: all that was planned for one target, as data. Wherever it says `Number`, an expression may stand.

Variants and alternatives are right wherever their guards hold. Of those, a call takes the first that is `preferred`
at its extents, or else the first.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from .._arrays import Shape, View
from .._devices import Target
from .._extents import Number

# In a step's bindings, the status in which a kernel reports a fault. Other arrays are numbered as `Variant` says.
STATUS = -1


class Refusal(NamedTuple):
    """Where the guard holds, a call raises the error of this name."""

    guard: Number
    error: str
    message: str

    @property
    def preferred(self) -> Number:
        return 1


class Alternative(NamedTuple):
    """One way to carry out a step. Of each word only the low 32 bits count.

    `counts` are the workgroups of each dispatch, and the most that one launch may take. After the step's own bindings
    the module takes a workspace if it has one, and then the words as a table if it `uses_table`.
    """

    guard: Number
    module: Hashable
    counts: tuple[Number, ...]
    words: tuple[Number, ...]
    workspace_bytes: Number | None = None
    uses_table: bool = False
    uses_clusters: bool = False
    preferred: Number = 1
    description: str = ""
    uses_matrices: bool = False

    def runs_on(self, target: Target) -> bool:
        return (target.has_clusters or not self.uses_clusters) and (target.matrices_fit or not self.uses_matrices)


class ScalarOperand(NamedTuple):
    """A number that follows a kernel's words: `value`, or else the call's scalar number `argument`."""

    dtype: str
    value: Number = None
    argument: int | None = None


class Landmark(NamedTuple):
    """After its step, the array holds the value of a model for which the stored cases have this number."""

    number: int
    array: int
    view: View


class Step(NamedTuple):
    """One launch. `is_light` says that an element takes few instructions.

    The last four serve only reports: the least bytes that it moves, the terms of its product, the module and the
    line of a model that it comes from, and the model's values that it completes.
    """

    name: str
    bindings: tuple[int, ...]
    scalars: tuple[ScalarOperand, ...]
    alternatives: tuple[Alternative | Refusal, ...]
    elements: Number
    is_light: bool
    traffic: Number = 0
    terms: Number = 0
    origin: str = ""
    landmarks: tuple[Landmark, ...] = ()


class Transfer(NamedTuple):
    """A step that copies bytes."""

    source: int
    start: Number
    target: int
    at: Number
    nbytes: Number


class Variant(NamedTuple):
    """The steps for those extents at which the guard holds.

    Its arrays are numbered: the inputs, the weights, the outputs, and the buffers. `buffers` has the bytes of each;
    temporaries that are never needed at the same time share one. The weights include the arrays of state.
    """

    guard: Number
    weights: tuple[str, ...]
    outputs: tuple[View, ...]
    buffers: tuple[Number, ...]
    steps: tuple[Step | Transfer, ...]
    preferred: Number = 1


class Axis(NamedTuple):
    """An input's open extent: `factor` times the named one, plus `offset`."""

    extent: str
    factor: int = 1
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.factor}*" * (self.factor != 1) + self.extent + f"{self.offset:+}" * bool(self.offset)


class Input(NamedTuple):
    """The steps expect it without gaps, and with its axes in this order, the slowest first."""

    name: str
    dtype: np.dtype
    shape: tuple[int | Axis, ...]
    order: Shape
    blocks: tuple[tuple[int, int], ...] = ()


class Signature(NamedTuple):
    """What is the same for every target. `extents` has each one's range, where None stands for no limit.

    `parameters` and `results` nest the inputs and the outputs, as `nesting.py` describes. The source wrote into the
    first input of each pair in `apart` and then read the second, so those must not share memory. `state` names
    the arrays that keep their values from call to call.
    """

    extents: dict[str, tuple[int, int | None]]
    inputs: tuple[Input, ...]
    parameters: tuple[tuple[str, list], ...]
    results: list
    apart: tuple[tuple[int, int], ...] = ()
    state: tuple[str, ...] = ()


class Relayout(NamedTuple):
    """A step that copies elements of `unit` bytes from one array to another, with any strides along `rank` axes.

    Its extents are those that `relayout_extents` names.
    """

    unit: int
    rank: int
    step: Step


class Program(NamedTuple):
    variants: tuple[Variant | Refusal, ...]
    relayouts: tuple[Relayout, ...] = ()


def kernel_numbers(program: Program) -> dict[Hashable, tuple[int, Step, Alternative]]:
    """For each module of the variants, the number that `inspect` and `verify` give it, and its first use."""
    found: dict[Hashable, tuple[int, Step, Alternative]] = {}
    for step in (step for it in program.variants if isinstance(it, Variant) for step in it.steps):
        for it in getattr(step, "alternatives", ()):
            if isinstance(it, Alternative):
                found.setdefault(it.module, (len(found), step, it))  # type: ignore[arg-type]
    return found
