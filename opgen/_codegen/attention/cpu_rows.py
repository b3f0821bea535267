"""Attention of many rows on a CPU. A vector's lanes are rows, so no sum crosses lanes, and no key is transposed."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from opgen_runtime._problems import ATTENDED, KEYS, MIXTURES, QUERIES
from opgen_runtime._schedule import CPU_KEYS

from ..._lower import (
    Value,
    broadcast,
    call,
    constant,
    maximum,
    minimum,
    select,
    widen,
)
from ..cpu_memory import Stack, lane_numbers, read_memory, transposed, write_memory
from ..statements import Values
from .base import Row, Unit
from .cpu import CpuAttention, Mask, Table
from .softmax import highest, lowest, score, weight


class RowAttention(CpuAttention):
    def _filled(self, value: Value) -> list[Value]:
        return [broadcast(value, self._width)] * len(self._columns)

    def _line(self, table: Table, line: Value, after: Value) -> list[Value]:
        return [table.read(line, it, self._width, after) for it in self._columns]

    def _set_line(self, table: Table, line: Value, vectors: Values) -> None:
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
            self.each(depth - depth % width, lambda it: vector(key, it, True), width)
            self.each(depth, lambda it: vector(key, it, False), width, depth - depth % width)

        self.each(count, one)
        return self.builder.mark()

    def _products(
        self, table: Table, length: Value, factor: Callable[[Value, int], Value], after: Value
    ) -> list[Values]:
        """For each of a register block's factors, the sum over the table's lines of the line times that factor."""
        count = len(self._columns)

        def term(line: Value, sums: Values) -> Values:
            vectors = self._line(table, line, after)
            return [call("fma", vectors[n % count], factor(line, n // count), it) for n, it in enumerate(sums)]

        sums = self.builder.loop(0, length, 1, term, self._filled(constant(0, self.type)) * self._block)
        return [sums[start : start + count] for start in range(0, len(sums), count)]

    def _stage_biases(self, mask: Mask, start: Value) -> None:
        """A mask that differs from row to row is turned into the scores."""
        width = self._width

        def square(key: Value, column: Value) -> None:
            for n, it in enumerate(transposed([mask.biases(column + n, start + key) for n in range(width)])):
                self._scores.write(key + n, column, it)

        def some_keys(key: Value) -> None:
            if mask.lines == 1:
                self._biases.write(key, mask.biases(self.index(0), start + key))
            else:
                self.each(mask.lines, functools.partial(square, key), width)

        self.each(CPU_KEYS, some_keys, width)

    def _key_biases(self, key: Value, staged: Value) -> Sequence[Value | None]:
        if self._mask is None:
            return [None] * len(self._columns)
        if self._mask.lines == 1:
            return self._filled(self._biases.read(key, 1, staged))
        return self._line(self._scores, key, staged)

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
                biases = self._key_biases(key, staged)
                scores = [score(it, self.scale, bias) for it, bias in zip(products, biases)]
                scores = [select(limit >= key.to("s32"), it, -math.inf) for limit, it in zip(limits, scores)]
                self._set_line(self._scores, key, scores)
                tops = [*map(highest, zip(tops, scores))]
            return tops

        return self.builder.loop(0, count, self._block, some, tops)

    def _take_block(self, row: Row, last_keys: Values, start: Value, count: Value, state: Values) -> Values:
        if self._mask:
            self._stage_biases(self._mask, start)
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

        self.each(self.depth(ATTENDED), mix, self._block)
        return [*tops, *(call("fma", *it) for it in zip(totals, kept, added))]

    def _each_square(self, unit: Unit, operand: int, body: Callable[[Sequence[Row], Value, Value], None]) -> None:
        """The body gets a vector's rows, its column in the tables, and the first of as many elements."""

        def some_rows(column: Value) -> None:
            rows = [self.row(unit.set, unit.first_row + column + it) for it in range(self._width)]
            self.each(self.depth(operand), functools.partial(body, rows, column), self._width)

        self.each(len(self._columns) * self._width, some_rows, self._width)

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
            self.each(minimum(self.parameter("rows") - unit.first_row, len(self._columns) * width), store_totals)

    def attend(self) -> None:
        self._width, tile = self.schedule.width, self.schedule.unroll * self.schedule.width
        self._columns = range(0, tile, self._width)
        # How many keys, or elements of the values, have their sums in registers together.
        self._block = 8 if self.schedule.unroll == 1 or (self.schedule.unroll == 2 and self.target.lanes == 16) else 4
        self._queries, self._sums, self._scores = (
            Table(self.builder, name, self.type, lines, tile)
            for name, lines in (("queries", self.head_size), ("sums", self.head_size), ("scores", CPU_KEYS))
        )
        self._staged = Table(self.builder, "staged", self.type, CPU_KEYS, self.head_size)
        unit = self.unit(self.group(), tile)
        self._mask = Mask(self, unit, tile) if self.has_mask else None
        self._biases = Stack(self.builder, "biases", self.type, CPU_KEYS)
        places = [unit.first_row + it + lane_numbers(self._width).to(self.index_type) for it in self._columns]
        last_keys = [broadcast(self.row(unit.set, it).last_key, self._width) for it in places]
        self._each_square(unit, QUERIES, self._load_queries)
        self.each(self.head_size, lambda it: self._set_line(self._sums, it, self._filled(constant(0, self.type))))
        start = self._filled(lowest(self.type)) + self._filled(constant(0, self.type))
        take = functools.partial(self._take_block, self.row(unit.set, unit.first_row), last_keys)
        self._store(unit, self.each_block(unit, self._mask, take, start))
