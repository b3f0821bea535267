"""What the products of CPUs and GPUs share: tiles, addresses, the factors' expressions and the maps of the sums."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from opgen_runtime._devices import Target
from opgen_runtime._problems import WRITTEN, factors_of
from opgen_runtime._schedule import FRAGMENTS, SUMS, Axis, Kernel, Vectors

from ..._lower import (
    Arithmetic,
    Assertion,
    Operand,
    Value,
    call,
    constant,
    minimum,
    pack,
    parameter,
    select,
    substitute,
    unpack,
    widen,
)
from ..addressing import Buffer, Place
from ..nest import Stage
from ..statements import Builder

# The axis that each factor has beside the depth.
OWN_AXES: tuple[Axis, ...] = ("rows", "columns")


class Strip(NamedTuple):
    """`width` neighbours along the axis of `vectors`, from the place `at`, which is always within the product.

    On a CPU only the first `active` of them exist, and a coordinate may be a vector, with a number for each lane.
    """

    part: int
    at: Mapping[Axis, Value]
    vectors: Vectors
    width: int = 1
    active: Value | None = None


class Product(abc.ABC):
    """Builds one dispatch. In the stage `partial` it writes a chunk's sums to the workspace, which `finish` adds up."""

    # So many tiles down a column follow each other, so that both factors' tiles are found in the cache.
    band = 8

    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> None:
        assert kernel.tiling is not None
        self.kernel, self.tiling, self.target, self.arithmetic, self.stage = (
            kernel,
            kernel.tiling,
            target,
            arithmetic,
            stage,
        )
        self.tile, self.fragment = kernel.tiling.tile, FRAGMENTS[kernel.tiling.fragment]
        self.factors = arithmetic.factors[:: -1 if self.tiling.swapped else 1]
        self.sum_type, self.builder = factors_of(kernel.formula).sum_type, Builder()
        self.index_type = arithmetic.index_type if target.is_gpu else "s64"
        self._slots = kernel.formula.slots
        self.status = Buffer(1 + max(slot.binding or 0 for slot in self._slots), True)
        self._workspace = Buffer(self.status.binding + kernel.formula.checks, True)
        self.group = Value("group", (), "u32").to(self.index_type) + self.parameter("first_group")
        self.results = self.parameter("batch") * self.parameter("rows") * self.parameter("columns")
        self._find_tile()

    @abc.abstractmethod
    def multiply(self) -> None:
        """Work out the tile's sums from `begin` to `end`, and hand them to `store`."""

    @abc.abstractmethod
    def each_result(self, body: Callable[[Value], None]) -> None:
        """Run the body for the number of each sum that this workgroup finishes."""

    @abc.abstractmethod
    def read(self, place: Place, strip: Strip) -> Value:
        """The bits."""

    @abc.abstractmethod
    def write(self, place: Place, strip: Strip, value: Value) -> None:
        """Round and store."""

    @abc.abstractmethod
    def each_lane(self, width: int, value: Callable[[Operand], Value]) -> Value:
        """A vector from a function of the lane number."""

    @abc.abstractmethod
    def lane_of(self, vector: Value, lane: Operand) -> Value: ...

    @abc.abstractmethod
    def record_fault(self, fault: int, fails: Value, strip: Strip) -> None: ...

    def parameter(self, name: str) -> Value:
        return parameter(name, self.index_type)

    def index(self, number: int) -> Value:
        return constant(number, self.index_type)

    def _find_tile(self) -> None:
        down, across = self.parameter("row_tiles"), self.parameter("column_tiles")
        matrix, within = self.group // (down * across), self.group % (down * across)
        top, place = within // (across * self.band) * self.band, within % (across * self.band)
        height = minimum(down - top, self.band)
        self.corner = (top + place % height) * self.parameter("tile_rows"), place // height * self.tile.columns
        self.batch, self.begin, self.end = matrix, constant(0, self.index_type), self.parameter("depth")
        if self.stage == "partial":
            self.batch, self._split = matrix % self.parameter("batch"), matrix // self.parameter("batch")
            self.begin = self._split * self.parameter("chunk")
            self.end = minimum(self.begin + self.parameter("chunk"), self.end)

    def build(self) -> None:
        if self.stage == "finish":
            self.each_result(self._finish)
        else:
            self.multiply()

    def _finish(self, number: Value) -> None:
        line, rows, columns = number // self.parameter("columns"), self.parameter("rows"), self.parameter("columns")
        strip = Strip(
            SUMS, {"batch": line // rows, "rows": line % rows, "columns": number % columns}, Vectors("columns")
        )

        def add(split: Value, carried: Sequence[Value]) -> list[Value]:
            return [carried[0] + self.read(self._partial(split, strip), strip).reinterpret(self.sum_type)]

        (total,) = self.builder.loop(0, self.parameter("splits"), 1, add, [constant(0, self.sum_type)])
        self.store(strip, total)

    def _partial(self, split: Value, strip: Strip) -> Place:
        line = strip.at["batch"] * self.parameter("rows") + strip.at["rows"]
        column = strip.at["columns"]
        first = split * self.results + line * self.parameter("columns")
        first += column if column.lanes == 1 else self.lane_of(column, 0)
        lanes = "same" if strip.width == 1 else "vector"
        return Place(self._workspace, self.sum_type, lanes, lambda lane: first + lane)

    def coordinates(self, part: int, axis: Axis, number: Value, first: int) -> dict[int, Value]:
        """Of the axis's loops from the `first` on. They are numbered from the fastest."""
        found, last = {}, self.tiling.rank(part, axis) - 1
        for loop in range(first, last):
            extent = self.parameter(f"extent_{part}_{axis}{loop}")
            found[loop], number = number % extent, number // extent
        return found | {last: number}

    def stride(self, operand: int, axis: Axis, loop: int, strip: Strip) -> Value:
        vectors = strip.vectors
        known = dict.fromkeys(vectors.same, 0) | dict.fromkeys(vectors.packed, 1)
        known |= dict.fromkeys(vectors.adjacent, vectors.inner)
        if operand in vectors.periodic and (axis, loop) != (vectors.axis, 0):
            return constant(0, self.index_type)
        if operand in known and (axis, loop) == (vectors.axis, vectors.inner > 1):
            return constant(known[operand], self.index_type)
        return self.parameter(f"stride_{strip.part}_{operand}_{axis}{loop}")

    def _start(self, operand: int, strip: Strip) -> Value:
        """The axes are added in the strip's order, so that the part of the first is computed outside the loops."""
        start, vectors = self.parameter(f"offset_{operand}"), strip.vectors
        for axis, number in () if operand in vectors.periodic else strip.at.items():
            spans = axis == vectors.axis and vectors.inner > 1
            for loop, at in self.coordinates(
                strip.part, axis, number // vectors.inner if spans else number, spans
            ).items():
                start += at * self.stride(operand, axis, loop, strip)
        return start

    def place(self, operand: int, strip: Strip) -> Place:
        slot, vectors, start = self._slots[operand], strip.vectors, self._start(operand, strip)
        is_written = any(it.binding == slot.binding and it.role in WRITTEN for it in self._slots)
        buffer = Buffer(slot.binding or 0, is_written)

        def address(lane: Operand) -> Value:
            if start.lanes > 1:
                return self.lane_of(start, lane)
            steps = [lane] if vectors.inner == 1 else [lane % vectors.inner, lane // vectors.inner]
            moved = (self.stride(operand, vectors.axis, loop, strip) * it for loop, it in enumerate(steps) if it != 0)
            return sum(moved, start)

        if strip.width == 1 or operand in vectors.same:
            return Place(buffer, slot.dtype, "same", address)
        return Place(buffer, slot.dtype, "vector" if operand in vectors.adjacent else "strided", address)

    def _load(self, operand: int, strip: Strip, distance: Value | None = None) -> Value:
        place, inner = self.place(operand, strip), strip.vectors.inner
        if self._slots[operand].role == "position":
            width = 1 if place.lanes == "same" else strip.width
            return self.each_lane(width, place.address).to(self.arithmetic.index_type)
        if distance is None and operand in strip.vectors.packed:
            bits = self.read(place._replace(lanes="vector"), strip._replace(width=strip.width // inner))
            return widen(pack([it for it in unpack(bits) for _ in range(inner)]), place.dtype)
        moved = place
        if distance is not None and distance.lanes == 1:
            moved = place._replace(address=lambda lane: place.address(lane) + distance)
        elif distance is not None:
            moved = place._replace(lanes="strided", address=lambda n: place.address(n) + self.lane_of(distance, n))
        return widen(self.read(moved, strip), place.dtype)

    def evaluate(self, values: Sequence[Value], checks: Sequence[Assertion], strip: Strip, *sums: Value) -> list[Value]:
        def replace(leaf: Value) -> Value:
            if leaf.op in ("element", "lookup"):
                return self._load(leaf.attr, strip, *(it.to(self.index_type) for it in leaf.args))
            return sums[0] if leaf.op == "reduced" else leaf

        found = substitute([*values, *(it.fails for it in checks)], replace)
        for check, fails in zip(checks, found[len(values) :]):
            self.record_fault(check.fault, fails, strip)
        return found[: len(values)]

    def unrounded(self, side: int) -> Value:
        """A factor's expression. One that is staged in 16 bits is left for the staging to round."""
        value, _, unrounded = self.factors[side]
        return unrounded.get(self.tiling.dtype, value)

    def factor(self, side: int, strip: Strip) -> Value:
        return self.evaluate([self.unrounded(side)], self.factors[side].checks, strip)[0]

    def multiplied_into(self, total: Value, left: Value, right: Value) -> Value:
        added = call("fma", left, right, total)
        if not factors_of(self.kernel.formula).is_scaled:
            return added
        return select((right if self.tiling.swapped else left).eq(0), total, added)

    def store(self, strip: Strip, sums: Value) -> None:
        if self.stage == "partial":
            self.write(self._partial(self._split, strip), strip, sums)
            return
        results = self.arithmetic.results
        checks = [it for operand in results for it in self.arithmetic.store_checks[operand]]
        for operand, value in zip(results, self.evaluate([*results.values()], checks, strip, sums)):
            self.write(self.place(operand, strip), strip, value)
