"""Attention on a CPU. A vector's lanes are rows, so the softmax needs no sum across lanes, and no key is transposed."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from opgen_runtime._problems import ATTENDED, KEYS, MASK, MIXTURES, QUERIES
from opgen_runtime._schedule import CPU_KEYS, MERGED_ELEMENTS

from ..._lower import (
    Operand,
    Value,
    broadcast,
    call,
    constant,
    maximum,
    minimum,
    pack,
    select,
    unpack,
    widen,
)
from ..cpu_memory import Stack, lane_numbers, read_memory, transposed, write_memory
from ..nest import Place
from ..statements import Builder, Values
from .base import Attention, Row, Unit
from .softmax import highest, lowest, score, weight


def _lane(place: Place, lane: int) -> Place:
    return place._replace(lanes="same", address=lambda _: place.address(lane))


class _Table:
    """A matrix on the stack. A read names the token that it must follow."""

    def __init__(self, builder: Builder, name: str, type: str, lines: int, pitch: int) -> None:
        self._stack, self._pitch = Stack(builder, name, type, lines * pitch), pitch

    def read(self, line: Value, column: Operand, lanes: int, after: Value) -> Value:
        return self._stack.read(line * self._pitch + column, lanes, after)

    def write(self, line: Value, column: Operand, vector: Value) -> None:
        self._stack.write(line * self._pitch + column, vector)


class CpuAttention(Attention):
    def read(self, place: Place, width: int = 1) -> Value:
        return widen(pack([read_memory(_lane(place, it), 1, None) for it in range(width)]), place.dtype)

    def write(self, place: Place, value: Value) -> None:
        for lane, it in enumerate(unpack(value)):
            write_memory(self.builder, _lane(place, lane), 1, None, it, self.target)

    def _each(self, stop: Operand, body: Callable[[Value], object], step: int = 1, start: Operand = 0) -> None:
        def turn(counter: Value, carried: Values) -> None:
            body(counter)

        self.builder.loop(start, self.index(stop), step, turn)

    def merge(self) -> None:
        row = self.numbered_row(self.group())

        def piece(element: Value) -> None:
            self.store_merged(row, element, self.merged_chunks(row, element, 0, 1))

        self._each(self.depth(MIXTURES), piece, MERGED_ELEMENTS)

    def _filled(self, value: Value) -> list[Value]:
        return [broadcast(value, self._width)] * len(self._columns)

    def _line(self, table: _Table, line: Value, after: Value) -> list[Value]:
        return [table.read(line, it, self._width, after) for it in self._columns]

    def _set_line(self, table: _Table, line: Value, vectors: Values) -> None:
        for column, it in zip(self._columns, vectors):
            table.write(line, column, it)

    def _stage(self, operand: int, row: Row, start: Value, count: Value) -> Value:
        """Widen a block of keys or values into a table with a fixed pitch."""
        depth, width = self.depth(operand), self._width

        def vector(key: Value, element: Value, is_whole: bool) -> None:
            place = self.place(operand, row.at, start + key, element)
            bits = read_memory(place, width, None if is_whole else depth - element)
            self._staged.write(key, element, widen(bits, self.dtype))

        def one(key: Value) -> None:
            self._each(depth - depth % width, lambda it: vector(key, it, True), width)
            self._each(depth, lambda it: vector(key, it, False), width, depth - depth % width)

        self._each(count, one)
        return self.builder.mark()

    def _products(
        self, table: _Table, length: Value, factor: Callable[[Value, int], Value], after: Value
    ) -> list[Values]:
        """For each of a register block's factors, the sum over the table's lines of the line times that factor."""
        count = len(self._columns)

        def term(line: Value, sums: Values) -> Values:
            vectors = self._line(table, line, after)
            return [call("fma", vectors[n % count], factor(line, n // count), it) for n, it in enumerate(sums)]

        sums = self.builder.loop(0, length, 1, term, self._filled(constant(0, self.type)) * self._block)
        return [sums[start : start + count] for start in range(0, len(sums), count)]

    def _stage_biases(self, rows: Sequence[Row], start: Value, count: Value) -> Value:
        """Into the scores. Gives whether any key counts."""

        def gathered(key: Value, column: int) -> Value:
            if self.kernel.accesses[MASK].uniform:
                return broadcast(self.bias(rows[0].at, key), self._width)
            places = [self.place(MASK, it.at, key) for it in rows[column : column + self._width]]
            across = places[0]._replace(address=lambda lane: places[lane].address(0))  # type: ignore[call-overload]
            return self.as_bias(widen(read_memory(across, self._width, None), across.dtype))

        def one(key: Value, found: Values) -> Values:
            biases = [gathered(start + key, it) for it in self._columns]
            self._set_line(self._scores, key, biases)
            return [functools.reduce(operator.or_, (it.ne(-math.inf) for it in biases), found[0])]

        (found,) = self.builder.loop(0, count, 1, one, [broadcast(constant(0, "bool"), self._width)])
        return Value("any", (found,), "bool")

    def _score(self, row: Row, start: Value, count: Value, last_keys: Values, tops: Values) -> Values:
        """Gives the rows' new tops. The last register block may run on into keys that do not count."""
        staged = self._stage(KEYS, row, start, count)
        limits = [maximum(minimum(it - start, CPU_KEYS), -1).to("s32") for it in last_keys]

        def some(first: Value, tops: Values) -> Values:
            keys = [first + it for it in range(self._block)]
            sums = self._products(
                self._queries, self.depth(KEYS), lambda it, n: self._staged.read(keys[n], it, 1, staged), staged
            )
            for key, products in zip(keys, sums):
                biases = self._line(self._scores, key, staged) if self.has_mask else [None] * len(products)
                scores = [score(it, self.scale, bias) for it, bias in zip(products, biases)]
                scores = [select(limit >= key.to("s32"), it, -math.inf) for limit, it in zip(limits, scores)]
                self._set_line(self._scores, key, scores)
                tops = [*map(highest, zip(tops, scores))]
            return tops

        return self.builder.loop(0, count, self._block, some, tops)

    def _take_block(self, row: Row, start: Value, count: Value, last_keys: Values, state: Values) -> Values:
        old_tops, totals = state[: len(self._columns)], state[len(self._columns) :]
        tops = self._score(row, start, count, last_keys, old_tops)
        kept, scored = [*map(weight, old_tops, tops)], self.builder.mark()

        def weigh(key: Value, sums: Values) -> Values:
            weights = [*map(weight, self._line(self._scores, key, scored), tops)]
            self._set_line(self._scores, key, weights)
            return [*map(operator.add, sums, weights)]

        added = self.builder.loop(0, count, 1, weigh, self._filled(constant(0, self.type)))
        staged = self._stage(ATTENDED, row, start, count)

        def mix(first: Value) -> None:
            elements = [first + it for it in range(self._block)]
            sums = self._products(
                self._scores, count, lambda it, n: self._staged.read(it, elements[n], 1, staged), staged
            )
            for element, new in zip(elements, sums):
                old = self._line(self._sums, element, staged)
                self._set_line(self._sums, element, [call("fma", *it) for it in zip(old, kept, new)])

        self._each(self.depth(ATTENDED), mix, self._block)
        return [*tops, *(call("fma", *it) for it in zip(totals, kept, added))]

    def _each_square(self, unit: Unit, operand: int, body: Callable[[Sequence[Row], Value, Value], None]) -> None:
        """The body gets a vector's rows, its column in the tables, and the first of as many elements."""

        def some_rows(column: Value) -> None:
            rows = [self.row(unit.set, unit.first_row + column + it) for it in range(self._width)]
            self._each(self.depth(operand), functools.partial(body, rows, column), self._width)

        self._each(len(self._columns) * self._width, some_rows, self._width)

    def _load_queries(self, rows: Sequence[Row], column: Value, element: Value) -> None:
        places, active = (self.place(QUERIES, it.at, None, element) for it in rows), self.depth(QUERIES) - element
        for line, it in enumerate(
            transposed([widen(read_memory(it, self._width, active), self.dtype) for it in places])
        ):
            self._queries.write(element + line, column, it)

    def _store(self, unit: Unit, state: Values) -> None:
        tops, totals, width = self.index(0), self.index(1), self._width
        self._set_line(self._scores, tops, state[: len(self._columns)])
        self._set_line(self._scores, totals, state[len(self._columns) :])
        done = self.builder.mark()

        def square(rows: Sequence[Row], column: Value, element: Value) -> None:
            factors = self.factor(self._scores.read(totals, column, width, done))
            lines = transposed([self._sums.read(element + it, column, width, done) * factors for it in range(width)])
            for row, line in zip(rows, lines):
                place, active = self.sums_place(row, unit.split, element), self.depth(MIXTURES) - element
                store = functools.partial(write_memory, self.builder, place, width, active, line, self.target)
                self.builder.when(row.valid, store)

        def store_totals(place: Value) -> None:
            row = self.row(unit.set, unit.first_row + place)
            self.store_totals(row, unit.split, *(self._scores.read(it, place, 1, done) for it in (tops, totals)))

        self._each_square(unit, MIXTURES, square)
        if self.stage == "partial":
            self._each(minimum(self.parameter("rows") - unit.first_row, len(self._columns) * width), store_totals)

    def attend(self) -> None:
        self._width, tile = self.schedule.width, self.schedule.unroll * self.schedule.width
        self._columns = range(0, tile, self._width)
        # How many keys, or elements of the values, have their sums in registers together.
        self._block = 8 if self.schedule.unroll == 1 or (self.schedule.unroll == 2 and self.target.lanes == 16) else 4
        self._queries, self._sums, self._scores = (
            _Table(self.builder, name, self.type, lines, tile)
            for name, lines in (("queries", self.head_size), ("sums", self.head_size), ("scores", CPU_KEYS))
        )
        self._staged = _Table(self.builder, "staged", self.type, CPU_KEYS, self.head_size)
        unit = self.unit(self.group(), tile)
        rows = [self.row(unit.set, unit.first_row + it) for it in range(tile)]
        places = [unit.first_row + it + lane_numbers(self._width).to(self.index_type) for it in self._columns]
        last_keys = [broadcast(self.row(unit.set, it).last_key, self._width) for it in places]
        self._each_square(unit, QUERIES, self._load_queries)
        self._each(self.head_size, lambda it: self._set_line(self._sums, it, self._filled(constant(0, self.type))))

        def block(start: Value, state: Values) -> Values:
            count = minimum(unit.end - start, CPU_KEYS)
            is_open = self._stage_biases(rows, start, count) if self.has_mask else None
            return self.builder.when(is_open, lambda: self._take_block(rows[0], start, count, last_keys, state), state)

        start = self._filled(lowest(self.type)) + self._filled(constant(0, self.type))
        self._store(unit, self.builder.loop(unit.begin, unit.end, CPU_KEYS, block, start))
