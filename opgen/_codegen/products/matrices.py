"""Tensor cores that MLIR has operations for: AMD's, and Vulkan's cooperative matrices."""

import itertools
from collections.abc import Iterator

from opgen_runtime._schedule import Tile

from ..._lower import Value
from ..statements import Values
from . import amd, cooperative
from .multipliers import Multiplier, Run
from .staging import Staged


class AmdMatrix(Multiplier):
    """MFMA and WMMA. A lane holds terms of one row or column, and which ones is free as long as both factors agree.

    The factors change places, so that a lane's sums are in one row.
    """

    def zeros(self) -> Values:
        return [amd.zeros(self.fragment)] * (self.rows // 16 * self.columns // 16)

    def _words(self, staged: Staged, first: Value, own: int) -> list[Value]:
        groups = amd.term_groups(self.fragment)
        share = staged.layout.line_units // groups
        line, place = first + self.lane % 16, self.lane // 16 % groups * share
        return [word for unit in range(share) for word in staged.words(line, place, own, unit)]

    def step(self, left: Staged, right: Staged, sums: Values) -> Values:
        rows = [self._words(left, self.top, it) for it in range(0, self.rows, 16)]
        columns = [self._words(right, self.left, it) for it in range(0, self.columns, 16)]
        count = 8 // amd.term_groups(self.fragment)
        for at in range(0, len(rows[0]), count):
            pairs = zip(itertools.product(*([it[at : at + count] for it in side] for side in (rows, columns))), sums)
            sums = [amd.multiplied(self.fragment, self.dtype, b, a, it) for (a, b), it in pairs]
        return sums

    def runs(self, sums: Values) -> Iterator[Run]:
        by_group, by_sum = self.fragment.places
        row, column = self.top + self.lane % 16, self.left + self.lane // 16 * by_group
        for (down, across), vector in zip(itertools.product(range(0, self.rows, 16), range(0, self.columns, 16)), sums):
            own = amd.scalars(vector)
            length = len(own) if by_sum == 1 else 1
            for start in range(0, len(own), length):
                yield Run(row + down, column + (across + start * by_sum), own[start : start + length])


class Cooperative(Multiplier):
    """Vulkan does not say which lane holds which sum, so they pass through workgroup memory, 16 rows at a time."""

    @staticmethod
    def units_for_sums(tile: Tile) -> int:
        return tile.down * 16 * (tile.columns // 4 + tile.across)

    def zeros(self) -> Values:
        return [cooperative.zeros(16)] * (self.rows // 16 * self.columns // 16)

    def step(self, left: Staged, right: Staged, sums: Values) -> Values:
        for term in range(0, self.tile.depth, 16):
            rows = [cooperative.load(16, left, self.top, it, term, "A") for it in range(0, self.rows, 16)]
            columns = [cooperative.load(16, right, self.left, it, term, "B") for it in range(0, self.columns, 16)]
            pairs = zip(itertools.product(rows, columns), sums)
            sums = [cooperative.multiplied(a, b, it) for (a, b), it in pairs]
        return sums

    def runs(self, sums: Values) -> Iterator[Run]:
        units, squares = self.columns // 4, self.columns // 16
        pitch, line, place = units + 1, self.lane // units, self.lane % units
        start = (self.down * self.tile.across + self.across) * (16 * pitch)
        for band in range(self.rows // 16):
            self.builder.barrier("subgroup_barrier" if band else "barrier")
            for number, square in enumerate(sums[band * squares :][:squares]):
                cooperative.store(self.builder, square, self.memory, start + 4 * number, pitch)
            ready = self.builder.barrier("subgroup_barrier")
            for more in range(0, 16, self.fragment.lanes // units):
                words = self.memory.read(start + (line + more) * pitch + place, ready)
                yield Run(
                    self.top + line + (16 * band + more), self.left + place * 4, [it.reinterpret("f32") for it in words]
                )
