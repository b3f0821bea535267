"""Turns statements and expressions into named operations in order, ready for the templates to print."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opgen_runtime._arrays import DTYPES
from opgen_runtime._devices import Target

from .._lower import Value, bit_width, broadcast, call, converted_without_f16c, expand, obeys_no_contraction, postorder
from .statements import Effect, Loop, Statement, When

# For floats, signed and unsigned integers.
_ARITHMETIC = {
    "add": ("arith.addf", "arith.addi", "arith.addi"),
    "sub": ("arith.subf", "arith.subi", "arith.subi"),
    "mul": ("arith.mulf", "arith.muli", "arith.muli"),
    "div": ("arith.divf", "arith.divsi", "arith.divui"),
    "rem": ("", "arith.remsi", "arith.remui"),
    "min": ("arith.minnumf", "arith.minsi", "arith.minui"),
    "max": ("arith.maxnumf", "arith.maxsi", "arith.maxui"),
    "and": ("", "arith.andi", "arith.andi"),
    "or": ("", "arith.ori", "arith.ori"),
    "xor": ("", "arith.xori", "arith.xori"),
    "shl": ("", "arith.shli", "arith.shli"),
    "shr": ("", "arith.shrsi", "arith.shrui"),
    "neg": ("arith.negf",),
    "abs": ("math.absf",),
    "sqrt": ("math.sqrt",),
    "floor": ("math.floor",),
    "rint": ("math.roundeven",),
    "fma": ("math.fma",),
    "spirv_exp2": ("spirv.GL.Exp2",),
}
_UNCONTRACTED = {"add": "FAdd", "sub": "FSub", "mul": "FMul", "fma": "GL.Fma"}
_COMPARISONS = {
    "lt": ("arith.cmpf olt", "arith.cmpi slt", "arith.cmpi ult"),
    "le": ("arith.cmpf ole", "arith.cmpi sle", "arith.cmpi ule"),
    "eq": ("arith.cmpf oeq", "arith.cmpi eq", "arith.cmpi eq"),
    "ne": ("arith.cmpf une", "arith.cmpi ne", "arith.cmpi ne"),
    "unordered": ("arith.cmpf uno",),
}


class Name(NamedTuple):
    """An SSA value; prints as its name. `depth` is that of the block that defines it."""

    text: str
    type: str
    depth: int

    def __str__(self) -> str:
        return self.text


@dataclass
class Operation:
    """One call of the template macro `macro`."""

    macro: str
    args: Sequence[Name]
    results: Sequence[Name] = ()
    attr: Any = None
    body: list["Operation"] = field(default_factory=list)
    block_args: Sequence[Name] = ()
    yields: Sequence[Name] = ()

    @property
    def result(self) -> Name:
        return self.results[0]


def mlir_type(type: str, lanes: int = 1) -> str:
    """Anything that is not one of our types is MLIR's own spelling already."""
    scalar = type if type not in DTYPES or type[0] == "f" else f"i{bit_width(type)}"
    return scalar if lanes == 1 else f"vector<{lanes}x{scalar}>"


def literal(value: Value) -> str:
    if value.type == "bool":
        return "true" if value.attr else "false"
    if not value.is_float:
        return str(value.attr - (value.attr >> (value.bits - 1) << value.bits) * value.is_signed)
    with np.errstate(over="ignore"):
        number = DTYPES[value.type].type(float(value.attr))
    if math.isfinite(number):
        return np.format_float_scientific(number, trim="0")
    return f"0x{number.view(f'u{number.itemsize}'):X}"


def _family(value: Value) -> int:
    return 0 if value.is_float else 1 if value.is_signed else 2


def _conversion(source: Value, target: Value) -> str:
    if source.is_float and target.is_float:
        return "arith.extf" if target.bits > source.bits else "arith.truncf"
    if source.is_float:
        return "arith.fptosi" if target.is_signed else "arith.fptoui"
    if target.is_float:
        return "arith.sitofp" if source.is_signed else "arith.uitofp"
    return "arith.trunci" if target.bits < source.bits else "arith.extsi" if source.is_signed else "arith.extui"


def _spelling(value: Value, target: Target | None) -> tuple[str, Any]:
    """The macro that prints a value, and its attribute."""
    if value.op in _UNCONTRACTED and obeys_no_contraction(target, value):
        return "uncontracted", _UNCONTRACTED[value.op]
    # IREE would spell it out in thirty instructions. But Mesa's software driver rounds an f64 of 1.5 to 1.
    if value.op == "rint" and target and (target.kind, value.type) != ("vulkan", "f64"):
        name = "roundeven" if target.kind == "cpu" else f"llvm.roundeven.{value.type}"
        return ("arithmetic", "spirv.GL.RoundEven") if target.kind == "vulkan" else ("intrinsic", name)
    if value.op in _ARITHMETIC:
        return "arithmetic", _ARITHMETIC[value.op][_family(value)]
    if value.op in _COMPARISONS:
        return "compare", _COMPARISONS[value.op][_family(value.args[0])]
    if value.op in ("convert", "bitcast"):
        return "cast", _conversion(value.args[0], value) if value.op == "convert" else "arith.bitcast"
    return value.op, literal(value) if value.op == "constant" else value.attr


def _kept_a_float(value: Value) -> Value:
    """LLVM would choose between two widened bf16 before it shifts them, and then no longer see a maximum."""
    is_shifted = value.op == "bitcast" and value.args[0].op == "shl"
    return Value("fence", (value,), value.type, lanes=value.lanes) if is_shifted else value


class Listing:
    """Emits each distinct expression once, in the outermost block where its inputs exist.

    `resolve` gives what a leaf such as a parameter stands for, or None to print it as it is.
    """

    def __init__(self, target: Target | None, resolve: Callable[[Value], Value | None]) -> None:
        self._target, self._resolve = target, resolve
        self._blocks: list[list[Operation]] = [[]]
        self._names: dict[Value, Name] = {}
        self._seen: dict[tuple, Name] = {}
        self._count = 0

    @property
    def operations(self) -> list[Operation]:
        return self._blocks[0]

    def _fresh(self, value: Value, depth: int, hint: str = "v") -> Name:
        self._count += 1
        return Name(f"%{hint}{self._count}", mlir_type(value.type, value.lanes), depth)

    def define(self, variables: Sequence[Value], hint: str = "v") -> list[Name]:
        """Name variables of the current block."""
        for variable in variables:
            self._names[variable] = self._fresh(variable, len(self._blocks) - 1, hint)
        return [self._names[variable] for variable in variables]

    def _stands_for(self, value: Value) -> Value | None:
        """An equal expression in simpler terms, if there is one."""
        if value.op == "call":
            return broadcast(expand(value.attr, self._target, *value.args), value.lanes)
        if value.op in ("convert", "bitcast") and mlir_type(value.type) == mlir_type(value.args[0].type):
            return value.args[0]
        is_half = value.op == "convert" and {value.type, value.args[0].type} == {"f16", "f32"}
        if is_half and self._target and self._target.arch == "x86-64-v2":
            return broadcast(converted_without_f16c(value.args[0]), value.lanes)
        if value.op in ("min", "max") and value.is_float and self._target and not self._target.is_gpu:
            # One instruction on x86, where minnumf takes three.
            first, second = map(_kept_a_float, value.args)
            beats = first < second if value.op == "min" else first > second
            return Value("select", (beats, first, second), value.type, lanes=value.lanes)
        may_be_vulkan = self._target is None or self._target.kind == "vulkan"
        if value.op in ("lt", "le") and value.args[0].is_float and may_be_vulkan and value.attr is None:
            # NVIDIA's driver turns `a < b ? a : b` into a minimum, which loses a NaN.
            args, hidden = list(value.args), int(value.args[0].op == "constant")
            args[hidden] = call("hidden", args[hidden])
            return Value(value.op, tuple(args), "bool", "hidden", value.lanes)
        if (
            value.op == "sub"
            and value.args[0].op == "constant"
            and value.is_signed
            and may_be_vulkan
            and not value.attr
        ):
            # It also takes the negation of the lowest integer for positive when it converts that.
            return call("opaque", Value("sub", value.args, value.type, "hidden", value.lanes))
        return None if value.args else self._resolve(value)

    def _emit(self, value: Value) -> Name:
        args = [self._names[arg] for arg in value.args]
        signs = tuple(arg.type for arg in value.args)
        key = (value.op, value.type, value.lanes, value.attr, signs, *args)
        if key not in self._seen:
            if (simpler := self._stands_for(value)) is not None:
                (self._seen[key],) = self.names([simpler])
            else:
                depth = max([arg.depth for arg in args], default=0)
                self._seen[key] = self._fresh(value, depth, "c" if value.op == "constant" else "v")
                macro, attr = _spelling(value, self._target)
                self._blocks[depth].append(Operation(macro, args, [self._seen[key]], attr))
        return self._seen[key]

    def names(self, values: Sequence[Value]) -> list[Name]:
        for value in postorder(values, self._names.__contains__):
            assert value.op not in ("variable", "pack"), f"a {value.op} is used where it does not exist"
            self._names[value] = self._emit(value)
        return [self._names[value] for value in values]

    def _block(
        self, operation: Operation, variables: Sequence[Value], body: Sequence[Statement], yields: Sequence[Value]
    ) -> None:
        self._blocks.append(operation.body)
        operation.block_args = self.define(variables, "i")
        self.add(body)
        operation.yields = self.names(yields)
        self._blocks.pop()

    def add(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Effect(macro, args, attr, token):
                    operation = Operation(macro, self.names(args), attr=attr)
                    self.define([] if token is None else [token])
                case Loop(counter, bounds, carried, initial, body, following, results):
                    operation = Operation("loop", self.names([*bounds, *initial]))
                    self._block(operation, [counter, *carried], body, following)
                    operation.results = self.define(results)
                case When(condition, body, if_true, if_false, results):
                    operation = Operation("when", self.names([condition, *if_false]))
                    self._block(operation, [], body, if_true)
                    operation.results = self.define(results)
            if operation.macro:
                self._blocks[-1].append(operation)
