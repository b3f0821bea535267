"""Nests in which each item stands for a few, along a loop that is unrolled."""

import abc
import functools
from collections.abc import Sequence

from .addressing import Item
from .nest import Nest, Sweep, Turn
from .statements import Values

# The coordinate of that loop, which is a constant.
UNROLLED = 0


class UnrolledNest(Nest):
    """It comes before a device's nest among a class's bases."""

    @property
    @abc.abstractmethod
    def turns(self) -> int: ...

    def part(self, item: Item, turn: int) -> Item:
        return item._replace(at={**item.at, UNROLLED: self.index(turn)})

    def _parts(self, items: Sequence[Item]) -> list[Item]:
        return [self.part(it, turn) for it in items for turn in range(self.turns)]

    def resident_items(self) -> list[Item]:
        return self._parts(super().resident_items())  # type: ignore[safe-super]

    def sweeps(self, again: bool) -> list[Sweep]:
        def unrolling(sweep: Sweep, turn: Turn, carried: Values) -> Values:
            return sweep(lambda items, running: turn(self._parts(items), running), carried)

        return [functools.partial(unrolling, it) for it in super().sweeps(again)]  # type: ignore[safe-super]
