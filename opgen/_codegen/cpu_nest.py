"""On a CPU one thread walks its rows with machine vectors, and masks the last vector of a line."""

import collections
import functools
import operator
from collections.abc import Callable, Mapping, Sequence

from opgen_runtime._arrays import CACHE_LINE, DTYPES
from opgen_runtime._devices import Target
from opgen_runtime._schedule import Kernel, loop_name, strided_loops

from .._lower import (
    Arithmetic,
    Kind,
    Operand,
    State,
    Value,
    after,
    broadcast,
    combine,
    leaves,
    maximum,
    minimum,
    select,
)
from .addressing import Item, Place
from .checks import is_per_line
from .cpu_memory import as_index, lane_mask, lane_numbers, lane_of, memref, read_memory, record_fault, write_memory
from .nest import SPLIT, Nest, Stage, Sweep, Turn
from .statements import Values

PREFETCH_BYTES = 256
_SHORT_LINE_BYTES, _LINES_AHEAD = 512, 8
_FEWEST_TAPS, _STENCIL_PREFETCH_BYTES = 5, 1024
# The coordinates of a position in the row.
At = Callable[[Value], Mapping[int, Value]]
# Works on a line, given its number, its coordinates and the carried values.
Line = Callable[[Value, Mapping[int, Value], Values], Values | None]


class CpuNest(Nest):
    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> None:
        super().__init__(kernel, target, arithmetic, stage, "s64")
        self.unroll = self.schedule.unroll

    def build(self) -> None:
        tile, self.split = self.tile_and_split()
        first = tile * self.parameter("team")
        end = minimum(first + self.parameter("team"), self.parameter("rows"))
        is_light = self.schedule.mode == "resident" or not self.kernel.formula.revisits
        if self.schedule.column and self.stage != "finish" and is_light:
            self._columns_by_lines(first, end)
        elif self.kernel.formula.tallies:
            self.builder.loop(first, end, 1, self._one_band)
        else:
            self.builder.loop(first, end, 1, lambda row, _: self._one_row(row, self.row_coordinates(row)))

    def _one_row(self, row: Value, at: Mapping[int, Value], whole: bool = False) -> None:
        active = None if whole or self.row_width == 1 else self.extent(1) - at[1]
        self.row, self.row_item = row, Item(at, self.row_width, active=active)
        self.compute_row()

    def _one_band(self, band: Value, carried: Values) -> None:
        self.band, first = band, band * self.parameter("band")

        def one_row(turn: Value, carried: Values) -> None:
            self.turn = turn
            self._one_row(first + turn, self.row_coordinates(first + turn))

        self.builder.loop(0, minimum(self.parameter("band"), self.parameter("all_rows") - first), 1, one_row)

    def _columns_by_lines(self, first: Value, end: Value) -> None:
        """Where a column is little work, dividing for each and masking its loads would take as long."""
        width, outer = self.row_width, self.kernel.loop_numbers()[: self.kernel.kept_rank - 1]
        per_line = (self.extent(1) + (width - 1)) // width

        def one_line(line: Value, carried: Values) -> None:
            at, start = self.coordinates(line, outer), line * per_line
            low, high = maximum(first - start, 0), minimum(end - start, per_line)
            middle = minimum(high, self.extent(1) // width)
            self.builder.loop(low, middle, 1, lambda n, _: self._one_row(start + n, at | {1: n * width}, whole=True))
            self.builder.loop(middle, high, 1, lambda n, _: self._one_row(start + n, at | {1: n * width}))

        self.builder.loop(first // per_line, (end + per_line - 1) // per_line, 1, one_line)

    def _line_item(self, at: Mapping[int, Value], active: Value | None = None) -> Item:
        width = self.schedule.width
        return Item(at, width, None if active is None else lane_mask(width, active), active)

    def resident_items(self) -> list[Item]:
        """Masked stores are slow, so vectors past the end move back onto it, and count only their new lanes."""
        width, length, items = self.schedule.width, self.parameter("slots"), []
        for wanted in range(0, self.schedule.unroll * width, width):
            start = minimum(maximum(length - width, 0), wanted)
            valid = lane_mask(width, length) & ~lane_mask(width, wanted - start)
            items.append(Item({**self.row_item.at, -1: start}, width, valid, length))
        return items

    def store_all(self, stores: Mapping[int, Value], items: Sequence[Item], state: State = ()) -> None:
        """Resident vectors overlap, so in place no store may precede a load that the reduction has not forced."""
        if self.in_registers and len(items) > 1:
            terms = [term for this in self.arithmetic.passes for term in this.terms]
            reduced, stored = (
                {leaf.attr for leaf in leaves(it) if leaf.op == "element"} for it in (terms, list(stores.values()))
            )
            state = after([self.load(operand, item) for operand in sorted(stored - reduced) for item in items], state)
        super().store_all(stores, items, state)

    def _item(self, at: Mapping[int, Value], active: Value | None = None) -> Item:
        return self.row_item._replace(at=at) if self.schedule.column else self._line_item(at, active)

    def _whole_turns(self, begin: Value, end: Value, at: At, turn: Turn, carried: Values) -> tuple[Value, Values]:
        """Also gives the position at which they end."""
        step = 1 if self.schedule.column else self.schedule.width

        def whole(position: Value, running: Values) -> Values | None:
            return turn([self._item(at(position + place * step)) for place in range(self.unroll)], running)

        middle = end - (end - begin) % (self.unroll * step)
        return middle, self.builder.loop(begin, middle, self.unroll * step, whole, carried)

    def _run(self, begin: Value, end: Value, at: At, turn: Turn, carried: Values) -> Values:
        """Whole turns, then what is left one item at a time."""
        if self.unroll > 1 and not (self.stage == "finish" and SPLIT in at(begin)):
            begin, carried = self._whole_turns(begin, end, at, turn, carried)
        step = 1 if self.schedule.column else self.schedule.width
        return self.builder.loop(begin, end, step, lambda it, done: turn([self._item(at(it), end - it)], done), carried)

    def each_line(self, first: Value, end: Value, body: Line, carried: Values) -> Values:
        """Only each plane of lines takes divisions, and the part of the addresses that the slower loops give."""
        if self.kernel.swept_rank == 2:
            return self.builder.loop(first, end, 1, lambda line, running: body(line, {-2: line}, running), carried)
        height = self.extent(-2)

        def one_plane(plane: Value, so_far: Values) -> Values:
            at, top = self.coordinates(plane, self.swept_loops[:-2]), plane * height
            low, high = maximum(first - top, 0), minimum(end - top, height)
            return self.builder.loop(low, high, 1, lambda it, running: body(top + it, at | {-2: it}, running), so_far)

        return self.builder.loop(first // height, (end + height - 1) // height, 1, one_plane, carried)

    def _line_sweep(self, turn: Turn, part: Callable[[Value], Values]) -> Line:
        """The body of a loop over lines. `part` gives where the work in one begins and ends."""
        line_checks = [it for it in self.arithmetic.checks if is_per_line(it, self.kernel)]
        self._outer_checks += line_checks

        def one_line(line: Value, within: Mapping[int, Value], running: Values) -> Values:
            at, (low, high) = {**self.row_item.at, **within}, part(line)
            self._check(line_checks, [Item(at | {-1: low}, 1)], ())
            return self._run(low, high, lambda position: at | {-1: position}, turn, running)

        return one_line

    def sweeps(self, again: bool) -> list[Sweep]:
        (begin, end), row = self._chunk(self.parameter("slots"), "chunk"), self.row_item.at

        def flat(turn: Turn, carried: Values) -> Values:
            return self._run(begin, end, lambda it: {**row, **self.coordinates(it, self.swept_loops)}, turn, carried)

        def by_lines(turn: Turn, carried: Values) -> Values:
            length = self.extent(-1)
            one_line = self._line_sweep(
                turn, lambda line: (maximum(begin - line * length, 0), minimum(end - line * length, length))
            )
            return self.each_line(begin // length, (end + length - 1) // length, one_line, carried)

        has_lines = self.kernel.swept_rank > 1 and (self.schedule.windows or not self.schedule.column)
        return [by_lines if has_lines else flat]

    def sweep_of_partials(self) -> Sweep:
        splits = self.parameter("splits")
        return lambda turn, carried: self._run(self.index(0), splits, lambda it: {SPLIT: it}, turn, carried)

    def each_lane(self, width: int, value: Callable[[Operand], Value]) -> Value:
        return value(0 if width == 1 else lane_numbers(width).to(self.index_type))

    def lane_of(self, vector: Value, lane: Operand) -> Value:
        return lane_of(vector, lane)

    def prefetch(self, place: Place, item: Item, distance: Operand, purpose: str) -> None:
        size = DTYPES[place.dtype].itemsize
        for byte in range(0, item.width * size, CACHE_LINE) if place.lanes == "vector" else ():
            ahead = place.address(0) + distance + byte // size
            self.builder.effect("prefetch", memref(place), as_index(ahead), attr=purpose)

    def _look_ahead(self, place: Place, item: Item, purpose: str) -> None:
        """Across columns each row is a stream of its own: more than the hardware follows."""
        if self.schedule.windows:
            return
        if self.schedule.column:
            self.prefetch(place, item, PREFETCH_BYTES // DTYPES[place.dtype].itemsize, purpose)
        elif item.last_use and purpose == "read":
            self.prefetch(place, item, self.extent(-1), purpose)
        elif self._is_stencil:
            self.prefetch(place, item, _STENCIL_PREFETCH_BYTES // DTYPES[place.dtype].itemsize, purpose)
        elif purpose == "read" and self._line_stride is not None:
            is_short = self.extent(-1) * DTYPES[place.dtype].itemsize <= _SHORT_LINE_BYTES
            self.prefetch(place, item, select(is_short, self._line_stride * _LINES_AHEAD, 0), purpose)

    @functools.cached_property
    def _line_stride(self) -> Value | None:
        """Of the one input of a permutation that keeps the fastest axis, and whose lines therefore lie far apart."""
        kernel = self.kernel
        if [it.role for it in kernel.formula.slots] != ["input", "output"] or kernel.swept_rank < 3:
            return None
        moves = not kernel.formula.reduces and -2 in strided_loops(kernel, 0)
        return self.parameter(f"stride_0_{loop_name(-2)}") if moves else None

    @functools.cached_property
    def _is_stencil(self) -> bool:
        """Its many loads of one array keep the processor from running ahead, so lines are fetched early."""
        formula, pairs = self.kernel.formula, zip(self.kernel.formula.slots, self.kernel.accesses)
        taps = collections.Counter(it.binding for it, access in pairs if (it.role, access.lanes) == ("input", "vector"))
        is_map = not formula.reduces and not formula.scatters and self.kernel.swept_rank > 1
        return is_map and max(taps.values(), default=0) >= _FEWEST_TAPS

    def read(self, place: Place, item: Item) -> Value:
        self._look_ahead(place, item, "read")
        return read_memory(place, item.width, item.active)

    def write(self, place: Place, item: Item, value: Value) -> None:
        if item.width > 1:
            self._look_ahead(place, item, "write")
        write_memory(self.builder, place, item.width, item.active, value, self.target)

    def record_fault(self, fault: int, failures: Sequence[tuple[Value, Item]]) -> None:
        masked = (
            it if item.active is None or it.lanes == 1 else it & lane_mask(item.width, item.active)
            for it, item in failures
        )
        record_fault(self.builder, self.status, fault, functools.reduce(operator.or_, masked))

    def running(self, value: Value) -> Value:
        return broadcast(value, self.schedule.width)

    def within_item(self, kind: Kind, value: Value) -> Value:
        return broadcast(value, self.schedule.width)

    def across_team(self, kind: Kind, value: Value) -> Value:
        if self.schedule.column:
            return value
        if kind in ("min", "max") and not value.is_float and value.lanes > 1:  # LLVM would tangle the tree below.
            return Value("extreme_lane", (value,), value.type, f"{kind}{value.type[0]}i")
        while value.lanes > 1:
            half = value.lanes // 2
            value = combine(kind, [Value("slice", (value,), value.type, (start, half), half) for start in (0, half)])
        return value

    def as_spokesman(self, item: Item) -> Item:
        return item
