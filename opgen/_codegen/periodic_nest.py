"""A map over short lines on a CPU: packed operands are one long line, so that vectors stay full."""

from collections.abc import Mapping

from opgen_runtime._schedule import PERIODIC_SPAN

from .._lower import Value, bits_type, maximum, minimum, widen
from .addressing import Item
from .cpu_memory import as_index
from .cpu_nest import CpuNest
from .listing import mlir_type
from .nest import Sweep, Turn
from .statements import Values

# The coordinate that counts from the start of a span.
PHASE = 0


class PeriodicNest(CpuNest):
    """An operand that all lines share is repeated on the stack for a span of whole lines, and read from there."""

    def _repeats(self, operand: int) -> Value:
        type = mlir_type(bits_type(self.kernel.formula.slots[operand].dtype))
        return Value("shared", (), f"memref<{PERIODIC_SPAN + self.schedule.width}x{type}>", f"repeats_{operand}")

    def _repeat(self, operand: int, end: Value) -> None:
        def one_column(column: Value, carried: Values) -> None:
            item = Item({-1: column}, 1)
            bits, repeats = self.read(self.places(operand, item)[0], item), self._repeats(operand)
            self.builder.loop(
                column, end, self.extent(-1), lambda at, _: self.builder.effect("store", bits, repeats, as_index(at))
            )

        self.builder.loop(0, self.extent(-1), 1, one_column)

    def load(self, operand: int, item: Item) -> Value:
        if self.kernel.accesses[operand].lanes != "periodic":
            return super().load(operand, item)
        dtype, place = self.kernel.formula.slots[operand].dtype, (self._repeats(operand), as_index(item.at[PHASE]))
        return widen(Value("load_whole", place, bits_type(dtype), lanes=item.width), dtype)

    def sweeps(self, again: bool) -> list[Sweep]:
        slots = self.parameter("slots")
        begin, end = self._chunk(slots, "chunk")
        span = self.index(PERIODIC_SPAN) // self.extent(-1) * self.extent(-1)

        def by_spans(turn: Turn, carried: Values) -> Values:
            def one_span(start: Value, running: Values) -> Values:
                def at(phase: Value) -> Mapping[int, Value]:
                    return {-1: start + phase, PHASE: phase}

                return self._run(maximum(begin - start, 0), minimum(end - start, span), at, turn, running)

            for operand, access in enumerate(self.kernel.accesses):
                if access.lanes == "periodic":
                    self._repeat(operand, minimum(span, slots))
            return self.builder.loop(begin // span * span, end, span, one_span, carried)

        return [by_spans]
