"""Exponentials and logarithms, within about two units in the last place."""

import math

from opgen_runtime._devices import Target

from ..elements import ptx
from ..values import Value, call, constant, elementwise, is_nan, minimum, select
from .basics import Format, clamp, hardware, has_sign, magnitude_bits, normalized_bits, polynomial, power_of_two, scale
from .extremes import has_nan_extremes

__all__ = [
    "exp",
    "exp2",
    "exp_nonpositive",
    "exp_term",
    "expm1",
    "log",
    "log1p",
    "log1p_near_zero",
    "log2",
    "log_of_exp_sum",
    "logaddexp",
    "sigmoid",
    "softplus",
    "unshift",
]

LOG2_E = math.log2(math.e)
# Beyond this, exp is 0 or infinite, and so is half of it.
EXP_LIMIT = {"f32": 110.0, "f64": 750.0}
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
LN2 = {"f32": (0.693359375, -2.12194440e-4), "f64": (6.93147180369123816490e-01, 1.90821492927058770002e-10)}
# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2; for f32, interpolated at Chebyshev points.
_EXP = {
    "f32": (0.5, 0.166665763, 0.0416665561, 0.00836319476, 0.00139262038),
    "f64": tuple(1 / math.factorial(k) for k in range(2, 14)),
}
# exp(r) itself, a minimax fit that is good to one epsilon of f32.
_QUICK_EXP = (1.0, 0.999999702, 0.499991477, 0.166676372, 0.0418981202, 0.00829028897)
# (2 atanh(u / 2) - u) / u^3 in powers of u^2, for |u| <= 2/3.
_LOG = {
    "f32": (0.0833332986, 0.012502363, 0.00220598583, 0.000524443341),
    "f64": tuple(1 / (4**k * (2 * k + 1)) for k in range(1, 17)),
}


def _shifter(type: str) -> Value:
    """Adding this pushes a moderate number's fraction out, and leaves the rest in the lowest bits."""
    return constant(1.5 * 2 ** Format.of(constant(0, type)).mantissa, type)


def _lowest_bits(shifted: Value) -> Value:
    integer = Format.of(shifted).integer
    return shifted.reinterpret(integer) - _shifter(shifted.type).reinterpret(integer)


def unshift(target: Target | None, shifted: Value) -> Value:
    if target is None:  # XLA would cancel the two shifters.
        return _lowest_bits(shifted).to("s32").to(shifted.type)
    return call("opaque", shifted - _shifter(shifted.type))


def nearest_whole(x: Value, factor: float) -> tuple[Value, Value]:
    """The whole number nearest to a moderate x * factor, as an integer and as a float."""
    shifted = call("opaque", call("fma", x, factor, _shifter(x.type)))
    return _lowest_bits(shifted), call("unshift", shifted)


def _expm1_near_zero(r: Value) -> Value:
    return call("fma", r * r, polynomial(r, _EXP[r.type]), r)


def reduce_exp(x: Value) -> tuple[Value, Value]:
    """The integer k and the float p for which exp(x) = 2^k (1 + p). x must be moderate, or NaN."""
    (k, whole), (high, low) = nearest_whole(x, LOG2_E), LN2[x.type]
    return k, _expm1_near_zero(call("fma", whole, -low, call("opaque", call("fma", whole, -high, x))))


def exp_parts(x: Value, raised: int = 0) -> tuple[Value, Value]:
    """For x <= 0: a power of two and p, with 2^raised exp(x) = power * (1 + p). A subnormal power is 0."""
    lowest = -(Format.of(x).bias + raised) * math.log(2)
    k, excess = reduce_exp(select(x < lowest, lowest, x))
    return power_of_two(k + raised if raised else k, x.type), excess


def subnormal_places(x: Value) -> int:
    """A power of two that is raised by so many places is normal, unless all that it scales rounds to 0."""
    return Format.of(x).mantissa + 1


def _exp_from_parts(x: Value) -> Value:
    places = subnormal_places(x)
    power, excess = exp_parts(x, places)
    return call("opaque", call("fma", excess, 2.0**-places, 2.0**-places)) * power


def _flushing_exp2(target: Target | None, x: Value) -> Value | None:
    """A GPU's instruction, which gives 0 for a subnormal."""
    if target is not None and target.arch == "nvidia" and x.type == "f32":
        return elementwise("spirv_exp2", (x,), "f32")  # Vulkan promises less, but this driver uses CUDA's.
    return hardware(target, x, "ex2.approx.ftz", "amdgcn.exp2")


def _hardware_exp2(target: Target | None, x: Value) -> Value | None:
    if (whole_range := hardware(target, x, "ex2.approx", "exp2")) is not None:
        return whole_range
    power = _flushing_exp2(target, select(is_low := x < -126, x * 0.5, x))
    return None if power is None else select(is_low, power * power, power)


def exp_nonpositive(target: Target | None, x: Value) -> Value:
    """Rounding `x * log2(e)` adds under `|x| / 2` epsilons, which the numeric rules allow.

    A GPU squares the root, which reaches the subnormals in one more instruction, where a test would take three.
    On a CPU only a result that is subnormal meets one on its way, since some take a hundred cycles over each.
    """
    if (root := _flushing_exp2(target, call("opaque", x) * (LOG2_E / 2))) is not None:
        return call("product", root, root)
    if target and not target.is_gpu and target.arch != "x86-64-v2" and x.type == "f32":
        # With a true FMA, one part of ln 2 adds only |x| / 40 epsilons.
        places = subnormal_places(x)
        lowest = -(127 + places) * math.log(2)
        x = select(x < lowest, lowest, x)
        shifter = 1.5 * 2**23 + 127 + places  # The lowest bits are then the exponent field of 2^(k + places).
        shifted = call("fma", x, LOG2_E, shifter)
        rest = call("fma", shifted - shifter, -math.log(2), x)
        lowered = polynomial(rest, [it * 2.0**-places for it in _QUICK_EXP])
        return lowered * (shifted.reinterpret("s32") << 23).reinterpret("f32")
    return _exp_from_parts(x)


def exp_term(target: Target | None, x: Value) -> Value:
    """As `exp_nonpositive`, for a term beside one of about 1. There a subnormal is lost anyway, so it may be 0."""
    fast = _flushing_exp2(target, call("opaque", x) * LOG2_E)
    return call("exp_nonpositive", x) if fast is None else fast


def _vanishing(x: Value) -> int:
    """The exponent at which `scale` multiplies by zeros. No CPU is then slowed by an underflow for masked entries."""
    return -2 * Format.of(x).bias


def exp(target: Target | None, x: Value) -> Value:
    if (fast := _hardware_exp2(target, call("opaque", x) * LOG2_E)) is not None:
        return fast
    k, excess = reduce_exp(clamp(x, _vanishing(x) * math.log(2), EXP_LIMIT[x.type]))
    return scale(call("opaque", 1 + excess), k)


def exp2(target: Target | None, x: Value) -> Value:
    if (fast := _hardware_exp2(target, x)) is not None:
        return fast
    x = clamp(x, _vanishing(x), EXP_LIMIT[x.type] * LOG2_E)
    k, whole = nearest_whole(x, 1)
    return scale(call("opaque", 1 + _expm1_near_zero(call("opaque", x - whole) * math.log(2))), k)


def expm1(target: Target | None, x: Value) -> Value:
    k, excess = reduce_exp(clamp(x, -40, 89 if x.type == "f32" else 710))
    half = power_of_two(k - 1, x.type)  # 2^k itself may overflow where the result does not.
    return select(abs(x) < 2**-60, x, call("opaque", call("fma", half, excess, call("opaque", half - 0.5))) * 2)


def log1p_near_zero(target: Target | None, x: Value) -> Value:
    """For x from -1/2 to 1."""
    u = x * call("reciprocal", call("fma", x, 0.5, 1))
    square = call("fma", u, u, 2.0**-100)  # Never subnormal, though x is often a tiny exponential.
    return call("fma", u, square * polynomial(square, _LOG[x.type]), u)


def split_log(x: Value) -> tuple[Value, Value]:
    """The floats k and f for which a positive finite x is 2^k (1 + f), with 1 + f within sqrt(2) of 1."""
    format, bits = Format.of(x), normalized_bits(x)
    lowest = constant(math.sqrt(0.5), x.type).reinterpret(format.integer)
    k = (bits - lowest) >> format.mantissa
    return k.to("s32").to(x.type), call("opaque", (bits - (k << format.mantissa)).reinterpret(x.type) - 1)


def log_edges(x: Value, ordinary: Value) -> Value:
    """A logarithm of any x, given that of a positive finite one."""
    nonzero = select(is_nan(x) | x.eq(math.inf), x, select(has_sign(x), math.nan, ordinary))
    return select(magnitude_bits(x).eq(0), -math.inf, nonzero)


def _join_log(x: Value, k: Value, f: Value) -> Value:
    high, low = LN2[x.type]
    return log_edges(x, call("fma", k, high, call("opaque", call("fma", k, low, call("log1p_near_zero", f)))))


def log2(target: Target | None, x: Value) -> Value:
    k, f = split_log(x)
    return log_edges(x, call("fma", call("log1p_near_zero", f), LOG2_E, k))


def log(target: Target | None, x: Value) -> Value:
    return _join_log(x, *split_log(x))


def log1p(target: Target | None, x: Value) -> Value:
    whole = call("opaque", x + 1)
    (k, f), near = split_log(whole), (x > -0.5) & (x < 1)
    return select(x.eq(0), x, _join_log(whole, select(near, 0, k), select(near, x, f)))


def log_of_exp_sum(target: Target | None, total: Value, below: Value) -> Value:
    """From the sums of `ExpSum`. A total near 1 has one maximum in it, and has lost the last bits of the rest."""
    if target is not None and target.kind == "cuda" and total.type == "f32":
        # The instruction's error is absolute below 2, but from here on that is under 3 epsilons of the result.
        is_near = (total > 0.5) & (total < 1.9)
        rough = ptx("lg2.approx.ftz.f32 $0, $1;", "=f,f", "f32", total)
        return select(is_near, call("log1p_near_zero", below), call("product", rough, constant(math.log(2), "f32")))
    return call("log1p", select((total > 0.5) & (total < 1.5), below, total - 1))


def sigmoid(target: Target | None, x: Value) -> Value:
    small = call("exp_nonpositive", -abs(x))
    return select(x < 0, small, 1) * call("reciprocal", 1 + small)


def softplus(target: Target | None, x: Value) -> Value:
    """log(1 + exp(x)), which neither overflows nor loses a tiny result."""
    return select(x > 0, x, 0) + call("log1p_near_zero", call("exp_nonpositive", -abs(x)))


def logaddexp(target: Target | None, a: Value, b: Value) -> Value:
    """Rounding the difference, and then its product with log2(e), adds under `|a - b|` epsilons to the logarithm."""
    # Equal infinities have no difference. `minimum` drops that NaN, and any other is kept by the larger operand.
    if has_nan_extremes(target, a):
        top, gap = call("greatest", a, b), minimum(-abs(a - b), 0)
    else:
        top, gap = select(a > b, a, b), select(a.eq(b), 0, -abs(a - b))
    # The sum may cancel, so a CPU spends a few more instructions on the exponential's last bit.
    share = call("exp_nonpositive", gap) if target and target.is_gpu else _exp_from_parts(gap)
    return top + call("log1p_near_zero", share)
