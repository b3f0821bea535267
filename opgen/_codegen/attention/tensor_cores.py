"""Attention in 16 bits on tensor cores. Each subgroup has its own rows, and all share a block of keys.

The scores come out in the lanes that need them as an operand of the second product, so they never leave the registers.
"""

import abc
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opgen_runtime._problems import MASK
from opgen_runtime._schedule import FRAGMENTS, block_keys

from ..._lower import Value, call, maximum, minimum, narrow_word, pack, select, unpack
from ..statements import Values
from .base import Row, Unit, following
from .gpu import GpuAttention, partials
from .softmax import Partial, highest, lowest, score, total_of, weight


class Share(NamedTuple):
    """A lane has each `lines`th row from `line` on. Of their columns, groups of lanes take `run` neighbours in turn.

    The lanes that share a row differ in the bits `distances`.
    """

    line: Value
    lines: int
    group: Value
    run: int
    distances: tuple[int, ...]

    @property
    def span(self) -> int:
        return self.run << len(self.distances)

    def columns(self, count: int) -> list[int]:
        """Those that a lane holds, less its first."""
        return [start + it for start in range(0, count, self.span) for it in range(self.run)]


class TensorCoreAttention(GpuAttention):
    """The hooks that take `start` are called for each block, in the order in which they stand here."""

    @property
    @abc.abstractmethod
    def share(self) -> Share: ...

    @abc.abstractmethod
    def in_any_lane(self, condition: Value) -> Value: ...

    @abc.abstractmethod
    def begin(self, unit: Unit, rows: Sequence[Row]) -> None:
        """Fetch the queries, and what the first block needs."""

    @abc.abstractmethod
    def before_products(self, unit: Unit, start: Value) -> None: ...

    @abc.abstractmethod
    def products(self) -> Values:
        """Of each of the lane's rows with its share of the block's keys."""

    def before_mixing(self, unit: Unit, start: Value) -> None:
        pass

    @abc.abstractmethod
    def mixed(self, sums: Values, weights: Sequence[Values]) -> Values:
        """Each row's sums with the block's values. The weights are pairs in words."""

    @abc.abstractmethod
    def after_mixing(self, unit: Unit, start: Value) -> None: ...

    def end(self) -> None:
        pass

    @property
    def is_alone(self) -> bool:
        """Whether the workgroup is one subgroup."""
        return self.schedule.threads == self.target.lanes

    def _across_row(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return self.across(value, self.share.distances, combine)

    def _words(self, weights: Values) -> Values:
        return [narrow_word(pair, self.dtype, self.target) for pair in zip(weights[::2], weights[1::2])]

    def _step(self, state: Values, scores: Values) -> Values:
        """Each lane keeps the total of its own columns."""
        tops, totals, sums, words = [], [], [], []
        for so_far, own in zip(partials(state), scores):
            tops.append(top := self._across_row(highest([so_far.top, *unpack(own)]), maximum))
            words.append(self._words(weights := unpack(weight(own, top))))
            totals.append(call("fma", so_far.total, kept := weight(so_far.top, top), total_of(weights)))
            sums.append(so_far.sums * kept)
        return [*itertools.chain(*zip(tops, totals, self.mixed(sums, words)))]

    def _within_limits(self, rows: Sequence[Row], first_key: Value, scores: Values) -> Values:
        first_key = following(first_key, self.builder.mark())
        keys = pack([first_key + it for it in self.share.columns(self.keys)])
        return [select(keys <= row.last_key, it, -math.inf) for row, it in zip(rows, scores)]

    def _store(self, unit: Unit, row: Row, whole: Partial) -> None:
        sums, total, share = unpack(whole.sums), whole.total, self.share
        self.builder.when(share.group.eq(0), lambda: self.store_totals(row, unit.split, whole.top, total))
        for place in range(0, len(sums), share.run):
            element = self._first_column + place // share.run * share.span
            self.store_sums(row, unit.split, element, pack(sums[place : place + share.run]), total)

    def _trimmed(self, unit: Unit) -> Unit:
        """Without the blocks at either end that a mask of all rows hides, so that they are not even fetched."""
        at, lanes = self.set_coordinates(unit.set), self.target.lanes

        def scan(start: Value, ends: Values) -> Values:
            keys = (start + self.lane.to(self.index_type) % self.keys + it for it in range(0, self.keys, lanes))
            is_open = functools.reduce(operator.or_, (self.bias(at, it).ne(-math.inf) for it in keys))
            return [select(is_open, minimum(ends[0], start), ends[0]), select(is_open, start + self.keys, ends[1])]

        begin, end = self.builder.loop(unit.begin, unit.end, self.step, scan, [unit.end, self.index(0)])
        distances = [1 << bit for bit in range(lanes.bit_length() - 1)]
        begin, end = self.across(begin, distances, minimum), self.across(end, distances, maximum)
        return unit._replace(begin=begin, end=minimum(end, unit.end))

    def attend(self) -> None:
        share, own_rows = self.share, FRAGMENTS[self.kernel.fragment].rows * self.schedule.unroll
        self.keys, self.tile_rows = block_keys(self.kernel), self.schedule.threads // self.target.lanes * own_rows
        self.first_row, self.step = self.thread // self.target.lanes * own_rows, self.key_step(self.keys)
        self._first_column, columns = (share.group * share.run).to(self.index_type), share.columns(self.keys)
        unit = self.unit(self.group(), self.tile_rows)
        if self.is_alone and self.has_mask and self.kernel.accesses[MASK].uniform:
            unit = self._trimmed(unit)
        first = self.row(unit.set, unit.first_row)
        own = unit.first_row + (self.first_row + share.line).to(self.index_type)
        rows = [self.row(unit.set, own + it) for it in range(0, own_rows, share.lines)]

        def block(start: Value, state: Values) -> Values:
            first_key, is_open = start + self._first_column, None
            biases: Sequence[Value | None] = [None] * len(rows)
            if self.has_mask:
                biases = masks = [pack([self.bias(row.at, first_key + it) for it in columns]) for row in rows]
                found = functools.reduce(operator.or_, (it.ne(-math.inf) for each in masks for it in unpack(each)))
                self.builder.compute([is_open := self.in_any_lane(found)])
            self.before_products(unit, start)
            products = self.builder.when(is_open, self.products, [pack([lowest("f32")] * len(columns))] * len(rows))
            self.builder.compute(products)
            self.before_mixing(unit, start)

            def step() -> Values:
                scale = following(self.scale, self.builder.mark())
                scores = [score(it, scale, bias) for it, bias in zip(products, biases)]
                is_edge = start + (self.keys - 1) > first.last_key
                scores = [*self.builder.when(is_edge, lambda: self._within_limits(rows, first_key, scores), scores)]
                return self._step(state, scores)

            self.builder.compute(updated := self.builder.when(is_open, step, state))
            self.after_mixing(unit, start)
            return updated

        self.begin(unit, rows)
        start = [*self.nothing(len(share.columns(self.head_size)))] * len(rows)
        state = partials(self.builder.loop(unit.begin, unit.end, self.step, block, start))
        self.end()
        for row, own_part in zip(rows, state):
            whole = own_part._replace(total=self._across_row(own_part.total, operator.add))
            self.builder.when(row.valid, functools.partial(self._store, unit, row, whole))
