"""A GPU's map in bands: a thread keeps its place in a plane, and steps from plane to plane along the slowest loop.

What is the same in every plane, such as where a window's taps lie or a channel's factors, is then worked out once.
"""

from .._lower import Value, minimum, select
from .addressing import Item
from .gpu_nest import GpuNest
from .nest import Sweep, Turn
from .statements import Values


class GpuBandNest(GpuNest):
    def sweeps(self, again: bool) -> list[Sweep]:
        """The planes of a band lie apart, so that the threads which run together cover one stretch of memory."""
        slowest, bands, count = self.swept_loops[0], self.parameter("splits"), self.schedule.unroll
        own, end = self.body_item(self.split * self.schedule.threads + self.member, None), self.extent(slowest)

        def item(plane: Value, valid: Value | None) -> Item:
            return own._replace(at={**own.at, slowest: plane}, valid=valid)

        def sweep(turn: Turn, carried: Values) -> Values:
            def body(first: Value, running: Values) -> Values | None:
                later = [first + bands * place for place in range(1, count)]
                return turn([item(first, None), *(item(minimum(it, end - 1), it < end) for it in later)], running)

            band = own.at[slowest]
            return self.builder.loop(select(band < bands, band, end), end, bands * count, body, carried)

        return [sweep]
