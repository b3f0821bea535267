"""A CPU's map over windows of images: it walks down a band of lines, one column of vectors after another.

Where a vector's lanes read, and which of them are padding, is the same in every line. So it is worked out once for each
column, and a tap is then one masked load, or two and a permutation, instead of a load for each lane.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from opgen_runtime._devices import Target
from opgen_runtime._schedule import Kernel, loop_name, strided_loops

from .._lower import Arithmetic, Operand, Value, constant, maximum, minimum, postorder, select, widen
from .addressing import Item, Place
from .cpu_memory import can_permute, lane_mask, lane_numbers, permuted, read_masked, write_masked
from .cpu_nest import CpuNest
from .nest import Stage, Sweep, Turn
from .statements import Values

# A band stays in the cache from its first column to its last, and has enough lines to pay for each column's set-up.
_BAND_ELEMENTS, _FEWEST_LINES = 4096, 16
_FAR = 2**62

# How the lanes of all taps lie: side by side, within two vectors, or anywhere.
Spacing = Literal["adjacent", "near", "scattered"]


class _Tap(NamedTuple):
    """An input whose distance is the sum of terms that change only `along` a line, and of terms that all lanes share.

    Its value counts only where the `conditions` hold, which also change only along a line.
    """

    along: Values
    shared: Values
    conditions: Values


class _Lanes(NamedTuple):
    """How far each lane lies from the place of the first, and the extremes of that among those that are `wanted`."""

    offsets: Value
    wanted: Value

    def least(self, values: Value) -> Value:
        return Value("extreme_lane", (select(self.wanted, values, _FAR),), values.type, "minsi")

    def greatest(self, values: Value) -> Value:
        return Value("extreme_lane", (select(self.wanted, values, -_FAR),), values.type, "maxsi")


def _nodes(roots: Values) -> list[Value]:
    found: dict[Value, None] = {}
    for value in postorder(roots, found.__contains__):
        found[value] = None
    return list(found)


def _parts(value: Value, op: str) -> list[Value]:
    return [it for arg in value.args for it in _parts(arg, op)] if value.op == op else [value]


def _conditions(roots: Values) -> dict[Value, list[Value]]:
    """For each value, those that are true wherever it is used."""
    found: dict[Value, list[Value]] = {it: [] for it in roots}
    for value in reversed(_nodes(roots)):
        arms = {1: _parts(value.args[0], "and"), 2: [~value.args[0]]} if value.op == "select" else {}
        for place, arg in enumerate(value.args):
            own = found[value] + arms.get(place, [])
            found[arg] = [it for it in dict.fromkeys(own) if it in found.get(arg, own)]
    return found


class BandNest(CpuNest):
    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> None:
        super().__init__(kernel, target, arithmetic, stage)
        self._spacing: Spacing = "scattered"
        rearranged = (
            {*kernel.tuples.moving, *(it.operand for it in kernel.tuples.members)} if kernel.tuples else set[int]()
        )
        plain = [n for n, it in enumerate(kernel.accesses) if not it.blocks and not it.bytewise and n not in rearranged]
        # The positions that number a line's elements. That they are the same in all lines is tested as the kernel runs.
        self._counters = [
            n for n in plain if kernel.formula.slots[n].role == "position" and kernel.accesses[n].lanes != "same"
        ]
        self._shared = [n for n in plain if kernel.accesses[n].lanes == "same"]
        self._taps = self._find_taps([n for n in plain if kernel.formula.slots[n].role == "input"])

    def _find_taps(self, inputs: Sequence[int]) -> dict[int, _Tap]:
        def reads_only(value: Value, operands: Sequence[int]) -> bool:
            return all(it.attr in operands for it in _nodes([value]) if it.op in ("element", "lookup"))

        arithmetic, taps = self.arithmetic, {}
        places = (it for pair in arithmetic.placements.values() for it in pair)
        used = _conditions([*arithmetic.stores.values(), *(it.fails for it in arithmetic.checks), *places])
        loads = [it for it in used if it.op in ("element", "lookup")]
        for load in loads:
            if load.attr not in inputs or sum(it.attr == load.attr for it in loads) > 1:
                continue
            terms = [it for distance in load.args for it in _parts(distance, "add")]
            shared = [it for it in terms if reads_only(it, self._shared)]
            along = [it for it in terms if it not in shared]
            is_scattered = along or self.kernel.accesses[load.attr].lanes == "strided"
            if is_scattered and all(reads_only(it, self._counters) for it in along):
                taps[load.attr] = _Tap(along, shared, [it for it in used[load] if reads_only(it, self._counters)])
        return taps

    def address(self, operand: int, at: Mapping[int, Value], lane: Operand = 0) -> Value:
        is_steady = operand in self._counters and self._spacing != "scattered"
        return super().address(operand, {-1: at[-1]} if is_steady else at, lane)

    def _stride(self, operand: int, loop: int) -> Value:
        leader = self.kernel.accesses[operand].follows
        return self.parameter(f"stride_{operand if leader is None else leader}_{loop_name(loop)}")

    def _lanes(self, operand: int, item: Item) -> _Lanes:
        assert item.valid is not None
        tap, column, numbers = self._taps[operand], item._replace(at={-1: item.at[-1]}), lane_numbers(item.width)
        steps = {"same": self.index(0), "vector": self.index(1)}
        step = steps.get(self.kernel.accesses[operand].lanes, self._stride(operand, -1))
        offsets = sum((it.to("s64") for it in self.evaluate(tap.along, column)), numbers.to("s64") * step)
        return _Lanes(offsets, functools.reduce(operator.and_, self.evaluate(tap.conditions, column), item.valid))

    def _lie(self, spacing: Spacing, item: Item) -> Value:
        """Whether all taps lie so in this column."""
        holds = [self._stride(n, it).eq(0) for n in self._counters for it in strided_loops(self.kernel, n) if it != -1]
        for lanes in (self._lanes(operand, item) for operand in self._taps):
            spread, room = lanes.offsets, 2 * item.width - 1
            if spacing == "adjacent":
                spread, room = spread - lane_numbers(item.width).to("s64"), 0
            holds.append(lanes.greatest(spread) <= lanes.least(spread) + room)
        return functools.reduce(operator.and_, holds, constant(1, "bool"))

    def _read_tap(self, operand: int, item: Item) -> Value:
        """Only wanted elements, and those between them, are touched."""
        (place,), lanes, width = self.places(operand, item), self._lanes(operand, item), item.width
        start = sum((it.to("s64") for it in self.evaluate(self._taps[operand].shared, item)), place.address(0))

        def read(distance: Value, mask: Value) -> Value:
            return read_masked(place._replace(address=lambda _: start + distance), mask, item.at[-2])

        if self._spacing == "adjacent":
            first = lanes.least(lanes.offsets - lane_numbers(width).to("s64"))
            return widen(read(select(first.eq(_FAR), 0, first), lanes.wanted), place.dtype)
        last = lanes.greatest(lanes.offsets)
        first = select(last.eq(-_FAR), 0, lanes.least(lanes.offsets))
        count = maximum(last - first + 1, 0)
        low, high = (read(first + it, lane_mask(width, count - it)) for it in (0, width))
        return widen(permuted(low, high, (lanes.offsets - first).to("u32")), place.dtype)

    def _is_tap(self, operand: int) -> bool:
        return operand in self._taps and self._spacing != "scattered"

    def load(self, operand: int, item: Item) -> Value:
        return self._read_tap(operand, item) if self._is_tap(operand) else super().load(operand, item)

    def look_up(self, operand: int, item: Item, distance: Value) -> Value:
        return self._read_tap(operand, item) if self._is_tap(operand) else super().look_up(operand, item, distance)

    def _mask(self, place: Place, item: Item) -> Value | None:
        """With AVX-512 a mask costs less than the branch that avoids it."""
        if place.lanes != "vector" or item.active is None or self.target.lanes < 16:
            return None
        return lane_mask(item.width, item.active)

    def read(self, place: Place, item: Item) -> Value:
        mask = self._mask(place, item)
        return super().read(place, item) if mask is None else read_masked(place, mask)

    def write(self, place: Place, item: Item, value: Value) -> None:
        if (mask := self._mask(place, item)) is None:
            super().write(place, item, value)
        else:
            write_masked(self.builder, place, mask, value, self.target)

    def _in_column(self, column: Value, spacings: Sequence[Spacing], walk: Callable[[Item], None]) -> None:
        """With the first spacing that holds. Each has a loop of one turn or none, which keeps its set-up to itself."""
        self._spacing, *others = spacings

        def item(start: Value) -> Item:
            return self._line_item({-1: start}, self.extent(-1) - start)

        if not others:
            walk(item(column))
            return
        end = column + self._lie(self._spacing, item(column)).to("s64")
        self.builder.loop(column, end, 1, lambda start, _: walk(item(start)))
        self.builder.loop(end, column + 1, 1, lambda start, _: self._in_column(start, others, walk))

    def sweeps(self, again: bool) -> list[Sweep]:
        """A workgroup has the lines that start in its chunk."""
        length, width = self.extent(-1), self.schedule.width
        first, end = ((it + length - 1) // length for it in self._chunk(self.parameter("slots"), "chunk"))
        height = maximum(self.index(_BAND_ELEMENTS) // length, _FEWEST_LINES)
        spacings: list[Spacing] = ["adjacent", "near"] if can_permute(self.target, width) else ["adjacent"]
        spacings = [*spacings[: 2 * bool(self._taps)], "scattered"]

        def by_bands(turn: Turn, carried: Values) -> Values:
            def one_band(top: Value, _: Values) -> None:
                def walk(item: Item) -> None:
                    def one_line(line: Value, at: Mapping[int, Value], _: Values) -> Values | None:
                        return turn([item._replace(at={**at, **item.at})], ())

                    self.each_line(top, minimum(top + height, end), one_line, ())

                self.builder.loop(0, length, width, lambda column, _: self._in_column(column, spacings, walk))

            return self.builder.loop(first, end, height, one_band)

        return [by_bands]
