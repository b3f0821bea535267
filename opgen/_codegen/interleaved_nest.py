"""Columns that cannot be aligned on a GPU: a thread's lie `INTERLEAVING` apart, so its neighbours' are adjacent.

The accesses are narrow, but a thread's columns share their address arithmetic and their masks.
"""

import functools
from collections.abc import Mapping

from opgen_runtime._schedule import INTERLEAVING

from .._lower import Operand, Value, minimum, unpack
from .gpu_memory import further, write_global
from .gpu_nest import GpuNest
from .nest import Item, Place, both


class InterleavedNest(GpuNest):
    def row_coordinates(self, row: Value) -> dict[int, Value]:
        """The last block of a line is moved back to be whole. The block before stores the columns that they share."""
        block, columns = INTERLEAVING * self.row_width, self.extent(1)
        loops = self.kernel.loop_numbers()[: self.kernel.kept_rank]
        at = self.coordinates(row, loops, (columns + (block - 1)) // block * INTERLEAVING)
        start = at[1] // INTERLEAVING * block
        first = minimum(start, columns - block) + (at[1] & INTERLEAVING - 1)
        self._owns = [first + lane * INTERLEAVING >= start for lane in range(self.row_width)]
        return at | {1: first}

    def address(self, operand: int, at: Mapping[int, Value], lane: Operand = 0) -> Value:
        assert isinstance(lane, int)
        if lane and self.kernel.accesses[operand].lanes == "vector":
            return further(super().address(operand, at), lane * INTERLEAVING)
        return super().address(operand, at, lane * INTERLEAVING)

    def places(self, operand: int, item: Item) -> list[Place]:
        return [it._replace(lanes="strided") if it.lanes == "vector" else it for it in super().places(operand, item)]

    def write(self, place: Place, item: Item, value: Value) -> None:
        if place.buffer == self.workspace:
            super().write(place, item, value)
            return
        elements = unpack(value) * (item.width // value.lanes)
        for lane, (owns, element) in enumerate(zip(self._owns, elements, strict=True)):
            own = place._replace(lanes="same", address=lambda _, lane=lane: place.address(lane))  # type: ignore[misc]
            write = functools.partial(write_global, self.builder, own, 1, element, self.target)
            self.builder.when(both(both(self.row_exists, owns), item.valid), write)
