"""What is fixed when a product's kernel is compiled, and how a geometry's loops become rows, columns and batches."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from .._extents import is_symbolic, stored
from .._problems import Formula, factors_of
from .fragments import Tile
from .geometry import Geometry, Loop

Axis = Literal["batch", "rows", "columns", "depth"]
AXES: tuple[Axis, ...] = ("batch", "rows", "columns", "depth")
# The axes along which the operands of each part move: of the left factor, of the right one, and of the sums.
PART_AXES: tuple[tuple[Axis, ...], ...] = (
    ("batch", "rows", "depth"),
    ("batch", "columns", "depth"),
    ("batch", "rows", "columns"),
)
LEFT, RIGHT, SUMS = range(3)


class Vectors(NamedTuple):
    """How a part's operands are accessed: `width` elements at a time, along the fastest loop of an axis.

    Those are adjacent in the operands `adjacent`, and one and the same in `same`. With a width of 1, a CPU works out
    the coordinates of each lane.

    A GPU's vectors may run on through a fastest loop of just `inner` elements, as along weights of four bits. The
    `packed` operands then have one element for all of that loop, and the `periodic` ones change along it alone.
    """

    axis: Axis
    width: int = 1
    adjacent: tuple[int, ...] = ()
    same: tuple[int, ...] = ()
    inner: int = 1
    packed: tuple[int, ...] = ()
    periodic: tuple[int, ...] = ()


class Tiling(NamedTuple):
    """`fragment` names an entry of the table, which takes factors of `dtype`. `ranks` counts each part's loops.

    The formula's first factor is the left one, which has the rows, unless they are `swapped`.
    """

    fragment: str
    dtype: str
    tile: Tile
    swapped: bool
    ranks: tuple[tuple[int, ...], ...]
    vectors: tuple[Vectors, ...]

    def rank(self, part: int, axis: Axis) -> int:
        return self.ranks[part][PART_AXES[part].index(axis)]

    @classmethod
    def read(cls, fields: Any) -> "Tiling":
        """From the nested lists that a file holds."""
        plain = cls(*fields)
        return plain._replace(tile=Tile(*plain.tile), vectors=tuple(Vectors(*it) for it in plain.vectors))


def part_slots(formula: Formula, swapped: bool) -> tuple[tuple[int, ...], ...]:
    factors = factors_of(formula)
    return (*factors.slots[:: -1 if swapped else 1], factors.later)


def is_short(loop: Loop) -> bool:
    """Whether it may number the parts of a packed element."""
    return not is_symbolic(loop.extent) and loop.extent in (2, 4, 8)


class Matrices:
    """A geometry as a product. Only the left factor moves along the rows, and only the right one along the columns."""

    def __init__(self, formula: Formula, geometry: Geometry, swapped: bool) -> None:
        self.formula, self.geometry, self.swapped = formula, geometry, swapped
        self.slots = part_slots(formula, swapped)
        self.loops: dict[Axis, list[Loop]] = {"batch": [], "rows": [], "columns": [], "depth": [*geometry.swept]}
        for loop in geometry.kept:
            left, right = (any(loop.strides[n] for n in self.slots[side]) for side in (LEFT, RIGHT))
            self.loops["rows" if not right else "batch" if left else "columns"].append(loop)
        # A loop within a packed element comes first by the order of memory, but last in the other factor.
        first, *others = geometry.swept
        if others and is_short(first) and (1, first.extent) in zip(first.strides, others[-1].strides):
            self.loops["depth"] = [*others, first]

    def extent(self, axis: Axis) -> int:
        return math.prod(loop.extent for loop in self.loops[axis])

    def part(self, part: int) -> "Part":
        own = {axis: _merged(self.loops[axis], self.slots[part]) for axis in PART_AXES[part]}
        return Part(self.formula, self.geometry, self.slots[part], own)

    def parts(self) -> list["Part"]:
        return [self.part(it) for it in (LEFT, RIGHT, SUMS)]


def _merged(loops: Sequence[Loop], operands: Sequence[int]) -> list[Loop]:
    """Open extents merge only if they do so at every value, which takes no guard."""
    found: list[Loop] = []
    for loop in loops:
        if found and all(stored(found[-1].strides[n]) == stored(loop.strides[n] * loop.extent) for n in operands):
            found[-1] = loop._replace(extent=found[-1].extent * loop.extent)
        else:
            found.append(loop)
    return found


class Part(NamedTuple):
    """The operands of a factor or of the sums, with as few loops as they alone need.

    A convolution's windows have several for the depth, along which its weights are one line.
    """

    formula: Formula
    geometry: Geometry
    slots: tuple[int, ...]
    loops: dict[Axis, list[Loop]]

    @property
    def stored(self) -> list[int]:
        """The operands that have memory behind them."""
        return [n for n in self.slots if self.formula.slots[n].role != "position"]

    def ranks(self, least: int = 1) -> tuple[int, ...]:
        return tuple(max(least, len(it)) for it in self.loops.values())

    def loop(self, axis: Axis, number: int = 0) -> Loop:
        """They are numbered from the fastest on."""
        loops = self.loops[axis]
        return loops[-1 - number] if number < len(loops) else self.geometry.unit_loop()

    def other_loops(self, axis: Axis, fastest: int) -> list[Loop]:
        """All but so many of the axis."""
        return [loop for it, loops in self.loops.items() for loop in (loops[:-fastest] if it == axis else loops)]
