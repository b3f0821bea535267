"""Attention of a few rows on a CPU. A vector's lanes are a head's elements, and keys and values are read in place."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from opgen_runtime._problems import ATTENDED, KEYS, MIXTURES, QUERIES
from opgen_runtime._schedule import CPU_KEYS

from ..._lower import Operand, Value, broadcast, call, constant, maximum, minimum, select, widen
from ..cpu_memory import lane_mask, lane_sums, read_memory, write_memory
from ..statements import Values
from .base import Row, Unit, following
from .cpu import CpuAttention, Mask, Table
from .softmax import highest, lowest, score, weight


def _across_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    while half := vector.lanes // 2:
        vector = combine(*(Value("slice", (vector,), vector.type, (start, half), half) for start in (0, half)))
    return vector


class DotAttention(CpuAttention):
    def _vector(self, operand: int, row: Row, key: Value | None, element: Value) -> Value:
        """Elements beyond the head are zeros."""
        active = self.depth(operand) - element if self.schedule.ragged else None
        return widen(read_memory(self.place(operand, row.at, key, element), self._width, active), self.dtype)

    def _zeros(self, count: int) -> list[Value]:
        return [broadcast(constant(0, self.type), self._width)] * count

    def _multiply(self, row: Row, start: Value, count: Value) -> None:
        """Into the scores. The last key stands in for those that do not count."""
        ready, height = self.builder.mark(), len(self._lines)

        def some(first: Value) -> None:
            keys = [start + minimum(first + n, count - 1) for n in range(self._together)]

            def add(element: Value, sums: Values) -> Values:
                queries = [self._queries.read(it, element, self._width, ready) for it in self._lines]
                vectors = [self._vector(KEYS, row, it, element) for it in keys]
                return [call("fma", queries[n % height], vectors[n // height], it) for n, it in enumerate(sums)]

            sums = self.builder.loop(0, self.depth(KEYS), self._width, add, self._zeros(height * len(keys)))
            for place, line in enumerate(self._lines):
                for n, it in enumerate(lane_sums(sums[place::height])):
                    self._scores.write(line, first + n * it.lanes, it)

        self.each(count, some, self._together)

    def _weigh(self, line: Value, start: Value, count: Value, top: Value, totals: Value) -> Values:
        """Turns a row's scores into weights. Gives its new top and totals, and the share of its sums that is kept."""
        ready, width, scores = self.builder.mark(), self._width, []
        for column in range(0, CPU_KEYS, width):
            bias = self._mask.biases(minimum(line, self._mask.lines - 1), start + column) if self._mask else None
            found = score(self._scores.read(line, column, width, ready), self.scale, bias)
            scores.append(select(lane_mask(width, maximum(count - column, 0)), found, -math.inf))
        new_top = maximum(top, _across_lanes(maximum, highest(scores)))
        weights, kept = [weight(it, broadcast(new_top, width)) for it in scores], weight(top, new_top)
        for n, it in enumerate(weights):
            self._scores.write(line, n * width, it)
        return [new_top, call("fma", totals, kept, functools.reduce(operator.add, weights)), kept]

    def _mix(self, row: Row, start: Value, count: Value, kept: Values) -> None:
        width, height, ready = self._width, len(self._lines), self.builder.mark()
        offsets = range(0, min(self._together * width, self.head_size), width)

        def some(first: Value) -> None:
            def add(key: Value, sums: Values) -> Values:
                weights = [self._scores.read(it, key, 1, ready) for it in self._lines]
                vectors = [self._vector(ATTENDED, row, start + key, first + it) for it in offsets]
                return [call("fma", vectors[n // height], weights[n % height], it) for n, it in enumerate(sums)]

            for n, new in enumerate(self.builder.loop(0, count, 1, add, self._zeros(height * len(offsets)))):
                line, element = self._lines[n % height], first + offsets[n // height]
                old = self._sums.read(line, element, width, ready)
                self._sums.write(line, element, call("fma", old, kept[n % height], new))

        self.each(self.depth(ATTENDED), some, len(offsets) * width)

    def _take_block(self, rows: Sequence[Row], start: Value, count: Value, state: Values) -> Values:
        self._multiply(rows[0], start, count)
        start, height = following(start, self.builder.mark()), len(rows)
        counts = (minimum(count, it.last_key + 1 - start) for it in rows)
        each_row = zip(self._lines, counts, state[:height], state[height:])
        tops, totals, kept = zip(*(self._weigh(line, start, *others) for line, *others in each_row))
        self._mix(rows[0], start, count, kept)
        return [*tops, *totals]

    def _store(self, unit: Unit, row: Row, line: Value, top: Value, total: Value) -> None:
        done, width = self.builder.mark(), self._width

        def vector(element: Value) -> None:
            sums = self._sums.read(line, element, width, done) * self.factor(total)
            place, active = self.sums_place(row, unit.split, element), self.depth(MIXTURES) - element
            write_memory(self.builder, place, width, active, sums, self.target)

        self.each(self.depth(MIXTURES), vector, width)
        self.store_totals(row, unit.split, top, total)

    def _start_row(self, row: Row, line: Value, element: Operand) -> None:
        self._queries.write(line, element, self._vector(QUERIES, row, None, self.index(element)))
        self._sums.write(line, element, *self._zeros(1))

    def attend(self) -> None:
        self._width, height = self.schedule.width, self.schedule.unroll
        self._lines = [*map(self.index, range(height))]
        # How many keys, or vectors of a value, have their sums in registers together.
        self._together = 4 if height < 4 or self.target.arch in ("x86-64-v4", "aarch64") else 2
        self._queries, self._sums, self._scores = (
            Table(self.builder, name, self.type, height, pitch)
            for name, pitch in (("queries", self.head_size), ("sums", self.head_size), ("scores", CPU_KEYS))
        )
        unit = self.unit(self.group(), height)
        rows = [self.row(unit.set, unit.first_row + it) for it in self._lines]
        self._mask = Mask(self, unit, height) if self.has_mask else None
        for row, line in zip(rows, self._lines):
            self.each(self.head_size, functools.partial(self._start_row, row, line), self._width)
        start = [lowest(self.type)] * height + self._zeros(height)
        state = self.each_block(unit, self._mask, functools.partial(self._take_block, rows), start)
        for row, line, top, totals in zip(rows, self._lines, state[:height], state[height:]):
            total = _across_lanes(operator.add, totals)
            self.builder.when(row.valid, functools.partial(self._store, unit, row, line, top, total))
