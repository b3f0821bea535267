"""Top-k in the plain forms: linalg's own operation for it, and in StableHLO a sort and a slice."""

import math
from collections.abc import Sequence

from opgen_runtime._arrays import DTYPES, View, dense
from opgen_runtime._errors import Unimplemented
from opgen_runtime._problems import VALUES, Problem

from ..._lower import Value, constant, identity
from ..listing import literal
from ..render import render
from . import linalg, stablehlo
from .ports import Port
from .statement import Statement, boundary


class TopKStatement(Statement):
    """The statement of the keys. `ranked` is that of the outputs, which have k along the axis."""

    def __init__(self, problem: Problem, arrays: Sequence[View]) -> None:
        super().__init__(problem, arrays)
        dtype, (self.axis,) = problem.formula.options.dtype, problem.reduced
        self.shape, self.ranked_shape = problem.shape, problem.views[VALUES].shape
        self.ranked = Statement(problem._replace(shape=self.ranked_shape), arrays)
        self.ranked.index_type = self.index_type
        self.key = self.reductions[0].term if self.swept else constant(0, "s32")
        self.position = Value("axis", (), "u32", self.axis) if self.swept else constant(0, "u32")
        # The kernel moves bits, but the function's tensors have the elements' own type.
        self.bits = self.ports[0]
        self.ports[:2] = [_typed(port, dtype) for port in self.ports[:2]]
        if self.shape[self.axis] >= 2**31:
            raise Unimplemented("the plain forms of top_k take rows of fewer than 2^31 elements")


def _typed(port: Port, dtype: str) -> Port:
    return port._replace(dtype=dtype, element=dtype) if port.element == port.dtype and dtype != "bool" else port


class _Linalg(linalg._Function):
    def __init__(self, statement: TopKStatement) -> None:
        self.statement, self.lines, self._count = statement, [], 0
        x, values, indices = statement.ports
        self._tensors = {statement.bits: (self._input(x), x.axes)}
        length, k = statement.shape[statement.axis], statement.ranked_shape[statement.axis]
        rows, bits = math.prod(statement.shape) // length, Value("port", (), statement.bits.dtype, statement.bits)
        terms, order = [statement.key, statement.position, bits], statement.kept + statement.swept
        keys, positions, elements = self._map(statement.axes, terms, [it.type for it in terms], order)
        best = [self._fresh((rows, k), it.element) for it in (keys, positions)]
        worst = [literal(identity("max", statement.key.type)), literal(identity("min", "s32"))]
        self.lines.append(
            linalg.Line("top_k", best, [self._reshape(it, (rows, length)) for it in (keys, positions)], worst)
        )
        chosen, elements = self._reshape(best[1], (rows * k,)), self._reshape(elements, (rows * length,))

        self.statement = ranked = statement.ranked
        last = (*(it for it in range(len(statement.shape)) if it != statement.axis), statement.axis)
        place = ranked.address(dense(statement.ranked_shape, DTYPES["u8"], last), 1)
        position = Value("extract", (Value("index", (place,), "index"),), "u32", chosen)
        source = Value("index", (place // k * length + position.to(place.type),), "index")
        results = [Value("extract", (source,), bits.type, elements), position.to(indices.dtype)]
        tensors = self._map(ranked.axes, results, [values.dtype, indices.dtype])
        self.results = [self._output(*pair) for pair in zip((values, indices), tensors)]


class _StableHlo(stablehlo._Function):
    def __init__(self, statement: TopKStatement) -> None:
        self.statement, self.lines, self._known, self._seen = statement, [], {}, {}
        x, values, indices = statement.ports
        self._x = element = Value("argument", (), x.dtype, x)
        terms = [statement.key, statement.position.to(indices.dtype), element]
        tensors = [self._reshape(self._spread(it, statement.axes), statement.shape) for it in terms]
        ranked = self._add("sort", statement.shape, "", *tensors, attr=statement.axis)
        # IREE would keep the sorted keys, which nothing reads, on a stack that is too small for a long row.
        results = [it._replace(name=f"{ranked}#{number}") for number, it in enumerate(tensors)]
        ranked = self._add("barrier", statement.shape, "", *results)
        self.results, self._known = [], {}
        for number, port in ((2, values), (1, indices)):
            whole = tensors[number]._replace(name=f"{ranked}#{number}")
            self.statement = statement.ranked
            self.results.append(self._output(port, self._add("slice", statement.ranked_shape, whole.element, whole)))

    def _stands_for(self, value: Value) -> Value | None:
        return self._x.reinterpret(value.type) if value.op == "port" else super()._stands_for(value)


def top_k_form(statement: TopKStatement, form: str, launcher: str | None) -> str:
    if form == "stablehlo":
        stablehlo.check_row_major(statement)
    function = _Linalg(statement) if form == "linalg" else _StableHlo(statement)
    return render(
        f"{form}/module.mlir.j2",
        name=statement.name,
        ports=[(port, boundary(port, form == "linalg")) for port in statement.ports],
        lines=function.lines,
        results=function.results,
        launcher=launcher,
    )
