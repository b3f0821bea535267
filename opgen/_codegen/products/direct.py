"""A few rows times many columns, which is bound by memory. The factors go from there straight to the tensor cores.

No element of the wide factor is used twice, so staging it would only add barriers. The instructions let a lane hold
any terms, as long as both factors agree, and so each lane loads 16 bytes where they lie. A workgroup's subgroups take
different terms, and add up their sums in its memory.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

from opgen_runtime._schedule import LEFT, RIGHT, lane_terms

from ..._lower import Value, call, combine, constant, maximum, minimum, parameter, select, unpack
from ..gpu_memory import Shared, prefetch_global
from ..gpu_team import shuffle
from ..statements import Values
from . import amd
from .gpu import GpuProduct
from .nvidia import mma_sync
from .product import OWN_AXES, Strip
from .scaled_integers import ScaledIntegers
from .staging import loads_in
from .unpacking import has_whole_offsets

# The words of each line that a lane holds.
Lines = Sequence[Values]
_TURNS_AHEAD = 2


class DirectProduct(GpuProduct):
    """The columns are the instructions' first operand. A group of `_lines` lanes holds the same terms of each."""

    @functools.cached_property
    def _is_nvidia(self) -> bool:
        return self.fragment.instruction == "mma.sync"

    @property
    def _lines(self) -> int:
        return self.fragment.columns

    def _own(self, side: int, line: Value, number: int) -> Value:
        """Within the tile, one of the rows or columns of the lanes that have this place in their groups."""
        if side == LEFT:
            return line + number * self._lines
        is_turned = self.tiling.vectors[RIGHT].axis == "columns"
        return self._left + (line * self._counts[RIGHT] + number if is_turned else line + number * self._lines)

    @functools.cached_property
    def _scaled(self) -> ScaledIntegers | None:
        def is_narrow(it: Value) -> bool:
            return it.op == "element" and self.kernel.formula.slots[it.attr].dtype == self.tiling.dtype

        vectors = self.tiling.vectors[RIGHT]
        has_pairs = self._is_nvidia and vectors.axis == "depth" and vectors.width > 1
        return ScaledIntegers.of(self.unrounded(RIGHT), is_narrow) if has_pairs else None

    def _usual_elements(self, strip: Strip) -> Sequence[Value]:
        """Of the wide factor."""
        if not (scaled := self._scaled):
            return self.elements(RIGHT, strip, whole_offsets=True)
        found = self.evaluate([scaled.integer, scaled.scale], self.factors[RIGHT].checks, strip)
        integers, scales = (unpack(it) * (strip.width // it.lanes) for it in found)
        words = scaled.pairs(integers, scales, self.tiling.dtype, self.target)
        return [half.to("u16") for it in words for half in (it, it >> 16)]

    def _prefetch(self, start: Value) -> None:
        """Packed weights take so long to unpack that a subgroup would have no loads in flight for half of the time."""
        vectors = self.tiling.vectors[RIGHT]
        share = self.tile.depth // self.tile.deep * self._lines // self.fragment.lanes
        term = start + self._group.to(self.index_type) * share
        for number, operand in itertools.product(range(self._counts[RIGHT]), vectors.packed if self._is_nvidia else ()):
            column = self.corner[RIGHT] + self._own(RIGHT, self._line, number).to(self.index_type)
            prefetch_global(
                self.builder, self.place(operand, self.strip(RIGHT, vectors.width, columns=column, depth=term))
            )

    def _words(self, side: int, first: Value, is_usual: bool) -> Lines:
        """With the lane's terms from the `first` on."""
        vectors, count, terms = self.tiling.vectors[side], self._counts[side], lane_terms(self.tiling.vectors[RIGHT])
        high, long = (1, vectors.width) if vectors.axis == "depth" else (min(vectors.width, count), 1)
        elements: list[list[Value]] = [[] for _ in range(count)]
        exist = [None if is_usual else first + it < self.end for it in range(0, terms, long)]
        for number, term in itertools.product(range(0, count, high), range(0, terms, long)):
            own = self.corner[side] + self._own(side, self._line, number).to(self.index_type)
            strip = self.strip(side, high * long, **{OWN_AXES[side]: own, "depth": first + term})
            found = self._usual_elements(strip) if is_usual and side == RIGHT else self.elements(side, strip)
            for place, element in enumerate(found):
                elements[number + place % high].append(element)
        return [self.words(it, [exists for exists in exist for _ in range(long)]) for it in elements]

    def _multiplied(self, columns: Lines, rows: Lines, sums: Values) -> Values:
        dtype = self.tiling.dtype
        if not self._is_nvidia:
            return [amd.multiplied(self.fragment, dtype, it, rows[0], own) for it, own in zip(columns, sums)]
        for at in range(0, len(rows[0]), 2):
            firsts = [[a[at], b[at], a[at + 1], b[at + 1]] for a, b in zip(columns[::2], columns[1::2])]
            pairs = enumerate(itertools.product(firsts, rows))
            sums = [it for n, (a, b) in pairs for it in mma_sync(dtype, a, b[at : at + 2], sums[4 * n :][:4])]
        return sums

    def _places(self, sums: Values) -> Iterator[tuple[Value, Value, Value]]:
        """Each sum with its row and its column."""
        if self._is_nvidia:
            numbers = itertools.product(range(0, self._counts[RIGHT], 2), range(self._counts[LEFT]), (0, 1), (0, 1))
            for (column, row, lower, odd), it in zip(numbers, sums):
                yield it, self._own(LEFT, 2 * self._group + odd, row), self._own(RIGHT, self._line, column + lower)
            return
        by_group, by_sum = self.fragment.places
        for column, vector in enumerate(sums):
            for number, it in enumerate(amd.scalars(vector)):
                yield it, self._line, self._own(RIGHT, self._group * by_group + number * by_sum, column)

    def _load_at_once(self, steps: Sequence[Lines]) -> None:
        """NVIDIA's assembler would move each load down to its use, but for a test that needs all and never holds."""
        self.builder.compute(loads := loads_in([word for lines in steps for line in lines for word in line]))
        firsts = [it if it.lanes == 1 else Value("slice", (it,), it.type, (0, 1)) for it in loads]
        if self._is_nvidia and firsts:
            all_bits = functools.reduce(operator.and_, (it.to("u32") for it in firsts))
            self.builder.effect("exit_unless_zero", call("hidden_zero", all_bits))

    def _turn(self, is_usual: bool, start: Value, carried: Values) -> Values:
        """It carries where the next turn starts, and the sums."""
        terms, groups = lane_terms(self.tiling.vectors[RIGHT]), self.fragment.lanes // self._lines
        first = start + self._group.to(self.index_type) * terms
        firsts = [first + it for it in range(0, self.tile.depth // self.tile.deep, groups * terms)]
        columns, rows = ([self._words(side, it, is_usual) for it in firsts] for side in (RIGHT, LEFT))
        if is_usual:
            self._prefetch(start + _TURNS_AHEAD * self.tile.depth)
        # Beside packed weights, the registers have room for only the first step's rows.
        self._load_at_once([*columns, *(rows if terms == 8 else rows[:1])])
        sums = carried[1:]
        for pair in zip(columns, rows):
            self.builder.compute(sums := self._multiplied(*pair, sums))
        return [start + self.tile.depth, *sums]

    def _add_up(self, sums: Values, part: Value) -> None:
        tile, pitch = self.tile, self.tile.columns + 4
        memory = Shared(self.builder, "sums", "f32", tile.deep * tile.rows * pitch)
        for it, row, column in self._places(sums):
            memory.write([(part * tile.rows + row) * pitch + column], it)
        ready, count = self.builder.barrier(), tile.rows * tile.columns
        for first in range(0, count, self.threads):
            number = minimum(self.thread + first, count - 1)
            row, column = number // tile.columns, number % tile.columns
            parts = [memory.read([(row + it * tile.rows) * pitch + column], ready) for it in range(tile.deep)]
            total = combine("add", parts)
            if not self._is_nvidia:  # This keeps the reads out of the store's branch, where they cannot be emulated.
                total = shuffle(total, parameter("zero", "u32"), self.fragment.lanes)
            self.store_run(row, column, [total], self.thread + first < count)

    def multiply(self) -> None:
        tile, lanes, terms = self.tile, self.fragment.lanes, self.tile.depth // self.tile.deep
        owner, lane = self.thread // lanes, self.thread % lanes
        self._line, self._group = (lane // 4, lane % 4) if self._is_nvidia else (lane % 16, lane // 16)
        self._left, part = owner % tile.across * (tile.columns // tile.across), owner // tile.across
        self._counts = tile.rows // self._lines, tile.columns // tile.across // self._lines
        zeros = [constant(0, "f32")] * (2 * self._counts[LEFT]) if self._is_nvidia else [amd.zeros(self.fragment)]
        carried: Values = [self.begin + part.to(self.index_type) * terms, *zeros * self._counts[RIGHT]]
        if self.stored_as_it_is(RIGHT) is None:
            # Unpacking is bound by its instructions. The usual turns get a loop that needs fewer, and masks no end.
            is_usual = self._scaled.are_small if self._scaled else has_whole_offsets(self.unrounded(RIGHT))
            for turn in range(1, _TURNS_AHEAD):
                self._prefetch(carried[0] + turn * tile.depth)
            stop = select(is_usual, maximum(self.end, terms - 1) - (terms - 1), 0)
            carried = self.builder.loop(carried[0], stop, tile.depth, functools.partial(self._turn, True), carried)
        carried = self.builder.loop(carried[0], self.end, tile.depth, functools.partial(self._turn, False), carried)
        self._add_up(carried[1:], part)
