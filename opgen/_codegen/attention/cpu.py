"""What a CPU's kernels of attention share: tables on the stack, the mask's vectors, and the merging of chunks."""

import functools
import math
import operator
from collections.abc import Callable

from opgen_runtime._problems import MASK, MIXTURES
from opgen_runtime._schedule import CPU_KEYS

from ..._lower import Operand, Value, broadcast, constant, minimum, pack, select, unpack, widen
from ..addressing import Place
from ..cpu_memory import Stack, lane_mask, read_memory, write_memory
from ..statements import Builder, Values
from .base import Attention, Unit
from .softmax import Partial, merged, normaliser


def _lane(place: Place, lane: int) -> Place:
    return place._replace(lanes="same", address=lambda _: place.address(lane))


class Table:
    """A matrix on the stack. A read names the token that it must follow."""

    def __init__(self, builder: Builder, name: str, type: str, lines: int, pitch: int) -> None:
        self._stack, self._pitch = Stack(builder, name, type, lines * pitch), pitch

    def read(self, line: Value, column: Operand, lanes: int, after: Value) -> Value:
        return self._stack.read(line * self._pitch + column, lanes, after)

    def write(self, line: Value, column: Operand, vector: Value) -> None:
        self._stack.write(line * self._pitch + column, vector)


class Mask:
    """The mask of a unit's rows, in vectors along the keys. If all rows have the same, it has one line."""

    def __init__(self, attention: "CpuAttention", unit: Unit, rows: int) -> None:
        self._attention, self.lines = attention, 1 if attention.kernel.accesses[MASK].uniform else rows
        self._starts = Stack(attention.builder, "mask", attention.index_type, self.lines)

        def note(line: Value) -> None:
            row = attention.row(unit.set, unit.first_row + line)
            self._starts.write(line, attention.place(MASK, row.at).address(0))

        attention.each(self.lines, note)
        self._noted = attention.builder.mark()

    def biases(self, line: Value, key: Value) -> Value:
        """Keys beyond the last are hidden."""
        attention, keys = self._attention, self._attention.parameter("keys")
        width, first = attention.schedule.width, minimum(key, keys - 1)
        place, start = attention.place(MASK, {}), self._starts.read(line, 1, self._noted)
        step = 1 if place.lanes == "vector" else attention.parameter(f"stride_{MASK}_swept3")
        bits = read_memory(place._replace(address=lambda lane: start + (first + lane) * step), width, keys - first)
        return select(lane_mask(width, keys - key), attention.as_bias(widen(bits, place.dtype)), -math.inf)

    def opens(self, start: Value) -> Value:
        """Whether any row sees a key of the block."""
        attention, width = self._attention, self._attention.schedule.width

        def one(line: Value, found: Values) -> Values:
            seen = (self.biases(line, start + it).ne(-math.inf) for it in range(0, CPU_KEYS, width))
            return [functools.reduce(operator.or_, seen, found[0])]

        none = [broadcast(constant(0, "bool"), width)]
        return Value("any", (*attention.builder.loop(0, attention.index(self.lines), 1, one, none),), "bool")


class CpuAttention(Attention):
    def read(self, place: Place, width: int = 1) -> Value:
        return widen(pack([read_memory(_lane(place, it), 1, None) for it in range(width)]), place.dtype)

    def write(self, place: Place, value: Value) -> None:
        for lane, it in enumerate(unpack(value)):
            write_memory(self.builder, _lane(place, lane), 1, None, it, self.target)

    def each(self, stop: Operand, body: Callable[[Value], object], step: int = 1, start: Operand = 0) -> None:
        def turn(counter: Value, carried: Values) -> None:
            body(counter)

        self.builder.loop(start, self.index(stop), step, turn)

    def merge(self) -> None:
        row, width = self.numbered_row(self.group()), self.schedule.width

        def vector(element: Value) -> None:
            active = self.depth(MIXTURES) - element

            def one(split: Value, so_far: Values) -> Values:
                top, total = unpack(self.read(self._field(row, split, self.head_size), 2))
                sums = widen(read_memory(self._field(row, split, element), width, active), self.type)
                return merged(Partial(*so_far), Partial(top, total, sums))

            top, total, sums = self.nothing(1)
            _, total, sums = self.builder.loop(
                0, self.parameter("splits"), 1, one, [top, total, broadcast(sums, width)]
            )
            place = self.place(MIXTURES, row.at, None, element)
            write_memory(self.builder, place, width, active, sums * normaliser(total), self.target)

        self.each(self.depth(MIXTURES), vector, width)

    def each_block(self, unit: Unit, mask: Mask | None, take: Callable[..., Values], state: Values) -> Values:
        """`take` gets the first key of each block that is not wholly hidden, the number of its keys, and the state."""

        def block(start: Value, state: Values) -> Values:
            count = minimum(unit.end - start, CPU_KEYS)
            return self.builder.when(mask.opens(start) if mask else None, lambda: take(start, count, state), state)

        return self.builder.loop(unit.begin, unit.end, CPU_KEYS, block, state)
