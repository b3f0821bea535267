"""What is fixed when a product's kernel is compiled, and how a geometry's loops become rows, columns and batches."""

import math
from typing import Any, Literal, NamedTuple

from .._extents import is_symbolic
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
    """`fragment` names an entry of the table, which takes factors of `dtype`. `ranks` counts the loops of each axis.

    The formula's first factor is the left one, which has the rows, unless they are `swapped`.
    """

    fragment: str
    dtype: str
    tile: Tile
    swapped: bool
    ranks: tuple[int, ...]
    vectors: tuple[Vectors, ...]

    def rank(self, axis: Axis) -> int:
        return self.ranks[AXES.index(axis)]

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

    def loop(self, axis: Axis, number: int = 0) -> Loop:
        """They are numbered from the fastest on."""
        loops = self.loops[axis]
        return loops[-1 - number] if number < len(loops) else self.geometry.unit_loop()

    def other_loops(self, part: int, axis: Axis, fastest: int) -> list[Loop]:
        """Those of a part but so many of the axis."""
        own = (self.loops[it][:-fastest] if it == axis else self.loops[it] for it in PART_AXES[part])
        return [loop for loops in own for loop in loops]

    def stored(self, part: int) -> list[int]:
        """The part's operands that have memory behind them."""
        return [n for n in self.slots[part] if self.formula.slots[n].role != "position"]
