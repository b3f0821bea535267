"""A map whose operands differ in their fastest axis. The crossed ones pass through a tile, on the stack or in
workgroup memory, so that every access to an array runs along that array's own fastest axis.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from opgen_runtime._arrays import DTYPES
from opgen_runtime._schedule import Crossing, direct_order, loop_name, strided_loops, tile_capacity

from .._lower import (
    Operand,
    Value,
    bits_type,
    broadcast,
    constant,
    elementwise,
    leaves,
    minimum,
    narrow,
    pack,
    select,
    unpack,
    widen,
)
from .addressing import Buffer, Item, Place
from .cpu_memory import Stack, read_memory, transposed, write_memory
from .cpu_nest import CpuNest
from .gpu_memory import Shared, read_global, write_global
from .gpu_nest import GpuNest
from .nest import Nest, Sweep, Turn
from .statements import Values

# The coordinate that numbers a tile's elements.
_IN_TILE = 0
_BANKS, _BANK_BYTES = 32, 4
# NVIDIA's assembler would store the first of more loads before it starts the last.
_LOADS_KEPT_TOGETHER = 16
_Place = TypeVar("_Place", int, Value)


class _Tiled(Nest):
    """The loops' extents count tiles. `origin` has the coordinates of this tile, and `size` its own extents."""

    origin: dict[int, Value]
    size: dict[int, Value]

    @property
    def crossing(self) -> Crossing:
        assert self.kernel.crossing
        return self.kernel.crossing

    def crossed(self, role: str | None = None) -> list[int]:
        pairs = enumerate(zip(self.kernel.formula.slots, self.kernel.accesses))
        return [n for n, (slot, access) in pairs if access.lanes == "crossed" and role in (None, slot.role)]

    def dtype(self, operand: int) -> str:
        return self.kernel.formula.slots[operand].dtype

    def of_loop(self, name: str, loop: int) -> Value:
        return self.parameter(f"{name}_{loop_name(loop)}")

    def enter_tile(self, number: Value) -> None:
        self.origin, self.size = self.coordinates(number, self.swept_loops), {}
        for loop in self.crossing.order:
            self.origin[loop] *= self.of_loop("tile", loop)
            self.size[loop] = minimum(self.of_loop("tile", loop), self.of_loop("length", loop) - self.origin[loop])

    def bits_at(self, operand: int, first: Value, lanes: str) -> Place:
        binding = self.kernel.formula.slots[operand].binding or 0
        buffer = Buffer(binding, binding in self.written)
        return Place(buffer, bits_type(self.dtype(operand)), lanes, lambda lane: first)


class GpuTiles(_Tiled, GpuNest):
    """A workgroup takes one tile. Its threads number the tile's elements in either order, so any shape fills them."""

    def build(self) -> None:
        self.enter_tile(self.split)
        self._count = functools.reduce(operator.mul, self.size.values()).to("u32")
        capacity, width = tile_capacity(self.schedule, self.crossing), self.crossing.width
        self._tiles = {
            n: Shared(self.builder, f"tile{n}", bits_type(self.dtype(n)), self._padded(n, capacity))
            for n in self.crossed()
        }
        places = [self.thread * width + start for start in range(0, capacity, self.schedule.threads * width)]
        if self.crossed("input"):
            self._move_in(places)
            self._filled = self.builder.barrier()
        self.compute_row()
        if self.crossed("output"):
            self._move_out(places, self.builder.barrier())

    def _padded(self, operand: int, place: _Place) -> _Place:
        """A bank is skipped after each round of them, and after each 32 rounds. That spreads powers of two."""
        size = DTYPES[self.dtype(operand)].itemsize
        bits = (_BANKS * _BANK_BYTES // size).bit_length() - 1
        return place + ((place >> bits) + (place >> bits + 5)) * max(1, _BANK_BYTES // size)

    def _offset(self, start: Value, ordinal: Value, order: Sequence[int], strides: Mapping[int, Value]) -> Value:
        """`start` plus the strides that lead to an element of the tile. `ordinal` counts from 1, in that order.

        No remainder is needed, since each quotient adds only the jump that its loop makes. All but the quotients is
        the same in every thread.
        """
        total = (start - strides[order[0]]) + ordinal.to(start.type) * strides[order[0]]
        for inner, outer in itertools.pairwise(order):
            is_whole = self.size[inner].eq(self.of_loop("tile", inner))
            inverse = select(is_whole, self.of_loop("tile_inverse", inner), self.of_loop("last_inverse", inner))
            quotient = elementwise("high_product", (ordinal, inverse.to("u32")), "u32")
            total += quotient.to(start.type) * (strides[outer] - strides[inner] * self.size[inner].to(start.type))
            ordinal = quotient + 1
        return total

    def _strides(self, operand: int) -> dict[int, Value]:
        """In the array."""
        known = {-1: self.index(self.kernel.accesses[operand].lanes == "vector")}
        given = {it: self.of_loop(f"stride_{operand}", it) for it in strided_loops(self.kernel, operand)}
        return dict.fromkeys(self.crossing.order, self.index(0)) | known | given

    def _crossed_vector(self, operand: int, place: Value) -> Place:
        """Places past the tile's end repeat its last vector."""
        width, start = self.crossing.width, super().address(operand, self.origin)
        ordinal = minimum(place + 1, self._count - (width - 1))
        first = self._offset(start, ordinal, self.crossing.order, self._strides(operand))
        return self.bits_at(operand, first, "vector" if width > 1 else "same")

    def _banks(self, operand: int, turn: int) -> list[Value]:
        """The turn and the thread have different bits of the place, so their paddings add up."""
        width = self.crossing.width
        first, start = self._padded(operand, self.thread * width), turn * self.schedule.threads * width
        return [first + (self._padded(operand, start) + lane) for lane in range(width)]

    def _move_in(self, places: Sequence[Value]) -> None:
        moves = [
            (n, turn, read_global(self._crossed_vector(n, place), self.crossing.width))
            for n in self.crossed("input")
            for turn, place in enumerate(places)
        ]
        self.builder.compute([bits for *_, bits in moves])
        if len(moves) > _LOADS_KEPT_TOGETHER and self.target.kind == "cuda":
            self.await_together([unpack(bits)[0].to("u32") for *_, bits in moves])
        for operand, turn, bits in moves:
            self._tiles[operand].write(self._banks(operand, turn), bits)

    def _move_out(self, places: Sequence[Value], computed: Value) -> None:
        for operand, (turn, place) in itertools.product(self.crossed("output"), enumerate(places)):
            bits = self._tiles[operand].read(self._banks(operand, turn), computed)
            target = self._crossed_vector(operand, place)
            write = functools.partial(write_global, self.builder, target, self.crossing.width, bits, self.target)
            self.builder.when(place < self._count, write)

    def _lane_offset(self, start: Value, ordinal: Value, lane: Operand, strides: Mapping[int, Value]) -> Value:
        order = direct_order(self.crossing)
        if self.crossing.direct_span > 1:
            return self._offset(start, ordinal + lane, order, strides)
        return self._offset(start, ordinal, order, strides) + strides[-1] * lane

    def address(self, operand: int, at: Mapping[int, Value], lane: Operand = 0) -> Value:
        return self._lane_offset(super().address(operand, self.origin), at[_IN_TILE], lane, self._strides(operand))

    def _lane_banks(self, operand: int, item: Item) -> list[Value]:
        """The tile is dense in the crossed order."""
        sizes, one = (self.size[it].to("u32") for it in self.crossing.order), constant(1, "u32")
        strides = dict(zip(self.crossing.order, itertools.accumulate(sizes, operator.mul, initial=one)))
        places = (self._lane_offset(one - 1, item.at[_IN_TILE], lane, strides) for lane in range(item.width))
        return [self._padded(operand, it) for it in places]

    def sweeps(self, again: bool) -> list[Sweep]:
        width, step = self.schedule.width, self.schedule.threads * self.schedule.width

        def sweep(turn: Turn, carried: Values) -> Values:
            def body(start: Value, running: Values) -> Values | None:
                ordinals = [start + self.thread * width + (n * step + 1) for n in range(self.schedule.unroll)]
                last = self._count - (width - 1)
                return turn([Item({_IN_TILE: minimum(it, last)}, width, it <= last) for it in ordinals], running)

            return self.builder.loop(0, self._count, step * self.schedule.unroll, body, carried)

        return [sweep]

    def _loaded_words(self, values: Values, items: Sequence[Item]) -> Iterator[Value]:
        direct = (it for it in leaves(values) if it.op == "element" and it.attr not in self._tiles)
        return super()._loaded_words([*direct], items)

    def load(self, operand: int, item: Item) -> Value:
        if operand not in self._tiles:
            return super().load(operand, item)
        return widen(self._tiles[operand].read(self._lane_banks(operand, item), self._filled), self.dtype(operand))

    def store(self, operand: int, item: Item, value: Value) -> None:
        if operand not in self._tiles:
            super().store(operand, item, value)
            return
        bits = pack([narrow(it, self.dtype(operand), self.target) for it in unpack(value)])
        self.builder.when(item.valid, lambda: self._tiles[operand].write(self._lane_banks(operand, item), bits))


class CpuTiles(_Tiled, CpuNest):
    """A workgroup takes several tiles. Each lies on the stack in the direct order, and squares turn in registers."""

    def build(self) -> None:
        length = tile_capacity(self.schedule, self.crossing)
        self._tiles = {n: Stack(self.builder, f"tile{n}", bits_type(self.dtype(n)), length) for n in self.crossed()}
        self._across, self._pitch = self.crossing.order[0], self.of_loop("tile", -1)
        self.split = self.group()
        self.builder.loop(*self._chunk(self.parameter("slots"), "chunk"), 1, self._one_tile)

    def _one_tile(self, number: Value, carried: Values) -> None:
        self.enter_tile(number + 1)
        following, slots = self.origin, self.kernel.formula.slots
        self.enter_tile(number)
        self._distances = [self.address(n, following) - self.address(n, self.origin) for n in range(len(slots))]
        self._distance_of_binding = {
            slot.binding: distance
            for slot, access, distance in zip(slots, self.kernel.accesses, self._distances)
            if access.lanes == "vector"
        }
        self._each_square("input", self._square_in)
        self._filled = self.builder.mark()
        self.compute_row()
        self._computed = self.builder.mark()
        self._each_square("output", self._square_out)

    def _each_square(self, role: str, move: Callable[[int, Value, Value, Value | None], None]) -> None:
        """`move` gets the operand, where the square starts across and along the lines, and its active lanes."""
        side, size = self.crossing.width, self.size[self._across]
        whole = size - size % side

        def squares(operand: int, along: Value, carried: Values) -> None:
            self.builder.loop(0, whole, side, lambda across, _: move(operand, across, along, None))

        def rest(operand: int, along: Value, carried: Values) -> None:
            move(operand, whole, along, minimum(size - whole, side - 1))

        # The rest has a loop of its own. Where an axis is short it is all there is, and must not pay for the other.
        for operand in self.crossed(role):
            for body, is_needed in ((squares, whole > 0), (rest, size > whole)):
                self.builder.loop(0, select(is_needed, self.size[-1], 0), side, functools.partial(body, operand))

    def _vectors(self, operand: int, across: Value, along: Value) -> list[Place]:
        """Those of a square in the array. Beyond the tile's end they repeat the last one."""
        start = self.address(operand, self.origin) + across
        stride, last = self.parameter(f"stride_{operand}_{loop_name(-1)}"), self.size[-1] - 1
        steps = (minimum(along + n, last) for n in range(self.crossing.width))
        return [self.bits_at(operand, start + it * stride, "vector") for it in steps]

    def _fetch_next(self, operand: int, vectors: Sequence[Place], purpose: str) -> None:
        """The same places of the next tile. A tile has more lines than the hardware follows."""
        distance = self._distances[operand]
        for place in vectors:
            self.prefetch(place, Item({}, self.crossing.width), distance, purpose)

    def _look_ahead(self, place: Place, item: Item, purpose: str) -> None:
        if (distance := self._distance_of_binding.get(place.buffer.binding)) is not None:
            self.prefetch(place, item, distance, purpose)

    def _square_in(self, operand: int, across: Value, along: Value, active: Value | None) -> None:
        side, vectors = self.crossing.width, self._vectors(operand, across, along)
        self._fetch_next(operand, vectors, "read")
        for n, line in enumerate(transposed([read_memory(it, side, active) for it in vectors])):
            self._tiles[operand].write((across + n) * self._pitch + along, line)

    def _square_out(self, operand: int, across: Value, along: Value, active: Value | None) -> None:
        side, tile = self.crossing.width, self._tiles[operand]
        lines = [tile.read((across + n) * self._pitch + along, side, self._computed) for n in range(side)]
        self._fetch_next(operand, self._vectors(operand, across, along), "write")
        # The last real vector overwrites those that repeat its place.
        for place, bits in reversed([*zip(self._vectors(operand, across, along), transposed(lines))]):
            write_memory(self.builder, place, side, active, bits, self.target)

    def sweeps(self, again: bool) -> list[Sweep]:
        def sweep(turn: Turn, carried: Values) -> Values:
            def one_line(line: Value, running: Values) -> Values:
                def at(position: Value) -> Mapping[int, Value]:
                    moved = {self._across: self.origin[self._across] + line, -1: self.origin[-1] + position}
                    return self.origin | moved | {_IN_TILE: line * self._pitch + position}

                return self._run(self.index(0), self.size[-1], at, turn, running)

            return self.builder.loop(0, self.size[self._across], 1, one_line, carried)

        return [sweep]

    def load(self, operand: int, item: Item) -> Value:
        if operand not in self._tiles:
            return super().load(operand, item)
        return widen(self._tiles[operand].read(item.at[_IN_TILE], item.width, self._filled), self.dtype(operand))

    def store(self, operand: int, item: Item, value: Value) -> None:
        if operand not in self._tiles:
            super().store(operand, item, value)
            return
        bits = broadcast(narrow(value, self.dtype(operand), self.target), item.width)
        self._tiles[operand].write(item.at[_IN_TILE], bits)
