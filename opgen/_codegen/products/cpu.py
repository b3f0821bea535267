"""What a CPU's products share: a tile of sums on the stack, strips that stay within the product, and the stores."""

import functools
from collections.abc import Callable, Sequence

from opgen_runtime._devices import Target
from opgen_runtime._schedule import FINISHED_ON_A_CPU, LEFT, RIGHT, SUMS, Axis, Kernel, Vectors, vector_width

from ..._lower import Arithmetic, Operand, Value, broadcast, maximum, minimum, select
from ..addressing import Place
from ..cpu_memory import (
    Stack,
    as_index,
    lane_mask,
    lane_numbers,
    lane_of,
    memref,
    read_memory,
    record_fault,
    transposed,
    write_memory,
)
from ..nest import Stage
from .product import Product, Strip


class CpuProduct(Product):
    # A thread's next tile has the same rows, and finds them in its cache.
    band = 1

    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> None:
        super().__init__(kernel, target, arithmetic, stage)
        self.width = vector_width(self.fragment, self.sum_type, SUMS, "columns", target)
        self.rows = minimum(self.parameter("rows") - self.corner[LEFT], self.parameter("tile_rows"))
        self.columns = minimum(self.parameter("columns") - self.corner[RIGHT], self.tile.columns)
        self.stores_turned = self.tiling.vectors[SUMS].axis == "rows" and stage != "partial"
        self._sums = Stack(self.builder, "sums", self.sum_type, self.tile.rows * self.tile.columns)

    def each(self, stop: Value, step: Operand, body: Callable[[Value], None], start: Operand = 0) -> None:
        self.builder.loop(start, stop, step, lambda counter, _: body(counter))

    def strip(self, part: int, **at: Value) -> Strip:
        """What lies beyond the product is moved back into it, and its sums are never stored."""
        vectors = self.tiling.vectors[part]
        if part == SUMS and self.stage == "partial":
            vectors = Vectors("columns", self.width)
        axis, extent = vectors.axis, self.parameter(vectors.axis)
        width = vector_width(self.fragment, self.sum_type, part, axis, self.target)
        inside: dict[Axis, Value] = {"batch": self.batch}
        inside |= {name: minimum(it, self.parameter(name) - 1) for name, it in at.items()}  # type: ignore[misc]
        inside[axis] = start = minimum(at[axis], (extent - 1) // width * width)
        if vectors.width == 1:
            inside[axis] = minimum(start + lane_numbers(width).to(self.index_type), extent - 1)
        return Strip(part, inside, vectors, width, extent - start)

    def vector(self, side: int, strip: Strip) -> Value:
        return broadcast(self.factor(side, strip), strip.width)

    def fetch(self, place: Place, address: Value) -> None:
        """Into the second-level cache. The address may lie anywhere."""
        self.builder.effect("prefetch", memref(place), as_index(address), attr="read")

    def fetch_vectors(self, part: int, **at: Value) -> None:
        """Of a part whose axes are single loops, which takes no division."""
        vectors = self.tiling.vectors[part]
        if all(self.tiling.rank(part, axis) == 1 for axis in at):  # type: ignore[arg-type]
            for operand in vectors.adjacent:
                place = self.place(operand, Strip(part, {"batch": self.batch, **at}, vectors))  # type: ignore[dict-item]
                self.fetch(place, place.address(0))

    def add_to_sums(self, row: Value, column: Value, totals: dict[tuple[int, int], Value], term: Value) -> None:
        """`totals` has the sums of a turn from `term` on, by their distance down and across."""
        # If the address did not seem to move, LLVM would keep these sums in registers from turn to turn, and spill.
        corner = row * self.tile.columns + column + term * self.parameter("zero")
        now, is_first = self.builder.mark(), term.eq(self.begin)
        places = [corner + (down * self.tile.columns + across) for down, across in totals]
        for place, total in zip(places, totals.values()):
            self._sums.write(place, select(is_first, total, self._sums.read(place, total.lanes, now) + total))

    def reorder_columns(self, order: Sequence[int]) -> None:
        """In each row of sums, column `n` gets what column `order[n]` has."""
        done = self.builder.mark()

        def one(row: Value) -> None:
            line = self._sums.read(row * self.tile.columns, len(order), done)
            self._sums.write(row * self.tile.columns, Value("mixed", (line, line), line.type, (*order,), len(order)))

        self.each(self.rows, 1, one)

    def store_rows(self, first: Operand, stop: Value) -> None:
        """Of the tile, in vectors along the columns."""
        done = self.builder.mark()

        def store(row: Value, column: Value) -> None:
            strip = self.strip(SUMS, rows=self.corner[LEFT] + row, columns=self.corner[RIGHT] + column)
            self.store(strip, self._sums.read(row * self.tile.columns + column, self.width, done))

        if self.tiling.vectors[SUMS].width > 1:
            self.each(stop, 1, lambda row: self.each(self.columns, self.width, functools.partial(store, row)), first)
        else:  # The lanes' coordinates are worked out once.
            self.each(self.columns, self.width, lambda column: self.each(stop, 1, lambda it: store(it, column), first))

    def store_columns(self) -> None:
        """The whole tile, in vectors along the rows. Those end with each line of the rows' fastest loop."""
        width, top, done = self.width, self.corner[LEFT], self.builder.mark()
        turned = Stack(self.builder, "turned", self.sum_type, width * width)

        def square(column: Value, stop: Value, row: Value) -> None:
            places = (minimum(row - top + n, self.tile.rows - 1) * self.tile.columns + column for n in range(width))
            for n, line in enumerate(transposed([self._sums.read(it, width, done) for it in places])):
                turned.write(self.index(n * width), line)
            ready = self.builder.mark()

            def store(n: Value) -> None:
                at: dict[Axis, Value] = {"batch": self.batch, "rows": row, "columns": self.corner[RIGHT] + column + n}
                strip = Strip(SUMS, at, self.tiling.vectors[SUMS], width, stop - row)
                self.store(strip, turned.read(n * width, width, ready))

            self.each(minimum(self.columns - column, width), 1, store)

        def stretch(start: Value, stop: Value) -> None:
            self.each(
                self.columns, width, lambda it: self.each(stop, width, functools.partial(square, it, stop), start)
            )

        bottom = top + self.rows
        if self.tiling.rank(SUMS, "rows") == 1:
            return stretch(top, bottom)
        line = self.parameter(f"extent_{SUMS}_rows0")
        self.each(bottom, line, lambda it: stretch(maximum(it, top), minimum(it + line, bottom)), top - top % line)

    def each_result(self, body: Callable[[Value], None]) -> None:
        first = self.group * FINISHED_ON_A_CPU
        self.each(minimum(self.results - first, FINISHED_ON_A_CPU), 1, lambda it: body(first + it))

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
