"""A CPU packs both factors on its stack, a stretch of the depth at a time, and keeps a block of sums in registers."""

import functools
from collections.abc import Callable

from opgen_runtime._devices import Target
from opgen_runtime._schedule import FINISHED_ON_A_CPU, LEFT, RIGHT, SUMS, Axis, Kernel, vector_width

from ..._lower import Arithmetic, Operand, Value, broadcast, constant, minimum, select
from ..cpu_memory import (
    Stack,
    lane_mask,
    lane_numbers,
    lane_of,
    read_memory,
    record_fault,
    transposed,
    write_memory,
)
from ..nest import Place, Stage
from ..statements import Values
from .product import Product, Strip


class CpuProduct(Product):
    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> None:
        super().__init__(kernel, target, arithmetic, stage)
        tile, stack = self.tile, functools.partial(Stack, self.builder, type=self.sum_type)
        self._left = stack("left", length=self.fragment.rows * tile.depth)
        self._right = stack("right", length=tile.depth * tile.columns)
        self._sums = stack("sums", length=tile.rows * tile.columns)
        self._width = vector_width(self.fragment, self.sum_type, SUMS, "columns", target)
        self._rows = minimum(self.parameter("rows") - self.corner[LEFT], self.parameter("tile_rows"))
        self._columns = minimum(self.parameter("columns") - self.corner[RIGHT], tile.columns)

    def _each(self, stop: Value, step: Operand, body: Callable[[Value], None]) -> None:
        self.builder.loop(0, stop, step, lambda counter, _: body(counter))

    def _strip(self, part: int, **at: Value) -> Strip:
        """What lies beyond the product is moved back into it, and its sums are never stored."""
        vectors = self.tiling.vectors[part]
        axis, extent = vectors.axis, self.parameter(vectors.axis)
        width = vector_width(self.fragment, self.sum_type, part, axis, self.target)
        inside: dict[Axis, Value] = {"batch": self.batch}
        inside |= {name: minimum(it, self.parameter(name) - 1) for name, it in at.items()}  # type: ignore[misc]
        inside[axis] = start = minimum(at[axis], (extent - 1) // width * width)
        if vectors.width == 1:
            inside[axis] = minimum(start + lane_numbers(width).to(self.index_type), extent - 1)
        return Strip(part, inside, vectors, width, extent - start)

    def _packed(self, side: int, **at: Value) -> Value:
        strip = self._strip(side, **at)
        return broadcast(self.factor(side, strip), strip.width)

    def _pack_right(self, start: Value, length: Value) -> None:
        """With the columns of each term side by side."""
        vectors, first, width, pitch = self.tiling.vectors[RIGHT], self.corner[RIGHT], self._width, self.tile.columns

        def line(column: Operand, term: Value) -> None:
            self._right.write(term * pitch + column, self._packed(RIGHT, columns=first + column, depth=start + term))

        def square(column: Value, term: Value) -> None:
            lines = [self._packed(RIGHT, columns=first + column + n, depth=start + term) for n in range(width)]
            for n, vector in enumerate(transposed(lines)):
                self._right.write((term + n) * pitch + column, vector)

        def whole_line(term: Value) -> None:
            for column in range(0, pitch, width):
                line(column, term)

        if vectors.axis == "columns" and vectors.width > 1:
            self._each(length, 1, whole_line)
            return
        pack, step = (square, width) if vectors.axis == "depth" else (line, 1)
        blocks = (self._columns + (self.fragment.columns - 1)) // self.fragment.columns
        self._each(
            blocks * self.fragment.columns, width, lambda it: self._each(length, step, functools.partial(pack, it))
        )

    def _left_address(self, row: int, term: Value) -> Value:
        """The left factor is only read an element at a time, so it stays the way round that it comes."""
        is_along_depth = self.tiling.vectors[LEFT].axis == "depth"
        return term + row * self.tile.depth if is_along_depth else term * self.fragment.rows + row

    def _pack_left(self, first: Value, start: Value, length: Value) -> None:
        is_along_depth = self.tiling.vectors[LEFT].axis == "depth"

        def pack(term: Value) -> None:
            for row in range(self.fragment.rows if is_along_depth else 1):
                self._left.write(
                    self._left_address(row, term), self._packed(LEFT, rows=first + row, depth=start + term)
                )

        self._each(length, self._width if is_along_depth else 1, pack)

    def _add_block(self, row: Value, column: Value, start: Value, length: Value, packed: Value) -> None:
        width, pitch, fragment = self._width, self.tile.columns, self.fragment
        places = [(down, across) for down in range(fragment.rows) for across in range(0, fragment.columns, width)]

        def add_term(term: Value, sums: Values) -> Values:
            left = (self._left.read(self._left_address(down, term), 1, packed) for down, _ in places)
            right = (self._right.read(term * pitch + column + across, width, packed) for _, across in places)
            return [*map(self.multiplied_into, sums, left, right)]

        def turn(first: Value) -> None:
            zeros = [broadcast(constant(0, self.sum_type), width)] * len(places)
            sums = self.builder.loop(first, minimum(first + self.parameter("turn"), length), 1, add_term, zeros)
            is_first, now = (start + first).eq(0), self.builder.mark()
            for (down, across), total in zip(places, sums):
                address = row * pitch + column + (down * pitch + across)
                self._sums.write(address, select(is_first, 0, self._sums.read(address, width, now)) + total)

        self._each(length, self.parameter("turn"), turn)

    def _add_stretch(self, start: Value) -> None:
        length = minimum(self.end - self.begin - start, self.tile.depth)

        def add_rows(row: Value) -> None:
            self._pack_left(self.corner[LEFT] + row, self.begin + start, length)
            packed = self.builder.mark()
            self._each(self._columns, self.fragment.columns, lambda it: self._add_block(row, it, start, length, packed))

        self._pack_right(self.begin + start, length)
        self._each(self._rows, self.fragment.rows, add_rows)

    def multiply(self) -> None:
        self._each(self.end - self.begin, self.tile.depth, self._add_stretch)
        done = self.builder.mark()

        def store(row: Value, column: Value) -> None:
            strip = self._strip(SUMS, rows=self.corner[LEFT] + row, columns=self.corner[RIGHT] + column)
            self.store(strip, self._sums.read(row * self.tile.columns + column, self._width, done))

        if self.tiling.vectors[SUMS].width > 1:
            self._each(self._rows, 1, lambda row: self._each(self._columns, self._width, functools.partial(store, row)))
        else:  # The lanes' coordinates are worked out once.
            self._each(
                self._columns, self._width, lambda column: self._each(self._rows, 1, lambda it: store(it, column))
            )

    def each_result(self, body: Callable[[Value], None]) -> None:
        first = self.group * FINISHED_ON_A_CPU
        self._each(minimum(self.results - first, FINISHED_ON_A_CPU), 1, lambda it: body(first + it))

    def _active(self, place: Place, strip: Strip) -> Value | None:
        """Lanes with coordinates of their own are within the product already."""
        return None if strip.vectors.width == 1 and place.lanes != "vector" else strip.active

    def read(self, place: Place, strip: Strip) -> Value:
        return read_memory(place, strip.width, self._active(place, strip))

    def write(self, place: Place, strip: Strip, value: Value) -> None:
        write_memory(self.builder, place, strip.width, self._active(place, strip), value, self.target)

    def each_lane(self, width: int, value: Callable[[Operand], Value]) -> Value:
        return value(0 if width == 1 else lane_numbers(width).to(self.index_type))

    def lane_of(self, vector: Value, lane: Operand) -> Value:
        return lane_of(vector, lane)

    def record_fault(self, fault: int, fails: Value, strip: Strip) -> None:
        masked = fails if strip.active is None else fails & lane_mask(strip.width, strip.active)
        record_fault(self.builder, self.status, fault, masked)
