"""The larger or smaller of two floats, with each rule for NaN."""

import operator
from collections.abc import Callable

from opgen_runtime._devices import Target

from ..elements import ptx
from ..values import Value, is_nan, select

__all__ = ["fmax", "fmin", "greatest", "least", "maximum", "minimum"]


def flip_negatives(bits: Value) -> Value:
    """Turns a float's bits into an integer of the same order, and back. Hardware would flush subnormals."""
    return bits ^ ((bits >> bits.bits - 1) & (2 ** (bits.bits - 1) - 1))


def has_nan_extremes(target: Target | None, value: Value) -> bool:
    """Whether one instruction keeps a NaN, and orders zeros and subnormals."""
    return target is not None and target.kind == "cuda" and value.type == "f32"


def _ordered(beats: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return select(beats(*(flip_negatives(it.reinterpret(f"s{it.bits}")) for it in (a, b))), a, b)


def greatest(target: Target | None, a: Value, b: Value) -> Value:
    """As `maximum`, but of two zeros or subnormals it may take either."""
    return maximum(target, a, b) if has_nan_extremes(target, a) else select((a > b) | is_nan(a), a, b)


def least(target: Target | None, a: Value, b: Value) -> Value:
    return minimum(target, a, b) if has_nan_extremes(target, a) else select((a < b) | is_nan(a), a, b)


def maximum(target: Target | None, a: Value, b: Value) -> Value:
    if has_nan_extremes(target, a):
        return ptx("max.NaN.f32 $0, $1, $2;", "=f,f,f", "f32", a, b)
    return select(is_nan(a), a, select(is_nan(b), b, _ordered(operator.gt, a, b)))


def minimum(target: Target | None, a: Value, b: Value) -> Value:
    if has_nan_extremes(target, a):
        return ptx("min.NaN.f32 $0, $1, $2;", "=f,f,f", "f32", a, b)
    return select(is_nan(a), a, select(is_nan(b), b, _ordered(operator.lt, a, b)))


def fmax(target: Target | None, a: Value, b: Value) -> Value:
    return select(is_nan(a), b, select(is_nan(b), a, _ordered(operator.gt, a, b)))


def fmin(target: Target | None, a: Value, b: Value) -> Value:
    return select(is_nan(a), b, select(is_nan(b), a, _ordered(operator.lt, a, b)))
