"""The larger or smaller of two floats, with each rule for NaN."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from opgen_runtime._devices import Target

from ..elements import ptx
from ..values import Value, elementwise, is_nan, select

__all__ = ["fmax", "fmin", "greatest", "least", "maximum", "minimum"]


def flip_negatives(bits: Value) -> Value:
    """Turns a float's bits into an integer of the same order, and back. Vulkan may flush subnormals."""
    return bits ^ ((bits >> bits.bits - 1) & (2 ** (bits.bits - 1) - 1))


def has_nan_extremes(target: Target | None, value: Value) -> bool:
    """Whether one instruction keeps a NaN, and orders zeros and subnormals."""
    return target is not None and target.kind == "cuda" and value.type == "f32"


def _ordered(beats: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return select(beats(*(flip_negatives(it.reinterpret(f"s{it.bits}")) for it in (a, b))), a, b)


def _in_pairs(pair: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return pair(_in_pairs(pair, values[:half]), _in_pairs(pair, values[half:])) if half else values[0]


def _extreme(target: Target | None, largest: bool, values: Sequence[Value]) -> Value:
    if has_nan_extremes(target, values[0]):
        return _in_pairs(functools.partial(maximum if largest else minimum, target), values)
    if target is not None and target.is_gpu:  # One test finds a NaN in either of two values.
        number = _in_pairs(lambda a, b: elementwise("max" if largest else "min", (a, b), a.type), values)
        pairs = zip(values[::2], [*values[1::2], values[-1]])
        any_nan = functools.reduce(operator.or_, (elementwise("unordered", pair, "bool") for pair in pairs))
        return select(any_nan, math.nan, number)
    return _in_pairs(lambda a, b: select((a > b if largest else a < b) | is_nan(a), a, b), values)


def greatest(target: Target | None, *values: Value) -> Value:
    """As `maximum`, but of two zeros or subnormals it may take either."""
    return _extreme(target, True, values)


def least(target: Target | None, *values: Value) -> Value:
    return _extreme(target, False, values)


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
