"""Stand-ins for numbers that depend on open extents. Arithmetic builds expressions, and comparisons ask the trial."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import Unimplemented
from .facts import Condition, Guard, at_least_zero
from .polynomials import Atom, Polynomial, atom
from .trials import Restart, Trial, current, is_user_asking

# An extent that must be a plain number gets a plan for each of its values, if it has no more than these.
MAX_PINNED_VALUES = 16


def running_trial() -> Trial:
    if (trial := current()) is None:
        raise Unimplemented("a number that depends on an open extent was kept after the export that made it")
    return trial


def form_of(number: Any) -> Any:
    """As the operand of an atom."""
    return number.form if isinstance(number, Symbolic) else number


def whole(polynomial: Polynomial) -> Any:
    return polynomial.constant if polynomial.is_constant else Extent(polynomial)


def _one_value(form: Atom | Polynomial) -> Any:
    low, high = running_trial().facts.range(form)
    return low if low == high and math.isfinite(low) else None


def whole_operation(op: str, *operands: Any) -> Any:
    made = atom(op, *map(form_of, operands))
    return Extent(Polynomial.of(made)) if (only := _one_value(made)) is None else int(only)


def real_operation(op: str, *operands: Any) -> "Real":
    return Real(atom(op, *map(form_of, operands)))


def is_real(number: Any) -> bool:
    return type(number) in (float, Real)


def is_at_least_zero(number: Any) -> bool:
    if type(number) is Real:
        return is_at_least_zero(whole_operation("less_equal", 0, number) - 1)
    return running_trial().holds(at_least_zero(number.form)) if type(number) is Extent else number >= 0


def is_zero(number: Any) -> bool:
    """At the trial's own point, with a guard, even in a generic trial."""
    if type(number) is Real:
        return is_at_least_zero(whole_operation("equal", 0, number) - 1)
    if type(number) is not Extent:
        return number == 0
    factor, subject = number.form.factored
    value, left_over = divmod(-number.form.constant, factor)
    if (only := subject.only_atom) and only.op == "floor_divide":  # Two bounds tell more of the dividend.
        return is_at_least_zero(number) and is_at_least_zero(-number)
    return not left_over and running_trial().holds(Guard(Condition(subject, True, value), True))


def pinned(number: Any) -> Any:
    """As a plain number, which makes the plan one for the present values of its extents alone."""
    if not isinstance(number, Symbolic):
        return number
    trial = running_trial()
    for name in sorted(number.form.extents):
        low, high = trial.facts.range(atom("extent", name))
        if high - low >= MAX_PINNED_VALUES or not trial.is_generic:
            raise Unimplemented(
                f"the function needs {number} as a plain Python number, but the extent {name} is open. "
                "Use it in arithmetic, comparisons, shapes and slices, or leave it fixed"
            )
    trial.pin(number.form)
    raise Restart


def _plain(value: Any) -> Any:
    """What arithmetic takes. NumPy's scalars have types of their own, and go by way of `__array_ufunc__`."""
    return int(value) if type(value) is bool else value if type(value) in (int, float, Extent, Real) else None


def _binary(operation: Callable[[Any, Any], Any], ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Symbolic", other: Any) -> Any:
        if isinstance(other, np.generic):
            return ufunc(other, self) if reflected else ufunc(self, other)
        if (other := _plain(other)) is None:
            return NotImplemented
        return operation(other, self) if reflected else operation(self, other)

    return method


def _add(a: Any, b: Any) -> Any:
    if is_real(a) or is_real(b):
        return real_operation("add", a, b)
    return whole(Polynomial.of(form_of(a)) + Polynomial.of(form_of(b)))


def _multiply(a: Any, b: Any) -> Any:
    if is_real(a) or is_real(b):
        return real_operation("multiply", a, b)
    return whole(Polynomial.of(form_of(a)) * Polynomial.of(form_of(b)))


def _check_divisor(divisor: Any) -> None:
    if (type(divisor) is not Extent and type(divisor) is not Real and not divisor) or (
        is_user_asking() and is_zero(divisor)
    ):
        raise ZeroDivisionError("division by zero")


def _divide(a: Any, b: Any) -> Any:
    _check_divisor(b)
    return real_operation("divide", a, b)


def _floor_divide(a: Any, b: Any) -> Any:
    if is_real(a) or is_real(b):
        return pinned(a) // pinned(b)
    _check_divisor(b)
    dividend = Polynomial.of(form_of(a))
    if (exact := dividend.quotient(Polynomial.of(form_of(b)))) is not None:
        return whole(exact)
    if type(b) is not int:
        factor = math.gcd(*dividend.terms.values(), *b.form.terms.values())
        return whole_operation("floor_divide", a // factor, b // factor)
    if b < 0:
        return -a // -b
    outside = Polynomial((monomial, it // b) for monomial, it in dividend.terms.items() if not monomial or it % b == 0)
    rest = dividend - outside.scaled(b)
    if rest.is_constant:
        return whole(outside)
    factor = math.gcd(b, rest.factored[0])
    rest, b = Polynomial((monomial, it // factor) for monomial, it in rest.terms.items()), b // factor
    if rest.factored[0] < 0:  # So that rounding up has one form too.
        return whole(outside) - (b - 1 - whole(rest)) // b
    if b == 2 and rest.constant:  # The larger half is what the smaller leaves.
        return whole(outside) + whole(rest) - 1 - (whole(rest) - 1) // 2
    return whole(outside) + (Extent(rest) if b == 1 else whole_operation("floor_divide", Extent(rest), b))


def _power(a: Any, b: Any) -> Any:
    if type(a) is Extent and type(b) is int and b >= 0:
        return math.prod([a] * b)
    if not (is_real(a) or is_real(b)) and b >= 0:
        return 1 << b if type(a) is int and a == 2 else pinned(a) ** pinned(b)
    return real_operation("power", a, b) if a > 0 else pinned(a) ** pinned(b)


def _shift_left(a: Any, b: Any) -> Any:
    if type(b) is not int and is_user_asking() and not 0 <= b < 126:
        return pinned(a) << pinned(b)
    return a * (1 << b if type(b) is int else whole_operation("two_to_the", b))


def _is_equal(a: Any, b: Any) -> bool:
    """A generic trial leaves coincidences to the user's own code, for which they may decide a result."""
    trial = current()
    if trial is not None and (not trial.is_generic or is_user_asking()):
        return is_zero(a - b)
    return type(a) is type(b) and a.form.expression is b.form.expression


def _is_at_most(a: Any, b: Any) -> bool:
    if is_real(a) or is_real(b):
        return is_at_least_zero(whole_operation("less_equal", a, b) - 1)
    return is_at_least_zero(b - a)


_ARITHMETIC: dict[str, tuple[Callable[[Any, Any], Any], np.ufunc]] = {
    "add": (_add, np.add),
    "sub": (lambda a, b: a + -b, np.subtract),
    "mul": (_multiply, np.multiply),
    "truediv": (_divide, np.divide),
    "floordiv": (_floor_divide, np.floor_divide),
    "mod": (lambda a, b: a - a // b * b, np.remainder),
    "divmod": (lambda a, b: (a // b, a % b), np.divmod),
    "pow": (_power, np.power),
    "lshift": (_shift_left, np.left_shift),
    "rshift": (lambda a, b: a // (1 << b), np.right_shift),
    "and": (
        lambda a, b: a % (b + 1) if type(b) is int and b >= 0 == b & (b + 1) else pinned(a) & pinned(b),
        np.bitwise_and,
    ),
    "or": (lambda a, b: pinned(a) | pinned(b), np.bitwise_or),
    "xor": (lambda a, b: pinned(a) ^ pinned(b), np.bitwise_xor),
}
_COMPARISONS: dict[str, tuple[Callable[[Any, Any], Any], np.ufunc]] = {
    "eq": (_is_equal, np.equal),
    "ne": (lambda a, b: not _is_equal(a, b), np.not_equal),
    "le": (_is_at_most, np.less_equal),
    "ge": (lambda a, b: _is_at_most(b, a), np.greater_equal),
    "lt": (lambda a, b: not _is_at_most(b, a), np.less),
    "gt": (lambda a, b: not _is_at_most(a, b), np.greater),
}
# Python's operator for each ufunc.
OPERATORS = {ufunc: name for name, (_, ufunc) in (_ARITHMETIC | _COMPARISONS).items()}


class Symbolic:
    """`form` is a polynomial, or the atom of a real number."""

    __slots__ = ("form",)
    shape, ndim = (), 0

    def __init__(self, form: Any) -> None:
        self.form = form

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        return running_trial().numpy.ufunc(ufunc, method, operands, options)

    def __hash__(self) -> int:
        """A user's dict or set would miss an entry that equals it."""
        trial = current()
        return hash(pinned(self) if trial and trial.is_generic and is_user_asking() else self.form.expression)

    def __bool__(self) -> bool:
        return not _is_equal(self, 0)

    def __neg__(self) -> Any:
        return _multiply(self, -1)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self if is_at_least_zero(self) else -self

    def __int__(self) -> int:
        return int(pinned(self))

    def __float__(self) -> float:
        return float(pinned(self))

    # What torch's guards call in place of `float` and `math.sqrt`.
    def __sym_float__(self) -> Any:
        return _multiply(self, 1.0)

    def __sym_sqrt__(self) -> Any:
        return _power(self, 0.5)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(pinned(self), dtype)

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return text_of(self.form)


class Extent(Symbolic):
    """A whole number."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __index__(self) -> int:
        return pinned(self)

    def __floor__(self, digits: Any = None) -> Any:
        return self if digits is None else round(pinned(self), digits)

    __ceil__ = __trunc__ = __round__ = __floor__

    def bit_length(self) -> Any:
        return whole_operation("bit_length", self)


class Real(Symbolic):
    """A Python float."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def __floor__(self) -> Any:
        a, b = (*self.form.operands, None)[:2]
        if self.form.op == "divide" and type(a) is Polynomial and type(b) is int:
            return whole(a) // b
        return whole_operation("floor", self)

    def __ceil__(self) -> Any:
        a, b = (*self.form.operands, None)[:2]
        if self.form.op == "divide" and type(a) is Polynomial and type(b) is int:
            return -(-whole(a) // b)
        return -whole_operation("floor", -self)

    def __trunc__(self) -> Any:
        return self.__floor__() if is_at_least_zero(self) else self.__ceil__()

    def __round__(self, digits: Any = None) -> Any:
        if digits is not None:
            return round(pinned(self), digits)
        low = whole_operation("floor", self)  # A half goes to the even side.
        is_up, is_down = whole_operation("less_equal", low + 0.5, self), whole_operation("less_equal", self, low + 0.5)
        return low + is_up - is_up * is_down * (1 - low % 2)


for _name, (_operation, _ufunc) in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Symbolic, f"__{_name}__", _binary(_operation, _ufunc))
    if _name in _ARITHMETIC:
        setattr(Symbolic, f"__r{_name}__", _binary(_operation, _ufunc, reflected=True))


def text_of(form: Any) -> str:
    if type(form) is Atom:
        parts = [text_of(it) for it in form.operands]
        if form.op == "floor_divide":
            return "({}//{})".format(*(f"({it})" if any(sign in it for sign in "+-*") else it for it in parts))
        return parts[0] if form.op == "extent" else f"{form.op}({', '.join(parts)})"
    if type(form) is not Polynomial:
        return str(form)
    text = ""
    for monomial, coefficient in sorted(form.terms.items(), key=lambda it: (not it[0], it[1] < 0)):
        factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial) + [*map(text_of, monomial)]
        text += "+-"[coefficient < 0] + "*".join(factors)
    return text.removeprefix("+")
