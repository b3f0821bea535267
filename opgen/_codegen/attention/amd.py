"""Attention with MFMA and WMMA. Both products are made transposed, so that all of a lane's sums belong to one query.

The values are staged transposed, since the instructions take the terms of a line side by side.
"""

import itertools
from collections.abc import Iterator, Sequence

from opgen_runtime._problems import ATTENDED, QUERIES

from ..._lower import Value, constant, minimum, pack, select, unpack
from ..products import amd
from ..products.staging import Layout, Staged, Units, paired
from ..statements import Values
from .base import Row, Unit
from .staging import PIECE, Piece, StagingAttention
from .tensor_cores import Share

# A query of more words stays in workgroup memory.
_MOST_QUERY_WORDS = 32


class AmdAttention(StagingAttention):
    @property
    def share(self) -> Share:
        return Share(self.lane % 16, 16, self.lane // 16, PIECE, (16, 32)[: self.target.lanes // 32])

    def in_any_lane(self, condition: Value) -> Value:
        lanes = self.target.lanes
        return Value("intrinsic", (condition,), f"u{lanes}", f"llvm.amdgcn.ballot.i{lanes}").ne(0)

    def value_pieces(self, unit: Unit, start: Value) -> Iterator[Piece]:
        """A thread takes two neighbouring elements of eight keys."""
        at, last = self.set_coordinates(unit.set), self.parameter("keys") - 1
        pairs = self.head_size // 2
        for is_own, item in self.own_items(self.keys // PIECE * pairs):
            place, line = item // pairs, item % pairs * 2
            keys = [start + (place * PIECE).to(self.index_type) + it for it in range(PIECE)]
            words = (paired(self.bits(ATTENDED, at, minimum(it, last), line, 2))[0] for it in keys)
            kept = [select(key < unit.end, it, 0) for key, it in zip(keys, words)]
            for half in range(2):
                halves = [(it >> 16 * half).to("u16") for it in kept]
                yield is_own, self.value_tile.unit(line, place, half), paired(halves)

    def _places(self, count: int) -> tuple[Value, range]:
        """The first unit of a line of so many terms that this lane holds, and the distances of all that it holds."""
        groups = amd.term_groups(self.fragment)
        return self.share.group % groups, range(0, count // PIECE, groups)

    @property
    def _holds_query(self) -> bool:
        return self.head_size // 2 // amd.term_groups(self.fragment) <= _MOST_QUERY_WORDS

    def _query(self) -> Values:
        place, more = self._places(self.head_size)
        if self._holds_query:
            return [word for it in more for word in self.terms(QUERIES, self._row.at, None, (place + it) * PIECE)]
        tile = self._query_tile._replace(ready=self.builder.mark())
        return [word for it in more for word in tile.words(self.first_row + self.share.line, place, 0, it)]

    def begin(self, unit: Unit, rows: Sequence[Row]) -> None:
        size, staged_rows = self.head_size, 0 if self._holds_query else self.tile_rows
        layouts = [Layout(self.dtype, *it, True) for it in ((self.keys, size), (size, self.keys), (staged_rows, size))]
        *starts, end = itertools.accumulate((it.units for it in layouts), initial=0)
        (self._row,), self.memory = rows, Units(self.dtype, end)
        self.key_tile, self.value_tile, self._query_tile = (
            Staged(it, self.memory, constant(start, "u32"), self.builder.mark()) for it, start in zip(layouts, starts)
        )
        self.store_pieces([*self.query_pieces(unit, self._query_tile), *self.block(unit, unit.begin)])

    def _times(self, tile: Staged, words: Values, sums: Values) -> Value:
        """The tile's lines are dealt to the lanes in the order that leaves each with the sums of its share."""
        fragment, share, tile = self.fragment, self.share, tile._replace(ready=self.builder.mark())
        (by_group, by_sum), held, count = fragment.places, 16 * 16 // fragment.lanes, 8 // amd.term_groups(fragment)
        line = share.line // by_group % (fragment.lanes // 16) * PIECE + share.line // by_sum % held
        (place, more), firsts = self._places(tile.layout.depth), share.columns(tile.layout.own)[::held]
        vectors = [amd.vector(sums[at : at + held]) for at in range(0, len(sums), held)]
        units = max(1, count // 4)
        for at in range(0, len(more), units):
            for number, first in enumerate(firsts):
                theirs = [word for it in more[at : at + units] for word in tile.words(line, place, first, it)]
                ours = words[4 * at : 4 * (at + units)]
                vectors[number] = amd.multiplied(fragment, self.dtype, theirs, ours, vectors[number])
            self.builder.compute(vectors)
        return pack([it for vector in vectors for it in amd.scalars(vector)])

    def products(self) -> Values:
        zeros = amd.scalars(amd.zeros(self.fragment))[:1] * len(self.share.columns(self.keys))
        return [self._times(self.key_tile, self._query(), zeros)]

    def _with_the_other_groups(self, words: Values) -> Values:
        """Where both groups must hold all terms."""
        theirs = [self.from_lane(it, 16) for it in words]
        is_first, found = self.share.group.eq(0), list[Value]()
        for at in range(0, len(words), 4):
            for first, second in ((words, theirs), (theirs, words)):
                found += [select(is_first, *it) for it in zip(first[at : at + 4], second[at : at + 4])]
        return found

    def mixed(self, sums: Values, weights: Sequence[Values]) -> Values:
        words = self._with_the_other_groups(weights[0]) if self.fragment.repeats > 1 else weights[0]
        return [self._times(self.value_tile, words, unpack(sums[0]))]
