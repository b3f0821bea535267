"""What attention's kernels for GPUs share."""

import functools
from collections.abc import Callable, Iterable

from opgen_runtime._devices import Target
from opgen_runtime._problems import MIXTURES
from opgen_runtime._schedule import MERGED_ELEMENTS, Kernel

from ..._lower import Operand, Value, constant, minimum, parameter, select, widen
from ..addressing import Place
from ..gpu_memory import read_global, write_global
from ..gpu_team import shuffle
from ..nest import Stage
from ..statements import Values
from .base import Attention, Row
from .softmax import Partial, merged

# A thread loads so many chunks' partial results before it waits for the first.
_CHUNKS_AT_ONCE = 4


class GpuAttention(Attention):
    def __init__(self, kernel: Kernel, target: Target, stage: Stage) -> None:
        super().__init__(kernel, target, stage)
        self.thread = Value("thread", (), "u32", self.schedule.threads)
        self.lane = self.thread & target.lanes - 1

    def read(self, place: Place, width: int = 1) -> Value:
        return widen(read_global(place, width), place.dtype)

    def write(self, place: Place, value: Value) -> None:
        write_global(self.builder, place, value.lanes, value, self.target)

    def keys_of(self, split: Value) -> tuple[Value, Value]:
        """The splits take the blocks of keys in turn, so that all have work in a cache that is mostly masked."""
        return split * self.parameter("chunk"), self.parameter("keys")

    def key_step(self, block: Operand) -> Value:
        """From one of a unit's blocks to its next."""
        return self.parameter("splits") * block if self.stage == "partial" else self.index(block)

    def store_sums(self, row: Row, split: Value, element: Value, sums: Value, total: Value) -> None:
        """Several must be a vector of y."""
        is_inside = element < self.depth(MIXTURES) if self.schedule.ragged else None
        self.builder.when(
            is_inside, lambda: self.write(self.sums_place(row, split, element), sums * self.factor(total))
        )

    def from_lane(self, value: Value, distance: int) -> Value:
        """Of the lane whose number differs in these bits.

        AMD's compiler has other instructions for a distance that it knows, which could not be checked in an emulator.
        """
        hidden = parameter("zero", "u32") if self.target.kind == "rocm" else constant(0, "u32")
        return shuffle(value, hidden + distance, self.target.lanes)

    def across(self, value: Value, distances: Iterable[int], combine: Callable[[Value, Value], Value]) -> Value:
        """Combined among the lanes whose numbers differ in these bits."""
        for distance in distances:
            value = combine(value, self.from_lane(value, distance))
        return value

    def merged_across(self, own: list[Partial], low_bit: Operand, high_bit: Value) -> list[Partial]:
        """With those of the lanes whose numbers differ in these bits."""

        def exchange(bit: Value, fields: Values) -> Values:
            theirs = [shuffle(it, 1 << bit, self.target.lanes) for it in fields]
            return [field for pair in zip(partials(fields), partials(theirs)) for field in merged(*pair)]

        return partials(self.builder.loop(low_bit, high_bit, 1, exchange, [field for it in own for field in it]))

    def merged_chunks(self, row: Row, element: Value, first: Operand, step: Operand) -> Partial:
        splits, nothing = self.parameter("splits"), self.nothing(MERGED_ELEMENTS)

        def chunk(split: Value) -> Partial:
            fields = zip(self.chunk(row, minimum(split, splits - 1), element), nothing)
            return Partial(*(select(split < splits, *it) for it in fields))

        def some(split: Value, so_far: Values) -> Values:
            chunks = [chunk(split + step * it) for it in range(_CHUNKS_AT_ONCE)]
            return functools.reduce(merged, chunks, Partial(*so_far))

        return Partial(*self.builder.loop(first, splits, step * _CHUNKS_AT_ONCE, some, nothing))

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
