"""Typed expressions. Types are opgen's names: bool, s8 to u64, f32 and f64, and f16 for conversions only."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opgen_runtime._arrays import DTYPES


class Value:
    """One node. It is a scalar, a machine vector of `lanes`, or a `pack` of scalars.

    GPUs have no vector arithmetic to speak of, so their vectors are packs, and an operation on packs is
    the pack of the operations. Operands of one operation have one type; Python numbers take that type.
    `==` is identity: compare with `eq` and `ne`.
    """

    __slots__ = ("args", "attr", "lanes", "op", "type")

    def __init__(self, op: str, args: tuple["Value", ...], type: str, attr: Any = None, lanes: int = 1) -> None:
        self.op, self.args, self.type, self.attr, self.lanes = op, args, type, attr, lanes

    @property
    def is_float(self) -> bool:
        return self.type[0] == "f"

    @property
    def is_signed(self) -> bool:
        return self.type[0] == "s"

    @property
    def bits(self) -> int:
        return bit_width(self.type)

    def _with(self, op: str, other: "Operand", swapped: bool = False, type: str | None = None) -> "Value":
        pair = (self, typed(other, self.type))
        return elementwise(op, pair[::-1] if swapped else pair, type or self.type)

    def __add__(self, other: "Operand") -> "Value":
        return self._with("add", other)

    def __radd__(self, other: float) -> "Value":
        return self._with("add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._with("sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self._with("sub", other, swapped=True)

    def __mul__(self, other: "Operand") -> "Value":
        return self._with("mul", other)

    def __rmul__(self, other: float) -> "Value":
        return self._with("mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._with("div", other)

    def __rtruediv__(self, other: float) -> "Value":
        return self._with("div", other, swapped=True)

    def __floordiv__(self, other: "Operand") -> "Value":
        """The machine's integer division: towards zero, and undefined for a zero divisor."""
        return self._with("div", other)

    def __mod__(self, other: "Operand") -> "Value":
        """The remainder of `//`."""
        return self._with("rem", other)

    def __and__(self, other: "Operand") -> "Value":
        return self._with("and", other)

    def __or__(self, other: "Operand") -> "Value":
        return self._with("or", other)

    def __xor__(self, other: "Operand") -> "Value":
        return self._with("xor", other)

    def __lshift__(self, other: "Operand") -> "Value":
        return self._with("shl", other)

    def __rlshift__(self, other: int) -> "Value":
        return self._with("shl", other, swapped=True)

    def __rshift__(self, other: "Operand") -> "Value":
        """Arithmetic for signed types. A shift by the width or more is undefined."""
        return self._with("shr", other)

    def __invert__(self) -> "Value":
        return self ^ (1 if self.type == "bool" else -1)

    def __neg__(self) -> "Value":
        return elementwise("neg", (self,), self.type) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        if self.is_float:
            return elementwise("abs", (self,), self.type)
        return maximum(self, -self) if self.is_signed else self

    def __lt__(self, other: "Operand") -> "Value":
        return self._with("lt", other, type="bool")

    def __le__(self, other: "Operand") -> "Value":
        return self._with("le", other, type="bool")

    def __gt__(self, other: "Operand") -> "Value":
        return self._with("lt", other, swapped=True, type="bool")

    def __ge__(self, other: "Operand") -> "Value":
        return self._with("le", other, swapped=True, type="bool")

    def eq(self, other: "Operand") -> "Value":
        return self._with("eq", other, type="bool")

    def ne(self, other: "Operand") -> "Value":
        return self._with("ne", other, type="bool")

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth while the kernel is being built; use select")

    def to(self, type: str) -> "Value":
        """Convert. Integers wrap; a float is truncated, and must be in range; anything but 0 is true."""
        if type == self.type:
            return self
        if type == "bool":
            return self.ne(0)
        if self.type == "bool":
            return select(self, constant(1, type), 0)
        return elementwise("convert", (self,), type)

    def reinterpret(self, type: str) -> "Value":
        """The same bits as another type of the same width."""
        assert bit_width(type) == self.bits, (self.type, type)
        return self if type == self.type else elementwise("bitcast", (self,), type)


Operand = Value | float


def bit_width(type: str) -> int:
    return 1 if type == "bool" else DTYPES[type].itemsize * 8


def constant(number: float, type: str) -> Value:
    # As text, so that 0.0 and -0.0 differ and NaN equals itself.
    return Value("constant", (), type, repr(float(number)) if type[0] == "f" else int(number) % 2 ** bit_width(type))


def typed(operand: Operand, type: str) -> Value:
    if not isinstance(operand, Value):
        return constant(operand, type)
    assert operand.type == type, f"{operand.type} where {type} is needed"
    return operand


def pack(scalars: Sequence[Value]) -> Value:
    return scalars[0] if len(scalars) == 1 else Value("pack", tuple(scalars), scalars[0].type, lanes=len(scalars))


def unpack(value: Value) -> tuple[Value, ...]:
    return value.args if value.op == "pack" else (value,)


def broadcast(value: Value, lanes: int) -> Value:
    return value if value.lanes == lanes else Value("broadcast", (value,), value.type, lanes=lanes)


def elementwise(op: str, args: Sequence[Value], type: str, attr: Any = None) -> Value:
    lanes = max([arg.lanes for arg in args])
    if lanes == 1:
        return Value(op, tuple(args), type, attr)
    if any(arg.op == "pack" for arg in args):
        columns = zip(*(arg.args if arg.op == "pack" else (arg,) * lanes for arg in args))
        return pack([Value(op, column, type, attr) for column in columns])
    return Value(op, tuple(broadcast(arg, lanes) for arg in args), type, attr, lanes)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    type = (if_true if isinstance(if_true, Value) else if_false).type  # type: ignore[union-attr]
    return elementwise("select", (typed(condition, "bool"), typed(if_true, type), typed(if_false, type)), type)


def minimum(a: Value, b: Operand) -> Value:
    """Of a NaN and a number, either."""
    return a._with("min", b)


def maximum(a: Value, b: Operand) -> Value:
    """Of a NaN and a number, either."""
    return a._with("max", b)


def is_nan(value: Value) -> Value:
    return value._with("unordered", value, type="bool")


def sqrt(value: Value) -> Value:
    return elementwise("sqrt", (value,), value.type)


def floor(value: Value) -> Value:
    return elementwise("floor", (value,), value.type)


def rint(value: Value) -> Value:
    """To the nearest whole number, half to even."""
    return elementwise("rint", (value,), value.type)


def call(name: str, first: Value, *others: Operand) -> Value:
    """A function of `opgen._lower.maths`, expanded once the target is known. It returns the type of `first`."""
    return elementwise("call", (first, *(typed(other, first.type) for other in others)), first.type, name)


def parameter(name: str, type: str) -> Value:
    """One of the kernel's run-time numbers."""
    return Value("parameter", (), type, name)


def postorder(roots: Sequence[Value], known: Callable[[Value], bool]) -> Iterator[Value]:
    """Each node that is not yet known, after its arguments. The caller makes it known before going on."""
    stack = list(reversed(roots))
    while stack:
        value = stack[-1]
        if known(value):
            stack.pop()
        elif missing := [arg for arg in value.args if not known(arg)]:
            stack += reversed(missing)
        else:
            yield stack.pop()


def substitute(roots: Sequence[Value], replace: Callable[[Value], Value]) -> list[Value]:
    """Rebuild elementwise expressions with `replace(it)` in place of each leaf, and of each rebuilt lookup."""
    rebuilt: dict[Value, Value] = {}
    for value in postorder(roots, rebuilt.__contains__):
        args = [rebuilt[arg] for arg in value.args]
        if value.op == "lookup":
            rebuilt[value] = replace(Value("lookup", tuple(args), value.type, value.attr))
        else:
            rebuilt[value] = elementwise(value.op, args, value.type, value.attr) if args else replace(value)
    return [rebuilt[root] for root in roots]
