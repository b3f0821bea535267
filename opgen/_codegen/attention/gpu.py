"""What attention's kernels for GPUs share."""

from opgen_runtime._devices import Target
from opgen_runtime._problems import MIXTURES
from opgen_runtime._schedule import MERGED_ELEMENTS, Kernel

from ..._lower import Operand, Value, minimum, widen
from ..gpu_memory import read_global, write_global
from ..gpu_team import shuffle
from ..nest import Place, Stage
from ..statements import Values
from .base import Attention, Row
from .softmax import Partial, merged


class GpuAttention(Attention):
    def __init__(self, kernel: Kernel, target: Target, stage: Stage) -> None:
        super().__init__(kernel, target, stage)
        self.thread = Value("thread", (), "u32", self.schedule.threads)
        self.lane = self.thread & target.lanes - 1

    def read(self, place: Place, width: int = 1) -> Value:
        return widen(read_global(place, width), place.dtype)

    def write(self, place: Place, value: Value) -> None:
        write_global(self.builder, place, value.lanes, value, self.target)

    def store_sums(self, row: Row, split: Value, element: Value, sums: Value, total: Value) -> None:
        """Several must be a vector of y."""
        is_inside = element < self.depth(MIXTURES) if self.schedule.ragged else None
        self.builder.when(
            is_inside, lambda: self.write(self.sums_place(row, split, element), sums * self.factor(total))
        )

    def merged_across(self, own: list[Partial], low_bit: Operand, high_bit: Value) -> list[Partial]:
        """With those of the lanes whose numbers differ in these bits."""

        def exchange(bit: Value, fields: Values) -> Values:
            theirs = [shuffle(it, 1 << bit, self.target.lanes) for it in fields]
            return [field for pair in zip(partials(fields), partials(theirs)) for field in merged(*pair)]

        return partials(self.builder.loop(low_bit, high_bit, 1, exchange, [field for it in own for field in it]))

    def merge(self) -> None:
        """A team of threads shares the chunks of a few elements."""
        bits, pieces = self.parameter("merging_team"), self.head_size // MERGED_ELEMENTS
        thread = self.group() * self.schedule.threads + self.thread.to(self.index_type)
        member, number = thread & (1 << bits) - 1, (thread >> bits) // pieces
        row = self.numbered_row(minimum(number, self.parameter("all_rows") - 1))
        element = (thread >> bits) % pieces * MERGED_ELEMENTS
        (whole,) = self.merged_across([self.merged_chunks(row, element, member, 1 << bits)], 0, bits.to("u32"))
        is_spokesman = member.eq(0) & (number < self.parameter("all_rows"))
        self.builder.when(is_spokesman, lambda: self.store_merged(row, element, whole))


def partials(fields: Values) -> list[Partial]:
    return [Partial(*fields[start : start + 3]) for start in range(0, len(fields), 3)]
