"""A GPU's sums of `where(position < count, term, 0)` down columns, which stop at the count."""

import functools

from .._lower import maximum, minimum, unpack
from .gpu_nest import GpuNest
from .nest import Sweep


class BoundedNest(GpuNest):
    def sweeps(self, again: bool) -> list[Sweep]:
        """The terms are still masked, so a thread's columns may run on to the largest of their counts."""
        bounds = [term.args[0].args[1] for term in self.arithmetic.passes[0].terms]
        counts = [lane for it in self.evaluate(bounds, self.body_item(self.index(0), None)) for lane in unpack(it)]
        end = minimum(maximum(functools.reduce(maximum, counts), 0), self.parameter("slots").to("s64"))
        return [self._sweep(self.index(0), end.to(self.index_type), self.schedule.unroll, self.body_item)]
