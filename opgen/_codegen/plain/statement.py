"""What both plain forms say: reductions of whole tensors, one after another, and then the outputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opgen_runtime._arrays import DTYPES, Shape, View, dense
from opgen_runtime._errors import Unimplemented
from opgen_runtime._extents import ceil_div
from opgen_runtime._problems import Problem, traits_of

from ..._lower import Arithmetic, Kind, Value, combine, constant, substitute
from .ports import Port, ports_of

# A compiler may add in any order, one by one included. This many terms at a time keeps the error within the rules.
SUM_FAN_IN = 16


class Reduction(NamedTuple):
    """Of `term` over the swept axes; if `running`, up to each index of the one swept axis."""

    kind: Kind
    term: Value
    running: bool = False

    @property
    def rounds(self) -> bool:
        return self.kind == "add" and self.term.is_float


class Tensor(NamedTuple):
    """An SSA value; prints as its name. `element` is MLIR's spelling."""

    name: str
    shape: Shape
    element: str

    def __str__(self) -> str:
        return self.name

    @property
    def type(self) -> str:
        return f"tensor<{''.join(f'{extent}x' for extent in self.shape)}{self.element}>"


def element_type(dtype: str, signless: bool) -> str:
    if dtype[0] in "su":
        return ("ui" if dtype[0] == "u" and not signless else "i") + dtype[1:]
    return {"bool": "i8" if signless else "i1", "f8_e5m2": "f8E5M2", "f8_e4m3": "f8E4M3FN"}.get(dtype, dtype)


def tree(length: int, fan_in: int) -> Shape:
    """Extents of at most `fan_in` whose product is `length` or, failing that, a little more."""
    extents: list[int] = []
    left = length
    while left > fan_in and (divisor := next((it for it in range(fan_in, 3, -1) if left % it == 0), 0)):
        extents.insert(0, divisor)
        left //= divisor
    # Similar extents waste the least.
    for stages in range(math.ceil(math.log(left, fan_in)), 1, -1):
        extents.insert(0, min(fan_in, math.ceil(left ** (1 / stages))))
        left = ceil_div(left, extents[0])
    return (left, *extents)


class Statement:
    """The leaves of its expressions are `port` (a `Port`, widened), `axis` (the index along one) and `reduction`.

    A `lookup` is the element of a port's storage at the address that is its argument, widened.
    Axes of extent 1 are left out of `axes`, `kept` and `swept`.
    """

    def __init__(self, problem: Problem, arrays: Sequence[View]) -> None:
        if problem.formula.scatters:
            raise Unimplemented("a write at indices has only the scheduled form")
        self._problem, self._ports = problem, ports_of(problem, arrays)
        self.name = f"{problem.formula.family}_{problem.formula.op}"
        self.ports, self.arrays = list(self._ports.values()), arrays
        self.axes = tuple(axis for axis, extent in enumerate(problem.shape) if extent > 1)
        self.kept = tuple(axis for axis in self.axes if axis not in problem.reduced)
        self.swept = tuple(axis for axis in self.axes if axis in problem.reduced)
        reach = max(math.prod(problem.shape), *(view.bounds()[1] for view in problem.views))
        reach = max([reach, *(port.nbytes for port in self.ports if port.is_table)])
        self.index_type = "u32" if reach < 2**31 else "u64"
        self.reductions: list[Reduction] = []
        arithmetic = Arithmetic.of(problem.formula, self.index_type)
        self._state: list[Value] = []
        for reducer, terms, _ in arithmetic.passes:
            self._state += reducer.fold([reducer.lift(self._restated(terms))], self._over)
        stored = self._restated(list(arithmetic.stores.values()))
        self.stores = {self._ports[number]: value for number, value in zip(arithmetic.stores, stored)}

    def extents(self, axes: Shape) -> Shape:
        return tuple(self._problem.shape[axis] for axis in axes)

    def row_major(self) -> View:
        """The index space, one byte to an element."""
        return dense(self._problem.shape, DTYPES["u8"])

    def address(self, view: View, unit: int) -> Value:
        """Where the element at the current index is, in units of so many bytes."""
        terms = [constant(view.offset // unit, self.index_type)] * bool(view.offset)
        for axis in self.axes:
            index, weight = Value("axis", (), self.index_type, axis), view.block(axis)
            for place, (extent, stride) in enumerate(view.digits(axis)):
                weight //= extent if place else 1
                digit = index // weight if weight > 1 else index
                digit = digit % extent if place else digit
                if stride:
                    terms.append(digit if stride == unit else digit * (stride // unit))
        return combine("add", terms or [constant(0, self.index_type)])

    def _over(self, kind: Kind, *fields: Sequence[Value]) -> list[Value]:
        return [self._reduced(kind, term) for (term,) in fields]

    def _reduced(self, kind: Kind, term: Value) -> Value:
        if not self.swept:
            return term
        self.reductions.append(Reduction(kind, term, traits_of(self._problem.formula).kind == "scan"))
        return Value("reduction", (), term.type, len(self.reductions) - 1)

    def _restated(self, values: Sequence[Value]) -> list[Value]:
        def replace(leaf: Value) -> Value:
            if leaf.op in ("element", "parameter") and leaf.attr in self._ports:
                return Value("port", (), leaf.type, self._ports[leaf.attr])
            if leaf.op == "lookup":
                port = self._ports[leaf.attr]
                assert port.view is not None
                address = self.address(port.view, port.view.dtype.itemsize) + leaf.args[0].to(self.index_type)
                return Value("lookup", (address,), leaf.type, port)
            if leaf.op == "element":
                return self.address(self._problem.views[leaf.attr], 1)
            if leaf.op == "parameter":
                scalar = next(it for it in self._problem.scalars if it.name == leaf.attr)
                return constant(DTYPES[scalar.dtype].type(scalar.value), leaf.type)
            return self._state[leaf.attr] if leaf.op == "reduced" else leaf

        return substitute(values, replace)


def boundary(port: Port, signless: bool) -> Tensor:
    return Tensor(f"%{port.name}", port.shape, element_type(port.element, signless))
