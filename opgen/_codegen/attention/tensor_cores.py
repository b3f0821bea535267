"""Attention in 16 bits on NVIDIA's tensor cores. Each subgroup has its own rows, and all share a block of keys.

The values of a block are copied to workgroup memory while its scores are worked out, and the next block's keys while
the values are mixed. The scores come out in the lanes that need them as the left operand of the second product.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from opgen_runtime._problems import ATTENDED, KEYS, QUERIES
from opgen_runtime._schedule import FRAGMENT_ROWS, block_keys

from ..._lower import Value, call, constant, maximum, minimum, narrow_word, pack, select, unpack
from ..gpu_memory import byte_address
from ..gpu_team import shuffle
from ..products.nvidia import load_matrices, mma_sync
from ..statements import Values
from .base import Row, Unit, following
from .gpu import GpuAttention, partials
from .softmax import Partial, highest, lowest, score, total_of, weight

# The elements of one copy, which are also the columns of a fragment of sums; and the terms of one instruction.
_PIECE, _TERMS = 8, 16
# From a line of a tile to its kept coordinates, its key, and whether it exists.
Line = Callable[[Value], tuple[Mapping[int, Value], Value | None, Value]]


def _in_any_lane(condition: Value) -> Value:
    text = "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.any.pred p, p, 0xffffffff; selp.u32 $0, 1, 0, p; }"
    return Value("warp_assembly", (condition.to("u32"),), "u32", (text, "=r,r", 1)).ne(0)


class TensorCoreAttention(GpuAttention):
    """A lane holds two rows of each fragment, 8 apart, and of each 8 columns two neighbours."""

    @property
    def _pitch(self) -> int:
        """In bytes. The padding puts eight lines into different banks."""
        return 2 * (self.head_size + _PIECE)

    def _tiles(self, *lines: int) -> list[Value]:
        """The addresses of tiles of so many lines in workgroup memory."""
        *starts, end = (it * self._pitch for it in itertools.accumulate(lines, initial=0))
        memory = Value("shared", (), f"memref<{end // 16}xvector<4xi32>, #gpu.address_space<workgroup>>", "tiles")
        return [Value("pointer", (memory,), "u64").to("u32") + it for it in starts]

    def _fetch(self, operand: int, tile: Value, lines: int, line_at: Line) -> None:
        """Start copying. What does not exist becomes zero, and is not read."""
        pieces = self.head_size // _PIECE
        first, element = self.thread // pieces, (self.thread % pieces * _PIECE).to(self.index_type)
        is_inside = element < self.depth(operand)
        for line in range(0, lines, self.schedule.threads // pieces):
            at, key, exists = line_at(first.to(self.index_type) + line)
            source = byte_address(self.place(operand, at, key, select(is_inside, element, 0)))
            target = tile + first * self._pitch + element.to("u32") * 2 + line * self._pitch
            self.builder.effect("copy_async", target, source, select(exists & is_inside, constant(16, "u32"), 0))

    def _fetch_block(self, operand: int, tile: Value, unit: Unit, start: Value) -> None:
        at, last = self.set_coordinates(unit.set), self.parameter("keys") - 1
        self._fetch(operand, tile, self._keys, lambda it: (at, minimum(start + it, last), start + it < unit.end))

    def _fetched(self) -> Value:
        self.builder.effect("instructions", attr="cp.async.wait_all;")
        return self.builder.barrier()

    def _matrices(self, first: Value, line: int, element: int, after: Value, turned: bool = False) -> list[Value]:
        """Four matrices of 8 by 8, of whose lines each lane gives one's address."""
        return load_matrices(first + (line * self._pitch + 2 * element), turned, after)

    def _accumulate(self, rows: Sequence[list[Value]], column: int, left: Values, right: Values) -> None:
        """Add the product of a fragment of rows and 16 columns to the pair of rows' sums."""
        for half in range(2):
            places = [(row, column // 4 + 2 * half + it) for row in rows for it in range(2)]
            sums = mma_sync(self.dtype, left, right[2 * half : 2 * half + 2], [row[it] for row, it in places])
            for (row, place), it in zip(places, sums):
                row[place] = it

    def _products(self, queries: Value, keys: Value) -> Values:
        after, lane = self.builder.mark(), self.lane
        left = queries + (self._first_row + lane % 16) * self._pitch + lane // 16 * 16
        right = keys + (lane // 16 * 8 + lane % 8) * self._pitch + lane // 8 % 2 * 16
        rows = [[constant(0, "f32")] * (self._keys // 4) for _ in range(2 * self.schedule.unroll)]
        for element in range(0, self.head_size, _TERMS):
            own = [self._matrices(left, FRAGMENT_ROWS * it, element, after) for it in range(self.schedule.unroll)]
            for key in range(0, self._keys, 16):
                theirs = self._matrices(right, key, element, after)
                for place, fragment in enumerate(own):
                    self._accumulate(rows[2 * place : 2 * place + 2], key, fragment, theirs)
            self.builder.compute([*itertools.chain(*rows)])
        return [*map(pack, rows)]

    def _mixed(self, sums: Values, weights: Values, values: Value) -> Values:
        after, rows = self.builder.mark(), [[*unpack(it)] for it in sums]
        right = values + self.lane % 16 * self._pitch + self.lane // 16 * 16
        words = [
            [narrow_word(it[n : n + 2], self.dtype, self.target) for n in range(0, len(it), 2)]
            for it in map(unpack, weights)
        ]
        for key in range(0, self._keys, _TERMS):
            for element in range(0, self.head_size, 16):
                theirs = self._matrices(right, key, element, after, turned=True)
                for first in range(0, len(rows), 2):
                    own = [words[first + row][key // 8 + half] for half in range(2) for row in range(2)]
                    self._accumulate(rows[first : first + 2], element, own, theirs)
            self.builder.compute([*itertools.chain(*rows)])
        return [*map(pack, rows)]

    def _across_row(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for distance in (1, 2):
            value = combine(value, shuffle(value, constant(distance, "u32"), self.target.lanes))
        return value

    def _columns(self, count: int) -> list[int]:
        """Those that a lane holds, less its first."""
        return [start + it for start in range(0, count, _PIECE) for it in range(2)]

    def _step(self, state: Values, scores: Values, values: Value) -> Values:
        """Each lane keeps the total of its own columns."""
        tops, totals, sums, weights = [], [], [], []
        for so_far, own in zip(partials(state), scores):
            tops.append(top := self._across_row(highest([so_far.top, *unpack(own)]), maximum))
            weights.append(weight(own, top))
            totals.append(call("fma", so_far.total, kept := weight(so_far.top, top), total_of(unpack(weights[-1]))))
            sums.append(so_far.sums * kept)
        return [*itertools.chain(*zip(tops, totals, self._mixed(sums, weights, values)))]

    def _within_limits(self, rows: Sequence[Row], first_key: Value, scores: Values) -> Values:
        first_key = following(first_key, self.builder.mark())
        keys = pack([first_key + it for it in self._columns(self._keys)])
        return [select(keys <= row.last_key, it, -math.inf) for row, it in zip(rows, scores)]

    def _store(self, unit: Unit, row: Row, whole: Partial) -> None:
        sums, total = unpack(whole.sums), whole.total
        self.builder.when((self.lane % 4).eq(0), lambda: self.store_totals(row, unit.split, whole.top, total))
        for place in range(0, len(sums), 2):
            element = self._first_column + place * 4
            self.store_sums(row, unit.split, element, pack(sums[place : place + 2]), total)

    def attend(self) -> None:
        lanes, own_rows = self.target.lanes, FRAGMENT_ROWS * self.schedule.unroll
        self._keys, tile_rows = block_keys(self.kernel), self.schedule.threads // lanes * own_rows
        self._first_row, self._first_column = self.thread // lanes * own_rows, (self.lane % 4 * 2).to(self.index_type)
        unit = self.unit(self.group(), tile_rows)
        first = self.row(unit.set, unit.first_row)
        own = unit.first_row + (self._first_row + self.lane // 4).to(self.index_type)
        rows = [self.row(unit.set, own + it) for it in range(0, own_rows, 8)]
        queries, keys, values = self._tiles(tile_rows, self._keys, self._keys)

        def query_at(line: Value) -> tuple[Mapping[int, Value], None, Value]:
            row = self.row(unit.set, unit.first_row + line)
            return row.at, None, row.valid

        def block(start: Value, state: Values) -> Values:
            first_key, is_open = start + self._first_column, None
            biases: Sequence[Value | None] = [None] * len(rows)
            if self.has_mask:
                biases = masks = [
                    pack([self.bias(row.at, first_key + it) for it in self._columns(self._keys)]) for row in rows
                ]
                found = functools.reduce(operator.or_, (it.ne(-math.inf) for each in masks for it in unpack(each)))
                self.builder.compute([is_open := _in_any_lane(found)])
            self._fetched()
            self._fetch_block(ATTENDED, values, unit, start)
            unused = [pack([lowest("f32")] * (self._keys // 4))] * len(rows)
            products = self.builder.when(is_open, lambda: self._products(queries, keys), unused)
            self._fetched()
            self._fetch_block(KEYS, keys, unit, start + self._keys)

            def step() -> Values:
                scale = following(self.scale, self.builder.mark())
                scores = [score(it, scale, bias) for it, bias in zip(products, biases)]
                is_edge = start + (self._keys - 1) > first.last_key
                scores = [*self.builder.when(is_edge, lambda: self._within_limits(rows, first_key, scores), scores)]
                return self._step(state, scores, values)

            return self.builder.when(is_open, step, state)

        self._fetch(QUERIES, queries, tile_rows, query_at)
        self._fetch_block(KEYS, keys, unit, unit.begin)
        start = [*self.nothing(self.head_size // 4)] * len(rows)
        state = partials(self.builder.loop(unit.begin, unit.end, self._keys, block, start))
        self.builder.effect("instructions", attr="cp.async.wait_all;")
        for row, own_part in zip(rows, state):
            whole = own_part._replace(total=self._across_row(own_part.total, operator.add))
            self.builder.when(row.valid, functools.partial(self._store, unit, row, whole))
