"""A factor's tile in workgroup memory, which is moved in units of 16 bytes."""

from collections.abc import Sequence
from typing import NamedTuple

from opgen_runtime._arrays import DTYPES
from opgen_runtime._schedule import UNIT_BYTES

from ..._lower import Operand, Value, constant, postorder
from ..gpu_memory import further, load_at, store_at
from ..listing import mlir_type
from ..statements import Builder


def _word_of(low: Value, high: Value) -> Value:
    """NVIDIA's compilers would really cut a word in two, and join its halves again."""
    if low.op == high.op == "convert" and (shifted := high.args[0]).op == "shr" and shifted.type == "u32":
        word, shift = shifted.args
        if word is low.args[0] and (shift.op, shift.attr) == ("constant", 16):
            return word
    return low.to("u32") | high.to("u32") << 16


def paired(halves: Sequence[Value]) -> list[Value]:
    """Words of two elements' bits each."""
    return [*map(_word_of, halves[::2], halves[1::2])]


def loads_in(values: Sequence[Value]) -> list[Value]:
    seen: dict[Value, None] = {}
    for value in postorder(values, seen.__contains__):
        seen[value] = None
    return [it for it in seen if it.op == "load"]


class Layout(NamedTuple):
    """A tile of `own` rows or columns, and `depth` terms. Its lines run `along_depth`, or else across it.

    A `swizzled` one is cut into panels with lines of eight units, which each line holds in another order.
    """

    dtype: str
    own: int
    depth: int
    along_depth: bool
    swizzled: bool = False

    @property
    def unit(self) -> int:
        """The elements of one."""
        return UNIT_BYTES // DTYPES[self.dtype].itemsize

    @property
    def lines(self) -> int:
        return self.own if self.along_depth else self.depth

    @property
    def line_units(self) -> int:
        return (self.depth if self.along_depth else self.own) // self.unit

    @property
    def pitch(self) -> int:
        """Without a swizzle it is odd, so that neighbouring lines start in different banks."""
        return 8 if self.swizzled else self.line_units + 1

    @property
    def units(self) -> int:
        return self.lines * max(self.pitch, self.line_units)

    def unit_at(self, line: Value, place: Operand) -> Value:
        if not self.swizzled:
            return line * self.pitch + place
        return (place // 8 * self.lines + line) * 8 + (line % 8 ^ place % 8)


class Units:
    """The workgroup's memory."""

    def __init__(self, dtype: str, count: int) -> None:
        self.word = "u64" if dtype == "f64" else "u32"
        self._words = UNIT_BYTES // DTYPES[self.word].itemsize
        type = f"memref<{count}x{mlir_type(self.word, self._words)}, #gpu.address_space<workgroup>>"
        self.memref = Value("shared", (), type, "tiles")

    def read(self, unit: Value, after: Value) -> list[Value]:
        words = load_at(self.memref, unit, self.word, self._words, (after,))
        return [Value("slice", (words,), self.word, (number, 1)) for number in range(self._words)]

    def write(self, builder: Builder, unit: Value, words: Sequence[Value]) -> None:
        store_at(builder, Value("vector", tuple(words), self.word, lanes=self._words), self.memref, unit)

    def first_aligned(self, units: int) -> Value:
        """The first unit whose address is a multiple of so many."""
        return -(self.byte_address(constant(0, "u32")) // UNIT_BYTES) % units

    def byte_address(self, unit: Value) -> Value:
        return Value("pointer", (self.memref,), "u64").to("u32") + unit * UNIT_BYTES


class Staged(NamedTuple):
    """A tile that starts at the unit `start`, and may be read after the barrier `ready`."""

    layout: Layout
    memory: Units
    start: Value
    ready: Value

    def unit(self, line: Value, place: Operand, more_lines: int = 0, more_units: int = 0) -> Value:
        """The fixed distances cost no instruction."""
        first = self.start + self.layout.unit_at(line, place)
        return further(first, more_lines * self.layout.pitch + more_units)

    def words(self, line: Value, place: Operand, more_lines: int = 0, more_units: int = 0) -> list[Value]:
        return self.memory.read(self.unit(line, place, more_lines, more_units), self.ready)
