"""Between the two sweeps of split columns, a workgroup combines all partial results of one vector of columns.

Otherwise every workgroup of the second sweep would do so, and only a few chunks with narrow tiles could be afforded.
"""

from .._lower import Value
from .gpu_nest import GpuNest


class MergingNest(GpuNest):
    def tile_and_split(self) -> tuple[Value, Value]:
        return self.group(), self.index(0)

    def compute_row(self) -> None:
        """The team's exchange comes between all reads and the write."""
        (only,) = self.arithmetic.passes
        self.store_partial(self._reduce(only, ()))
