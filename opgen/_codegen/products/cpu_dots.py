"""A CPU's product of few rows, whose factors both lie along the depth. Nothing is packed, and lanes are added last."""

import functools
from collections.abc import Sequence

from opgen_runtime._schedule import LEFT, RIGHT

from ..._lower import Value, broadcast, constant, minimum, select
from ..cpu_memory import lane_mask, lane_sums
from ..statements import Values
from .cpu import CpuProduct
from .product import OWN_AXES, Strip


class CpuDots(CpuProduct):
    def _vectors(self, side: int, places: Sequence[Value], term: Value, active: Value | None) -> Values:
        """Lanes beyond the depth are zeros."""
        axis, found = OWN_AXES[side], []
        for place in places:
            at = {"batch": self.batch, axis: minimum(self.corner[side] + place, self.parameter(axis) - 1)}
            strip = Strip(side, {**at, "depth": term}, self.tiling.vectors[side], self.width, active)  # type: ignore[dict-item]
            vector = self.vector(side, strip)
            found.append(vector if active is None else select(lane_mask(self.width, active), vector, 0))
        return found

    def _add_block(self, height: int, column: Value, row: Value) -> None:
        """Its columns lie apart, and the next block's follow each: the hardware prefetches one stream in a page."""
        width, high, wide = self.width, self.fragment.rows, self.fragment.columns
        apart = self.tile.columns // wide
        rows, columns = [row + n for n in range(height)], [column + n * apart for n in range(wide)]
        # The blocks of rows share out the prefetching of the next columns, so that memory is never idle.
        # A lone block is bound by memory anyway, and the hardware alone serves it best.
        blocks = (self.rows + (high - 1)) // high
        pace, following = (blocks + (width - 1)) // blocks, minimum(column + minimum(blocks - 1, 1), apart - 1)

        def add_terms(term: Value, sums: Values, active: Value | None = None) -> Values:
            left, right = self._vectors(LEFT, rows, term, active), self._vectors(RIGHT, columns, term, active)
            # Column by column, so that one of the right vectors is needed at a time.
            return [self.multiplied_into(it, left[n % height], right[n // height]) for n, it in enumerate(sums)]

        def whole(term: Value, carried: Values) -> Values:
            ahead, *sums = carried
            for n in range(wide if height > 1 else 0):
                self.fetch_vectors(RIGHT, columns=self.corner[RIGHT] + following + n * apart, depth=ahead)
            return [ahead + pace, *add_terms(term, sums)]

        def turn(first: Value, carried: Values) -> Values:
            stop = minimum(first + self.parameter("turn") * width, self.end)
            middle = stop - (stop - first) % width
            zeros = [broadcast(constant(0, self.sum_type), width)] * (height * wide)
            ahead, *sums = self.builder.loop(first, middle, width, whole, [*carried, *zeros])
            ended = self.builder.loop(middle, stop, width, lambda it, sums: add_terms(it, sums, stop - it), sums)
            lines = (lane_sums(ended[down::height]) for down in range(height))
            totals = {(down, n * it.lanes): it for down, line in enumerate(lines) for n, it in enumerate(line)}
            self.add_to_sums(row, column * wide, totals, first)
            return [ahead]

        ahead = self.begin + (self.end - self.begin) // blocks * (row // high)
        self.builder.loop(self.begin, self.end, self.parameter("turn") * width, turn, [ahead])

    def multiply(self) -> None:
        high, wide = self.fragment.rows, self.fragment.columns
        apart = self.tile.columns // wide
        in_blocks = (self.rows + (high - 2)) // high * high

        def add_columns(column: Value) -> None:
            self.each(in_blocks, high, functools.partial(self._add_block, high, column))
            self.each(self.rows, 1, functools.partial(self._add_block, 1, column), in_blocks)

        self.each(minimum(self.columns, apart), 1, add_columns)
        self.reorder_columns([it % apart * wide + it // apart for it in range(self.tile.columns)])
        if self.stores_turned:
            self.store_columns()
        else:
            self.store_rows(0, self.rows)
