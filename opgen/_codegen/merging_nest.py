"""Between the two sweeps of split columns, a workgroup combines all partial results of one vector of columns.

Otherwise every workgroup of the second sweep would do so, and only a few chunks with narrow tiles could be afforded.
"""

from opgen_runtime._devices import Target
from opgen_runtime._schedule import Kernel

from .._lower import Arithmetic, Value
from .gpu_nest import GpuNest


class MergingNest(GpuNest):
    is_one_team = True

    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic) -> None:
        super().__init__(kernel, target, arithmetic, "finish")

    def tile_and_split(self) -> tuple[Value, Value]:
        return Value("group", (), "u32").to(self.index_type) + self.parameter("first_group"), self.index(0)

    def compute_row(self) -> None:
        """The team's exchange comes between all reads and the write."""
        (only,) = self.arithmetic.passes
        self.store_partial(self._reduce(only, ()))
