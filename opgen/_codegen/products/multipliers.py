"""How a workgroup multiplies two staged tiles, and which thread then holds which sums."""

import abc
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opgen_runtime._schedule import Tile

from ..._lower import Value, constant
from ..statements import Values
from .product import Product
from .staging import Layout, Staged, Units


class Run(NamedTuple):
    """A thread's sums in neighbouring columns of the tile."""

    row: Value
    column: Value
    sums: Values


class Multiplier(abc.ABC):
    """The tile is shared among owners, each a thread or a subgroup, which have `rows` by `columns` of its sums."""

    swizzles = False

    def __init__(self, product: Product, layouts: Sequence[Layout], memory: Units, thread: Value) -> None:
        fragment, tile = self.fragment, self.tile = product.fragment, product.tile
        self.product, self.builder, self.layouts, self.memory = product, product.builder, layouts, memory
        self.dtype, self.lane, owner = layouts[0].dtype, thread % fragment.lanes, thread // fragment.lanes
        self.rows, self.columns = tile.rows // tile.down, tile.columns // tile.across
        self.down, self.across = owner // tile.across, owner % tile.across
        self.top, self.left = self.down * self.rows, self.across * self.columns

    @staticmethod
    def units_for_sums(tile: Tile) -> int:
        """The workgroup memory that `runs` needs."""
        return 0

    def zeros(self) -> Values:
        return [constant(0, "f64" if self.dtype == "f64" else "f32")] * (
            self.rows * self.columns // self.fragment.lanes
        )

    @property
    def unfinished(self) -> int:
        """How many turns may still be reading their tiles when the next begins."""
        return 0

    def column_of(self, line: Value) -> Value:
        """The column that a line of the right factor's tile holds, if its lines run along the depth."""
        return line

    def barrier(self) -> Value:
        """After which what all threads have staged can be multiplied."""
        return self.builder.barrier()

    def start(self, left: Staged, right: Staged, sums: Values) -> Values:
        """A chance to set going what runs by itself, before the next loads are issued."""
        return sums

    @abc.abstractmethod
    def step(self, left: Staged, right: Staged, sums: Values) -> Values:
        """The sums with this turn's terms."""

    @abc.abstractmethod
    def runs(self, sums: Values) -> Iterator[Run]: ...


class Fma(Multiplier):
    """Each thread has its own sums. Neighbouring threads read neighbouring units, or neighbouring lines."""

    def _elements(self, staged: Staged, owner: Value, owners: int, term: int) -> list[Value]:
        layout, zero = staged.layout, constant(0, "u32")
        if layout.along_depth:
            unit, word = divmod(term, layout.unit)
            words = [staged.words(owner, 0, line, unit)[word] for line in range(0, layout.own, owners)]
        else:
            units = range(0, layout.line_units, owners)
            words = [word for unit in units for word in staged.words(zero, owner, term, unit)]
        return [it.reinterpret(self.dtype) for it in words]

    def step(self, left: Staged, right: Staged, sums: Values) -> Values:
        """A turn's terms are added apart, which keeps a long sum within the accuracy rule."""
        turn = self.zeros()
        for term in range(self.tile.depth):
            rows = self._elements(left, self.down, self.tile.down, term)
            columns = self._elements(right, self.across, self.tile.across, term)
            turn = [self.product.multiplied_into(it, *pair) for it, pair in zip(turn, itertools.product(rows, columns))]
        return [total + part for total, part in zip(sums, turn)]

    def runs(self, sums: Values) -> Iterator[Run]:
        high, wide = (1 if it.along_depth else it.unit for it in self.layouts)
        for row, column in itertools.product(range(self.rows), range(0, self.columns, wide)):
            top = self.down * high + (row // high * high * self.tile.down + row % high)
            yield Run(top, self.across * wide + column * self.tile.across, sums[row * self.columns + column :][:wide])
