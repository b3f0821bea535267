"""Attention with cooperative matrices. No lane knows which sums it holds, so they pass through workgroup memory.

Each subgroup has a place of its own there for a strip of sums, and one for the weights.
"""

import operator
from collections.abc import Iterator, Sequence

from opgen_runtime._problems import ATTENDED

from ..._lower import Value, constant, pack, unpack
from ..products import cooperative
from ..products.staging import Layout, Staged, Units
from ..statements import Values
from .base import Row, Unit
from .staging import PIECE, Piece, StagingAttention
from .tensor_cores import Share


class VulkanAttention(StagingAttention):
    @property
    def share(self) -> Share:
        side = self.fragment.rows
        return Share(self.lane % side, side, self.lane // side, PIECE, (side,) * (self.target.lanes > side))

    def in_any_lane(self, condition: Value) -> Value:
        distances = (1 << bit for bit in range(self.target.lanes.bit_length() - 1))
        return self.across(condition.to("u32"), distances, operator.or_).ne(0)

    def value_pieces(self, unit: Unit, start: Value) -> Iterator[Piece]:
        return self.block_pieces(ATTENDED, self.value_tile, unit, start)

    def _squares(self, tile: Staged, first: Value) -> Values:
        side = self.fragment.rows
        return [cooperative.load(side, tile, first, 0, it, "A") for it in range(0, tile.layout.depth, side)]

    def begin(self, unit: Unit, rows: Sequence[Row]) -> None:
        """The queries pass through the tiles of the keys and the values."""
        side, subgroups = self.fragment.rows, self.schedule.threads // self.target.lanes
        keys, values = Layout("f16", self.keys, self.head_size, True), Layout("f16", self.head_size, self.keys, False)
        sums, weights = (Layout(it, side, self.keys, True) for it in ("f32", "f16"))
        shared, own = keys.units + values.units, sums.units + weights.units
        self.memory, first = Units("f16", shared + subgroups * own), shared + self.thread // self.target.lanes * own
        zero, mark = constant(0, "u32"), self.builder.mark()
        starts = zero, zero + keys.units, first, first + sums.units
        self.key_tile, self.value_tile, self._sums, self._weights = (
            Staged(it, self.memory, start, mark) for it, start in zip((keys, values, sums, weights), starts)
        )
        queries = Staged(keys._replace(own=self.tile_rows), self.memory, zero, mark)
        self.store_pieces([*self.query_pieces(unit, queries)])
        self._queries = self._squares(queries._replace(ready=self.builder.mark()), self.first_row)
        self.builder.compute(self._queries)
        self.builder.barrier()
        self.store_pieces(self.block(unit, unit.begin))

    def _times(self, rows: Values, tile: Staged, first: int, count: int) -> list[Value]:
        """The lane's share of their product with so many of the tile's columns."""
        side, share, zero = self.fragment.rows, self.share, constant(0, "u32")
        tile = tile._replace(ready=self.builder.barrier("subgroup_barrier"))
        for column in range(0, count, side):
            sums = cooperative.zeros(side)
            for number, it in enumerate(rows):
                theirs = cooperative.load(side, tile, zero, first + column, number * side, "B")
                sums = cooperative.multiplied(it, theirs, sums)
            cooperative.store(
                self.builder, sums, self.memory, self._sums.unit(zero, column // 4), self._sums.layout.pitch
            )
        stored = self._sums._replace(ready=self.builder.barrier("subgroup_barrier"))
        words = (stored.words(share.line, 2 * share.group, 0, it // 4) for it in share.columns(count)[::4])
        self.builder.compute(found := [word.reinterpret("f32") for each in words for word in each])
        return found

    def products(self) -> Values:
        return [pack(self._times(self._queries, self.key_tile, 0, self.keys))]

    def mixed(self, sums: Values, weights: Sequence[Values]) -> Values:
        share, (words,), strip = self.share, weights, min(self.keys, self.head_size)
        for at, column in zip(range(0, len(words), 4), share.columns(self.keys)[::PIECE]):
            unit = self._weights.unit(share.line, share.group, 0, column // PIECE)
            self.memory.write(self.builder, unit, words[at : at + 4])
        rows = self._squares(self._weights._replace(ready=self.builder.barrier("subgroup_barrier")), constant(0, "u32"))
        added = [
            it for first in range(0, self.head_size, strip) for it in self._times(rows, self.value_tile, first, strip)
        ]
        return [pack([total + it for total, it in zip(unpack(sums[0]), added)])]
