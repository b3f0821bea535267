"""Short columns whose results lie across them, so that neighbouring threads store neighbouring results."""

from .._lower import Value
from .gpu_nest import GpuNest


class CrosswiseNest(GpuNest):
    def row_coordinates(self, row: Value) -> dict[int, Value]:
        """The second kept loop runs fastest."""
        others, width = [it for it in self.kernel.loop_numbers() if it > 0 and it != 2], self.row_width
        number = row // self.extent(2)
        at = self.coordinates(number, others, self.extent(1) // width)
        return at | {2: row - number * self.extent(2), 1: at[1] * width}
