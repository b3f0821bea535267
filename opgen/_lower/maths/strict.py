"""Arithmetic that rounds step by step as NumPy's does, where compilers and drivers would take short cuts."""

import functools
import operator
from collections.abc import Sequence

from opgen_runtime._devices import Target

from ..elements import ptx
from ..values import Value, call, constant, elementwise, parameter, select
from .basics import obeys_no_contraction

__all__ = [
    "add_scaled",
    "hidden_zero",
    "product",
    "quick_quotient",
    "quick_quotient_by",
    "quotient",
    "quotient_by",
    "scale",
]


def _bits(value: Value) -> Value:
    return value.reinterpret(f"u{value.bits}") if value.is_float else value


def after(loads: Sequence[Value], values: Sequence[Value]) -> list[Value]:
    """The values, made to wait for the loads. Buffers count as distinct, so a load could sink past a store to it."""
    if not loads:
        return list(values)
    zero = call("hidden_zero", functools.reduce(operator.xor, (_bits(it).to("u32") for it in loads)))
    return [(_bits(value) ^ zero.to(_bits(value).type)).reinterpret(value.type) for value in values]


def hidden_zero(target: Target | None, bits: Value) -> Value:
    """Zero, which the compiler can only have once it has `bits`."""
    return constant(0, bits.type) if target is None else bits & parameter("zero", bits.type)


def product(target: Target | None, a: Value, b: Value) -> Value:
    """Never fused with a sum, which would make `a * a - a * a` differ from 0."""
    if target is None or obeys_no_contraction(target, a):
        return call("opaque", a * b)
    if target.kind == "cuda":
        return ptx(f"mul.rn.{a.type} $0, $1, $2;", "=f,f,f" if a.type == "f32" else "=d,d,d", a.type, a, b)
    if not target.is_gpu:
        return elementwise("fence", (a * b,), a.type)
    bits = f"u{a.bits}"
    return ((a * b).reinterpret(bits) ^ parameter("zero", bits)).reinterpret(a.type)


def scale(target: Target | None, cotangent: Value, slope: Value, tag: Value) -> Value:
    """The product, but zero for a zero cotangent. `tag` is a number that no other use of the cotangent has."""
    # LLVM's AMD back end can crash on `x == 0 ? x : y` inside another choice.
    zero = constant(0, cotangent.type) if target is not None and target.kind == "rocm" else cotangent
    return select(_is_zero(target, cotangent, tag), zero, call("product", cotangent, slope))


def _is_zero(target: Target | None, value: Value, tag: Value) -> Value:
    # Given equal tests, NVIDIA's assembler saves each outcome across the passes, which costs more than the test.
    is_cuda = target is not None and target.kind == "cuda"
    return value.eq(call("hidden_zero", _bits(tag)).reinterpret(value.type) if is_cuda else 0)


def add_scaled(target: Target | None, total: Value, cotangent: Value, slope: Value, tag: Value, counts: Value) -> Value:
    """`total + scale(...)` if `counts` is not zero."""
    adds = ~_is_zero(target, cotangent, tag) & counts.ne(0)
    return select(adds, call("opaque", call("fma", cotangent, slope, total)), total)


def moderation(b: Value) -> Value:
    """A power of two that makes any divisor and its inverse normal."""
    return select(abs(b) > 2.0**100, 2.0**-32, select(abs(b) < 2.0**-100, constant(2.0**32, b.type), 1))


def _moderated(a: Value, b: Value) -> tuple[Value, Value]:
    """With the same quotient, and a divisor whose inverse is normal."""
    scale = moderation(b)
    return call("opaque", a * scale), call("hidden", b * scale)


def quotient(target: Target | None, a: Value, b: Value) -> Value:
    """Vulkan promises 2.5 ulp, and only for a moderate divisor. One correction makes `6 / 3` exact."""
    if target is None or target.kind != "vulkan" or target.arch == "llvmpipe" or a.type != "f32":
        return call("opaque", a / (call("hidden", b) if target and target.kind == "vulkan" else b))
    a, b = _moderated(a, b)
    rough = call("opaque", a / b)
    correction = call("opaque", call("fma", -rough, b, a)) / b
    return call("opaque", select((abs(correction) < abs(rough)), rough + correction, rough))


def quick_quotient(target: Target | None, a: Value, b: Value) -> Value:
    """Within 2 ulp over the whole range, and on CUDA free of branches."""
    if target is not None and target.kind == "cuda" and a.type == "f32":
        return ptx("div.full.f32 $0, $1, $2;", "=f,f,f", "f32", a, b)
    if target is not None and target.arch == "nvidia" and a.type == "f32":
        return call("opaque", operator.truediv(*_moderated(a, b)))
    return call("quotient", a, b)


def _scaled_inverse(b: Value) -> tuple[Value, Value, Value]:
    """The divisor's moderation, the scaled divisor, and its inverse."""
    scale = moderation(b)
    scaled = call("opaque", b * scale)
    return scale, scaled, call("quotient", constant(1, b.type), scaled)


def quick_quotient_by(target: Target | None, a: Value, b: Value) -> Value:
    """As `quick_quotient`, for a divisor that many elements share: its inverse is worked out once."""
    if target is None or a.type != "f32":
        return call("quotient", a, b)
    scale, _, inverse = _scaled_inverse(b)
    return call("product", call("opaque", a * inverse), scale)


def quotient_by(target: Target | None, a: Value, b: Value) -> Value:
    """As `quick_quotient_by`, then corrected by the exact remainder, which takes a true FMA.

    Up to AVX2, dividing is as quick.
    """
    may_split_fma = target is None or (target.kind == "vulkan" and not obeys_no_contraction(target, a))
    if may_split_fma or a.type != "f32" or (target and target.arch in ("x86-64-v2", "x86-64-v3")):
        return call("quotient", a, b)
    scale, scaled, inverse = _scaled_inverse(b)
    rough = call("product", a, inverse)
    better = call("fma", call("fma", rough, -scaled, a), inverse, rough)
    return call("product", select(abs(better) > 0, better, rough), scale)
