"""Attention with MFMA and WMMA. Both products are made transposed, so that all of a lane's sums belong to one query.

The next block passes through the registers while this one is multiplied. Its values are stored transposed, since the
instructions take the terms of a line side by side.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

from opgen_runtime._problems import ATTENDED, KEYS, QUERIES
from opgen_runtime._schedule import FRAGMENTS, Fragment

from ..._lower import Value, constant, minimum, pack, select, unpack
from ..gpu_memory import read_global
from ..products import amd
from ..products.staging import Layout, Staged, Units, loads_in, paired
from ..statements import Values
from .base import Row, Unit
from .tensor_cores import Share, TensorCoreAttention

# The elements of a unit of workgroup memory.
_PIECE = 8
# A query of more words stays in workgroup memory.
_MOST_QUERY_WORDS = 32
# With more sums in a lane, the next block is loaded only when it can be stored.
_MOST_SUMS_BESIDE_A_BLOCK = 64
# Whether this thread has it, its place in workgroup memory, and its words.
_Piece = tuple[Value | None, Value, Values]


class AmdAttention(TensorCoreAttention):
    @property
    def _fragment(self) -> Fragment:
        return FRAGMENTS[self.kernel.fragment]

    @property
    def share(self) -> Share:
        return Share(self.lane % 16, 16, self.lane // 16, _PIECE, (16, 32)[: self.target.lanes // 32])

    def in_any_lane(self, condition: Value) -> Value:
        lanes = self.target.lanes
        return Value("intrinsic", (condition,), f"u{lanes}", f"llvm.amdgcn.ballot.i{lanes}").ne(0)

    def _bits(self, operand: int, at: Mapping[int, Value], key: Value | None, element: Value, width: int) -> Values:
        """Beyond a head's end they are those of its start."""
        element = element.to(self.index_type)
        start = select(element < self.depth(operand), element, 0) if self.schedule.ragged else element
        return unpack(read_global(self.place(operand, at, key, start), width))

    def _terms(self, operand: int, at: Mapping[int, Value], key: Value | None, element: Value) -> Values:
        """The words of a piece of q or k."""
        words, is_inside = (
            paired(self._bits(operand, at, key, element, _PIECE)),
            element.to(self.index_type) < self.depth(operand),
        )
        return [select(is_inside, it, 0) for it in words] if self.schedule.ragged else words

    def _own_items(self, count: int) -> Iterator[tuple[Value | None, Value]]:
        for first in range(0, count, self.schedule.threads):
            item = self.thread + first
            yield (item < count, minimum(item, count - 1)) if first + self.schedule.threads > count else (None, item)

    def _block(self, unit: Unit, start: Value) -> Iterator[_Piece]:
        """For the values, a thread takes two neighbouring elements of eight keys."""
        at, last = self.set_coordinates(unit.set), self.parameter("keys") - 1
        pieces, pairs = self.head_size // _PIECE, self.head_size // 2
        for is_own, item in self._own_items(self.keys * pieces):
            line, place = item // pieces, item % pieces
            key = minimum(start + line.to(self.index_type), last)
            yield is_own, self._key_tile.unit(line, place), self._terms(KEYS, at, key, place * _PIECE)
        for is_own, item in self._own_items(self.keys // _PIECE * pairs):
            place, line = item // pairs, item % pairs * 2
            keys = [start + (place * _PIECE).to(self.index_type) + it for it in range(_PIECE)]
            words = (paired(self._bits(ATTENDED, at, minimum(it, last), line, 2))[0] for it in keys)
            kept = [select(key < unit.end, it, 0) for key, it in zip(keys, words)]
            for half in range(2):
                halves = [(it >> 16 * half).to("u16") for it in kept]
                yield is_own, self._value_tile.unit(line, place, half), paired(halves)

    def _stage(self, pieces: Sequence[_Piece]) -> None:
        for is_own, place, words in pieces:
            self.builder.when(is_own, functools.partial(self._memory.write, self.builder, place, words))
        self.builder.barrier()

    def _places(self, count: int) -> tuple[Value, range]:
        """The first unit of a line of so many terms that this lane holds, and the distances of all that it holds."""
        groups = amd.term_groups(self._fragment)
        return self.share.group % groups, range(0, count // _PIECE, groups)

    @property
    def _holds_query(self) -> bool:
        return self.head_size // 2 // amd.term_groups(self._fragment) <= _MOST_QUERY_WORDS

    def _query(self) -> Values:
        place, more = self._places(self.head_size)
        if self._holds_query:
            return [word for it in more for word in self._terms(QUERIES, self._row.at, None, (place + it) * _PIECE)]
        tile = self._query_tile._replace(ready=self.builder.mark())
        return [word for it in more for word in tile.words(self.first_row + self.share.line, place, 0, it)]

    def _queries(self, unit: Unit) -> Iterator[_Piece]:
        pieces = self.head_size // _PIECE
        for is_own, item in self._own_items(0 if self._holds_query else self.tile_rows * pieces):
            line, place = item // pieces, item % pieces
            row = self.row(unit.set, unit.first_row + line.to(self.index_type))
            yield is_own, self._query_tile.unit(line, place), self._terms(QUERIES, row.at, None, place * _PIECE)

    def begin(self, unit: Unit, rows: Sequence[Row]) -> None:
        size, staged_rows = self.head_size, 0 if self._holds_query else self.tile_rows
        layouts = [Layout(self.dtype, *it, True) for it in ((self.keys, size), (size, self.keys), (staged_rows, size))]
        *starts, end = itertools.accumulate((it.units for it in layouts), initial=0)
        (self._row,), self._memory = rows, Units(self.dtype, end)
        self._key_tile, self._value_tile, self._query_tile = (
            Staged(it, self._memory, constant(start, "u32"), self.builder.mark()) for it, start in zip(layouts, starts)
        )
        self._stage([*self._queries(unit), *self._block(unit, unit.begin)])

    def before_products(self, unit: Unit, start: Value) -> None:
        self._next = [*self._block(unit, start + self.step)]
        if len(self.share.columns(self.head_size)) <= _MOST_SUMS_BESIDE_A_BLOCK:
            self.builder.compute(loads_in([word for *_, words in self._next for word in words]))

    def after_mixing(self, unit: Unit, start: Value) -> None:
        self.builder.barrier()
        self._stage(self._next)

    def _times(self, tile: Staged, words: Values, sums: Values) -> Value:
        """The tile's lines are dealt to the lanes in the order that leaves each with the sums of its share."""
        fragment, share, tile = self._fragment, self.share, tile._replace(ready=self.builder.mark())
        (by_group, by_sum), held, count = fragment.places, 16 * 16 // fragment.lanes, 8 // amd.term_groups(fragment)
        line = share.line // by_group % (fragment.lanes // 16) * _PIECE + share.line // by_sum % held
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
        zeros = amd.scalars(amd.zeros(self._fragment))[:1] * len(self.share.columns(self.keys))
        return [self._times(self._key_tile, self._query(), zeros)]

    def _with_the_other_groups(self, words: Values) -> Values:
        """Where both groups must hold all terms."""
        theirs = [self.from_lane(it, 16) for it in words]
        is_first, found = self.share.group.eq(0), list[Value]()
        for at in range(0, len(words), 4):
            for first, second in ((words, theirs), (theirs, words)):
                found += [select(is_first, *it) for it in zip(first[at : at + 4], second[at : at + 4])]
        return found

    def mixed(self, sums: Values, weights: Sequence[Values]) -> Values:
        words = self._with_the_other_groups(weights[0]) if self._fragment.repeats > 1 else weights[0]
        return [self._times(self._value_tile, words, unpack(sums[0]))]
