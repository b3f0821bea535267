"""sin, cos and tan of any finite argument."""

import math

from opgen_runtime._devices import Target

from ..values import Value, call, constant, select
from .basics import Format, has_sign, magnitude_bits, polynomial

__all__ = ["cos", "sin", "tan"]

# The first bits of 2 / pi after the point.
_KNOWN_BITS = 1216
_TWO_OVER_PI = int(
    "A2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163ABDEBBC561B7246E3A424D"
    "D2E006492EEA09D1921CFE1DEB1CB129A73EE88235F52EBB4484E99C7026B45F7E413991D639"
    "835339F49C845F8BBDF9283B1FF897FFDE05980FEF2F118B5A0A6D1F6D367ECF27CB09B74F46"
    "3F669E5FEA2D7527BAC7EBE5F17B3D0739F78A5292EA6BFB5FB11F8D5D0856033046FC7B6BAB",
    16,
)
# Taylor's coefficients after the first, enough for |r| <= 1.
_TERMS = {"f32": 5, "f64": 9}
_SIN = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 10)]
_COS = [(-1) ** k / math.factorial(2 * k) for k in range(1, 10)]


def _high_product(a: Value, b: Value) -> Value:
    """The upper word of a product of unsigned words."""
    if a.bits == 32:
        return (a.to("u64") * b.to("u64") >> 32).to("u32")
    mask = 2**32 - 1
    first = (a >> 32) * (b & mask) + ((a & mask) * (b & mask) >> 32)
    second = (a & mask) * (b >> 32) + (first & mask)
    return (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32)


def _window(exponent: Value, format: Format) -> list[Value]:
    """Three words of 2 / pi, from the first bit whose product with a float of this exponent is under 4."""
    width = exponent.bits
    point, starts = _KNOWN_BITS + format.mantissa + 2, (format.bias + 1) // width
    words = [constant((_TWO_OVER_PI >> point - width * (n + 1)) % 2**width, exponent.type) for n in range(starts + 3)]
    # Expressions have no tables, so each bit of the exponent selects between two halves.
    while (starts := starts // 2) > 0:
        later = (exponent & starts * width).ne(0)
        words = [select(later, words[n + starts], words[n]) for n in range(starts + 3)]
    shift = exponent & width - 1
    return [words[n] << shift | words[n + 1] >> 1 >> (width - 1 - shift) for n in range(3)]


def _reduce(x: Value) -> tuple[Value, Value]:
    """The integer q and the float r for which |x| = q pi/2 + r modulo 2 pi, and |r| < 1.

    This is Payne and Hanek's method: |x| * 2 / pi modulo 4 in fixed point, two words long.
    """
    format, width, word = Format.of(x), x.bits, f"u{x.bits}"
    bits = magnitude_bits(x).reinterpret(word)
    mantissa = bits & 2**format.mantissa - 1 | 2**format.mantissa
    first, second, third = _window((bits >> format.mantissa) - format.bias, format)
    low = mantissa * second + _high_product(mantissa, third)
    high = mantissa * first + _high_product(mantissa, second) + (low < mantissa * second).to(word)
    high += low >> width - 1  # The low word is read as signed, so that the two never cancel.
    quadrant = (high + 2 ** (width - 3)) >> width - 2
    head, tail = (it.reinterpret(format.integer).to(x.type) for it in (high - (quadrant << width - 2), low))
    r = call("opaque", call("fma", tail, 2.0**-width, head)) * (math.pi / 2 * 2.0 ** (2 - width))
    small = abs(x) < 1
    return select(small, 0, quadrant), select(small, abs(x), select(abs(x) < math.inf, r, math.nan))


def _sin_cos(r: Value) -> tuple[Value, Value]:
    square, terms = r * r, _TERMS[r.type]
    sine = call("fma", r * square, polynomial(square, _SIN[:terms]), r)
    return sine, call("fma", square, polynomial(square, _COS[:terms]), 1)


def _flip(value: Value, condition: Value) -> Value:
    word = f"u{value.bits}"
    return (value.reinterpret(word) ^ condition.to(word) << value.bits - 1).reinterpret(value.type)


def sin(target: Target | None, x: Value) -> Value:
    quadrant, r = _reduce(x)
    return _flip(select((quadrant & 1).eq(0), *_sin_cos(r)), (quadrant & 2).ne(0) ^ has_sign(x))


def cos(target: Target | None, x: Value) -> Value:
    quadrant, r = _reduce(x)
    return _flip(select((quadrant & 1).ne(0), *_sin_cos(r)), (quadrant + 1 & 2).ne(0))


def tan(target: Target | None, x: Value) -> Value:
    quadrant, r = _reduce(x)
    odd, (sine, cosine) = (quadrant & 1).ne(0), _sin_cos(r)
    return _flip(select(odd, cosine, sine) / select(odd, sine, cosine), odd ^ has_sign(x))
