"""For each kind of fragment: how a workgroup multiplies two staged tiles, and which thread then holds which sums."""

import abc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from opgen_runtime._schedule import Fragment, Tile

from ..._lower import Value, broadcast, constant
from ..statements import Values
from .staging import Layout, Staged

# From a sum and two elements to the next sum.
MultiplyAdd = Callable[[Value, Value, Value], Value]


class Run(NamedTuple):
    """A thread's sums in neighbouring columns of the tile."""

    row: Value
    column: Value
    sums: Values


class Multiplier(abc.ABC):
    """The tile is shared among owners, each a thread or a subgroup, which have `rows` by `columns` of its sums."""

    def __init__(
        self, fragment: Fragment, tile: Tile, layouts: Sequence[Layout], thread: Value, multiply_add: MultiplyAdd
    ) -> None:
        self.fragment, self.tile, self.layouts, self.multiply_add = fragment, tile, layouts, multiply_add
        self.dtype, self.lane, owner = layouts[0].dtype, thread % fragment.lanes, thread // fragment.lanes
        self.rows, self.columns = tile.rows // tile.down, tile.columns // tile.across
        self.down, self.across = owner // tile.across, owner % tile.across
        self.top, self.left = self.down * self.rows, self.across * self.columns

    def zeros(self) -> Values:
        return [constant(0, "f64" if self.dtype == "f64" else "f32")] * (
            self.rows * self.columns // self.fragment.lanes
        )

    @abc.abstractmethod
    def step(self, left: Staged, right: Staged, sums: Values) -> Values: ...

    @abc.abstractmethod
    def runs(self, sums: Values) -> Iterator[Run]: ...


class Fma(Multiplier):
    """Each thread has its own sums. Neighbouring threads read neighbouring units, or neighbouring lines."""

    def _elements(self, staged: Staged, owner: Value, owners: int, term: int) -> list[Value]:
        layout, zero = staged.layout, constant(0, "u32")
        if layout.along_depth:
            unit, word = divmod(term, layout.unit)
            words = [staged.words(owner, 0, line, unit)[word] for line in range(0, layout.own, owners)]
        else:
            units = range(0, layout.line_units, owners)
            words = [word for unit in units for word in staged.words(zero, owner, term, unit)]
        return [it.reinterpret(self.dtype) for it in words]

    def step(self, left: Staged, right: Staged, sums: Values) -> Values:
        """A turn's terms are added apart, which keeps a long sum within the accuracy rule."""
        turn = self.zeros()
        for term in range(self.tile.depth):
            rows = self._elements(left, self.down, self.tile.down, term)
            columns = self._elements(right, self.across, self.tile.across, term)
            turn = [self.multiply_add(it, *pair) for it, pair in zip(turn, itertools.product(rows, columns))]
        return [total + part for total, part in zip(sums, turn)]

    def runs(self, sums: Values) -> Iterator[Run]:
        high, wide = (1 if it.along_depth else it.unit for it in self.layouts)
        for row, column in itertools.product(range(self.rows), range(0, self.columns, wide)):
            top = self.down * high + (row // high * high * self.tile.down + row % high)
            yield Run(top, self.across * wide + column * self.tile.across, sums[row * self.columns + column :][:wide])


def assembly(text: str, constraints: str, args: Values, type: str, count: int, after: Values = ()) -> list[Value]:
    """A PTX instruction that a whole warp makes together, with `count` results."""
    fields = ", ".join([{"u32": "i32"}.get(type, type)] * count)
    whole = Value("warp_assembly", (*args, *after), f"!llvm.struct<({fields})>", (text, constraints, len(args)))
    return [Value("field", (whole,), type, number) for number in range(count)]


class MmaSync(Multiplier):
    """NVIDIA's warps. `ldmatrix` loads a square of 16 as four of 8, turned if the lines run across the depth."""

    def _square(self, staged: Staged, first: Value, own: int, term: int) -> list[Value]:
        line, own_half, depth_half = self.lane % 8, self.lane // 8 % 2, self.lane // 16
        if staged.layout.along_depth:
            unit = staged.unit(first + own_half * 8 + line, depth_half, own, term // 8)
        else:
            unit = staged.unit(depth_half * 8 + line, first // 8 + own_half, term, own // 8)
        turned = "" if staged.layout.along_depth else ".trans"
        text = f"ldmatrix.sync.aligned.m8n8.x4{turned}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
        return assembly(text, "=r,=r,=r,=r,r,~{memory}", [staged.memory.byte_address(unit)], "u32", 4, [staged.ready])

    def step(self, left: Staged, right: Staged, sums: Values) -> Values:
        text = (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{self.dtype}.{self.dtype}.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};"
        )
        for term in range(0, self.tile.depth, 16):
            rows = [self._square(left, self.top, it, term) for it in range(0, self.rows, 16)]
            squares = [self._square(right, self.left, it, term) for it in range(0, self.columns, 16)]
            pairs = itertools.product(rows, [it[half::2] for it in squares for half in (0, 1)])
            operands = [[*a, *b, *sums[4 * place :][:4]] for place, (a, b) in enumerate(pairs)]
            sums = [it for own in operands for it in assembly(text, "=f,=f,=f,=f,r,r,r,r,r,r,0,1,2,3", own, "f32", 4)]
        return sums

    def runs(self, sums: Values) -> Iterator[Run]:
        row, column = self.top + self.lane // 4, self.left + self.lane % 4 * 2
        places = itertools.product(range(0, self.rows, 16), range(0, self.columns, 8), (0, 8))
        for number, (down, across, half) in enumerate(places):
            yield Run(row + (down + half), column + across, sums[2 * number :][:2])


class AmdMatrix(Multiplier):
    """MFMA and WMMA. A lane holds terms of one row or column, and which ones is free as long as both factors agree.

    The factors change places, so that a lane's sums are in one row.
    """

    def zeros(self) -> Values:
        zero = broadcast(constant(0, "f32"), 16 * 16 // self.fragment.lanes)
        return [zero] * (self.rows // 16 * self.columns // 16)

    def _operands(self, staged: Staged, first: Value, own: int) -> list[Value]:
        """One for each instruction of a turn."""
        groups = self.fragment.lanes // 16 // self.fragment.repeats
        share, count = staged.layout.line_units // groups, 8 // groups
        line, place = first + self.lane % 16, self.lane // 16 % groups * share
        words = [word for unit in range(share) for word in staged.words(line, place, own, unit)]
        return [
            Value("vector", tuple(words[at : at + count]), "u32", lanes=count) for at in range(0, len(words), count)
        ]

    def step(self, left: Staged, right: Staged, sums: Values) -> Values:
        rows = [self._operands(left, self.top, it) for it in range(0, self.rows, 16)]
        columns = [self._operands(right, self.left, it) for it in range(0, self.columns, 16)]
        for turn in range(self.tile.depth // 16):
            attr = self.fragment.instruction, f"vector<{2 * rows[0][turn].lanes}x{self.dtype}>"
            pairs = zip(itertools.product(rows, columns), sums)
            sums = [Value("amd_matrix", (b[turn], a[turn], it), "f32", attr, it.lanes) for (a, b), it in pairs]
        return sums

    def runs(self, sums: Values) -> Iterator[Run]:
        by_group, by_sum = self.fragment.places
        row, column = self.top + self.lane % 16, self.left + self.lane // 16 * by_group
        for (down, across), vector in zip(itertools.product(range(0, self.rows, 16), range(0, self.columns, 16)), sums):
            own = [Value("slice", (vector,), "f32", (number, 1)) for number in range(vector.lanes)]
            length = len(own) if by_sum == 1 else 1
            for start in range(0, len(own), length):
                yield Run(row + down, column + (across + start * by_sum), own[start : start + length])


MULTIPLIERS: dict[str, type[Multiplier]] = {"fma": Fma, "mma.sync": MmaSync, "mfma": AmdMatrix, "wmma": AmdMatrix}
