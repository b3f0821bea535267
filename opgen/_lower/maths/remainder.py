"""fmod, exact and without a loop."""

import math

from opgen_runtime._devices import Target

from ..values import Value, call, constant, is_nan, maximum, select
from .basics import Format, magnitude_bits, normalized_bits, scale

__all__ = ["fmod"]


def _split(value: Value) -> tuple[Value, Value]:
    """The mantissa as an integer with its leading bit, and the biased exponent."""
    bits, places = normalized_bits(value), Format.of(value).mantissa
    return bits & 2**places - 1 | 2**places, bits >> places


def fmod(target: Target | None, x: Value, y: Value) -> Value:
    """With x = a 2^(e + d) and y = m 2^e, the remainder is (a 2^d mod m) 2^e; 2^d comes from repeated squaring."""
    format, type = Format.of(x), x.type
    (a, x_exponent), (m, y_exponent) = _split(x), _split(y)
    d, inverse = maximum(x_exponent - y_exponent, 0), 1 / m.to(type)

    def less_multiple(number: Value, estimate: Value) -> Value:
        """The estimated quotient is off by a few at most, so the result is small even where `number` has wrapped."""
        return number - (estimate * inverse).to(format.integer) * m

    def product(first: Value, second: Value, doublings: Value) -> Value:
        """Congruent to first * second * 2^doublings, and hardly larger than m in magnitude."""
        rough = less_multiple(first * second, first.to(type) * second.to(type)) << doublings
        return less_multiple(rough, rough.to(type))

    squarings = 4 if type == "f32" else 6  # The bits of d above these give a power that is still below m.
    power = 1 << (d >> squarings)
    for place in reversed(range(squarings)):
        power = product(power, power, d >> place & 1)
    left = product(a, power, constant(0, format.integer))
    for _ in range(2):
        left = select(left < 0, left + m, left)
    left = select(left >= m, left - m, left)
    size = scale(call("opaque", left.to(type) * 2.0**-format.mantissa), y_exponent - format.bias)
    result = select(magnitude_bits(x) < magnitude_bits(y), x, call("copysign", size, x))
    return select((abs(x) < math.inf) & magnitude_bits(y).ne(0) & ~is_nan(y), result, math.nan)
