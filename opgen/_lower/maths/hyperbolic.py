"""The hyperbolic functions and their inverses."""

import math

from opgen_runtime._devices import Target

from ..values import Value, call, select, sqrt
from .basics import polynomial, scale
from .exponential import EXP_LIMIT, reduce_exp

__all__ = ["arccosh", "arcsinh", "arctanh", "cosh", "sinh", "tanh"]

# Beside the square of anything larger, 1 is lost.
_LARGE = 2.0**30
# (tanh(x) - x) / x^3 in powers of x^2, a minimax fit up to that size.
_NEAR_ZERO, _TANH = 0.6, (-0.333325974, 0.133131153, -0.0522117322, 0.0156125095)


def tanh(target: Target | None, x: Value) -> Value:
    if x.type == "f32" and target and target.is_gpu:  # There an exponential is one instruction.
        square, fading = x * x, call("exp_term", abs(x) * -2)
        near = call("fma", abs(x) * square, polynomial(square, _TANH), abs(x))
        far = call("fma", fading * -2, call("reciprocal", 1 + fading), 1)
        return call("copysign", select(abs(x) < _NEAR_ZERO, near, far), x)
    excess = call("expm1", abs(x) * -2)
    return call("copysign", excess * call("reciprocal", 2 + excess), x)


def _half_exps(x: Value) -> tuple[Value, Value]:
    """Halves of exp(|x|) and, while it matters, of exp(-|x|)."""
    k, excess = reduce_exp(select(abs(x) > EXP_LIMIT[x.type], EXP_LIMIT[x.type], abs(x)))
    growing = scale(call("opaque", 1 + excess), k - 1)
    return growing, 0.25 * call("reciprocal", select(growing > _LARGE, _LARGE, growing))


def cosh(target: Target | None, x: Value) -> Value:
    growing, fading = _half_exps(x)
    return growing + fading


def sinh(target: Target | None, x: Value) -> Value:
    growing, fading = _half_exps(x)
    series = [1 / math.factorial(2 * k + 1) for k in range(1, 6 if x.type == "f32" else 10)]
    near = call("fma", x * x * x, polynomial(x * x, series), x)
    return call("copysign", select(abs(x) < 1, near, growing - fading), x)


def _log_of_sum(a: Value, excess: Value) -> Value:
    """log(1 + excess), where 1 + excess tends to 2a and is not computed for a large a."""
    large = a > _LARGE
    logarithm = call("log1p", select(large, a - 1, excess))
    return select(large, logarithm + math.log(2), logarithm)


def arcsinh(target: Target | None, x: Value) -> Value:
    a = abs(x)
    return call("copysign", _log_of_sum(a, a + a * a / (1 + sqrt(call("fma", a, a, 1)))), x)


def arccosh(target: Target | None, x: Value) -> Value:
    above = call("opaque", x - 1)
    return select(x < 1, math.nan, _log_of_sum(x, above + sqrt(above * (above + 2))))


def arctanh(target: Target | None, x: Value) -> Value:
    a = abs(x)
    inside = 0.5 * call("log1p", (a + a) / (1 - a))
    return call("copysign", select(a > 1, math.nan, select(a.eq(1), math.inf, inside)), x)
