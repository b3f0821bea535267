"""Attention with `mma.sync`.

The values of a block are copied to workgroup memory while its scores are worked out, and the next block's keys while
the values are mixed. A warp that is alone waits mostly for memory and has cheap barriers, so it starts each copy as
soon as the tile is free, and has two under way.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

from opgen_runtime._problems import ATTENDED, KEYS, QUERIES
from opgen_runtime._schedule import FRAGMENT_ROWS

from ..._lower import Value, constant, minimum, pack, select, unpack
from ..gpu_memory import byte_address
from ..products.nvidia import load_matrices, mma_sync
from ..statements import Values
from .base import Row, Unit
from .tensor_cores import Share, TensorCoreAttention

# The elements of one copy, which are also the columns of a fragment of sums; and the terms of one instruction.
_PIECE, _TERMS = 8, 16
# From a line of a tile to its kept coordinates, its key, and whether it exists.
Line = Callable[[Value], tuple[Mapping[int, Value], Value | None, Value]]


class NvidiaAttention(TensorCoreAttention):
    @property
    def share(self) -> Share:
        return Share(self.lane // 4, 8, self.lane % 4, 2, (1, 2))

    def in_any_lane(self, condition: Value) -> Value:
        text = "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.any.pred p, p, 0xffffffff; selp.u32 $0, 1, 0, p; }"
        return Value("warp_assembly", (condition.to("u32"),), "u32", (text, "=r,r", 1)).ne(0)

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

    def _fetch_block(self, operand: int, unit: Unit, start: Value) -> None:
        at, last = self.set_coordinates(unit.set), self.parameter("keys") - 1
        tile = self._key_tile if operand == KEYS else self._value_tile
        self._fetch(operand, tile, self.keys, lambda it: (at, minimum(start + it, last), start + it < unit.end))
        self.builder.effect("instructions", attr="cp.async.commit_group;")

    def _await_tile(self) -> None:
        self.builder.effect("instructions", attr=f"cp.async.wait_group {int(self.is_alone)};")
        self.builder.barrier()

    def begin(self, unit: Unit, rows: Sequence[Row]) -> None:
        def query_at(line: Value) -> tuple[Mapping[int, Value], None, Value]:
            row = self.row(unit.set, unit.first_row + line)
            return row.at, None, row.valid

        self._query_tile, self._key_tile, self._value_tile = self._tiles(self.tile_rows, self.keys, self.keys)
        self._fetch(QUERIES, self._query_tile, self.tile_rows, query_at)
        self._fetch_block(KEYS, unit, unit.begin)
        if self.is_alone:
            self._fetch_block(ATTENDED, unit, unit.begin)

    def before_products(self, unit: Unit, start: Value) -> None:
        self._await_tile()
        if not self.is_alone:
            self._fetch_block(ATTENDED, unit, start)

    def before_mixing(self, unit: Unit, start: Value) -> None:
        (self.builder.barrier if self.is_alone else self._await_tile)()
        self._fetch_block(KEYS, unit, start + self.step)
        if self.is_alone:
            self._await_tile()

    def after_mixing(self, unit: Unit, start: Value) -> None:
        if self.is_alone:
            self.builder.barrier()
            self._fetch_block(ATTENDED, unit, start + self.step)

    def end(self) -> None:
        self.builder.effect("instructions", attr="cp.async.wait_all;")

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

    def products(self) -> Values:
        after, lane = self.builder.mark(), self.lane
        left = self._query_tile + (self.first_row + lane % 16) * self._pitch + lane // 16 * 16
        right = self._key_tile + (lane // 16 * 8 + lane % 8) * self._pitch + lane // 8 % 2 * 16
        rows = [[constant(0, "f32")] * (self.keys // 4) for _ in range(2 * self.schedule.unroll)]
        for element in range(0, self.head_size, _TERMS):
            own = [self._matrices(left, FRAGMENT_ROWS * it, element, after) for it in range(self.schedule.unroll)]
            for key in range(0, self.keys, 16):
                theirs = self._matrices(right, key, element, after)
                for place, fragment in enumerate(own):
                    self._accumulate(rows[2 * place : 2 * place + 2], key, fragment, theirs)
            self.builder.compute([*itertools.chain(*rows)])
        return [*map(pack, rows)]

    def mixed(self, sums: Values, weights: Sequence[Values]) -> Values:
        after, rows = self.builder.mark(), [[*unpack(it)] for it in sums]
        right = self._value_tile + self.lane % 16 * self._pitch + self.lane // 16 * 16
        for key in range(0, self.keys, _TERMS):
            for element in range(0, self.head_size, 16):
                theirs = self._matrices(right, key, element, after, turned=True)
                for first in range(0, len(rows), 2):
                    own = [weights[first + row][key // 8 + half] for half in range(2) for row in range(2)]
                    self._accumulate(rows[first : first + 2], element, own, theirs)
            self.builder.compute([*itertools.chain(*rows)])
        return [*map(pack, rows)]
