"""Sums down the columns on a GPU, beside a row's own reductions: each team takes a band of rows, one after another."""

from opgen_runtime._extents import ceil_div

from .._lower import Value, accumulated, constant, minimum, pack
from .addressing import Item, Place
from .gpu_memory import read_global
from .gpu_nest import GpuNest
from .statements import Values


class TallyNest(GpuNest):
    """A resident team keeps its tallies in registers. Any other adds to them in memory."""

    def build(self) -> None:
        band, bands = (self.tile << self.tile_bits.to(self.index_type)) + self.tile_row, self.parameter("rows")
        self.band, self._band_exists = minimum(band, bands - 1), band < bands
        slots, is_resident = self.kernel.formula.slots, self.schedule.mode == "resident"
        self._held = [n for n, it in enumerate(slots) if it.role == "tally" and is_resident]
        zeros = [constant(0, slots[n].dtype) for n in self._held for _ in range(self.schedule.unroll)]
        start = [pack([zero] * self.schedule.width) for zero in zeros]
        totals = iter(self.builder.loop(0, self.parameter("band"), 1, self._one_row, start))
        self.row_exists, self.row_item = self._band_exists, Item({}, 1)
        for operand in self._held:
            for item in self.resident_items():
                self.write(self.places(operand, item)[0], item, next(totals))

    def _move_to(self, turn: Value) -> None:
        row, rows = self.band * self.parameter("band") + turn, self.parameter("all_rows")
        self.row, self.row_exists = minimum(row, rows - 1), self._band_exists & (row < rows)
        self.row_item = Item(self.row_coordinates(self.row), 1)

    def _fetch_ahead(self, turn: Value) -> None:
        """Few teams fit on a multiprocessor, and memory would idle while they all compute."""
        self._move_to(minimum(turn + 1, self.parameter("band") - 1))
        count, slots = ceil_div(self.schedule.unroll, 2), self.parameter("slots")
        self.prefetch(self._items(self.member * 2, self.team * 2, slots, count, self.body_item))

    def read(self, place: Place, item: Item) -> Value:
        """NVIDIA's assembler moves a load of read-only data down past barriers, but leaves an ordinary one in place."""
        if self._held and self.target.kind == "cuda":
            return read_global(place, item.width, ".ca")
        return super().read(place, item)

    def _one_row(self, turn: Value, totals: Values) -> Values:
        if self._held and self.target.kind == "cuda":
            self._fetch_ahead(turn)
        self.turn = turn
        self._terms: dict[int, list[Value]] = {operand: [] for operand in self._held}
        self._move_to(turn)
        self.compute_row()
        # The next row must not overwrite an exchange that a slower subgroup still reads.
        if self.exchange.exchanges < 2:
            self.builder.barrier()
        terms = (term for own in self._terms.values() for term in own)
        return [accumulated(total, term, self.row_exists) for total, term in zip(totals, terms)]

    def add_to_tally(self, operand: int, item: Item, value: Value) -> None:
        if not self._held:
            super().add_to_tally(operand, item, value)
            return
        self._terms[operand].append(value)
