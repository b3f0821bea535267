"""Operands that lie in short tuples: whole tuples are moved as a vector, and their parts are items of their own."""

import abc
import functools
from collections.abc import Mapping, Sequence

from opgen_runtime._schedule import Member, Tuples, loop_name

from .._lower import Operand, State, Value, bits_type, broadcast, narrow, pack, unpack, widen
from .addressing import Item, Place
from .band_nest import BandNest
from .cpu_nest import CpuNest
from .gpu_nest import GpuNest
from .statements import Values
from .unrolled_nest import UNROLLED, UnrolledNest

_ROWS_AHEAD = 4


class _Tuples(UnrolledNest):
    @abc.abstractmethod
    def part_of(self, vector: Value, part: int) -> Value:
        """That element of each of a vector's tuples."""

    @abc.abstractmethod
    def joined(self, parts: Values, dtype: str) -> tuple[Value, str]:
        """The vector of tuples to store for these parts, and the type to store it as."""

    @property
    def tuples(self) -> Tuples:
        assert self.kernel.tuples
        return self.kernel.tuples

    @functools.cached_property
    def _members(self) -> dict[int, Member]:
        return {it.operand: it for it in self.tuples.members}

    @property
    def turns(self) -> int:
        return self.tuples.size if self.tuples.loop else 1

    def address(self, operand: int, at: Mapping[int, Value], lane: Operand = 0) -> Value:
        """A member's is that of its tuple. Those of one array share it, and so their loads."""
        if operand in self._members:
            size = self.tuples.size
            return super().address(self._members[operand].base, {**at, -1: at[-1] * size}, lane * size)
        address = super().address(operand, at, lane)
        if operand in self.tuples.moving and at[UNROLLED].attr:
            address += at[UNROLLED] * self.parameter(f"stride_{operand}_unrolled")
        return address

    def places(self, operand: int, item: Item) -> list[Place]:
        return [it._replace(lanes="tuples") if operand in self._members else it for it in super().places(operand, item)]

    def _in_elements(self, item: Item) -> Item:
        size = self.tuples.size
        return item._replace(width=item.width * size, active=None if item.active is None else item.active * size)

    def read(self, place: Place, item: Item) -> Value:
        if place.lanes == "tuples":
            place, item = place._replace(lanes="vector"), self._in_elements(item)
        return super().read(place, item)  # type: ignore[safe-super]

    def _part(self, operand: int, item: Item) -> int:
        return self._members[operand].first + self._members[operand].step * item.at[UNROLLED].attr

    def load(self, operand: int, item: Item) -> Value:
        if operand not in self._members:
            return super().load(operand, item)
        (place,) = self.places(operand, item)
        return widen(self.part_of(self.read(place, item), self._part(operand, item)), place.dtype)

    def store(self, operand: int, item: Item, value: Value) -> None:
        """A member's other parts are stored in another sweep."""
        if operand not in self._members:
            super().store(operand, item, value)
            return
        (place,), part = self.places(operand, item), self._part(operand, item)
        self.write(place._replace(lanes="strided", address=lambda lane: place.address(lane) + part), item, value)

    def store_computed(self, operands: Sequence[int], items: Sequence[Item], computed: Sequence[Values]) -> None:
        apart = {it.base for it in self.tuples.members if it.operand not in operands}
        whole = [n for n in operands if n in self._members and self._members[n].base not in apart]
        for base in dict.fromkeys(self._members[n].base for n in whole):
            for start in range(0, len(items), self.turns):
                parts = {
                    self._part(n, items[turn]): computed[turn][operands.index(n)]
                    for n in whole
                    for turn in range(start, start + self.turns)
                    if self._members[n].base == base
                }
                (place,) = self.places(base, items[start])
                vector, dtype = self.joined([parts[it] for it in sorted(parts)], place.dtype)
                self.write(place._replace(lanes="vector", dtype=dtype), self._in_elements(items[start]), vector)
        others = [place for place, n in enumerate(operands) if n not in whole]
        super().store_computed([operands[it] for it in others], items, [[own[it] for it in others] for own in computed])


class GpuTuples(_Tuples, GpuNest):
    def part_of(self, vector: Value, part: int) -> Value:
        return pack(unpack(vector)[part :: self.tuples.size])

    def joined(self, parts: Values, dtype: str) -> tuple[Value, str]:
        """Neighbours of one type are left for the store to round, which may take one instruction for two."""
        lanes = [lane for lanes in zip(*map(unpack, parts)) for lane in lanes]
        if len({it.type for it in parts}) == 1:
            return pack(lanes), dtype
        return pack([narrow(it, dtype, self.target) for it in lanes]), bits_type(dtype)


def _mixed(first: Value, second: Value, order: Sequence[int]) -> Value:
    return Value("mixed", (first, second), first.type, tuple(order), len(order))


class CpuTuples(_Tuples, CpuNest):
    def store_all(self, stores: Mapping[int, Value], items: Sequence[Item], state: State = ()) -> None:
        """Short rows may lie far apart, where the hardware does not follow. So a later row's inputs are fetched."""
        inputs = {it.base for it in self.tuples.members if self.kernel.formula.slots[it.operand].role == "input"}
        for operand in sorted(inputs) if state and UNROLLED in items[0].at else ():
            distance = self.parameter(f"stride_{operand}_{loop_name(1)}") * _ROWS_AHEAD
            (place,) = self.places(operand, items[0])
            self.prefetch(place._replace(lanes="vector"), self._in_elements(items[0]), distance, "read")
        super().store_all(stores, items, state)

    def part_of(self, vector: Value, part: int) -> Value:
        return _mixed(vector, vector, range(part, vector.lanes, self.tuples.size))

    def joined(self, parts: Values, dtype: str) -> tuple[Value, str]:
        width, size = self.schedule.width, self.tuples.size
        bits = [broadcast(narrow(it, dtype, self.target), width) for it in parts]
        while len(bits) > 2:
            pairs = zip(bits[::2], [*bits[1::2], bits[-1]])
            bits = [_mixed(first, second, range(2 * first.lanes)) for first, second in pairs]
        order = [n % size * width + n // size for n in range(size * width)]
        return _mixed(bits[0], bits[1], order), bits_type(dtype)


class BandsOfTuples(CpuTuples, BandNest):
    """As in the gradient of a pooling with a stride of two."""
