"""Short rows on a GPU: a workgroup moves its rows as one block of wide accesses, through workgroup memory."""

import functools
from collections.abc import Sequence

from opgen_runtime._extents import ceil_div
from opgen_runtime._schedule import STAGED_UNROLLS

from .._lower import Masks, Pass, State, Value, bits_type, maximum, minimum, narrow, select, widen
from .addressing import Buffer, Item, Place, both
from .gpu_memory import Shared, further, read_global, write_global
from .gpu_nest import GpuNest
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
        turns = self.schedule.loads or ceil_div(self.schedule.unroll, width)
        batch = (1 << self.tile_bits).to(self.index_type)
        most = self.parameter("tile_rows") if self.schedule.loads else batch
        first_row = self.tile * most
        rows = minimum(self.parameter("rows") - first_row, most)
        self._start, self._count = first_row * self.extent(-1), rows * self.extent(-1)
        self._whole = self._count // width * width
        self._rest = self._whole + self.thread.to(self.index_type)
        self._positions = [(self.thread.to(self.index_type) + turn * threads) * width for turn in range(turns)]

        # An output takes the place of an input of its size.
        inputs = {bits_type(slots[n].dtype): n for n in staged if slots[n].role == "input"}
        self._tiles: dict[int, Shared] = {}
        self._overwriting: set[int] = set()
        for n in staged:
            type = bits_type(slots[n].dtype)
            owner = n if slots[n].role == "input" or self.arithmetic.early_outputs else inputs.pop(type, n)
            self._tiles[n] = Shared(self.builder, f"tile{owner}", type, turns * threads * width)
            if owner != n:
                self._overwriting.add(n)

        self._copy_in([n for n in staged if slots[n].role == "input"])
        self._filled = self.builder.barrier()

        def compute_batch(first: Value) -> None:
            self._row_in_tile = first + self.tile_row
            row = first_row + self._row_in_tile
            if self.schedule.interleaved:  # The tile may end within a batch.
                row = select(self._row_in_tile < rows, row, self.parameter("rows"))
                self._row_in_tile = minimum(self._row_in_tile, rows - 1)
            self.compute_at(row)

        self.with_fitting_share(STAGED_UNROLLS, rows, batch, compute_batch)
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
        """Places past the last whole vector repeat it. The few elements that an array has after it come singly."""
        builder, width = self.builder, self.schedule.width
        rest = minimum(self._rest, self._count - 1)
        singles = [read_global(self._block(n, rest, "same"), 1) for n in operands]
        builder.compute(singles)

        def copy_vectors(zero: Value, _: Values) -> None:
            last = self._whole - width + zero  # Keeps the loads within the loop, which is skipped if there is none.
            moves = [
                (n, it, read_global(self._block(n, minimum(it, last)), width))
                for n in operands
                for it in self._positions
            ]
            builder.compute([bits for _, _, bits in moves])
            for operand, position, bits in moves:
                self._tiles[operand].write([position + lane for lane in range(width)], bits)

        def copy_singles() -> None:
            builder.barrier()
            for operand, bits in zip(operands, singles):
                builder.when(self._rest < self._count, functools.partial(self._tiles[operand].write, [rest], bits))

        builder.loop(0, minimum(self._whole, 1), 1, copy_vectors)
        builder.when(self._whole < self._count, copy_singles)

    def _copy_out(self, operand: int, computed: Value) -> None:
        width, tile, rest = self.schedule.width, self._tiles[operand], self._rest
        moves = [(position, width, position + width <= self._count) for position in self._positions]
        for position, lanes, inside in [*moves, (minimum(rest, self._count - 1), 1, rest < self._count)]:
            bits = tile.read([position + lane for lane in range(lanes)], computed)
            place = self._block(operand, position, "vector" if lanes > 1 else "same")
            self.builder.when(inside, functools.partial(write_global, self.builder, place, lanes, bits, self.target))

    def resident_items(self) -> list[Item]:
        """A thread takes neighbours, at constant offsets. In a tile it may read past its row."""
        length, first, sure = self.extent(-1), self.member * self.share, 0
        if self.traits.locates:  # An element may count twice, so the last members move back to have a whole share.
            first, sure = minimum(first, maximum(length, self.share) - self.share), self.sure_share
        positions = [first + it if it < sure else minimum(first + it, length - 1) for it in range(self.share)]
        if self.schedule.interleaved:
            at, columns = self.coordinates(self._row_in_tile, [2, 1]), self.extent(1)
            start = at[2] * (length * columns) + at[1]
            addresses = [start + position * columns for position in positions]
        else:
            start = self._row_in_tile * length + first
            addresses = [further(start, place) for place in range(self.share)]
        left = maximum(length, first) - first
        return [
            Item({**self.row_item.at, -1: position, _IN_TILE: address}, 1, None if place < sure else left > place)
            for place, (position, address) in enumerate(zip(positions, addresses))
        ]

    @functools.cached_property
    def _padding(self) -> float | None:
        """What empty places hold, if the only pass reduces the only staged input as it is."""
        slots, (this, *others) = self.kernel.formula.slots, self.arithmetic.passes
        inputs, term = [n for n in self._tiles if slots[n].role == "input"], this.terms[0]
        return this.reducer.padding if not others and term.op == "element" and inputs == [term.attr] else None

    def _fold_team(self, this: Pass, states: Sequence[State], masks: Masks) -> State:
        if self.traits.locates and self.target.kind == "cuda":  # Else all comparisons are kept until the team has met.
            self.await_together([it.to("u32") for it in states[0] if it.type == self.index_type])
        return super()._fold_team(this, states, masks if self._padding is None else [None] * len(masks))

    def load(self, operand: int, item: Item) -> Value:
        if operand not in self._tiles or _IN_TILE not in item.at:
            return super().load(operand, item)
        bits = self._tiles[operand].read([item.at[_IN_TILE]], self._filled)
        value = widen(bits, self.kernel.formula.slots[operand].dtype)
        return value if self._padding is None or item.valid is None else select(item.valid, value, self._padding)

    def store_computed(self, operands: Sequence[int], items: Sequence[Item], computed: Sequence[Values]) -> None:
        if self._overwriting.intersection(operands):  # A thread's empty places read what are other threads' elements.
            self.builder.barrier()
        super().store_computed(operands, items, computed)

    def store(self, operand: int, item: Item, value: Value) -> None:
        if operand not in self._tiles:
            super().store(operand, item, value)
            return
        bits = narrow(value, self.kernel.formula.slots[operand].dtype, self.target)
        valid = both(self.row_exists, item.valid) if self.schedule.interleaved else item.valid
        self.builder.when(valid, lambda: self._tiles[operand].write([item.at[_IN_TILE]], bits))
