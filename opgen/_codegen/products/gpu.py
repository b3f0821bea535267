"""What the products of GPUs share: reading the factors as words, and storing the sums."""

import functools
import operator
from collections.abc import Callable, Sequence

from opgen_runtime._devices import Target
from opgen_runtime._schedule import LEFT, RIGHT, SUMS, Axis, Kernel

from ..._lower import Arithmetic, Operand, Value, bits_type, minimum, narrow_word, pack, select, unpack
from ..addressing import Place, both
from ..gpu_memory import read_global, record_fault, write_global
from ..nest import Stage
from .product import Product, Strip
from .staging import paired
from .unpacking import by_words


class GpuProduct(Product):
    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> None:
        super().__init__(kernel, target, arithmetic, stage)
        self.threads = kernel.schedule.threads
        self.thread = Value("thread", (), "u32", self.threads)
        self._exists: Value | None = None

    def stored_as_it_is(self, side: int) -> int | None:
        """The operand whose bits are the factor's, if there is one."""
        value, checks, _ = self.factors[side]
        is_bare = value.op == "element" and not checks
        return value.attr if is_bare and self.kernel.formula.slots[value.attr].dtype == self.tiling.dtype else None

    def strip(self, part: int, width: int, **at: Value) -> Strip:
        """What lies beyond the product is moved back into it, so that no load needs a branch."""
        vectors = self.tiling.vectors[part]
        inside: dict[Axis, Value] = {"batch": self.batch}
        for axis, number in at.items():
            inside[axis] = minimum(number, self.parameter(axis) - (width if axis == vectors.axis else 1))  # type: ignore[index]
        return Strip(part, inside, vectors, width)

    def elements(self, side: int, strip: Strip, whole_offsets: bool = False) -> Sequence[Value]:
        """A factor's floats, or its bits if it is stored as it is."""
        operand = self.stored_as_it_is(side)
        value = self.factor(side, strip) if operand is None else self.read(self.place(operand, strip), strip)
        return by_words(unpack(value), self.target, whole_offsets) * (strip.width // value.lanes)

    def words(self, elements: Sequence[Value], exist: Sequence[Value | None]) -> list[Value]:
        """Terms beyond the end are zeros in both factors."""

        def kept(values: Sequence[Value], exist: Sequence[Value | None]) -> list[Value]:
            return [it if exists is None else select(exists, it, 0) for it, exists in zip(values, exist)]

        if self.tiling.dtype == self.sum_type:
            return kept([it.reinterpret(bits_type(self.sum_type)) for it in elements], exist)
        return kept(self._pairs(elements), exist[::2]) if exist[0] is exist[1] else self._pairs(kept(elements, exist))

    def _pairs(self, elements: Sequence[Value]) -> list[Value]:
        if not elements[0].is_float:
            return paired(elements)
        return [narrow_word(pair, self.tiling.dtype, self.target) for pair in zip(elements[::2], elements[1::2])]

    def store_run(self, row: Value, column: Value, sums: Sequence[Value], exists: Value | None = None) -> None:
        """Neighbours in a row of the tile."""
        width, row = min(self.tiling.vectors[SUMS].width, len(sums)), self.corner[LEFT] + row.to(self.index_type)
        for start in range(0, len(sums), width):
            first = self.corner[RIGHT] + (column + start).to(self.index_type)
            self._exists = both(exists, (row < self.parameter("rows")) & (first < self.parameter("columns")))
            self.store(self.strip(SUMS, width, rows=row, columns=first), pack(sums[start : start + width]))

    def each_result(self, body: Callable[[Value], None]) -> None:
        number = self.group * self.threads + self.thread.to(self.index_type)
        self._exists = number < self.results
        body(minimum(number, self.results - 1))

    def read(self, place: Place, strip: Strip) -> Value:
        return read_global(place, strip.width)

    def write(self, place: Place, strip: Strip, value: Value) -> None:
        self.builder.when(self._exists, lambda: write_global(self.builder, place, strip.width, value, self.target))

    def each_lane(self, width: int, value: Callable[[Operand], Value]) -> Value:
        return pack([value(lane) for lane in range(width)])

    def lane_of(self, vector: Value, lane: Operand) -> Value:
        assert isinstance(lane, int)
        return unpack(vector)[lane]

    def record_fault(self, fault: int, fails: Value, strip: Strip) -> None:
        found = both(self._exists, functools.reduce(operator.or_, unpack(fails)))
        self.builder.when(found, lambda: record_fault(self.builder, self.status, fault, self.target))
