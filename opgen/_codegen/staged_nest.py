"""Short rows on a GPU: a workgroup moves its rows as one block of wide accesses, through workgroup memory."""

import functools

from opgen_runtime._arrays import ceil_div

from .._lower import Value, bits_type, maximum, minimum, narrow, widen
from .gpu_memory import Shared, read_global, write_global
from .gpu_nest import GpuNest
from .nest import Buffer, Item, Place
from .statements import Values

# The coordinate that is no loop's.
_IN_TILE = 0


class StagedNest(GpuNest):
    repeats_elements = False

    def build(self) -> None:
        slots, width, threads = self.kernel.formula.slots, self.schedule.width, self.schedule.threads
        staged = [
            n for n, it in enumerate(self.kernel.accesses) if it.lanes == "vector" and slots[n].role != "position"
        ]
        turns = ceil_div(self.schedule.batches * self.schedule.unroll, width)
        batch = (1 << self.tile_bits).to(self.index_type)
        first_row = self.tile * self.schedule.batches * batch
        rows = minimum(self.parameter("rows") - first_row, self.schedule.batches * batch)
        self._start, self._count = first_row * self.extent(-1), rows * self.extent(-1)
        self._positions = [(self.thread.to(self.index_type) + turn * threads) * width for turn in range(turns)]

        # An output takes the place of an input of its size: each thread overwrites only what it has read.
        inputs = {bits_type(slots[n].dtype): n for n in staged if slots[n].role == "input"}
        self._tiles: dict[int, Shared] = {}
        for n in staged:
            type = bits_type(slots[n].dtype)
            owner = n if slots[n].role == "input" or self.program.early_outputs else inputs.pop(type, n)
            self._tiles[n] = Shared(self.builder, f"tile{owner}", type, turns * threads * width)

        self._copy_in([n for n in staged if slots[n].role == "input"])
        self._filled = self.builder.barrier()

        def compute_batch(first: Value, _: Values = ()) -> None:
            self._row_in_tile = first + self.tile_row
            self.compute_at(first_row + self._row_in_tile)

        if self.schedule.batches == 1:
            compute_batch(self.index(0))
        else:
            self.builder.loop(0, rows, batch, compute_batch)
        if outputs := [n for n in staged if slots[n].role == "output"]:
            computed = self.builder.barrier()
            for operand in outputs:
                self._copy_out(operand, computed)

    def _block(self, operand: int, position: Value, lanes: str = "vector") -> Place:
        slot = self.kernel.formula.slots[operand]
        first = self.parameter(f"offset_{operand}") + self._start + position
        buffer = Buffer(slot.binding or 0, slot.binding in self.written)
        return Place(buffer, bits_type(slot.dtype), lanes, lambda lane: first + lane)

    def _copy_in(self, operands: list[int]) -> None:
        """The last vector may end past the array, though never past its aligned 16 bytes."""
        width = self.schedule.width
        last = (self._count - 1) // width * width
        moves = [
            (n, it, read_global(self._block(n, minimum(it, last)), width)) for n in operands for it in self._positions
        ]
        self.builder.compute([bits for _, _, bits in moves])
        for operand, position, bits in moves:
            self._tiles[operand].write([position + lane for lane in range(width)], bits)

    def _copy_out(self, operand: int, computed: Value) -> None:
        width, tile = self.schedule.width, self._tiles[operand]
        rest = self._count // width * width + self.thread.to(self.index_type)
        moves = [(position, width, position + width <= self._count) for position in self._positions]
        for position, lanes, inside in [*moves, (minimum(rest, self._count - 1), 1, rest < self._count)]:
            bits = tile.read([position + lane for lane in range(lanes)], computed)
            place = self._block(operand, position, "vector" if lanes > 1 else "same")
            self.builder.when(inside, functools.partial(write_global, self.builder, place, lanes, bits, self.target))

    def resident_items(self) -> list[Item]:
        """A thread takes neighbours, at constant offsets. In a tile it may read past its row."""
        length, unroll = self.extent(-1), self.schedule.unroll
        first = self.member * unroll
        start, left = self._row_in_tile * length + first, maximum(length, first) - first
        return [
            Item({**self.row_item.at, -1: minimum(first + place, length - 1), _IN_TILE: start + place}, 1, left > place)
            for place in range(unroll)
        ]

    def load(self, operand: int, item: Item) -> Value:
        if operand not in self._tiles or _IN_TILE not in item.at:
            return super().load(operand, item)
        return widen(
            self._tiles[operand].read([item.at[_IN_TILE]], self._filled), self.kernel.formula.slots[operand].dtype
        )

    def store(self, operand: int, item: Item, value: Value) -> None:
        if operand not in self._tiles:
            super().store(operand, item, value)
            return
        bits = narrow(value, self.kernel.formula.slots[operand].dtype, self.target)
        self.builder.when(item.valid, lambda: self._tiles[operand].write([item.at[_IN_TILE]], bits))
