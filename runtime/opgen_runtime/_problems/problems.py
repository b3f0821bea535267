"""What an operator asks for: a formula applied over an index space."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from .._arrays import DTYPES, Shape, View, bits_dtype, dtype_name
from .._errors import Unimplemented
from .._extents import largest, round_up, smallest
from .._faults import FAULTS
from .._graph import PRODUCTS, SCATTERS, Node
from .._program import STATUS
from .options import FusedOptions

# input: read at each index. position: the index's own offset, with no memory behind it.
# output: written at each index. result: written once for each reduction.
# tally: the sum of each band of rows, as one row of a dense array.
Role = Literal["input", "position", "output", "result", "tally"]
WRITTEN = ("output", "result", "tally")

# CUDA and HIP bind 16 buffers; the workspace and the parameter table take one each.
MAX_BINDINGS = 14
ALIGNMENT = 16
_TERMS_TO_AN_ELEMENT = 32
POSITION = DTYPES["u8"]  # One byte a step, so that a position's strides count elements.


class Slot(NamedTuple):
    name: str
    role: Role
    dtype: str
    binding: int | None


def _checks(options: Any) -> bool:
    return isinstance(options, FusedOptions) and any(step[0] in FAULTS for step in options.steps)


class Formula(NamedTuple):
    """All that decides a result, and nothing that decides the speed. Bundles find kernels by it.

    `family` names the module of `opgen._lower.formulas` that states the arithmetic, and `op` its function.
    `options` is a record of `options.py`, or empty. `revisits` says that the row is swept more than once.
    """

    family: str
    op: str
    options: Any
    slots: tuple[Slot, ...]
    scalars: tuple[tuple[str, str], ...]
    reduces: bool
    revisits: bool

    @property
    def is_fused(self) -> bool:
        """Whether the partitioner made it. Its steps then say all that it does, and no operator's call is needed."""
        return isinstance(self.options, FusedOptions)

    @property
    def passes(self) -> tuple[tuple[int, ...], ...]:
        """Of a fused formula: the reducing steps that each sweep of a row works out."""
        return self.options.passes if self.is_fused else ()

    @property
    def checks(self) -> bool:
        """Whether it looks for faults. The status is then a binding of its own, after those of the slots."""
        return _checks(self.options)

    @property
    def chains(self) -> bool:
        """Whether one reduction needs another."""
        return len(self.passes) > 1

    @property
    def multiplies(self) -> bool:
        """Whether it is a matrix product, which is then its only reduction."""
        return any(self.options.steps[number][0] in PRODUCTS for numbers in self.passes for number in numbers)

    @property
    def product_count(self) -> int:
        """Of matrix products. Attention has two."""
        return 2 if self.family == "attention" else int(self.multiplies)

    @property
    def scatters(self) -> bool:
        """Whether it stores at places that it computes. It is then a map, and has no other outputs."""
        return self.is_fused and self.options.steps[self.options.results[0]][0] in SCATTERS

    @property
    def accumulates(self) -> bool:
        """Whether it scatters by adding to what is there. It then has one output."""
        return self.is_fused and self.options.steps[self.options.results[0]][0] == "scatter_add"

    @property
    def tallies(self) -> bool:
        return any(slot.role == "tally" for slot in self.slots)

    @property
    def can_split(self) -> bool:
        """Whether workgroups can share a row."""
        return self.reduces and not self.chains and not self.tallies


class Operand(NamedTuple):
    """`array` counts the call's inputs, then its outputs, then its temporaries."""

    name: str
    role: Role
    view: View
    array: int | None = None


class Scalar(NamedTuple):
    """A run-time number: `value`, or else the call's scalar number `argument`."""

    name: str
    dtype: str
    value: Any = None
    argument: int | None = None


class Binding(NamedTuple):
    """One buffer of a kernel: an array, or several copied side by side, each as (array, start, at, bytes)."""

    array: int | None
    packed: tuple[tuple[int, int, int, int], ...] = ()

    @property
    def packed_bytes(self) -> int:
        return sum(self.packed[-1][2:]) if self.packed else 0


class Lookup(NamedTuple):
    """An axis of a slot's array along which the kernel computes the index. The stride counts bytes."""

    slot: int
    extent: int
    stride: int


class Problem(NamedTuple):
    """One launch. `views` has one entry for each slot, broadcast to `shape`."""

    formula: Formula
    shape: Shape
    reduced: Shape
    views: tuple[View, ...]
    bindings: tuple[Binding, ...]
    scalars: tuple[Scalar, ...]
    size_limit: int | None
    light: bool  # A few instructions an element.
    lookups: tuple[Lookup, ...] = ()
    band: int = 1  # How many rows go into each row of a tally.

    @property
    def work(self) -> int:
        """In elements of a map. A product takes no longer over many terms, unless it reads an element for each."""
        if not self.formula.multiplies:
            return math.prod(self.shape)
        return largest(math.prod(self.shape) // _TERMS_TO_AN_ELEMENT, *map(_distinct_elements, self.views))

    @property
    def traffic(self) -> int:
        """The least bytes that it moves. Windows that overlap count once."""
        arrays = dict.fromkeys((it.binding, view) for view, it in zip(self.views, self.formula.slots))
        sizes = ((_distinct_elements(it) * it.dtype.itemsize, it.nbytes) for at, it in arrays if at is not None)
        return sum(smallest(*it) for it in sizes)

    @property
    def terms(self) -> int:
        """Of its matrix products."""
        return math.prod(self.shape) * self.formula.product_count


def _distinct_elements(view: View) -> int:
    return math.prod(extent for extent, stride in zip(view.shape, view.strides) if stride)


class Fallback(NamedTuple):
    """The rule and the options that give a plainer plan for the same call."""

    rule: Callable[..., "Plan"]
    options: Any = None


class Plan(NamedTuple):
    """How a call is carried out: the arrays it writes, and the problems in order."""

    outputs: tuple[View, ...]
    problems: tuple[Problem, ...]
    temporaries: tuple[View, ...] = ()
    inputs: tuple[View, ...] = ()  # Filled in by `make_plan`.
    fallback: Fallback | None = None  # For a bundle that lacks this plan's kernels.
    results: tuple[Node, ...] = ()  # Of the Graph, if it is the partitioner's.
    contents: tuple[tuple[int, Node], ...] = ()  # The arrays that hold that Graph's nodes, as `restated` has them.

    @property
    def checks(self) -> bool:
        return any(it.formula.checks for it in self.problems)

    @property
    def scatters(self) -> bool:
        """If so, it may leave the elements of an output as it finds them."""
        return any(it.formula.scatters for it in self.problems)


def _with_bindings(
    operands: Sequence[Operand], most: int
) -> tuple[list[Operand], list[Binding], dict[int | None, int]]:
    """Give each array a binding. Inputs beyond the limit share one."""
    arrays = list(dict.fromkeys(operand.array for operand in operands if operand.array is not None))
    surplus = len(arrays) - most + 1 if len(arrays) > most else 0
    written = {operand.array for operand in operands if operand.role != "input"}
    shared = [array for array in reversed(arrays) if array not in written][:surplus]
    if len(shared) < surplus:
        raise Unimplemented(f"a call writes at most {most - 1} arrays, not {len(written - {None})}")
    bindings = [Binding(array) for array in arrays if array not in shared]
    numbers = {binding.array: number for number, binding in enumerate(bindings)}
    moved, packed, end = list(operands), [], 0
    for array in shared:
        lows, highs = zip(*(operand.view.bounds() for operand in operands if operand.array == array))
        start, stop = smallest(*lows) // ALIGNMENT * ALIGNMENT, largest(*highs)
        packed.append((array, start, end, stop - start))
        for place, operand in enumerate(operands):
            if operand.array == array:
                view = operand.view._replace(offset=operand.view.offset - start + end)
                moved[place] = operand._replace(view=view)
        numbers[array] = len(bindings)
        end += round_up(stop - start, ALIGNMENT)
    return moved, bindings + [Binding(None, tuple(packed))] * bool(packed), numbers


def problem(
    name: str,
    shape: Shape,
    operands: Sequence[Operand],
    *,
    options: tuple = (),
    scalars: Sequence[Scalar] = (),
    reduced: Shape | None = None,
    revisits: bool = False,
    size_limit: int | None = None,
    light: bool = False,
) -> Problem:
    """State the formula `name` ("family.function") over `shape`: a map, or a reduction over `reduced`.

    Operands broadcast as in NumPy; a result has extent 1 along the reduced axes.
    """
    status = [Binding(STATUS)] * _checks(options)
    operands, bindings, numbers = _with_bindings(operands, MAX_BINDINGS - len(status))
    family, op = name.split(".")
    slots = (Slot(it.name, it.role, dtype_name(it.view.dtype), numbers.get(it.array)) for it in operands)
    types = tuple((scalar.name, scalar.dtype) for scalar in scalars)
    return Problem(
        Formula(family, op, options, tuple(slots), types, reduced is not None, revisits),
        shape,
        tuple(range(len(shape))) if reduced is None else reduced,
        tuple(operand.view.broadcast_to(shape) for operand in operands),
        (*bindings, *status),
        tuple(scalars),
        size_limit,
        light,
    )


def position(name: str, shape: Shape, strides: Shape) -> Operand:
    """An operand whose value is the sum of each index times its stride."""
    return Operand(name, "position", View(shape, POSITION, strides))


def fill(view: View, array: int, value: float) -> Problem:
    """Set every element to `value`."""
    bits = bits_dtype(view.dtype)
    pattern = Scalar("bits", dtype_name(bits), np.array(value, view.dtype).view(bits).item())
    target = Operand("target", "output", view._replace(dtype=bits), array)
    return problem("memory.fill", view.shape, [target], scalars=[pattern])
