"""One form for each number: whole ones are polynomials in atoms, so that equal ones are seen to be equal."""

import functools
import math
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from .expressions import Expression

_expressions: weakref.WeakValueDictionary[tuple, Expression] = weakref.WeakValueDictionary()
_atoms: weakref.WeakValueDictionary[Expression, "Atom"] = weakref.WeakValueDictionary()


def expression(op: str, *operands: Any) -> Expression:
    """Equal expressions are one object."""
    key = (op, *(it.hex() if type(it) is float else it for it in operands))
    return _expressions.setdefault(key, Expression(op, operands))


class Atom:
    """An extent, or an operation other than the sum or product of whole numbers.

    Its operands are numbers, polynomials and the atoms of real numbers. `rank` orders atoms alike in every process.
    """

    __slots__ = ("__weakref__", "expression", "extents", "op", "operands", "rank")

    def __init__(self, op: str, operands: tuple, made: Expression) -> None:
        self.op, self.operands, self.expression = op, operands, made
        parts = [it for it in operands if isinstance(it, Atom | Polynomial)]
        self.extents: frozenset[str] = frozenset(operands if op == "extent" else ()).union(
            *(it.extents for it in parts)
        )
        self.rank: int = zlib.crc32(repr((op, [getattr(it, "rank", it) for it in operands])).encode())


def atom(op: str, *operands: Any) -> Atom:
    made = expression(op, *(getattr(it, "expression", it) for it in operands))
    return _atoms.get(made) or _atoms.setdefault(made, Atom(op, operands, made))


Monomial = tuple[Atom, ...]


def _place(monomial: Monomial) -> tuple:
    """Multiplying two monomials by a third keeps this order, as long division needs."""
    return len(monomial), [it.rank for it in monomial]


def _product(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=lambda it: it.rank)) if a and b else a or b


def _without(monomial: Monomial, factor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for it in factor:
        if it not in rest:
            return None
        rest.remove(it)
    return tuple(rest)


class Polynomial:
    """`terms` has each monomial's coefficient, and none is zero. The constant's monomial is empty."""

    def __init__(self, terms: Iterable[tuple[Monomial, Any]] = ()) -> None:
        sums: dict[Monomial, Any] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums.get(monomial, 0) + coefficient
        self.terms = {monomial: it for monomial, it in sums.items() if it}

    @classmethod
    def of(cls, value: "Any | Atom | Polynomial") -> "Polynomial":
        if type(value) is Polynomial:
            return value
        return cls([((value,), 1) if type(value) is Atom else ((), value)])

    @property
    def constant(self) -> Any:
        return self.terms.get((), 0)

    @property
    def is_constant(self) -> bool:
        return not any(self.terms)

    @property
    def only_atom(self) -> Atom | None:
        """If it is nothing but that."""
        if len(self.terms) != 1:
            return None
        ((monomial, coefficient),) = self.terms.items()
        return monomial[0] if coefficient == len(monomial) == 1 else None

    def atoms(self) -> Iterator[Atom]:
        return (it for monomial in self.terms for it in monomial)

    @functools.cached_property
    def extents(self) -> frozenset[str]:
        return frozenset[str]().union(*(it.extents for it in self.atoms()))

    @functools.cached_property
    def rank(self) -> int:
        return zlib.crc32(repr(sorted((_place(monomial), it) for monomial, it in self.terms.items())).encode())

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other.scaled(-1)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial((_product(a, b), m * n) for a, m in self.terms.items() for b, n in other.terms.items())

    def scaled(self, factor: Any) -> "Polynomial":
        return Polynomial((monomial, it * factor) for monomial, it in self.terms.items())

    def quotient(self, divisor: "Polynomial") -> "Polynomial | None":
        """If the division leaves nothing over, whatever the atoms are."""
        rest, found, leading = self, Polynomial(), max(divisor.terms, key=_place)
        while rest.terms:
            top = max(rest.terms, key=_place)
            times, left_over = divmod(rest.terms[top], divisor.terms[leading])
            if left_over or (monomial := _without(top, leading)) is None:
                return None
            term = Polynomial([(monomial, times)])
            rest, found = rest - term * divisor, found + term
        return found

    @functools.cached_property
    def factored(self) -> tuple[int, "Polynomial"]:
        """Without its constant, it is this factor times a primitive polynomial, which its multiples share."""
        varying = {monomial: it for monomial, it in self.terms.items() if monomial}
        factor = math.gcd(*varying.values()) * (1 if varying[max(varying, key=_place)] > 0 else -1)
        return factor, Polynomial((monomial, it // factor) for monomial, it in varying.items())

    @functools.cached_property
    def expression(self) -> Any:
        if self.is_constant:
            return self.constant
        factor, primitive = self.factored
        if factor != 1 or self.constant:
            multiple = _scaled(primitive.expression, factor)
            return expression("add", multiple, self.constant) if self.constant else multiple
        terms = (
            _scaled(_combined("multiply", (it.expression for it in monomial)), self.terms[monomial])
            for monomial in sorted(self.terms, key=_place)
        )
        return _combined("add", terms)


def _scaled(value: Expression, factor: int) -> Expression:
    return value if factor == 1 else expression("multiply", value, factor)


def _combined(op: str, values: Iterable[Expression]) -> Expression:
    return functools.reduce(functools.partial(expression, op), values)
