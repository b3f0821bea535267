"""Where a kernel's operands lie, and how an item of each is loaded and stored."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from opgen_runtime._arrays import DTYPES
from opgen_runtime._devices import Target
from opgen_runtime._problems import WRITTEN
from opgen_runtime._schedule import Kernel, inverted_loops, loop_name, strided_loops

from .._lower import (
    Arithmetic,
    Operand,
    State,
    Value,
    bits_type,
    call,
    constant,
    elementwise,
    narrow,
    parameter,
    select,
    substitute,
    widen,
)
from .statements import Builder


class Item(NamedTuple):
    """`width` neighbours along the inner loop, starting at `at`, a coordinate for each loop.

    Where `valid` is false an item may be read but not counted or written. On a CPU, only the first
    `active` lanes touch memory.
    """

    at: Mapping[int, Value]
    width: int
    valid: Value | None = None
    active: Value | None = None
    # Whether a second sweep is reading it, after which nothing will.
    last_use: bool = False
    # Whether its costly values are kept from sweep to sweep.
    stashed: bool = False


class Buffer(NamedTuple):
    binding: int
    writable: bool


class Place(NamedTuple):
    """Where an item's elements are. `address(lane)` counts elements of `dtype`."""

    buffer: Buffer
    dtype: str
    lanes: str
    address: Callable[[Operand], Value]


def both(first: Value | None, second: Value | None) -> Value | None:
    return second if first is None else first if second is None else first & second


class Addressing(abc.ABC):
    """A subclass says how vectors and memory work on its kind of device."""

    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, index_type: str) -> None:
        self.kernel, self.schedule, self.target = kernel, kernel.schedule, target
        self.arithmetic, self.index_type, self.builder = arithmetic, index_type, Builder()
        self.inner = 1 if self.schedule.column else -1
        self.row_width = self.schedule.width if self.schedule.column else 1
        self.written = {slot.binding for slot in kernel.formula.slots if slot.role in WRITTEN}
        # Where there are tallies: the number of the band, and that of the row within it.
        self.band: Value
        self.turn: Value

    @abc.abstractmethod
    def read(self, place: Place, item: Item) -> Value:
        """The bits."""

    @abc.abstractmethod
    def write(self, place: Place, item: Item, value: Value) -> None:
        """Round and store."""

    @abc.abstractmethod
    def each_lane(self, width: int, value: Callable[[Operand], Value]) -> Value:
        """A vector from a function of the lane number."""

    @abc.abstractmethod
    def lane_of(self, vector: Value, lane: Operand) -> Value:
        """What a vector holds in a lane that `each_lane` or `read` names."""

    def index(self, number: int) -> Value:
        return constant(number, self.index_type)

    def parameter(self, name: str) -> Value:
        return parameter(name, self.index_type)

    def extent(self, loop: int) -> Value:
        return self.parameter(f"extent_{loop_name(loop)}")

    def coordinates(self, number: Value, loops: Sequence[int], fastest: Value | None = None) -> dict[int, Value]:
        """Split a number over loops given from the slowest on. `fastest` overrides the last one's extent."""
        at = {}
        for loop in reversed(loops[1:]):
            extent = fastest if fastest is not None and loop == loops[-1] else self.extent(loop)
            if loop in inverted_loops(self.kernel) and extent.op != "constant":
                inverse, shift = (self.parameter(f"{part}_{loop_name(loop)}") for part in ("inverse", "shift"))
                # Without 64-bit integers, which a Vulkan device may lack. The shift is at least 31.
                quotient = elementwise("high_product", (number * 2, inverse), self.index_type) >> shift - 31
            else:
                quotient = number // extent
            at[loop], number = number - quotient * extent, quotient
        return at | dict.fromkeys(loops[:1], number)

    @property
    def swept_loops(self) -> list[int]:
        return self.kernel.loop_numbers()[self.kernel.kept_rank :]

    def row_coordinates(self, row: Value) -> dict[int, Value]:
        loops, width = self.kernel.loop_numbers()[: self.kernel.kept_rank], self.row_width
        if not self.kernel.formula.reduces:
            return {}
        if width == 1:
            return self.coordinates(row, loops)
        at = self.coordinates(row, loops, (self.extent(1) + (width - 1)) // width)
        return at | {1: at[1] * width}

    def address(self, operand: int, at: Mapping[int, Value], lane: Operand = 0) -> Value:
        """Slow loops are added first, so that their part is computed outside the fast ones."""
        access, address = self.kernel.accesses[operand], self.parameter(f"offset_{operand}")
        if access.follows is not None:
            distance = address - self.parameter(f"offset_{access.follows}")
            return Addressing.address(self, access.follows, at, lane) + distance
        strided = strided_loops(self.kernel, operand)
        if self.kernel.formula.slots[operand].role == "tally":
            address += self.band * self.parameter("length")
            at = {loop: it for loop, it in at.items() if loop < 0}
        for loop in self.kernel.loop_numbers():
            if loop not in at or (loop < 0 and access.uniform):
                continue
            moved = loop == self.inner and (isinstance(lane, Value) or lane != 0)
            coordinate, name = at[loop] + lane if moved else at[loop], f"{operand}_{loop_name(loop)}"
            if loop in strided:
                address += coordinate * self.parameter(f"stride_{name}")
            elif loop == self.inner and access.lanes == "vector":
                address += coordinate
            for block in (block for blocked, block in access.blocks if blocked == loop):
                address += coordinate // block * self.parameter(f"jump_{name}_{block}")
        return address

    def places(self, operand: int, item: Item) -> list[Place]:
        """One place; or one for each byte, if the operand is addressed in bytes."""
        slot, access = self.kernel.formula.slots[operand], self.kernel.accesses[operand]
        assert slot.binding is not None
        buffer = Buffer(slot.binding, slot.binding in self.written)
        lanes = "same" if item.width == 1 or (access.uniform and not self.schedule.column) else access.lanes
        if not access.bytewise:
            return [Place(buffer, slot.dtype, lanes, lambda lane: self.address(operand, item.at, lane))]
        return [
            Place(buffer, "u8", lanes, lambda lane, byte=byte: self.address(operand, item.at, lane) + byte)  # type: ignore[misc]
            for byte in range(DTYPES[slot.dtype].itemsize)
        ]

    def look_up(self, operand: int, item: Item, distance: Value) -> Value:
        """Lanes that share their distance are still read as one vector."""
        (place,), distance = self.places(operand, item), distance.to(self.index_type)
        if distance.lanes == 1:
            moved = place._replace(address=lambda lane: place.address(lane) + distance)
        else:
            moved = place._replace(lanes="strided", address=lambda n: place.address(n) + self.lane_of(distance, n))
        return widen(self.read(moved, item), place.dtype)

    def load(self, operand: int, item: Item) -> Value:
        slot = self.kernel.formula.slots[operand]
        if slot.role == "position":
            width = 1 if self.kernel.accesses[operand].lanes == "same" else item.width
            return self.each_lane(width, lambda lane: self.address(operand, item.at, lane)).to(
                self.arithmetic.index_type
            )
        bits, *others = (self.read(place, item).to(bits_type(slot.dtype)) for place in self.places(operand, item))
        for byte, more in enumerate(others, 1):
            bits |= more << 8 * byte
        return widen(bits, slot.dtype)

    def add_to_tally(self, operand: int, item: Item, value: Value) -> None:
        (place,) = self.places(operand, item)
        # The address is the same in every row, but what it holds is not.
        again = place._replace(address=lambda lane: place.address(lane) + call("hidden_zero", self.turn))
        so_far = widen(self.read(again, item), place.dtype)
        self.write(place, item, select(self.turn.eq(0), 0, so_far) + value)

    def store(self, operand: int, item: Item, value: Value) -> None:
        if self.kernel.formula.slots[operand].role == "tally":
            self.add_to_tally(operand, item, value)
            return
        if not self.kernel.accesses[operand].bytewise:
            self.write(self.places(operand, item)[0], item, value)
            return
        bits = narrow(value, self.kernel.formula.slots[operand].dtype, self.target)
        # NVIDIA's assembler takes a narrow store from a register that holds an f64 for a conversion.
        bits ^= parameter("zero", bits.type)
        for byte, place in enumerate(self.places(operand, item)):
            self.write(place, item, bits >> 8 * byte)

    def scatter(self, operand: int, item: Item, value: Value, distance: Value, inside: Value) -> None:
        """Lanes that share their distance are still written as one vector. To be added, they must not meet either."""
        (place,), distance = self.places(operand, item), distance.to(self.index_type)
        are_apart = place.lanes == "vector" if self.kernel.formula.accumulates else place.lanes != "same"
        if distance.lanes == inside.lanes == 1 and (are_apart or item.width == 1):
            moved = place._replace(address=lambda lane: place.address(lane) + distance)
            self.builder.when(inside, lambda: self.write(moved, item, value))
            return
        for lane in range(item.width):
            own, step, is_inside = (it if it.lanes == 1 else self.lane_of(it, lane) for it in (value, distance, inside))
            at = place.address(lane) + step
            single = place._replace(lanes="same", address=lambda _, at=at: at)  # type: ignore[misc]
            is_written = both(is_inside, None if item.active is None else item.active > lane)
            self.builder.when(is_written, functools.partial(self.write, single, item._replace(width=1), own))

    def evaluate(self, values: Sequence[Value], item: Item, state: State = ()) -> list[Value]:
        def replace(leaf: Value) -> Value:
            if leaf.op == "element":
                return self.load(leaf.attr, item)
            if leaf.op == "lookup":
                return self.look_up(leaf.attr, item, leaf.args[0])
            return state[leaf.attr] if leaf.op == "reduced" else leaf

        return substitute(values, replace)
