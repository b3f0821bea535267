"""A GPU's sum of `where(position < count, term, 0)` down columns, which stops at the count."""

import functools

from .._lower import maximum, minimum, unpack
from .gpu_nest import GpuNest
from .nest import Sweep


class BoundedNest(GpuNest):
    def sweeps(self, again: bool) -> list[Sweep]:
        """The terms are still masked, so a thread's columns may run on to the largest of their counts."""
        (term,) = self.arithmetic.passes[0].terms
        (counts,) = self.evaluate([term.args[0].args[1]], self.body_item(self.index(0), None))
        end = minimum(maximum(functools.reduce(maximum, unpack(counts)), 0), self.parameter("slots").to(counts.type))
        return [self._sweep(self.index(0), end.to(self.index_type), self.schedule.unroll, self.body_item)]
