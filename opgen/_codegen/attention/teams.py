"""Attention on any GPU, in registers. A team shares a few rows, and each member holds a part of their heads.

The teams of a subgroup take different rows, or where rows are few, different keys.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from opgen_runtime._problems import ATTENDED, KEYS, QUERIES
from opgen_runtime._schedule import TEAM_KEYS, team_size

from ..._lower import Value, call, minimum, pack, select, unpack
from ..statements import Values
from .base import Row, following
from .gpu import GpuAttention, partials
from .softmax import Partial, highest, score, total_of, weight


def _dot(first: Sequence[Value], second: Sequence[Value]) -> Value:
    total = first[0] * second[0]
    for a, b in zip(first[1:], second[1:]):
        total = call("fma", a, b, total)
    return total


class TeamAttention(GpuAttention):
    @functools.cached_property
    def _size(self) -> int:
        return team_size(self.kernel.formula, self.head_size, self.target)

    @functools.cached_property
    def _elements(self) -> list[Value]:
        """Where each of this member's vectors starts."""
        first = (self.lane & self._size - 1).to(self.index_type) * self.schedule.width
        return [first + it for it in range(0, self.head_size, self._size * self.schedule.width)]

    def _part(self, operand: int, at: Mapping[int, Value], key: Value | None = None) -> Value:
        """Beyond a head's end q and k are zero. What v holds there is never stored."""
        values: list[Value] = []
        for element in self._elements:
            is_inside = element < self.depth(operand)
            start = select(is_inside, element, 0) if self.schedule.ragged else element
            vector = self.read(self.place(operand, at, key, start), self.schedule.width)
            values += unpack(select(is_inside, vector, 0) if self.schedule.ragged and operand != ATTENDED else vector)
        return pack(values)

    def _across(self, value: Value, lanes: int, combine: Callable[[Value, Value], Value]) -> Value:
        return self.across(value, (1 << bit for bit in range(lanes.bit_length() - 1)), combine)

    def _step(self, so_far: Partial, scores: Values, values: Values) -> Partial:
        """A turn's terms are summed first, so that the long sum has fewer roundings."""
        top = highest([so_far.top, *scores])
        weights, kept = [weight(it, top) for it in scores], weight(so_far.top, top)
        total = call("fma", so_far.total, kept, total_of(weights))
        return Partial(top, total, call("fma", so_far.sums, kept, _dot(values, weights)))

    def _turn(self, rows: Sequence[Row], queries: Values, keys: Values, state: Values) -> Values:
        biases = [[self.bias(row.at, key) if self.has_mask else None for key in keys] for row in rows]
        counts = [[key <= row.last_key for key in keys] for row in rows]

        def work() -> Values:
            token, last = self.builder.mark(), self.parameter("keys") - 1
            places = [following(minimum(key, last), token) for key in keys]
            parts, values = ([self._part(it, rows[0].at, key) for key in places] for it in (KEYS, ATTENDED))
            fields: list[Value] = []
            for query, so_far, own_biases, own_counts in zip(queries, partials(state), biases, counts):
                products = [self._across(_dot(unpack(query), unpack(it)), self._size, operator.add) for it in parts]
                scores = [score(it, self.scale, bias) for it, bias in zip(products, own_biases)]
                fields += self._step(so_far, [select(*it, -math.inf) for it in zip(own_counts, scores)], values)
            return fields

        if not self.has_mask:
            return work()
        is_open = functools.reduce(operator.or_, (it.ne(-math.inf) for own in biases for it in own if it is not None))
        return self.builder.when(self._across(is_open.to("u32"), self.target.lanes, operator.or_).ne(0), work, state)

    def attend(self) -> None:
        lanes, unroll, bits = self.target.lanes, self.schedule.unroll, self.parameter("team")
        subgroup = self.group() * (self.schedule.threads // lanes) + (self.thread // lanes).to(self.index_type)
        team, key_teams = (self.lane // self._size).to(self.index_type), 1 << bits
        unit = self.unit(subgroup, (self.index(lanes // self._size) >> bits) * unroll)
        rows = [self.row(unit.set, unit.first_row + (team >> bits) * unroll + it) for it in range(unroll)]
        queries, own = [self._part(QUERIES, it.at) for it in rows], team & key_teams - 1

        def turn(start: Value, state: Values) -> Values:
            return self._turn(rows, queries, [start + own + key_teams * it for it in range(TEAM_KEYS)], state)

        start = [*self.nothing(self.head_size // self._size)] * unroll
        state = partials(self.builder.loop(unit.begin, unit.end, self.key_step(key_teams * TEAM_KEYS), turn, start))
        low_bit = self._size.bit_length() - 1

        def store(row: Row, whole: Partial) -> None:
            width, sums = self.schedule.width, unpack(whole.sums)
            is_first = (self.lane & self._size - 1).eq(0)
            self.builder.when(is_first, lambda: self.store_totals(row, unit.split, whole.top, whole.total))
            for place, element in enumerate(self._elements):
                vector = pack(sums[place * width : (place + 1) * width])
                self.store_sums(row, unit.split, element, vector, whole.total)

        for row, whole in zip(rows, self.merged_across(state, low_bit, bits.to("u32") + low_bit)):
            self.builder.when(unit.valid & row.valid & own.eq(0), functools.partial(store, row, whole))
