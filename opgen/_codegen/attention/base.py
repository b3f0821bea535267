"""What attention's kernels share: their rows and keys, the operands' addresses, and the merging of chunks."""

import abc
import math
from collections.abc import Mapping
from typing import NamedTuple

from opgen_runtime._devices import Target
from opgen_runtime._problems import KEYS, MASK, MIXTURES, QUERIES
from opgen_runtime._schedule import MERGED_ELEMENTS, Kernel, parameter_names, stride_name

from ..._lower import Operand, Value, constant, minimum, pack, parameter, select, typed, unpack, value_type
from ..addressing import Buffer, Place
from ..nest import Stage
from ..statements import Builder, Values
from .softmax import Partial, lowest, merged, normaliser


class Row(NamedTuple):
    """One that is not `valid` repeats the last row. `number` counts all rows, and `at` has the kept coordinates."""

    number: Value
    at: Mapping[int, Value]
    valid: Value
    last_key: Value


class Unit(NamedTuple):
    """A tile of the rows of one set of keys, and the keys from `begin` to `end` of the chunk `split`."""

    set: Value
    first_row: Value
    split: Value
    begin: Value
    end: Value
    valid: Value


def following(value: Value, token: Value) -> Value:
    """The same value. What is computed from it stays after the token, and within the token's branch."""
    return Value("cast", (value, token), value.type, "arith.bitcast", value.lanes)


class Attention(abc.ABC):
    """Builds one dispatch."""

    def __init__(self, kernel: Kernel, target: Target, stage: Stage) -> None:
        self.kernel, self.schedule, self.target, self.stage = kernel, kernel.schedule, target, stage
        self.builder, self.slots = Builder(), kernel.formula.slots
        self.index_type = "s64" if not target.is_gpu else "u64" if kernel.wide else "u32"
        self.dtype, self.head_size = self.slots[QUERIES].dtype, kernel.head_size
        self.type, self.is_causal = value_type(self.dtype), kernel.formula.options.is_causal
        self.has_mask, self.scale = len(self.slots) > MASK, parameter("scale", self.type)
        self._names = set(parameter_names(kernel))

    def build(self) -> None:
        (self.merge if self.stage == "finish" else self.attend)()

    @abc.abstractmethod
    def attend(self) -> None:
        """Take this workgroup's units through their keys."""

    @abc.abstractmethod
    def merge(self) -> None:
        """Store this workgroup's share of the result, from the chunks' partial results."""

    @abc.abstractmethod
    def read(self, place: Place, width: int = 1) -> Value:
        """Widened, and as a pack if there are several."""

    @abc.abstractmethod
    def write(self, place: Place, value: Value) -> None: ...

    def index(self, number: Operand) -> Value:
        return typed(number, self.index_type)

    def parameter(self, name: str) -> Value:
        return parameter(name, self.index_type)

    def group(self) -> Value:
        return Value("group", (), "u32").to(self.index_type) + self.parameter("first_group")

    def unit(self, number: Value, tile_rows: Operand) -> Unit:
        """The last tiles come first, since under a causal mask they take the longest."""
        units, tiles = self.parameter("units"), self.parameter("tiles")
        valid, number = number < units, minimum(number, units - 1)
        first_row, own = (tiles - 1 - number % tiles) * tile_rows, number // tiles
        split, begin, end = self.index(0), self.index(0), self.parameter("keys")
        if self.stage == "partial":
            own, split = own // self.parameter("splits"), own % self.parameter("splits")
            begin, end = self.keys_of(split)
        last = self.row(own, first_row + tile_rows - 1)
        return Unit(own, first_row, split, begin, minimum(end, last.last_key + 1), valid)

    def keys_of(self, split: Value) -> tuple[Value, Value]:
        begin = split * self.parameter("chunk")
        return begin, minimum(begin + self.parameter("chunk"), self.parameter("keys"))

    def set_coordinates(self, number: Value) -> dict[int, Value]:
        at = {}
        for loop in range(3, self.kernel.kept_rank):
            extent = self.parameter(f"extent_kept{loop}")
            at[loop], number = number % extent, number // extent
        return at | {self.kernel.kept_rank: number}

    def row(self, set: Value, place: Value) -> Row:
        rows, heads, last_key = self.parameter("rows"), self.parameter("extent_kept1"), self.parameter("keys") - 1
        own = minimum(place, rows - 1)
        at = self.set_coordinates(set) | {2: own // heads, 1: own % heads}
        return Row(set * rows + own, at, place < rows, minimum(at[2], last_key) if self.is_causal else last_key)

    def place(self, operand: int, at: Mapping[int, Value], key: Value | None = None, element: Operand = 0) -> Place:
        """Slow loops are added first, so that their part is computed outside the fast ones."""
        slot, lanes, address = (
            self.slots[operand],
            self.kernel.accesses[operand].lanes,
            self.parameter(f"offset_{operand}"),
        )
        for loop, coordinate in [*sorted(at.items(), reverse=True), *([] if key is None else [(-3, key)])]:
            if (name := stride_name(operand, loop)) in self._names:
                address += coordinate * self.parameter(name)
        name = stride_name(operand, -2 if operand in (QUERIES, KEYS) else -1)
        step = self.parameter(name) if name in self._names else self.index(1)
        assert slot.binding is not None
        buffer = Buffer(slot.binding, slot.binding == self.slots[MIXTURES].binding)
        return Place(buffer, slot.dtype, lanes, lambda lane: address + step * element + step * lane)

    def depth(self, operand: int) -> Value:
        """The size of the operand's heads."""
        name = "depth" if operand in (QUERIES, KEYS) else "value_depth"
        return self.parameter(name) if self.schedule.ragged else self.index(self.head_size)

    def as_bias(self, mask: Value) -> Value:
        return select(mask, constant(0, self.type), -math.inf) if mask.type == "bool" else mask.to(self.type)

    def bias(self, at: Mapping[int, Value], key: Value) -> Value:
        return self.as_bias(self.read(self.place(MASK, at, minimum(key, self.parameter("keys") - 1))))

    def _field(self, row: Row, split: Value, field: Operand) -> Place:
        """A partial result is its sums, its top and its total."""
        first = (row.number * self.parameter("splits") + split) * (self.head_size + 2) + field
        workspace = Buffer(1 + max(slot.binding or 0 for slot in self.slots), True)
        return Place(workspace, self.type, "strided" if self.target.is_gpu else "vector", lambda lane: first + lane)

    def store_totals(self, row: Row, split: Value, top: Value, total: Value) -> None:
        if self.stage == "partial":
            self.write(self._field(row, split, self.head_size), pack([top, total]))

    def sums_place(self, row: Row, split: Value, element: Value) -> Place:
        """Where a row's sums go from this element on, once they are multiplied by `factor`."""
        return (
            self._field(row, split, element) if self.stage == "partial" else self.place(MIXTURES, row.at, None, element)
        )

    def factor(self, total: Value) -> Value:
        return constant(1, self.type) if self.stage == "partial" else normaliser(total)

    def numbered_row(self, number: Value) -> Row:
        return self.row(number // self.parameter("rows"), number % self.parameter("rows"))

    def chunk(self, row: Row, split: Value, element: Value) -> Partial:
        top, total = unpack(self.read(self._field(row, split, self.head_size), 2))
        return Partial(top, total, self.read(self._field(row, split, element), MERGED_ELEMENTS))

    def merged_chunks(self, row: Row, element: Value, first: Operand, step: Operand) -> Partial:
        def one(split: Value, so_far: Values) -> Values:
            return merged(Partial(*so_far), self.chunk(row, split, element))

        return Partial(*self.builder.loop(first, self.parameter("splits"), step, one, self.nothing(MERGED_ELEMENTS)))

    def store_merged(self, row: Row, element: Value, whole: Partial) -> None:
        for place, it in enumerate(unpack(whole.sums)):
            where = self.place(MIXTURES, row.at, None, element + place)._replace(lanes="strided")
            value = it * normaliser(whole.total)
            self.builder.when(element + place < self.depth(MIXTURES), lambda: self.write(where, value))  # noqa: B023

    def nothing(self, elements: int) -> Partial:
        zero = constant(0, self.type)
        return Partial(lowest(self.type), zero, pack([zero] * elements))
