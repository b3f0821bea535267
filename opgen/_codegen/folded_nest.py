"""Folded columns on a GPU: vectors run on from line to line, and each lane stays in a column of its own.

The workspace has a matrix of partial results for each of the operands' matrices, with a line for each line of each
chunk's fold. Merging reduces its columns, and leaves their totals in the first line.
"""

import functools
from collections.abc import Mapping

from opgen_runtime._devices import Target
from opgen_runtime._schedule import Kernel

from .._lower import Arithmetic, Operand, State, Value, pack, select, unpack
from .addressing import Item, Place, both
from .gpu_nest import GpuNest
from .nest import SPLIT, Stage, Sweep

# The coordinate that has a line for each lane.
_LINES = 0


class FoldedNest(GpuNest):
    """The sweeps. An item's coordinates count from the first aligned element of its matrix."""

    def row_coordinates(self, row: Value) -> dict[int, Value]:
        width, columns, lines = self.schedule.width, self.extent(1), self.parameter("fold")
        vectors = lines // width * columns
        self._slab = row // vectors
        at = self.coordinates(self._slab, self.kernel.loop_numbers()[: self.kernel.kept_rank - 1])
        first = self.head(at) + (row - self._slab * vectors) * width
        places = [(first // columns, first % columns)]
        for _ in range(width - 1):
            line, column = places[-1]
            wraps = (column + 1).eq(columns)
            places.append((line + wraps.to(self.index_type), select(wraps, 0, column + 1)))
        # The last vector of a fold may reach into the next.
        self._lines, self._columns = pack([it[0] for it in places]), [it[1] for it in places]
        self._is_beyond = self._lines >= lines
        self._lines_in_fold = select(self._is_beyond, self._lines - lines, self._lines)
        return at | {1: first}

    def body_item(self, slot: Value, valid: Value | None) -> Item:
        line = slot * self.parameter("fold")
        return Item({**self.row_item.at, -1: line, _LINES: self._lines + line}, self.row_width, valid)

    def edge_item(self, slot: Value, valid: Value) -> Item:
        """The vectors leave each lane one line of a whole fold, and perhaps one of the rest."""
        lines, last = self.parameter("fold"), self.parameter("slots") * self.parameter("fold") + self._lines_in_fold
        has_rest = last + lines < self.parameter("length")
        own = select(
            slot.eq(0), select(self._is_beyond, self._lines_in_fold, last), select(has_rest, last + lines, last)
        )
        return Item({**self.row_item.at, _LINES: own}, self.row_width, valid & (slot.eq(0) | has_rest))

    def sweeps(self, again: bool) -> list[Sweep]:
        ends = select(self.split.eq(0), self.index(2), 0)
        return [*super().sweeps(again), self._sweep(self.index(0), ends, 1, self.edge_item)]

    def address(self, operand: int, at: Mapping[int, Value], lane: Operand = 0) -> Value:
        assert isinstance(lane, int)
        if _LINES not in at or (-1 in at and self.kernel.accesses[operand].lanes == "vector"):
            return super().address(operand, at, lane)
        return super().address(operand, {**at, 1: self._columns[lane], -1: unpack(at[_LINES])[lane]})

    def places(self, operand: int, item: Item) -> list[Place]:
        places = super().places(operand, item)
        return places if -1 in item.at else [it._replace(lanes="strided") for it in places]

    def write(self, place: Place, item: Item, value: Value) -> None:
        if item.valid is None or item.valid.lanes == 1:
            super().write(place, item, value)
            return
        for lane, (element, valid) in enumerate(zip(unpack(value), unpack(item.valid), strict=True)):
            self.write_lane(place, lane, element, both(self.row_exists, valid))

    def partial_place(self, field: int, type: str, item: Item) -> Place:
        first = (self._slab * self.parameter("splits") + item.at[SPLIT]) * self.parameter("fold")
        lines = self._lines_in_fold + first if self.stage == "partial" else pack([first] * item.width)
        places = self.field_start(field, type) + lines * self.extent(1) + pack(self._columns)
        return Place(self.workspace, type, "strided", functools.partial(self.lane_of, places))

    def store_results(self, state: State) -> None:
        """Merging has stored them."""


class FoldMergingNest(GpuNest):
    """A team combines the partial results of one column."""

    _PARAMETERS = {"team": "merging_team", "rows": "all_rows"}  # noqa: RUF012

    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> None:
        super().__init__(kernel._replace(schedule=kernel.schedule._replace(width=1)), target, arithmetic, stage)

    def parameter(self, name: str) -> Value:
        own = super().parameter(self._PARAMETERS.get(name, name))
        return own * super().parameter("fold") if name == "splits" else own

    def tile_and_split(self) -> tuple[Value, Value]:
        return self.group(), self.index(0)

    def partial_place(self, field: int, type: str, item: Item) -> Place:
        slab, column = self.row // self.extent(1), self.row % self.extent(1)
        place = self.field_start(field, type) + (slab * self.parameter("splits") + item.at[SPLIT]) * self.extent(1)
        return Place(self.workspace, type, "same", lambda _: place + column)

    def compute_row(self) -> None:
        (only,) = self.arithmetic.passes
        state = self._reduce(only, ())
        if self.stage == "merge":
            self.store_partial(state)
        self.store_results(state)
