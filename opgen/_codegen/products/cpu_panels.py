"""A CPU's product of many rows: each element of the left factor multiplies some vectors of the right one.

The right factor is packed into a panel on the stack, a stretch of the depth at a time. The left one is read where it
lies, whatever its strides, unless it has to be computed. While a panel is multiplied, the next one is prefetched.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opgen_runtime._arrays import CACHE_LINE, DTYPES
from opgen_runtime._devices import Target
from opgen_runtime._problems import array_factor
from opgen_runtime._schedule import LEFT, LOW_BLOCK, RIGHT, SUMS, Axis, Kernel, Vectors, itemsize, narrow_block

from ..._lower import Arithmetic, Operand, Value, broadcast, constant, minimum, select, widen
from ..addressing import Place
from ..cpu_memory import Stack, read_memory, transposed
from ..nest import Stage
from ..statements import Values
from .cpu import CpuProduct
from .product import Strip

# A low tile has little to multiply, and prefetches while it packs.
_LINES_AHEAD = 8
# A round of the innermost loop takes as many terms as give so many products of vectors.
_ROUND_PRODUCTS = 48


class _Stream(NamedTuple):
    """Cache lines from a place on, `step` elements apart."""

    place: Place
    step: Value


class _Offsets:
    """How far each place of some stretch of an axis is from the start of the left factor."""

    def __init__(self, product: "CpuPanels", operand: int, axis: Axis, most: int) -> None:
        self._product, self._axis, self._rank = product, axis, product.tiling.rank(LEFT, axis)
        strip = Strip(LEFT, {}, product.tiling.vectors[LEFT])
        self._strides = [product.stride(operand, axis, it, strip) for it in range(self._rank)]
        self._table = Stack(product.builder, axis, product.index_type, most)

    def cover(self, first: Value, count: Value) -> None:
        """Several loops are counted through into a table, which takes no division for each place."""
        product, self._first = self._product, first

        def one(place: Value, at: Values) -> Values:
            self._table.write(place, sum((a * b for a, b in zip(at, self._strides)), product.index(0)))
            following, carry = [], product.index(1)
            for loop, it in enumerate(at[:-1]):
                wraps = (it + carry).eq(product.parameter(f"extent_{LEFT}_{self._axis}{loop}"))
                following.append(select(wraps, 0, it + carry))
                carry = wraps.to(product.index_type)
            return [*following, at[-1] + carry]

        if self._rank > 1:
            product.builder.loop(0, count, 1, one, [*product.coordinates(LEFT, self._axis, first, 0).values()])
        self._filled = product.builder.mark()

    def of(self, place: Value) -> Value:
        return self._table.read(place, 1, self._filled) if self._rank > 1 else (self._first + place) * self._strides[0]


class _LeftInPlace:
    def __init__(self, product: "CpuPanels", operand: int) -> None:
        self._product, tile = product, product.tile
        self._place = product.place(operand, Strip(LEFT, {"batch": product.batch}, Vectors("depth")))
        self._rows = _Offsets(product, operand, "rows", tile.rows)
        self._terms = _Offsets(product, operand, "depth", tile.depth)
        self._rows.cover(product.corner[LEFT], product.rows)

    def start_stretch(self, start: Value, length: Value) -> None:
        self._terms.cover(start, length)

    def start_rows(self, row: Value) -> None:
        pass

    def element(self, row: Value, down: Operand, term: Value) -> Value:
        start = self._place.address(0) + self._rows.of(minimum(row + down, self._product.rows - 1))
        place = self._place._replace(address=lambda _: start + self._terms.of(term))
        return widen(read_memory(place, 1, None), place.dtype)


class _PackedLeft:
    """A block of rows is computed into the stack. It is only read an element at a time, so it is never turned."""

    def __init__(self, product: "CpuPanels") -> None:
        self._product, self._is_along_depth = product, product.tiling.vectors[LEFT].axis == "depth"
        self._stack = Stack(product.builder, "left", product.sum_type, product.fragment.rows * product.tile.depth)

    def _address(self, down: Operand, term: Value) -> Value:
        product = self._product
        return term + down * product.tile.depth if self._is_along_depth else term * product.fragment.rows + down

    def start_stretch(self, start: Value, length: Value) -> None:
        self._start, self._length = start, length

    def start_rows(self, row: Value) -> None:
        product = self._product

        def pack(term: Value) -> None:
            for down in range(product.fragment.rows if self._is_along_depth else 1):
                strip = product.strip(LEFT, rows=product.corner[LEFT] + row + down, depth=self._start + term)
                self._stack.write(self._address(down, term), product.vector(LEFT, strip))

        product.each(self._length, product.width if self._is_along_depth else 1, pack)
        self._packed = product.builder.mark()

    def element(self, row: Value, down: Operand, term: Value) -> Value:
        return self._stack.read(self._address(down, term), 1, self._packed)


class CpuPanels(CpuProduct):
    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> None:
        super().__init__(kernel, target, arithmetic, stage)
        self._panel = Stack(self.builder, "panel", self.sum_type, self.tile.depth * self.tile.columns)
        self._narrow, self._is_low = narrow_block(self.fragment), self.tile != self.fragment.tiles[0]
        self._round = _ROUND_PRODUCTS // (self.fragment.rows * self.fragment.columns // self.width)

    def _pack_panel(self, start: Value, length: Value) -> None:
        """With the columns of each term side by side."""
        vectors, width, pitch = self.tiling.vectors[RIGHT], self.width, self.tile.columns

        def vector(column: Operand, term: Value) -> Value:
            return self.vector(RIGHT, self.strip(RIGHT, columns=self.corner[RIGHT] + column, depth=start + term))

        def line(column: Operand, term: Value) -> None:
            self._panel.write(term * pitch + column, vector(column, term))

        def square(column: Value, term: Value) -> None:
            for n, it in enumerate(transposed([vector(column + n, term) for n in range(width)])):
                self._panel.write((term + n) * pitch + column, it)

        def whole_line(term: Value) -> None:
            for column in range(0, pitch, width):
                line(column, term)
                if self._is_low:
                    self.fetch_vectors(RIGHT, columns=self.corner[RIGHT] + column, depth=start + term + _LINES_AHEAD)

        if vectors.axis == "columns" and vectors.width > 1:
            return self.each(length, 1, whole_line)
        pack, step = (square, width) if vectors.axis == "depth" else (line, 1)
        columns = (self.columns + (self._narrow - 1)) // self._narrow * self._narrow
        self.each(columns, width, lambda it: self.each(length, step, functools.partial(pack, it)))

    def _streams(self, row: Value, left: Value, start: Value) -> list[_Stream]:
        """The cache lines of the next panel that the block at this row and column prefetches, one in each round."""
        if self._is_low or self.tiling.rank(RIGHT, "columns") > 1 or self.tiling.rank(RIGHT, "depth") > 1:
            return []
        vectors, tile, fragment = self.tiling.vectors[RIGHT], self.tile, self.fragment
        block = row // fragment.rows * (tile.columns // fragment.columns) + left // fragment.columns
        earlier = block * (tile.depth // self._round)
        along: Axis = "columns" if vectors.axis == "depth" else "depth"
        # After the last stretch comes the first of the next tile.
        is_last = start + self.tile.depth >= self.end
        term = select(is_last, self.begin, start + self.tile.depth)
        column = self.corner[RIGHT] + select(is_last, self.index(self.tile.columns), 0)

        def stream(operand: int) -> _Stream:
            line = CACHE_LINE // itemsize(self.kernel.formula, operand)
            if along == "columns":
                across, later = earlier % tile.columns, earlier // tile.columns * line
            else:
                across, later = earlier // tile.depth * line, earlier % tile.depth
            is_within = (across < self.tile.columns) & (later < self.tile.depth)
            across, later = (select(is_within, it, 0) for it in (across, later))
            strip = Strip(RIGHT, {"batch": self.batch, "columns": column + across, "depth": term + later}, vectors)
            return _Stream(self.place(operand, strip), select(is_within, self.stride(operand, along, 0, strip), 0))

        return [*map(stream, vectors.adjacent)]

    def _add_block(
        self, start: Value, length: Value, row: Value, down: Operand, column: Value, shape: Sequence[int]
    ) -> None:
        """A turn's sums stay in registers. The block begins `down` rows into the fragment's rows."""
        width, packed = self.width, self.builder.mark()
        streams = self._streams(row, column, start)
        places = [(lower, across) for lower in range(shape[0]) for across in range(0, shape[1], width)]

        def add_term(term: Value, sums: Values) -> Values:
            left = (self._left.element(row, down + lower, term) for lower, _ in places)
            right = (self._panel.read(term * self.tile.columns + column + it, width, packed) for _, it in places)
            return [*map(self.multiplied_into, sums, left, right)]

        def add_round(term: Value, carried: Values) -> Values:
            for stream, address in zip(streams, carried):
                self.fetch(stream.place, address)
            following = [address + stream.step for stream, address in zip(streams, carried)]
            sums = carried[len(streams) :]
            for later in range(self._round):
                sums = add_term(term + later, sums)
            return [*following, *sums]

        def turn(first: Value, addresses: Values) -> Values:
            stop = minimum(first + self.parameter("turn"), length)
            zeros = [broadcast(constant(0, self.sum_type), width)] * len(places)
            middle = first + ((stop - first) & -self._round)
            carried = self.builder.loop(first, middle, self._round, add_round, [*addresses, *zeros])
            sums = self.builder.loop(middle, stop, 1, add_term, carried[len(streams) :])
            self.add_to_sums(row + down, column, dict(zip(places, sums)), start + first)
            return carried[: len(streams)]

        self.builder.loop(0, length, self.parameter("turn"), turn, [it.place.address(0) for it in streams])

    def _each_block(self, row: Value, add: Callable[[Operand, Value, Sequence[int]], None]) -> None:
        """Whole fragments, but low or narrow blocks at the tile's edges."""
        high, wide, left_over = self.fragment.rows, self.fragment.columns, self.rows - row

        def of_width(width: int, column: Value) -> None:
            is_high = left_over > high - LOW_BLOCK
            self.builder.when(is_high, lambda: add(0, column, (high, width)))
            self.each(select(is_high, 0, left_over), LOW_BLOCK, lambda it: add(it, column, (LOW_BLOCK, width)))

        whole = (self.columns + (self._narrow - 1)) // wide * wide
        self.each(whole, wide, functools.partial(of_width, wide))
        if self._narrow < wide:
            self.each(self.columns, self._narrow, functools.partial(of_width, self._narrow), whole)

    def _add_stretch(self, start: Value) -> None:
        length = minimum(self.end - start, self.tile.depth)

        def add_rows(row: Value) -> None:
            stop = select((start + length).eq(self.end), minimum(row + self.fragment.rows, self.rows), 0)
            self._left.start_rows(row)
            if not self.stores_turned and self.stage != "partial":
                self.each(stop, 1, self._fetch_results, row)
            self._each_block(row, functools.partial(self._add_block, start, length, row))
            if not self.stores_turned:
                self.builder.when(stop > 0, lambda: self.store_rows(row, stop))

        self._pack_panel(start, length)
        self._left.start_stretch(start, length)
        self.each(self.rows, self.fragment.rows, add_rows)

    def _fetch_results(self, row: Value) -> None:
        for column in range(0, self.tile.columns, CACHE_LINE // DTYPES[self.sum_type].itemsize):
            self.fetch_vectors(SUMS, rows=self.corner[LEFT] + row, columns=self.corner[RIGHT] + column)

    def multiply(self) -> None:
        operand = array_factor(self.kernel.formula, self.tiling.swapped)
        self._left = _PackedLeft(self) if operand is None else _LeftInPlace(self, operand)
        self.each(self.end, self.tile.depth, self._add_stretch, self.begin)
        if self.stores_turned:
            self.store_columns()
