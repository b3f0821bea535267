"""What the other functions are built from."""

from collections.abc import Sequence
from typing import NamedTuple

from opgen_runtime._devices import Target

from ..elements import ptx
from ..values import Value, call, constant, elementwise, parameter, rint, select

__all__ = ["bits_of_nearest", "copysign", "fma", "hidden", "opaque", "reciprocal", "rounded"]


class Format(NamedTuple):
    """A float type's fields, and the signed integer of its width."""

    mantissa: int
    bias: int
    integer: str

    @classmethod
    def of(cls, value: Value) -> "Format":
        return cls(23, 127, "s32") if value.type == "f32" else cls(52, 1023, "s64")


def hardware(target: Target | None, value: Value, instruction: str, intrinsic: str) -> Value | None:
    """A special-function instruction of CUDA or ROCm, which is good to about an ulp."""
    if target is None or value.type != "f32":
        return None
    if target.kind == "cuda":
        return ptx(f"{instruction}.f32 $0, $1;", "=f,f", "f32", value)
    if target.kind == "rocm":
        return elementwise("intrinsic", (value,), "f32", f"llvm.{intrinsic}.f32")
    return None


def fma(target: Target | None, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, fused if that is fast. Nothing may depend on which."""
    if target is None or target.arch == "x86-64-v2":
        return a * b + c
    return elementwise("fma", (a, b, c), a.type)


# Hiding their results again would cancel.
_HIDING = ("opaque", "product", "quotient", "quick_quotient", "quotient_by", "quick_quotient_by")


def obeys_no_contraction(target: Target | None, value: Value) -> bool:
    """Whether arithmetic of its type is marked as not to be rearranged, for a Vulkan driver that is known to obey."""
    return target is not None and target.arch == "nvidia" and value.type in ("f32", "f64")


def hidden(target: Target | None, value: Value) -> Value:
    """The value, which Vulkan's drivers then cannot match with another use of it, as they would in `x / x`."""
    if target is None or target.kind != "vulkan":
        return call("opaque", value)
    bits = f"u{value.bits}"
    return (value.reinterpret(bits) + parameter("zero", bits)).reinterpret(value.type)


def opaque(target: Target | None, value: Value) -> Value:
    """The value, safe from Vulkan's drivers, which would otherwise simplify `(a + b) - a` to `b`."""
    if (target is not None and target.kind != "vulkan") or (value.op == "call" and value.attr in _HIDING):
        return value
    is_arithmetic = value.op in ("add", "sub", "mul") or (value.op, value.attr) == ("call", "fma")
    if is_arithmetic and obeys_no_contraction(target, value):
        return value
    bits = f"u{value.bits}"
    return (value.reinterpret(bits) ^ parameter("zero", bits)).reinterpret(value.type)


def reciprocal(target: Target | None, value: Value) -> Value:
    """Of a value whose magnitude is far from both ends of the range, or is 0."""
    fast = hardware(target, value, "rcp.approx.ftz", "amdgcn.rcp")
    return 1 / value if fast is None else fast


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start with the constant one."""
    total = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = call("fma", total, x, coefficient)
    return total


def rounded(target: Target | None, x: Value) -> Value:
    """To the nearest whole number. Not every driver keeps the sign of a zero."""
    return copysign(target, rint(x), x)


def bits_of_nearest(target: Target | None, x: Value) -> Value:
    """Those of the s32 that is nearest to an f32. CUDA rounds as it converts, and either step alone is as slow."""
    if target and target.kind == "cuda":
        return ptx("cvt.rni.s32.f32 $0, $1;", "=r,f", "s32", x).reinterpret("f32")
    return rint(x).to("s32").reinterpret("f32")


def copysign(target: Target | None, magnitude: Value, sign: Value) -> Value:
    bits, top = f"u{sign.bits}", 2 ** (sign.bits - 1)
    return (magnitude.reinterpret(bits) & top - 1 | sign.reinterpret(bits) & top).reinterpret(sign.type)


def has_sign(value: Value) -> Value:
    """True for -0.0 too."""
    return value.reinterpret(Format.of(value).integer) < 0


def magnitude_bits(value: Value) -> Value:
    """An integer in the order of |value|, with NaN last. No Vulkan device flushes it to zero."""
    return value.reinterpret(Format.of(value).integer) & 2 ** (value.bits - 1) - 1


def clamp(value: Value, lowest: float, highest: float) -> Value:
    """Keeps a NaN."""
    return select(value < lowest, lowest, select(value > highest, highest, value))


def power_of_two(exponent: Value, type: str) -> Value:
    """For a normal exponent; the one below those gives 0."""
    format = Format.of(constant(0, type))
    return ((exponent + format.bias) << format.mantissa).reinterpret(type)


def scale(value: Value, exponent: Value) -> Value:
    """value * 2^exponent, for up to twice a normal exponent."""
    half = exponent >> 1
    return call("opaque", value * power_of_two(half, value.type)) * power_of_two(exponent - half, value.type)


def normalized_bits(value: Value) -> Value:
    """`magnitude_bits` as if the exponent field went on below 1, in place of the subnormals."""
    format, bits = Format.of(value), magnitude_bits(value)
    fraction = (bits | format.bias << format.mantissa).reinterpret(value.type) - 1
    small = fraction.reinterpret(format.integer) - (format.bias - 1 << format.mantissa)
    return select(bits < 1 << format.mantissa, small, bits)
