"""A map over short or odd lines on a GPU: packed operands are one long line, so that accesses stay wide."""

from collections.abc import Mapping

from .._lower import Operand, Value, select
from .gpu_nest import GpuNest


class FlatNest(GpuNest):
    """An item's only coordinate is its place in that line."""

    @property
    def swept_loops(self) -> list[int]:
        return [-1]

    @property
    def line_length(self) -> Value:
        return self.parameter("length")

    def _next(self, at: Mapping[int, Value]) -> dict[int, Value]:
        """The coordinates of the next element. Counting on is cheaper than dividing again."""
        slowest, *others = at
        following, carry = {}, self.index(1)
        for loop in reversed(others):
            wraps = (at[loop] + carry).eq(self.extent(loop))
            following[loop], carry = select(wraps, 0, at[loop] + carry), wraps.to(self.index_type)
        return {slowest: at[slowest] + carry} | {loop: following[loop] for loop in others}

    def address(self, operand: int, at: Mapping[int, Value], lane: Operand = 0) -> Value:
        access = self.kernel.accesses[operand]
        if access.lanes == "vector" or access.uniform:
            return super().address(operand, at, lane)
        assert isinstance(lane, int)
        coordinates = dict(sorted(self.coordinates(at[-1], super().swept_loops).items()))
        for _ in range(lane):
            coordinates = self._next(coordinates)
        return super().address(operand, coordinates)
