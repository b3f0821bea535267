"""NumPy's ufuncs and conversions on values, with its results at every edge. Nothing here traps or is undefined."""

import math
import operator
from collections.abc import Callable

from ..elements import bits_type, narrow, opaque_half, value_type, widen
from ..values import Value, bit_width, call, constant, floor, is_nan, maximum, minimum, select, sqrt

Table = dict[str, Callable[..., Value]]

_RELATIONS: Table = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": Value.eq,
    "not_equal": Value.ne,
}


def _truncated(x: Value, type: str) -> Value:
    """Into 32 or 64 bits, then wrapped. What does not fit gives the lowest number, as NumPy's does on x86."""
    middle = "s32" if bit_width(type) < 32 or type == "s32" else "s64"
    limit = 2.0 ** (bit_width(middle) - 1)
    if (x.op, x.attr, x.type, middle) == ("call", "rounded", "f32", "s32"):
        return call("bits_of_nearest", select(abs(x.args[0]) < limit, x.args[0], -limit)).reinterpret(middle).to(type)
    if type == "u64":
        x = select((x >= limit) & (x < 2 * limit), x - 2 * limit, x)
    return select(abs(x) < limit, x, -limit).to(middle).to(type)


def held(x: Value, dtype: str) -> Value:
    """Converted, but not yet rounded if `dtype` is a narrow float."""
    if dtype[0] in "su":
        return _truncated(x, dtype) if x.is_float else x.to(dtype)
    return x if x.is_float and value_type(dtype) != dtype else x.to(value_type(dtype))


def from_bits(bits: Value, dtype: str) -> Value:
    return widen(opaque_half(bits) if dtype == "f16" else bits, dtype)


def astype(x: Value, dtype: str) -> Value:
    is_exact = x.bits <= 8 and dtype in ("f16", "bf16")
    if value_type(dtype) != dtype and not is_exact:
        return from_bits(narrow(held(x, dtype), dtype, None), dtype)
    return call("opaque", held(x, dtype)) if dtype[0] == "f" or is_exact else held(x, dtype)


def view(x: Value, source: str, dtype: str) -> Value:
    return from_bits(narrow(x, source, None).reinterpret(bits_type(dtype)), dtype)


def _signed_bits(x: Value) -> Value:
    return x.reinterpret(f"s{x.bits}")


def _copysign(magnitude: Value, sign: Value) -> Value:
    top = 2 ** (sign.bits - 1)
    return ((_signed_bits(magnitude) & (top - 1)) | (_signed_bits(sign) & top)).reinterpret(sign.type)


def _opaque(x: Value) -> Value:
    return call("opaque", x)


def _float_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """From the exact remainder, so that the two agree as Python's do."""
    rest = _opaque(call("fmod", a, b))
    whole = call("quotient", _opaque(a - rest), b)
    opposed = rest.ne(0) & ((b < 0) ^ (rest < 0))
    whole = _opaque(select(opposed, whole - 1, whole))
    nearest = floor(whole) + (whole - floor(whole) > 0.5).to(a.type)
    zero, plain = constant(0, a.type), call("quotient", a, b)
    quotient = select(b.eq(0), plain, select(whole.eq(0), _copysign(zero, plain), nearest))
    return quotient, select(rest.eq(0), _copysign(zero, b), select(opposed, rest + b, rest))


def _product(a: Value, b: Value | float) -> Value:
    return call("product", a, b) if a.is_float else a * b


def fixed_power(x: Value, exponent: float) -> Value:
    if exponent == 0.5:
        return _opaque(sqrt(x))
    if exponent < 0:
        return fixed_power(call("quotient", constant(1, x.type), x), -exponent)
    if exponent <= 1:
        return x if exponent else constant(1, x.type)
    half = fixed_power(x, exponent // 2)
    return _product(_product(half, half), x) if exponent % 2 else _product(half, half)


_FLOATS: Table = {
    **_RELATIONS,
    "add": lambda a, b: _opaque(a + b),
    "subtract": lambda a, b: _opaque(a - (call("hidden", b) if a is b else b)),  # Mesa takes x - x for 0.
    "multiply": _product,
    "divide": lambda a, b: call("quotient", a, b),
    "floor_divide": lambda a, b: _float_divmod(a, b)[0],
    "remainder": lambda a, b: _float_divmod(a, b)[1],
    "reciprocal": lambda x: fixed_power(x, -1),
    "square": lambda x: fixed_power(x, 2),
    "sqrt": lambda x: fixed_power(x, 0.5),
    "power": lambda a, b: call("pow", a, b),
    "expit": lambda x: call("sigmoid", x),
    "negative": lambda x: (_signed_bits(x) ^ 2 ** (x.bits - 1)).reinterpret(x.type),
    "positive": lambda x: x,
    "absolute": abs,
    "sign": lambda x: select(is_nan(x), x, (x > 0).to(x.type) - (x < 0).to(x.type)),
    "copysign": _copysign,
    "signbit": lambda x: _signed_bits(x) < 0,
    "heaviside": lambda x, at_zero: select(is_nan(x), x, select(x.eq(0), at_zero, (x > 0).to(x.type))),
    "deg2rad": lambda x: _product(x, math.pi / 180),
    "rad2deg": lambda x: _product(x, 180 / math.pi),
    "floor": floor,
    "ceil": lambda x: _copysign(floor(-x), x),
    "trunc": lambda x: _copysign(floor(abs(x)), x),
    "rint": lambda x: call("rounded", x),
    "isnan": is_nan,
    "isinf": lambda x: abs(x).eq(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
}


def _integer_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Towards zero. A zero divisor gives zeros, and the lowest number over -1 wraps."""
    if not a.is_signed:
        divisor = maximum(b, 1)
        return select(b.eq(0), 0, a // divisor), a % divisor
    # Vulkan's signed remainder is undefined for negative operands.
    quotient, _ = _integer_divmod(abs(a).to(f"u{a.bits}"), abs(b).to(f"u{a.bits}"))
    quotient = select((a ^ b) < 0, -quotient.to(a.type), quotient.to(a.type))
    return quotient, select(b.eq(0), 0, a - quotient * b)


def _floored_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    quotient, rest = _integer_divmod(a, b)
    if not a.is_signed:
        return quotient, rest
    opposed = rest.ne(0) & ((rest ^ b) < 0)
    return quotient - opposed.to(a.type), select(opposed, rest + b, rest)


def _integer_power(base: Value, exponent: Value) -> Value:
    """Where NumPy raises, for a negative exponent, the true power rounded towards zero."""
    power, square = constant(1, base.type), base
    for bit in range(base.bits - base.is_signed):
        power, square = select((exponent & (1 << bit)).ne(0), power * square, power), square * square
    return select((exponent < 0) & abs(base).ne(1), 0, power) if base.is_signed else power


def _shifted(shift: Callable[[Value, Value], Value], fills: bool) -> Callable[[Value, Value], Value]:
    """A count that is negative or past the width shifts everything out."""

    def shifted(x: Value, count: Value) -> Value:
        unsigned = count.to(f"u{x.bits}")
        result = shift(x, minimum(unsigned, x.bits - 1).to(x.type))
        return result if fills and x.is_signed else select(unsigned < x.bits, result, 0)

    return shifted


def _bit_count(x: Value) -> Value:
    bits = abs(x).to(f"u{x.bits}")
    for step in range(x.bits.bit_length() - 1):
        mask = (2**x.bits - 1) // (2**2**step + 1)
        bits = (bits & mask) + ((bits >> 2**step) & mask)
    return bits.to("u8")


def _related(relation: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """NumPy compares u64 with s64 exactly."""

    def related(a: Value, b: Value) -> Value:
        if a.type == b.type:
            return relation(a, b)
        ranks = [(it >= 0).to("u32") if it.is_signed else constant(1, "u32") for it in (a, b)]
        return select(ranks[0].eq(ranks[1]), relation(a.to("u64"), b.to("u64")), relation(*ranks))

    return related


_INTEGERS: Table = {
    **{name: _related(relation) for name, relation in _RELATIONS.items()},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "minimum": minimum,
    "fmin": minimum,
    "maximum": maximum,
    "fmax": maximum,
    **dict.fromkeys(("positive", "floor", "ceil", "trunc"), lambda x: x),
    **dict.fromkeys(("isnan", "isinf"), lambda x: constant(0, "bool")),
    "isfinite": lambda x: constant(1, "bool"),
    "invert": operator.invert,
    "absolute": abs,
    "floor_divide": lambda a, b: _floored_divmod(a, b)[0],
    "remainder": lambda a, b: _floored_divmod(a, b)[1],
    "fmod": lambda a, b: _integer_divmod(a, b)[1],
    "reciprocal": lambda x: select(abs(x).eq(1), x, 0),
    "square": lambda x: x * x,
    "power": _integer_power,
    "sign": lambda x: minimum(maximum(x, -1) if x.is_signed else x, 1),
    "left_shift": _shifted(operator.lshift, False),
    "right_shift": _shifted(operator.rshift, True),
    "bitwise_count": _bit_count,
}

_BOOLS: Table = {
    **dict.fromkeys(("add", "maximum", "fmax", "bitwise_or"), lambda a, b: a | b),
    **dict.fromkeys(("multiply", "minimum", "fmin", "bitwise_and"), lambda a, b: a & b),
    **dict.fromkeys(("not_equal", "bitwise_xor"), lambda a, b: a ^ b),
    "equal": lambda a, b: ~(a ^ b),
    "less": lambda a, b: ~a & b,
    "less_equal": lambda a, b: ~a | b,
    "greater": lambda a, b: a & ~b,
    "greater_equal": lambda a, b: a | ~b,
}


def apply(name: str, *args: Value) -> Value:
    """The operands have the types of one of the ufunc's loops."""
    if args[0].is_float:
        return _FLOATS[name](*args) if name in _FLOATS else call(name, *args)
    return (_BOOLS if args[0].type == "bool" and name in _BOOLS else _INTEGERS)[name](*args)
