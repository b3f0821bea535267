"""arcsin, arccos, arctan and arctan2, and hypot."""

import math

from opgen_runtime._devices import Target

from ..values import Value, call, constant, is_nan, maximum, minimum, select, sqrt
from .basics import Format, has_sign, polynomial
from .strict import moderation

__all__ = ["arccos", "arcsin", "arctan", "arctan2", "hypot"]

# (arctan(t) - t) / t^3 in powers of t^2, for |t| <= 1; interpolated at Chebyshev points.
_ARCTAN = {
    "f32": (
        -0.333333317, 0.199997393, -0.142785687, 0.110337641, -0.0865688043, 0.0625016944,
        -0.035871539, 0.0135077714, -0.00238699732,
    ),
    "f64": (
        -0.3333333333333333, 0.1999999999999753, -0.14285714285384132, 0.11111111093490827,
        -0.09090908590891934, 0.07692298971033217, -0.066665646992891, 0.05881506877793633,
        -0.05257973334284003, 0.04737749579527394, -0.04260356632600597, 0.03749486812533011,
        -0.03127718906695966, 0.023696731580002028, -0.015535152475368987, 0.008368931178417298,
        -0.0034958859738989695, 0.0010496035084905863, -0.00019996189377762772, 1.8061954618470585e-05,
    ),
}  # fmt: skip


def hypot(target: Target | None, a: Value, b: Value) -> Value:
    # A power of two keeps the larger square in range.
    bias, large, one = Format.of(a).bias, maximum(abs(a), abs(b)), constant(1, a.type)
    edge, step = 2.0 ** (bias * 4 // 10), 2.0 ** (bias * 7 // 10)
    factor, inverse = (select(large > edge, 1 / it, select(large < 1 / edge, it, one)) for it in (step, 1 / step))
    first, second = call("opaque", a * factor), call("opaque", b * factor)
    length = sqrt(call("fma", first, first, second * second)) * inverse
    return select(abs(a).eq(math.inf) | abs(b).eq(math.inf), math.inf, length)


def arctan2(target: Target | None, y: Value, x: Value) -> Value:
    small, large = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    factor = moderation(large)  # Vulkan cannot divide by the largest floats, nor by the smallest.
    small, large = call("opaque", small * factor), call("opaque", large * factor)
    t = select(large.eq(0), 0, select(small.eq(large), 1, select(large.eq(math.inf), 0, small / large)))
    angle = call("fma", t * t * t, polynomial(t * t, _ARCTAN[x.type]), t)
    angle = select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = select(has_sign(x), math.pi - angle, angle)
    return select(is_nan(x) | is_nan(y), math.nan, call("copysign", angle, y))


def arctan(target: Target | None, x: Value) -> Value:
    return call("arctan2", x, 1)


def _other_side(x: Value) -> Value:
    """sqrt(1 - x^2), without cancellation."""
    return select(abs(x) > 1, math.nan, sqrt(call("opaque", 1 - x) * call("opaque", 1 + x)))


def arcsin(target: Target | None, x: Value) -> Value:
    return call("arctan2", x, _other_side(x))


def arccos(target: Target | None, x: Value) -> Value:
    return call("arctan2", _other_side(x), x)
