"""A GPU's workgroup stages both factors' tiles in its memory, some turns ahead of the one that it multiplies."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from opgen_runtime._devices import Target
from opgen_runtime._schedule import LEFT, RIGHT, SUMS, UNIT_BYTES, Axis, Kernel

from ..._lower import Arithmetic, Operand, Value, constant, minimum, narrow_word, pack, postorder, select, unpack
from ..gpu_memory import byte_address, read_global, record_fault, write_global
from ..nest import Place, Stage, both
from ..statements import Values
from .matrices import AmdMatrix, Cooperative
from .multipliers import Fma, Multiplier, Run
from .nvidia import MmaSync, Wgmma
from .product import OWN_AXES, Product, Strip
from .staging import Layout, Staged, Units

MULTIPLIERS: dict[str, type[Multiplier]] = {
    "fma": Fma,
    "mma.sync": MmaSync,
    "wgmma": Wgmma,
    "cooperative": Cooperative,
    "mfma": AmdMatrix,
    "wmma": AmdMatrix,
}
# A swizzle repeats after so many, and follows the address.
_SWIZZLE_UNITS = 64


class _Move(NamedTuple):
    """One unit of a tile that this thread brings, if `is_needed`. Each strip comes with whether its terms exist."""

    side: int
    unit: Value
    is_needed: Value | None
    strips: list[tuple[Strip, Value]]


def _loads_in(values: Sequence[Value]) -> list[Value]:
    seen: dict[Value, None] = {}
    for value in postorder(values, seen.__contains__):
        seen[value] = None
    return [it for it in seen if it.op == "load"]


def _converting_words(values: Sequence[Value]) -> list[Value]:
    """NVIDIA's chips turn a word into a float several times as fast as a byte, which LLVM would narrow it to."""
    new: dict[Value, Value] = {}
    for it in postorder(values, new.__contains__):
        args = tuple(new[arg] for arg in it.args)
        if (it.op, it.type) == ("convert", "f32") and args[0].type in ("u8", "s8"):
            new[it] = Value("assembly", (args[0].to("s32"),), "f32", ("cvt.rn.f32.s32 $0, $1;", "=f,r"))
        else:
            new[it] = it if args == it.args else Value(it.op, args, it.type, it.attr, it.lanes)
    return [new[it] for it in values]


class GpuProduct(Product):
    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> None:
        super().__init__(kernel, target, arithmetic, stage)
        tile, dtype, self._threads = self.tile, self.tiling.dtype, kernel.schedule.threads
        self._thread = Value("thread", (), "u32", self._threads)
        sides = zip((tile.rows, tile.columns), self.tiling.vectors)
        kind = MULTIPLIERS[self.fragment.instruction]
        self._layouts = [Layout(dtype, own, tile.depth, it.axis == "depth", kind.swizzles) for own, it in sides]
        self._stage_units = sum(it.units for it in self._layouts)
        self._memory = Units(dtype, tile.stages * self._stage_units + _SWIZZLE_UNITS * kind.swizzles)
        self._first = self._memory.first_aligned(_SWIZZLE_UNITS) if kind.swizzles else constant(0, "u32")
        self._multiplier = kind(self, self._layouts, self._memory, self._thread)
        self._ahead = tile.stages - 1 - self._multiplier.unfinished
        self._exists: Value | None = None
        self._copies = [self._is_copied(side) for side in (LEFT, RIGHT)]

    def _stored_as_it_is(self, side: int) -> int | None:
        """The operand whose bits are the factor's, if there is one."""
        value, checks, _ = self.factors[side]
        is_bare = value.op == "element" and not checks
        return value.attr if is_bare and self.kernel.formula.slots[value.attr].dtype == self.tiling.dtype else None

    def _is_copied(self, side: int) -> bool:
        """Whether its units go straight from memory to the tile, past the registers."""
        vectors = self.tiling.vectors[side]
        is_whole = vectors.width == self._layouts[side].unit and self._stored_as_it_is(side) in vectors.adjacent
        return is_whole and self.target.kind == "cuda"

    def _strip(self, part: int, width: int, **at: Value) -> Strip:
        """What lies beyond the product is moved back into it, so that no load needs a branch."""
        vectors = self.tiling.vectors[part]
        inside: dict[Axis, Value] = {"batch": self.batch}
        for axis, number in at.items():
            inside[axis] = minimum(number, self.parameter(axis) - (width if axis == vectors.axis else 1))  # type: ignore[index]
        return Strip(part, inside, vectors, width)

    def _start_of(self, side: int, turn: Value) -> Value:
        return self._first + turn.to("u32") % self.tile.stages * self._stage_units + side * self._layouts[LEFT].units

    def _moves(self, side: int, turn: Value) -> Iterator[_Move]:
        layout, width = self._layouts[side], self.tiling.vectors[side].width
        first_line, place = self._thread // layout.line_units, self._thread % layout.line_units
        step, start = self._threads // layout.line_units, self.begin + turn * self.tile.depth
        for more in range(0, layout.lines, step):
            line, strips = first_line + more, []
            for offset in range(0, layout.unit, width):
                own, term = (it.to(self.index_type) for it in (line, place * layout.unit + offset))
                own, term = (own, term) if layout.along_depth else (term, own)
                at = {OWN_AXES[side]: self.corner[side] + own, "depth": start + term}
                strips.append((self._strip(side, width, **at), at["depth"] < self.end))
            unit = self._start_of(side, turn) + (layout.unit_at(first_line, place) + more * layout.pitch)
            yield _Move(side, unit, line < layout.lines if step > layout.lines else None, strips)

    def _words(self, move: _Move) -> list[Value]:
        """Terms beyond the end are zeros in both factors."""
        dtype, operand = self.tiling.dtype, self._stored_as_it_is(move.side)
        elements, exist = list[Value](), list[Value]()
        for strip, exists in move.strips:
            value = self.factor(move.side, strip) if operand is None else self.read(self.place(operand, strip), strip)
            elements += unpack(value) * (strip.width // value.lanes)
            exist += [exists] * strip.width
        if dtype == self.sum_type:
            return [select(exists, it.reinterpret(self._memory.word), 0) for it, exists in zip(elements, exist)]
        if self.target.kind == "cuda":
            elements = _converting_words(elements)
        if self.tiling.vectors[move.side].width == 1:
            return self._pairs([select(exists, it, 0) for it, exists in zip(elements, exist)])
        return [select(exists, it, 0) for it, exists in zip(self._pairs(elements), exist[::2])]

    def _pairs(self, elements: Sequence[Value]) -> list[Value]:
        """Of floats, or of their bits."""
        pairs = zip(elements[::2], elements[1::2])
        if elements[0].is_float:
            return [narrow_word(pair, self.tiling.dtype, self.target) for pair in pairs]
        return [low.to("u32") | high.to("u32") << 16 for low, high in pairs]

    def _copy(self, move: _Move) -> None:
        ((strip, exists),), operand = move.strips, self.factors[move.side].value.attr
        ends = self._memory.byte_address(move.unit), byte_address(self.place(operand, strip))
        self.builder.effect("copy_async", *ends, select(exists, constant(UNIT_BYTES, "u32"), 0))

    def _fetch(self, turn: Value) -> Callable[[], None]:
        """Start the loads of a turn's tiles. What it gives stores those that came through registers."""
        held = []
        for move in (it for side in (LEFT, RIGHT) for it in self._moves(side, turn)):
            if self._copies[move.side]:
                self.builder.when(move.is_needed, functools.partial(self._copy, move))
            else:
                held.append((move, self._words(move)))
        if any(self._copies):
            self.builder.effect("instructions", attr="cp.async.commit_group;")
        self.builder.compute(_loads_in([word for _, words in held for word in words]))

        def store() -> None:
            for move, words in held:
                self.builder.when(move.is_needed, functools.partial(self._memory.write, self.builder, move.unit, words))

        return store

    def _await_copies(self, pending: int) -> None:
        if any(self._copies):
            self.builder.effect("instructions", attr=f"cp.async.wait_group {pending};")

    def _turn(self, turn: Value, sums: Values) -> Values:
        """After the barrier this turn's tiles are whole, and nobody reads the stage that is filled next any more."""
        self._await_copies(self._ahead - 1)
        ready = self._multiplier.barrier()
        left, right = (Staged(it, self._memory, self._start_of(n, turn), ready) for n, it in enumerate(self._layouts))
        sums = self._multiplier.start(left, right, sums)
        store = self._fetch(turn + self._ahead)
        sums = self._multiplier.step(left, right, sums)
        self.builder.compute(sums)
        store()
        return sums

    def _store_run(self, run: Run) -> None:
        width = min(self.tiling.vectors[SUMS].width, len(run.sums))
        for start in range(0, len(run.sums), width):
            row = self.corner[LEFT] + run.row.to(self.index_type)
            column = self.corner[RIGHT] + (run.column + start).to(self.index_type)
            self._exists = (row < self.parameter("rows")) & (column < self.parameter("columns"))
            self.store(self._strip(SUMS, width, rows=row, columns=column), pack(run.sums[start : start + width]))

    def multiply(self) -> None:
        for turn in range(self._ahead):
            self._fetch(constant(turn, self.index_type))()
        turns = (self.end - self.begin + (self.tile.depth - 1)) // self.tile.depth
        sums = self.builder.loop(0, turns, 1, self._turn, self._multiplier.zeros())
        self._await_copies(0)
        for run in self._multiplier.runs(sums):
            self._store_run(run)

    def each_result(self, body: Callable[[Value], None]) -> None:
        number = self.group * self._threads + self._thread.to(self.index_type)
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
