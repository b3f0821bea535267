"""What is known of the extents: conditions that hold, and the ranges that follow from them."""

import math
from typing import Any, NamedTuple

from .expressions import OPERATIONS, Expression
from .polynomials import Atom, Polynomial, atom

Range = tuple[Any, Any]
_ANYTHING: Range = (-math.inf, math.inf)
_RISING = ("add", "minimum", "maximum", "two_to_the", "isqrt", "floor", "real", "exp", "to_float32", "to_float16")
_RISING_IF_POSITIVE = ("bit_length", "sqrt", "log", "log2", "log10", "log1p")


class Condition(NamedTuple):
    """A primitive polynomial is at least `value`, or else equal to it."""

    subject: Polynomial
    is_equality: bool
    value: int

    @property
    def flag(self) -> Atom:
        """1 where it holds, and else 0."""
        return atom("equal" if self.is_equality else "less_equal", self.value, self.subject)


class Guard(NamedTuple):
    condition: Condition
    outcome: bool


def at_least_zero(number: Polynomial) -> Guard:
    factor, subject = number.factored
    value, outcome = (-(number.constant // factor), True) if factor > 0 else (number.constant // -factor + 1, False)
    only = subject.only_atom
    if only and only.op == "floor_divide" and type(only.operands[1]) is int:  # This tells more of the dividend.
        inner = at_least_zero(only.operands[0] - Polynomial.of(only.operands[1] * value))
        return inner._replace(outcome=inner.outcome == outcome)
    return Guard(Condition(subject, False, value), outcome)


def _times(a: Range, b: Range) -> Range:
    products = [m * n if m and n else 0 for m in a for n in b]
    return min(products), max(products)


def _common(a: Range, b: Range) -> Range:
    return max(a[0], b[0]), min(a[1], b[1])


def _is_quotient(it: Atom) -> bool:
    return it.op == "floor_divide" and type(it.operands[1]) is int


class Facts:
    """Never changed: `given` makes new ones. A range that it reports may be too wide, but never too narrow."""

    def __init__(
        self, ranges: dict[Expression, Range], unequal: frozenset[tuple[Expression, int]] = frozenset()
    ) -> None:
        self._ranges, self._unequal = ranges, unequal
        self._found: dict[Expression, Range] = {}
        self.answers: dict[Any, Any] = {}  # What `branchless` functions gave under these facts.

    @classmethod
    def of_extents(cls, ranges: dict[str, Range]) -> "Facts":
        return cls({atom("extent", name).expression: it for name, it in ranges.items()})

    def within(self, subject: Polynomial, span: Range) -> "Facts":
        key = subject.expression
        low, high = _common(self._ranges.get(key, _ANYTHING), span)
        while (key, low) in self._unequal:
            low += 1
        while (key, high) in self._unequal:
            high -= 1
        narrowed = Facts(self._ranges | {key: (low, high)}, self._unequal)
        if any(it.op != "extent" for it in subject.atoms()):  # Little else follows from it, so the rest is kept.
            narrowed._found = self._found | {key: _common(self.range(subject), (low, high))}
        return narrowed

    def given(self, guard: Guard) -> "Facts":
        (subject, is_equality, value), outcome = guard
        if not is_equality:
            return self.within(subject, (value, math.inf) if outcome else (-math.inf, value - 1))
        if outcome:
            return self.within(subject, (value, value))
        excluding = Facts(self._ranges, self._unequal | {(subject.expression, value)})
        excluding._found = self._found
        return excluding.within(subject, self.range(subject))

    def verdict(self, guard: Guard) -> bool | None:
        """Whether it holds, if that is known."""
        (subject, is_equality, value), outcome = guard
        low, high = self.range(subject)
        if high < value or (is_equality and (low > value or (subject.expression, value) in self._unequal)):
            return not outcome
        return outcome if (low == high if is_equality else low >= value) else None

    def range(self, number: Any) -> Range:
        if type(number) is Polynomial:
            if number.is_constant:
                return number.constant, number.constant
            factor, primitive = number.factored
            if factor != 1 or number.constant:
                low, high = _times(self.range(primitive), (factor, factor))
                return low + number.constant, high + number.constant
            number = number.only_atom or number
        elif type(number) is not Atom:
            return number, number
        key = number.expression
        if key not in self._found:
            found = self._of_atom(number) if type(number) is Atom else self._of_polynomial(number)
            self._found[key] = _common(found, self._ranges.get(key, _ANYTHING))
        return self._found[key]

    def _of_atom(self, it: Atom) -> Range:
        if it.op == "extent":
            return _ANYTHING
        spans = [self.range(operand) for operand in it.operands]
        first, last, apply = spans[0], spans[-1], OPERATIONS[it.op][1]
        if it.op == "select":
            chosen = [spans[1]] * bool(first[1]) + [last] * (not first[0]) or [last]
            return min(low for low, _ in chosen), max(high for _, high in chosen)
        if it.op == "less_equal":
            return int(first[1] <= last[0]), int(first[0] <= last[1])
        if it.op == "equal":
            return int(first[0] == first[1] == last[0] == last[1]), int(first[0] <= last[1] and last[0] <= first[1])
        if it.op == "multiply":
            return _times(first, last)
        if it.op not in ("minimum", "maximum", "two_to_the") and math.inf in (abs(end) for it in spans for end in it):
            return (0, math.inf) if it.op in ("bit_length", "isqrt") else _ANYTHING
        if it.op in _RISING or (it.op in _RISING_IF_POSITIVE and first[0] >= 0):
            return apply(*(low for low, _ in spans)), apply(*(high for _, high in spans))
        if it.op == "floor_divide" and last[0] <= 0:
            most = max(map(abs, first))
            return 0 if min(first[0], last[0]) >= 0 else -most, most
        if (it.op in ("divide", "floor_divide") and last[0] > 0) or (it.op == "power" and first[0] > 0):
            corners = [apply(a, b) for a in first for b in last]
            return min(corners), max(corners)
        return _ANYTHING

    def _term_by_term(self, number: Polynomial, range_of: Any) -> Range:
        low = high = 0
        for monomial, coefficient in number.terms.items():
            span = coefficient, coefficient
            for it in monomial:
                span = _times(span, range_of(it))
            low, high = low + span[0], high + span[1]
        return low, high

    def _of_polynomial(self, number: Polynomial) -> Range:
        """Terms that offset each other, as in n - n // 2 or n * m - m, need more care than one range for each."""
        plain = self._term_by_term(number, self.range)
        if min(number.terms.values()) > 0 or not all(map(math.isfinite, plain)):
            return plain
        from fractions import Fraction  # Only an export needs it, so it does not slow the start.

        spans: dict[Atom, Range] = {}

        def restated(polynomial: Polynomial) -> Polynomial:
            total = Polynomial()
            for monomial, coefficient in polynomial.terms.items():
                term = Polynomial.of(coefficient)
                for it in monomial:
                    term *= from_zero(it)
                total += term
            return total

        def from_zero(it: Atom) -> Polynomial:
            """Now the atom stands for its own excess over its least value; or, if a quotient, for the remainder."""
            if _is_quotient(it):
                dividend, divisor = it.operands
                spans[it] = 0, divisor - 1
                return (restated(dividend) - Polynomial.of(it)).scaled(Fraction(1, divisor))
            low, high = self.range(it)
            low = low if math.isfinite(low) else 0
            spans[it] = self.range(it)[0] - low, high - low
            return Polynomial.of(it) + Polynomial.of(low)

        low, high = _common(plain, self._term_by_term(restated(number), spans.__getitem__))
        return math.ceil(low), math.floor(high)
