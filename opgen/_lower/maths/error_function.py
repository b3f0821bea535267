"""erf. Its polynomials are interpolated at Chebyshev points, but for one minimax fit."""

from opgen_runtime._devices import Target

from ..values import Value, call, minimum, select
from .basics import polynomial

__all__ = ["erf"]

# (erf(x) - x) / x in powers of x^2, for |x| <= 1.
_NEAR = {
    "f32": (0.128379166, -0.376126267, 0.112835947, -0.026854212, 0.00518908742, -0.000801686429, 7.87587506e-05),
    "f64": (
        0.12837916709551256, -0.3761263890318354, 0.11283791670945006, -0.02686617064323777,
        0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05,
        1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10,
    ),
}  # fmt: skip
# For f32: log(erfc(x)) in powers of x - 1, for x from 1 to 4, with the least error in erfc.
_LOGARITHM = (-1.84960556, -2.63896284, -0.843167134, -0.0413041276, 0.00956705435, -0.00160284318, 0.000133161172)
# For f64: erfc(x) exp(x^2) in powers of u = (x - 2) / (x + 2), for x from 1 to 6.
_FAR = (
    0.25539567631050575, -0.4271858474139579, 0.24165819424246987, -0.07897858101585253,
    0.00373289240349224, 0.006997461747753573, -0.0008471431980760424, -0.0009819773208131022,
    4.3554202452705896e-05, 0.00017436697232946864, 2.7543128185666716e-05, -2.7647305443610053e-05,
    -1.4067532694582058e-05, 1.820143195975009e-06, 3.917059299925389e-06,
)  # fmt: skip


def _complement(a: Value) -> Value:
    """erfc, from 1 on. Beyond its range it is lost beside 1."""
    if a.type == "f32":
        return call("exp_term", polynomial(minimum(a - 1, 3), _LOGARITHM))
    a = minimum(a, 6)
    return call("exp_term", -(a * a)) * polynomial((a - 2) * call("reciprocal", a + 2), _FAR)


def erf(target: Target | None, x: Value) -> Value:
    near = call("fma", x, polynomial(x * x, _NEAR[x.type]), x)
    return select(abs(x) >= 1, call("copysign", 1 - _complement(abs(x)), x), near)
