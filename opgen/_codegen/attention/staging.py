"""Tensor cores without asynchronous copies. The next block waits in the registers while one is multiplied."""

import abc
import functools
from collections.abc import Iterator, Mapping, Sequence

from opgen_runtime._problems import KEYS, QUERIES
from opgen_runtime._schedule import FRAGMENTS, Fragment

from ..._lower import Value, minimum, select, unpack
from ..gpu_memory import read_global
from ..products.staging import Staged, Units, loads_in, paired
from ..statements import Values
from .base import Unit
from .tensor_cores import TensorCoreAttention

# The elements of a unit of workgroup memory.
PIECE = 8
# With more sums in a lane, the next block is loaded only when it can be stored.
_MOST_SUMS_BESIDE_A_BLOCK = 64
# Whether this thread has it, its place in workgroup memory, and its words.
Piece = tuple[Value | None, Value, Values]


class StagingAttention(TensorCoreAttention):
    memory: Units
    key_tile: Staged
    value_tile: Staged

    @property
    def fragment(self) -> Fragment:
        return FRAGMENTS[self.kernel.fragment]

    def bits(self, operand: int, at: Mapping[int, Value], key: Value | None, element: Value, width: int) -> Values:
        """Beyond a head's end they are those of its start."""
        element = element.to(self.index_type)
        start = select(element < self.depth(operand), element, 0) if self.schedule.ragged else element
        return unpack(read_global(self.place(operand, at, key, start), width))

    def terms(self, operand: int, at: Mapping[int, Value], key: Value | None, element: Value) -> Values:
        """The words of a piece, which beyond a head's end are zeros."""
        words = paired(self.bits(operand, at, key, element, PIECE))
        is_inside = element.to(self.index_type) < self.depth(operand)
        return [select(is_inside, it, 0) for it in words] if self.schedule.ragged else words

    def own_items(self, count: int) -> Iterator[tuple[Value | None, Value]]:
        for first in range(0, count, self.schedule.threads):
            item = self.thread + first
            yield (item < count, minimum(item, count - 1)) if first + self.schedule.threads > count else (None, item)

    def query_pieces(self, unit: Unit, tile: Staged) -> Iterator[Piece]:
        pieces = self.head_size // PIECE
        for is_own, item in self.own_items(tile.layout.own * pieces):
            line, place = item // pieces, item % pieces
            row = self.row(unit.set, unit.first_row + line.to(self.index_type))
            yield is_own, tile.unit(line, place), self.terms(QUERIES, row.at, None, place * PIECE)

    def block_pieces(self, operand: int, tile: Staged, unit: Unit, start: Value) -> Iterator[Piece]:
        """With a line for each key. Values beyond the unit's keys are zeros."""
        at, pieces = self.set_coordinates(unit.set), self.head_size // PIECE
        for is_own, item in self.own_items(self.keys * pieces):
            line, place = item // pieces, item % pieces
            key = start + line.to(self.index_type)
            words = self.terms(operand, at, minimum(key, self.parameter("keys") - 1), place * PIECE)
            yield (
                is_own,
                tile.unit(line, place),
                words if operand == KEYS else [select(key < unit.end, it, 0) for it in words],
            )

    @abc.abstractmethod
    def value_pieces(self, unit: Unit, start: Value) -> Iterator[Piece]: ...

    def block(self, unit: Unit, start: Value) -> list[Piece]:
        return [*self.block_pieces(KEYS, self.key_tile, unit, start), *self.value_pieces(unit, start)]

    def store_pieces(self, pieces: Sequence[Piece]) -> None:
        for is_own, place, words in pieces:
            self.builder.when(is_own, functools.partial(self.memory.write, self.builder, place, words))
        self.builder.barrier()

    def before_products(self, unit: Unit, start: Value) -> None:
        self._next = self.block(unit, start + self.step)
        if len(self.share.columns(self.head_size)) <= _MOST_SUMS_BESIDE_A_BLOCK:
            self.builder.compute(loads_in([word for *_, words in self._next for word in words]))

    def after_mixing(self, unit: Unit, start: Value) -> None:
        self.builder.barrier()
        self.store_pieces(self._next)
