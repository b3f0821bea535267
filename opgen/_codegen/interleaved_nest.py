"""Lines that cannot be aligned on a GPU: a thread's elements lie `INTERLEAVING` apart, so its neighbours' are adjacent.

The accesses are narrow, but a thread's elements share their address arithmetic and their masks.
"""

from collections.abc import Mapping, Sequence

from opgen_runtime._schedule import INTERLEAVING

from .._lower import Operand, Value, minimum, unpack
from .addressing import Item, Place, both
from .gpu_memory import further
from .gpu_nest import GpuNest

# The coordinate at which an item's block would start, if it were not moved back.
_OWN_START = 0


class InterleavedNest(GpuNest):
    def _in_blocks(self, number: Value, loops: Sequence[int]) -> dict[int, Value]:
        """The last block of a line is moved back to be whole. The block before stores the elements that they share."""
        block, length = INTERLEAVING * self.schedule.width, self.extent(self.inner)
        at = self.coordinates(number, loops, (length + (block - 1)) // block * INTERLEAVING)
        start = at[self.inner] // INTERLEAVING * block
        first = minimum(start, length - block) + (at[self.inner] & INTERLEAVING - 1)
        return at | {self.inner: first, _OWN_START: start}

    def row_coordinates(self, row: Value) -> dict[int, Value]:
        return self._in_blocks(row, self.kernel.loop_numbers()[: self.kernel.kept_rank]) if self.schedule.column else {}

    def body_item(self, slot: Value, valid: Value | None) -> Item:
        if self.schedule.column:
            return super().body_item(slot, valid)
        return Item(self._in_blocks(slot, self.swept_loops), self.schedule.width, valid)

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
        for lane, element in enumerate(elements):
            owns = item.at[self.inner] + lane * INTERLEAVING >= item.at[_OWN_START]
            self.write_lane(place, lane, element, both(both(self.row_exists, owns), item.valid))
