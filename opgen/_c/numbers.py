"""A program's numbers as rows of one table, which `runtime/numbers.c` works out."""

import functools
import struct
from collections.abc import Callable, Iterable, Mapping

from opgen_runtime._arrays import DTYPES, dtype_name, is_float
from opgen_runtime._extents import OPERATIONS, Expression, Number
from opgen_runtime._program import ScalarOperand, scalar_encoder, scalar_words

from .tables import Span, Tables

_WORD = 2**32
_ROUNDINGS = {f"to_{it.name}": dtype_name(it).upper() for it in DTYPES.values() if is_float(it)}


def _key(it: Number) -> object:
    """1.0 is not 1, and -0.0 is not 0.0."""
    return it.hex() if isinstance(it, float) else it


class Numbers:
    """Builds expressions of which equal ones are one object, whatever target or program they come from."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._made: dict[tuple, Expression] = {}
        self._places: dict[object, int] = {}

    def _expression(self, op: str, *operands: Number) -> Expression:
        if (key := (op, *map(_key, operands))) not in self._made:
            self._made[key] = Expression(op, operands)
        return self._made[key]

    def extent(self, place: int) -> Expression:
        return self._expression("extent", place)

    def apply(self, op: str, *operands: Number) -> Number:
        first = operands[0]
        if op == "select" and not isinstance(first, Expression):
            return operands[1 if first else 2]
        if not any(isinstance(it, Expression) for it in operands):
            value = OPERATIONS[op][1](*operands)
            return value if isinstance(value, float) else int(value)
        return self._expression(op, *operands)

    def product(self, factors: Iterable[Number]) -> Number:
        """Of whole numbers. Products of the same factors are the same object, in whatever order those come."""
        constant, others, waiting = 1, [], [*factors]
        while waiting:
            if not isinstance(it := waiting.pop(), Expression):
                constant *= it
            elif it.op == "multiply":
                waiting += it.operands
            else:
                others.append(it)
        ordered = sorted(others, key=self.place) + [constant] * (constant != 1 or not others)
        return constant and functools.reduce(functools.partial(self.apply, "multiply"), ordered)

    def sum(self, terms: Iterable[Number]) -> Number:
        return functools.reduce(functools.partial(self.apply, "add"), [it for it in terms if it != 0] or [0])

    def differ(self, a: Number, b: Number) -> Number:
        a, b = self.product([a]), self.product([b])
        return 0 if a is b else self.apply("equal", self.apply("equal", a, b), 0)

    def reader(self, extents: Mapping[str, Number]) -> Callable[[Number], Number]:
        """Gives a stored number with these in place of its extents."""
        known: dict[Expression, Number] = {}

        def read(it: Number) -> Number:
            if not isinstance(it, Expression):
                return it
            if it not in known:
                is_extent = it.op == "extent"
                known[it] = extents[it.operands[0]] if is_extent else self.apply(it.op, *map(read, it.operands))
            return known[it]

        return read

    def _row(self, it: Number) -> tuple:
        if isinstance(it, float):
            return "OP_FLOAT", *struct.unpack("<2I", struct.pack("<d", it)), 0
        if not isinstance(it, Expression):
            if -(2**63) <= it < 2**63:
                return "OP_WHOLE", it % _WORD, it // _WORD % _WORD, 0
            high = self._tables["expressions"].place(("OP_MULTIPLY", self.place(it // _WORD), self.place(_WORD), 0))
            return "OP_ADD", high, self.place(it % _WORD), 0
        if it.op == "extent":
            return "OP_EXTENT", it.operands[0], 0, 0
        if it.op in _ROUNDINGS:
            return "OP_ROUND", self.place(it.operands[0]), _ROUNDINGS[it.op], 0
        return f"OP_{it.op.upper()}", *[*map(self.place, it.operands), 0, 0][:3]

    def place(self, it: Number) -> int:
        if (key := _key(it)) not in self._places:
            self._places[key] = self._tables["expressions"].place(self._row(it))
        return self._places[key]

    def span(self, numbers: Iterable[Number]) -> Span:
        return self._tables["lists"].span(map(self.place, numbers))

    def words(self, scalar: ScalarOperand) -> list[int]:
        """The places of a scalar's bits, the low word first."""
        dtype, value, table = DTYPES[scalar.dtype], scalar.value, self._tables["expressions"]
        if not isinstance(value, Expression):
            return [*map(self.place, scalar_encoder((scalar.dtype,))([value]))]
        if is_float(dtype):
            low = table.place(("OP_ENCODE", self.place(value), scalar.dtype.upper(), 0))
        elif scalar.dtype == "bool":
            low = self.place(self.differ(value, 0))
        else:
            wraps = self.apply("floor_divide", value, 2 ** (8 * dtype.itemsize))
            low = self.place(self.sum([value, self.product([wraps, -(2 ** (8 * dtype.itemsize))])]))
        return (
            [low]
            if scalar_words(scalar.dtype) == 1
            else [low, table.place(("OP_FLOOR_DIVIDE", low, self.place(_WORD), 0))]
        )
