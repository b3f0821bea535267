"""A GPU's workgroup stages both factors' tiles in its memory, some turns ahead of the one that it multiplies."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from opgen_runtime._devices import Target
from opgen_runtime._schedule import LEFT, RIGHT, UNIT_BYTES, Kernel

from ..._lower import Arithmetic, Value, constant, select
from ..gpu_memory import byte_address
from ..nest import Stage
from ..statements import Values
from .gpu import GpuProduct
from .matrices import AmdMatrix, Cooperative
from .multipliers import Fma, Multiplier
from .nvidia import MmaSync, Wgmma
from .product import OWN_AXES, Strip
from .staging import Layout, Staged, Units, loads_in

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


class StagedProduct(GpuProduct):
    def __init__(self, kernel: Kernel, target: Target, arithmetic: Arithmetic, stage: Stage) -> None:
        super().__init__(kernel, target, arithmetic, stage)
        tile, dtype = self.tile, self.tiling.dtype
        sides = zip((tile.rows, tile.columns), self.tiling.vectors)
        kind = MULTIPLIERS[self.fragment.instruction]
        self._layouts = [Layout(dtype, own, tile.depth, it.axis == "depth", kind.swizzles) for own, it in sides]
        self._stage_units = sum(it.units for it in self._layouts)
        units = tile.stages * self._stage_units + _SWIZZLE_UNITS * kind.swizzles
        self._memory = Units(dtype, max(units, kind.units_for_sums(tile)))
        self._first = self._memory.first_aligned(_SWIZZLE_UNITS) if kind.swizzles else constant(0, "u32")
        self._multiplier = kind(self, self._layouts, self._memory, self.thread)
        self._ahead = max(1, tile.stages - 1 - self._multiplier.unfinished)
        self._copies = [self._is_copied(side) for side in (LEFT, RIGHT)]

    def _is_copied(self, side: int) -> bool:
        """Whether its units go straight from memory to the tile, past the registers."""
        vectors = self.tiling.vectors[side]
        is_whole = vectors.width == self._layouts[side].unit and self.stored_as_it_is(side) in vectors.adjacent
        return is_whole and self.target.kind == "cuda" and self.tile.stages > 1

    def _start_of(self, side: int, turn: Value) -> Value:
        return self._first + turn.to("u32") % self.tile.stages * self._stage_units + side * self._layouts[LEFT].units

    def _moves(self, side: int, turn: Value) -> Iterator[_Move]:
        layout, width = self._layouts[side], self.tiling.vectors[side].width
        first_line, place = self.thread // layout.line_units, self.thread % layout.line_units
        step, start = self.threads // layout.line_units, self.begin + turn * self.tile.depth
        for more in range(0, layout.lines, step):
            line, strips = first_line + more, []
            held = self._multiplier.column_of(line) if side == RIGHT and layout.along_depth else line
            for offset in range(0, layout.unit, width):
                own, term = (it.to(self.index_type) for it in (held, place * layout.unit + offset))
                own, term = (own, term) if layout.along_depth else (term, own)
                at = {OWN_AXES[side]: self.corner[side] + own, "depth": start + term}
                exists = at["depth"] < self.end
                if self._copies[side]:  # Copies pass no cache of their own, and would all queue for the last line.
                    exists &= at[OWN_AXES[side]] < self.parameter(OWN_AXES[side])
                strips.append((self.strip(side, width, **at), exists))
            unit = self._start_of(side, turn) + (layout.unit_at(first_line, place) + more * layout.pitch)
            yield _Move(side, unit, line < layout.lines if step > layout.lines else None, strips)

    def _words(self, move: _Move) -> list[Value]:
        elements = [it for strip, _ in move.strips for it in self.elements(move.side, strip)]
        return self.words(elements, [exists for strip, exists in move.strips for _ in range(strip.width)])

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
        self.builder.compute(loads_in([word for _, words in held for word in words]))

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
        if self.tile.stages == 1:  # The next tiles have waited in registers.
            self.builder.barrier()
        store()
        return sums

    def multiply(self) -> None:
        for turn in range(self._ahead):
            self._fetch(constant(turn, self.index_type))()
        turns = (self.end - self.begin + (self.tile.depth - 1)) // self.tile.depth
        sums = self.builder.loop(0, turns, 1, self._turn, self._multiplier.zeros())
        self._await_copies(0)
        for run in self._multiplier.runs(sums):
            self.store_run(*run)
