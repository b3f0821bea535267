"""Columns with crossed operands: a slot is a stretch of a column, and a thread turns its block in registers."""

import abc
import functools
from collections.abc import Iterator, Mapping, Sequence

from .._lower import Operand, Value, bits_type, broadcast, leaves, minimum, narrow, pack, unpack, widen
from .addressing import Item, Place
from .cpu_memory import transposed
from .cpu_nest import CpuNest
from .gpu_nest import GpuNest
from .nest import Nest
from .statements import Values
from .unrolled_nest import UNROLLED, UnrolledNest


class _CrossedColumns(UnrolledNest):
    @abc.abstractmethod
    def turned(self, vectors: Values) -> Values:
        """A vector for each lane of these."""

    @abc.abstractmethod
    def to_store(self, value: Value, dtype: str) -> tuple[Value, str]:
        """What to turn for a store, and the type to store it as."""

    @property
    def turns(self) -> int:
        assert self.kernel.crossing
        return self.kernel.crossing.width

    def address(self, operand: int, at: Mapping[int, Value], lane: Operand = 0) -> Value:
        if UNROLLED in at and -1 in at:
            at = {**at, -1: at[-1] * self.turns + at[UNROLLED]}
        return super().address(operand, at, lane)

    def _is_crossed(self, operand: int) -> bool:
        return self.kernel.accesses[operand].lanes == "crossed"

    def _stretches(self, operand: int, item: Item) -> tuple[list[Place], Item]:
        """Of each of the item's columns, and an item as long as they are. Idle lanes repeat the last active one."""
        first = self.part(item, 0)
        (place,) = self.places(operand, first)

        def stretch(lane: Operand) -> Place:
            return place._replace(lanes="vector", address=lambda _: place.address(lane))

        lanes = (n if item.active is None else minimum(item.active - 1, n) for n in range(item.width))
        return [*map(stretch, lanes)], first._replace(width=self.turns, active=None)

    def _block(self, operand: int, item: Item) -> list[Value]:
        places, whole = self._stretches(operand, item)
        return [self.read(it, whole) for it in places]

    @functools.cached_property
    def _blocks(self) -> dict[tuple[int, Value], Values]:
        """The turned ones, by the operand and the slot."""
        return {}

    def load(self, operand: int, item: Item) -> Value:
        if not self._is_crossed(operand):
            return super().load(operand, item)
        if (key := (operand, item.at[-1])) not in self._blocks:
            self._blocks[key] = self.turned(self._block(operand, item))
        return widen(self._blocks[key][item.at[UNROLLED].attr], self.kernel.formula.slots[operand].dtype)

    def store_computed(self, operands: Sequence[int], items: Sequence[Item], computed: Sequence[Values]) -> None:
        for place, operand in enumerate(operands):
            for start in range(0, len(items), self.turns) if self._is_crossed(operand) else ():
                places, whole = self._stretches(operand, items[start])
                values, dtypes = zip(
                    *(self.to_store(it[place], places[0].dtype) for it in computed[start:][: self.turns])
                )
                # The last active lane overwrites idle ones.
                for stretch, vector in reversed([*zip(places, self.turned(values))]):
                    self.write(stretch._replace(dtype=dtypes[0]), whole, vector)
        others = [place for place, n in enumerate(operands) if not self._is_crossed(n)]
        Nest.store_computed(
            self, [operands[it] for it in others], items, [[own[it] for it in others] for own in computed]
        )


class GpuCrossedColumns(_CrossedColumns, GpuNest):
    def turned(self, vectors: Values) -> Values:
        return [pack(it) for it in zip(*map(unpack, vectors))]

    def to_store(self, value: Value, dtype: str) -> tuple[Value, str]:
        return value, dtype

    def _loaded_words(self, values: Values, items: Sequence[Item]) -> Iterator[Value]:
        yield from super()._loaded_words(values, items)
        for operand in sorted({it.attr for it in leaves(values) if it.op == "element" and self._is_crossed(it.attr)}):
            for bits in (unpack(it)[0] for item in items[:: self.turns] for it in self._block(operand, item)):
                yield (bits.args[0] if bits.op == "convert" else bits).to("u32")


class CpuCrossedColumns(_CrossedColumns, CpuNest):
    def turned(self, vectors: Values) -> Values:
        return transposed(vectors)

    def to_store(self, value: Value, dtype: str) -> tuple[Value, str]:
        return broadcast(narrow(value, dtype, self.target), self.turns), bits_type(dtype)
