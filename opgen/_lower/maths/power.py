"""pow, cbrt and log10, from a logarithm of extra precision. A result that the type can hold comes out exact."""

import math
from decimal import Decimal
from typing import NamedTuple

from opgen_runtime._devices import Target

from ..values import Value, call, constant, floor, is_nan, select
from .basics import Format, clamp, has_sign, magnitude_bits, polynomial, scale
from .exponential import EXP_LIMIT, LN2, LOG2_E, log_edges, nearest_whole, split_log

__all__ = ["cbrt", "log10", "pow"]

_HEAD_BITS = {"f32": 12, "f64": 26}
# (2 atanh(s) - 2 s - 2 s^3 / 3) / s^5 in powers of s^2, and (exp(r) - 1 - r) / r^2.
_ATANH = {type: [2 / (2 * k + 5) for k in range(terms)] for type, terms in (("f32", 4), ("f64", 11))}
_EXP = {type: [1 / math.factorial(k + 2) for k in range(terms)] for type, terms in (("f32", 7), ("f64", 13))}


def _chop(value: Value) -> Value:
    format = Format.of(value)
    dropped = format.mantissa + 1 - _HEAD_BITS[value.type]
    return (value.reinterpret(format.integer) & -(2**dropped)).reinterpret(value.type)


class _Pair(NamedTuple):
    """The number head + tail. Heads are so short that their products are exact, with or without a fused add."""

    head: Value
    tail: Value

    @classmethod
    def of(cls, value: Value) -> "_Pair":
        return cls(_chop(value), call("opaque", value - _chop(value)))

    @classmethod
    def exactly(cls, number: Decimal, type: str) -> "_Pair":
        unit = 2.0 ** (math.frexp(number)[1] - _HEAD_BITS[type])
        head = float(number) // unit * unit
        return cls(constant(head, type), constant(float(number - Decimal(head)), type))

    @property
    def rounded(self) -> Value:
        return call("opaque", self.head + self.tail)

    def times(self, other: "_Pair") -> "_Pair":
        exact, rest = self.head * other.head, call("opaque", self.head * other.tail + self.tail * other.rounded)
        head = _chop(exact + rest)
        return _Pair(head, call("opaque", call("opaque", exact - head) + rest))

    def plus(self, smaller: "_Pair") -> "_Pair":
        """`self` is the larger in magnitude, or is 0."""
        head = _chop(self.rounded + smaller.rounded)
        left = call("opaque", call("opaque", self.head - head) + smaller.head)
        return _Pair(head, call("opaque", left + (self.tail + smaller.tail)))


def _log(x: Value) -> _Pair:
    """Of a finite |x| that is not 0: k ln 2 + 2 atanh(s), with s = f / (2 + f)."""
    k, f = split_log(x)
    inverse, parts = call("reciprocal", 2 + f), _Pair.of(f)
    head = _chop(f * inverse)
    left = call("opaque", call("opaque", f - 2 * head) - head * parts.head) - head * parts.tail
    s = _Pair(head, call("opaque", left * inverse))
    square = s.times(s)
    series = _Pair.of(square.rounded * polynomial(square.rounded, _ATANH[x.type]))
    series = square.times(_Pair.exactly(Decimal(2) / 3, x.type).plus(series))
    near_one = s.times(_Pair.exactly(Decimal(2), x.type).plus(series))
    return _Pair.of(k).times(_Pair.exactly(Decimal(2).ln(), x.type)).plus(near_one)


def _exp(t: _Pair) -> Value:
    type = t.head.type
    limit, (high, low) = EXP_LIMIT[type], LN2[type]
    head, tail = clamp(t.head, -limit, limit), select(abs(t.head) > limit, 0, t.tail)
    k, whole = nearest_whole(head + tail, LOG2_E)
    head, tail = call("opaque", call("fma", whole, -high, head)), call("opaque", call("fma", whole, -low, tail))
    r = head + tail
    return scale(
        call("opaque", call("opaque", 1 + head) + call("opaque", call("fma", r * r, polynomial(r, _EXP[type]), tail))),
        k,
    )


def log10(target: Target | None, x: Value) -> Value:
    return log_edges(x, _log(x).times(_Pair.exactly(1 / Decimal(10).ln(), x.type)).rounded)


def cbrt(target: Target | None, x: Value) -> Value:
    root = call("copysign", _exp(_log(x).times(_Pair.exactly(Decimal(1) / 3, x.type))), x)
    return select(magnitude_bits(x).ne(0) & (abs(x) < math.inf), root, x)


def pow(target: Target | None, x: Value, y: Value) -> Value:
    # An exponent of 2^70 already takes every base but 1 out of range, as an infinite one does.
    size = _exp(_log(x).times(_Pair.of(clamp(y, -(2.0**70), 2.0**70))))
    zero, infinite, by_zero = magnitude_bits(x).eq(0), abs(x).eq(math.inf), magnitude_bits(y).eq(0)
    size = select(zero | infinite, select(zero ^ has_sign(y), 0, constant(math.inf, x.type)), size)
    whole, even = floor(y).eq(y), floor(y * 0.5).eq(y * 0.5)
    signed = select(whole & ~even, call("copysign", size, x), size)
    undefined = is_nan(x) | is_nan(y) | has_sign(x) & ~(whole | zero | infinite)
    return select(by_zero | x.eq(1), 1, select(undefined, math.nan, signed))
