"""Arithmetic that rounds step by step as NumPy's does, where compilers and drivers would take short cuts."""

import functools
import operator
from collections.abc import Sequence

from opgen_runtime._devices import Target

from ..elements import ptx
from ..values import Value, call, constant, parameter, select

__all__ = ["hidden_zero", "product", "quick_quotient", "quotient"]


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
    if target is None:
        return call("opaque", a * b)
    if target.kind == "cuda":
        return ptx(f"mul.rn.{a.type} $0, $1, $2;", "=f,f,f" if a.type == "f32" else "=d,d,d", a.type, a, b)
    bits = f"u{a.bits}"
    return ((a * b).reinterpret(bits) ^ parameter("zero", bits)).reinterpret(a.type)


def quotient(target: Target | None, a: Value, b: Value) -> Value:
    """Vulkan promises 2.5 ulp, and only for a moderate divisor. One correction makes `6 / 3` exact."""
    if target is None or target.kind != "vulkan" or target.arch == "llvmpipe" or a.type != "f32":
        return call("opaque", a / b)
    scale = select(abs(b) > 2.0**100, constant(2.0**-32, a.type), 1)
    a, b = call("opaque", a * scale), call("opaque", b * scale)
    rough = call("opaque", a / b)
    correction = call("opaque", call("fma", -rough, b, a)) / b
    return call("opaque", select((abs(correction) < abs(rough)), rough + correction, rough))


def quick_quotient(target: Target | None, a: Value, b: Value) -> Value:
    """Within 2 ulp over the whole range, and on CUDA free of branches."""
    if target is not None and target.kind == "cuda" and a.type == "f32":
        return ptx("div.full.f32 $0, $1, $2;", "=f,f,f", "f32", a, b)
    return call("quotient", a, b)
