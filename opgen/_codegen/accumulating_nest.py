"""Sums at indices, as `opgen_runtime._schedule.accumulating` divides them."""

import functools

from opgen_runtime._errors import Unimplemented
from opgen_runtime._schedule import atomic_width

from .._lower import Value, minimum, unpack, widen
from .addressing import Item, Place, both
from .cpu_memory import read_memory
from .cpu_nest import CpuNest
from .gpu_memory import add_to_global
from .gpu_nest import GpuNest
from .nest import Sweep, Turn
from .statements import Values

_LINES_AHEAD = 4


class CpuAccumulating(CpuNest):
    """A workgroup has the same stretch of each line in a band."""

    def sweeps(self, again: bool) -> list[Sweep]:
        stretches, chunk, stretch = map(self.parameter, ("splits", "chunk", "stretch"))
        length, begin, low = self.extent(-1), self.split // stretches * chunk, self.split % stretches * stretch
        end = minimum(begin + chunk, self.parameter("slots"))

        def by_lines(turn: Turn, carried: Values) -> Values:
            one_line = self._line_sweep(turn, lambda line: (low, minimum(low + stretch, length)))
            if self.kernel.swept_rank == 1:
                return one_line(self.index(0), {}, carried) or ()
            return self.each_line(begin // length, end // length, one_line, carried)

        return [by_lines]

    def read(self, place: Place, item: Item) -> Value:
        """The hardware does not follow a stream that leaps from one line's stretch to the next."""
        self.prefetch(place, item, _LINES_AHEAD * self.extent(-1), "read")
        return super().read(place, item)

    def write(self, place: Place, item: Item, value: Value) -> None:
        so_far = read_memory(place, item.width, item.active, after=(self.builder.mark(),))
        super().write(place, item, widen(so_far, place.dtype) + value)


class GpuAccumulating(GpuNest):
    def write(self, place: Place, item: Item, value: Value) -> None:
        if self.target.kind == "vulkan" and place.dtype != "s32":
            raise Unimplemented(f"Vulkan cannot add {place.dtype} at indices, since it has no atomic sums of that type")
        values = unpack(value) * (item.width // value.lanes)
        widest = atomic_width(self.kernel.formula, self.target)
        step = 1 if item.width % widest else widest

        def add() -> None:
            for lane in range(0, item.width, step):
                own = place._replace(address=functools.partial(lambda first, _: place.address(first), lane))
                add_to_global(self.builder, own, values[lane : lane + step], self.target, widest > 1)

        self.builder.when(both(self.row_exists, item.valid), add)
