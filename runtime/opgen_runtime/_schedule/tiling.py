"""What is fixed when a product's kernel is compiled, and how a geometry's loops become rows, columns and batches."""

import math
from typing import Any, Literal, NamedTuple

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
    """

    axis: Axis
    width: int = 1
    adjacent: tuple[int, ...] = ()
    same: tuple[int, ...] = ()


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


class Matrices:
    """A geometry as a product. Only the left factor moves along the rows, and only the right one along the columns."""

    def __init__(self, formula: Formula, geometry: Geometry, swapped: bool) -> None:
        self.formula, self.geometry, self.swapped = formula, geometry, swapped
        self.slots = part_slots(formula, swapped)
        self.loops: dict[Axis, list[Loop]] = {"batch": [], "rows": [], "columns": [], "depth": [*geometry.swept]}
        for loop in geometry.kept:
            left, right = (any(loop.strides[n] for n in self.slots[side]) for side in (LEFT, RIGHT))
            self.loops["rows" if not right else "batch" if left else "columns"].append(loop)

    def extent(self, axis: Axis) -> int:
        return math.prod(loop.extent for loop in self.loops[axis])

    def loop(self, axis: Axis, number: int = 0) -> Loop:
        """They are numbered from the fastest on."""
        loops = self.loops[axis]
        return loops[-1 - number] if number < len(loops) else self.geometry.unit_loop()

    def other_loops(self, part: int, axis: Axis) -> list[Loop]:
        """Those of a part but the fastest of the axis."""
        return [loop for it in PART_AXES[part] for loop in (self.loops[it][:-1] if it == axis else self.loops[it])]
