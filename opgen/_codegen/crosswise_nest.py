"""Kernels whose neighbouring threads or workgroups lie along another loop than the fastest."""

from .._lower import Value
from .gpu_nest import GpuNest


class CrosswiseMap(GpuNest):
    """Its slowest loop repeats a large operand. Workgroups that read one part of that run together, and so share it."""

    def tile_and_split(self) -> tuple[Value, Value]:
        repeats, group = self.extent(-self.kernel.swept_rank), self.group()
        return self.index(0), group % repeats * (self.parameter("splits") // repeats) + group // repeats


class CrosswiseNest(GpuNest):
    """Short columns whose results lie across them, so that neighbouring threads store neighbouring results."""

    def row_coordinates(self, row: Value) -> dict[int, Value]:
        """The second kept loop runs fastest."""
        others, width = [it for it in self.kernel.loop_numbers() if it > 0 and it != 2], self.row_width
        number = row // self.extent(2)
        at = self.coordinates(number, others, self.extent(1) // width)
        return at | {2: row - number * self.extent(2), 1: at[1] * width}
