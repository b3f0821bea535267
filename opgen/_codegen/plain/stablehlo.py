"""The StableHLO form, for other compilers: any operator on row-major tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from opgen_runtime._arrays import FLOAT8S, Shape
from opgen_runtime._errors import Unimplemented

from ..._lower import Value, bits_type, expand, identity, narrow, postorder, value_type, widen
from ..listing import literal
from ..render import render
from .ports import Port
from .statement import SUM_FAN_IN, Reduction, Statement, Tensor, boundary, element_type, tree

_OPERATIONS = {
    **{name: name for name in ("add", "and", "or", "xor", "abs", "sqrt", "floor", "select", "convert")},
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "rem": "remainder",
    "min": "minimum",
    "max": "maximum",
    "shl": "shift_left",
    "neg": "negate",
    "rint": "round_nearest_even",
    "bitcast": "bitcast_convert",
}
_COMPARISONS = ("lt", "le", "eq", "ne")
# Only those that IREE's lowering keeps within the numeric rules, so that what is emitted can be verified.
_NATIVE = {"f64": {"exp": "exponential", "exp_nonpositive": "exponential", "log": "log"}}
_NATIVE["f32"] = _NATIVE["f64"] | {"log1p": "log_plus_one", "log1p_near_zero": "log_plus_one"}


class Line(NamedTuple):
    """One call of the template macro `macro`."""

    macro: str
    result: Tensor
    args: Sequence[Tensor]
    attr: Any


class _Known(NamedTuple):
    """A value's tensor has only the axes along which the value varies."""

    tensor: Tensor
    axes: Shape


def _widened(stored: Value) -> Value:
    if stored.type in FLOAT8S:
        return widen(stored.reinterpret("u8"), stored.type)
    return stored.to(value_type(stored.type))


def _narrowed(value: Value, dtype: str) -> Value:
    """`convert` does not saturate, and may round twice from f64."""
    rounds_once = dtype in ("f32", "f64") or (dtype in ("f16", "bf16") and value.type == "f32")
    if rounds_once or dtype == "bool" or (dtype[0] in "su" and not value.is_float):
        return value.to(dtype)
    bits = narrow(value, dtype, None)
    undone = bits.op == "bitcast" and bits.type == bits_type(dtype) and bits.args[0].type == dtype
    return bits.args[0] if undone else bits.reinterpret(dtype)


class _Function:
    def __init__(self, statement: Statement) -> None:
        self.statement = statement
        self.lines: list[Line] = []
        self._known: dict[Value, _Known] = {}
        self._seen: dict[tuple, Tensor] = {}
        self.results = [
            self._output(port, self._spread(_narrowed(statement.stores[port], port.dtype), port.axes))
            for port in statement.ports
            if port.role == "output"
        ]

    def _address(self, port: Port) -> Value:
        assert port.view is not None
        return self.statement.address(port.view, port.view.dtype.itemsize)

    def _indices(self, address: Value, axes: Shape) -> Tensor:
        signed = address.to(address.type.replace("u", "s"))
        return self._reshape(self._spread(signed, axes), (math.prod(self.statement.extents(axes)), 1))

    def _gather(self, port: Port, address: Value) -> _Known:
        storage, axes = boundary(port, False), self._evaluate(address).axes
        indices = self._indices(address, axes)
        flat = self._add("gather", indices.shape[:1], storage.element, storage, indices)
        return _Known(self._reshape(flat, self.statement.extents(axes)), axes)

    def _output(self, port: Port, tensor: Tensor) -> Tensor:
        if port.view is None:
            return self._reshape(tensor, port.shape)
        indices = self._indices(self._address(port), port.axes)
        updates = self._reshape(tensor, indices.shape[:1])
        return self._add("scatter", port.shape, tensor.element, boundary(port, False), indices, updates)

    def _add(self, macro: str, shape: Shape, element: str, *args: Tensor, attr: Any = None) -> Tensor:
        key = (macro, shape, element, args, attr)
        if key not in self._seen:
            self._seen[key] = Tensor(f"%{len(self.lines)}", shape, element)
            self.lines.append(Line(macro, self._seen[key], args, attr))
        return self._seen[key]

    def _reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        return (
            tensor if tensor.shape == shape else self._add("operation", shape, tensor.element, tensor, attr="reshape")
        )

    def _spread(self, value: Value, axes: Shape) -> Tensor:
        """The value as a tensor with these axes, in this order."""
        (tensor, own), shape = self._evaluate(value), self.statement.extents(axes)
        if own == axes:
            return tensor
        if len(own) == len(axes):
            return self._add("transpose", shape, tensor.element, tensor, attr=tuple(map(own.index, axes)))
        if list(map(axes.index, own)) != sorted(map(axes.index, own)):
            order = tuple(axis for axis in axes if axis in own)
            tensor, own = self._spread(value, order), order
        return self._add("broadcast", shape, tensor.element, tensor, attr=tuple(map(axes.index, own)))

    def _evaluate(self, root: Value) -> _Known:
        for value in postorder([root], self._known.__contains__):
            simpler = self._stands_for(value)
            self._known[value] = self._emit(value) if simpler is None else self._evaluate(simpler)
        return self._known[root]

    def _stands_for(self, value: Value) -> Value | None:
        if value.op == "port":
            return _widened(Value("argument", (), value.attr.dtype, value.attr))
        if value.op == "lookup":
            return _widened(Value("argument", value.args, value.attr.dtype, value.attr))
        if value.op == "unordered":
            return value.args[0].ne(value.args[1])
        if value.op == "call" and value.attr == "opaque":
            return value.args[0]
        if value.op == "call" and value.attr not in _NATIVE.get(value.type, ()):
            return expand(value.attr, None, *value.args)
        return None

    def _emit(self, value: Value) -> _Known:
        extents, element = self.statement.extents, element_type(value.type, False)
        match value.op:
            case "argument" if value.attr.view is not None:
                return self._gather(value.attr, value.args[0] if value.args else self._address(value.attr))
            case "argument":
                return _Known(self._reshape(boundary(value.attr, False), extents(value.attr.axes)), value.attr.axes)
            case "constant":
                return _Known(self._add("constant", (), element, attr=literal(value)), ())
            case "axis":
                return _Known(self._add("iota", extents((value.attr,)), element), (value.attr,))
            case "reduction" if self.statement.reductions[value.attr].running:
                return _Known(self._scan(self.statement.reductions[value.attr]), self.statement.axes)
            case "reduction":
                return _Known(self._reduce(self.statement.reductions[value.attr]), self.statement.kept)
        axes = tuple(sorted({axis for arg in value.args for axis in self._known[arg].axes}))
        args = [self._spread(arg, axes) for arg in value.args]
        if value.op in _COMPARISONS:
            return _Known(self._add("compare", extents(axes), element, *args, attr=value.op.upper()), axes)
        if value.op == "shr":
            name = "shift_right_arithmetic" if value.is_signed else "shift_right_logical"
        else:
            name = _NATIVE[value.type][value.attr] if value.op == "call" else _OPERATIONS[value.op]
        return _Known(self._add("operation", extents(axes), element, *args, attr=name), axes)

    def _scan(self, reduction: Reduction) -> Tensor:
        """Each step combines the tensor with itself, shifted twice as far as in the step before."""
        statement, (kind, term, _) = self.statement, reduction
        tensor, start = self._spread(term, statement.axes), self._spread(identity(kind, term.type), ())
        (length,) = statement.extents(statement.swept)
        for bit in range((length - 1).bit_length()):
            distances = tuple((axis in statement.swept) << bit for axis in statement.axes)
            shifted = self._add("shift", tensor.shape, tensor.element, tensor, start, attr=distances)
            tensor = self._add("operation", tensor.shape, tensor.element, tensor, shifted, attr=_OPERATIONS[kind])
        return tensor

    def _reduce(self, reduction: Reduction) -> Tensor:
        statement, (kind, term, _) = self.statement, reduction
        rows, length = statement.extents(statement.kept), math.prod(statement.extents(statement.swept))
        start, name = self._spread(identity(kind, term.type), ()), _OPERATIONS[kind]
        if not reduction.rounds or length <= SUM_FAN_IN:
            swept = tuple(map(statement.axes.index, statement.swept))
            return self._add(
                "reduce", rows, start.element, self._spread(term, statement.axes), start, attr=(name, swept)
            )
        tensor, extents = self._spread(term, statement.kept + statement.swept), tree(length, SUM_FAN_IN)
        if math.prod(extents) > length:
            tensor = self._reshape(tensor, (*rows, length))
            tensor = self._add("pad", (*rows, math.prod(extents)), tensor.element, tensor, start)
        tensor = self._reshape(tensor, rows + extents)
        for _ in extents:
            last = (len(tensor.shape) - 1,)
            tensor = self._add("reduce", tensor.shape[:-1], tensor.element, tensor, start, attr=(name, last))
        return tensor


def check_row_major(statement: Statement) -> None:
    """A view that the function itself takes of a row-major array is gathered or scattered."""
    for port in statement.ports:
        if port.view is not None and (port.element != port.dtype or not statement.arrays[port.source].is_row_major()):
            raise Unimplemented(f"the StableHLO form takes row-major tensors only, and {port.name} is not one")


def stablehlo_form(statement: Statement, launcher: str | None) -> str:
    check_row_major(statement)
    function = _Function(statement)
    return render(
        "stablehlo/module.mlir.j2",
        name=statement.name,
        ports=[(port, boundary(port, False)) for port in statement.ports],
        lines=function.lines,
        results=function.results,
        launcher=launcher,
    )
