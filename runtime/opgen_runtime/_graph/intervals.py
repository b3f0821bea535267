"""Scalar operations evaluated by NumPy, with the range in which each result of a correct kernel lies."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import DTYPES, is_float
from .bounds import Precision, subnormals_are_kept
from .nodes import Node, held_as, is_narrow_float
from .operations import OPERATIONS

_PRODUCTS = ("multiply", "square", "scale", "weigh")


class Bounded(NamedTuple):
    """`low` and `high` differ only for floats and views of their bits.

    An `unsure` element hangs on a rounding, as a near tie does.
    """

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    unsure: np.ndarray

    def samples(self) -> list[np.ndarray]:
        """Between them an operation is monotonic, unless it is periodic."""
        if self.low is self.high or not np.any(self.low < self.high):
            return [self.value]
        return [self.value, self.low, self.high, np.where((self.low < 0) & (self.high > 0), 0, self.value)]


def _flushable(value: np.ndarray, low: np.ndarray, high: np.ndarray, unsure: Any) -> Bounded:
    if subnormals_are_kept():
        return Bounded(value, low, high, unsure)
    tiny = np.finfo(value.dtype).tiny
    return Bounded(
        value, np.where((low > 0) & (low < tiny), 0, low), np.where((high < 0) & (high > -tiny), 0, high), unsure
    )


def exactly(value: Any) -> Bounded:
    value = np.asarray(value)
    value = value.astype(held_as(value.dtype), copy=False)
    unsure = np.asarray(False)
    return _flushable(value, value, value, unsure) if is_float(value.dtype) else Bounded(value, value, value, unsure)


def span(results: Sequence[np.ndarray], dtype: np.dtype, unsure: Any, error: Any = 0) -> Bounded:
    """From an operation's results on all samples, of which the first is that on the values themselves."""
    value = np.asarray(results[0])
    if not is_float(dtype):
        return Bounded(value, value, value, functools.reduce(np.logical_or, [it != value for it in results], unsure))
    low, high = functools.reduce(np.minimum, results), functools.reduce(np.maximum, results)
    error = np.where(np.isfinite(error), error, 0)
    if subnormals_are_kept() and np.any(error):
        error = np.where(error > 0, np.maximum(error, Precision.above(dtype).underflow), error)
    value, low, high = (np.asarray(it).astype(dtype) for it in (value, low - error, high + error))
    all_nan = functools.reduce(np.logical_and, map(np.isnan, results))
    return _flushable(value, low, high, unsure | ~(np.isfinite(low) & np.isfinite(high) | (low == high) | all_nan))


def _to_integer(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Truncate into 32 or 64 bits, then wrap. What does not fit gives the lowest number, as on x86."""
    middle = np.int32 if dtype.itemsize < 4 or dtype == np.int32 else np.int64
    limit = -float(np.iinfo(middle).min)
    if dtype == np.uint64:
        value = np.where((value >= limit) & (value < 2 * limit), value - 2 * limit, value)
    return np.where(abs(value) < limit, value, -limit).astype(middle).astype(dtype)


def convert(x: Bounded, dtype: np.dtype) -> Bounded:
    def one(value: np.ndarray) -> np.ndarray:
        if is_float(value.dtype) and dtype.kind in "iu":
            return _to_integer(value, dtype)
        value = value.astype(held_as(dtype))
        is_float8 = is_narrow_float(dtype) and dtype.itemsize == 1
        return (value.astype(np.float16) if is_float8 else value).astype(dtype).astype(held_as(dtype))

    if is_narrow_float(dtype) and x.value.dtype == np.float64:  # ml_dtypes rounds twice, and a kernel once.
        x = span(x.samples(), DTYPES["f32"], x.unsure, abs(x.value) * 2.0**-23 * (x.value != x.value.astype("f4")))
    return span([one(sample) for sample in x.samples()], held_as(dtype), x.unsure)


def _integer_power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """Where NumPy raises, the true power rounded towards zero."""
    return np.where(exponent < 0, np.where(abs(base) == 1, base ** (exponent & 1), 0), base ** np.maximum(exponent, 0))


def numpy_function(op: str, floats: bool) -> Callable[..., Any]:
    if op == "erf":
        return lambda x: np.vectorize(math.erf, otypes=[float])(x.astype(float)).astype(x.dtype)
    if op == "scale":
        return lambda g, slope: np.where(g == 0, g, g * slope)
    if op == "weigh":
        return np.multiply
    if op == "expit":
        return lambda x: np.exp(-np.logaddexp(0, -x))
    if op == "power" and not floats:
        return _integer_power
    if op == "reciprocal" and not floats:
        return lambda x: np.where(abs(x) == 1, x, 0)
    if op in ("minimum", "fmin", "maximum", "fmax") and floats:  # NumPy leaves the order of the zeros open.
        return lambda a, b: np.where(a == b, np.where(np.signbit(a) == ("min" in op), a, b), getattr(np, op)(a, b))
    return getattr(np, op)


def _jumps(op: str, args: Sequence[Bounded]) -> Any:
    """Where the samples do not show all that may happen."""
    a, b = args[0], args[-1]
    loose = (a.low < a.high) | (b.low < b.high)
    match op:
        case "equal" | "not_equal":
            return loose & (a.low <= b.high) & (b.low <= a.high)
        case "signbit" | "copysign":
            return np.isnan(b.value) | ((b.low < b.high) & (b.low <= 0) & (b.high >= 0))
        case "tan":
            return (a.high - a.low > 1) | (np.tan(a.low.astype(float)) > np.tan(a.high.astype(float)))
        case "remainder" | "fmod":
            turns = [np.floor(x.astype(np.longdouble) / y) for x in a.samples() for y in b.samples()]
            return loose & functools.reduce(np.logical_or, [it != turns[0] for it in turns])
        case "floor_divide":  # Its own roundings decide once the quotient is large.
            return abs(a.value / b.value) * np.finfo(a.value.dtype).eps > 0.25
    return False


def _apply(op: str, dtype: np.dtype, args: Sequence[Bounded]) -> Bounded:
    floats = is_float(args[0].value.dtype)
    function, unsure = numpy_function(op, floats), functools.reduce(np.logical_or, [arg.unsure for arg in args])
    if not floats:
        return span([function(*(arg.value for arg in args))], dtype, unsure)
    precision = Precision.above(args[0].value.dtype)
    rule = OPERATIONS[op]
    widen = precision.widen if rule.error else np.asarray
    corners = list(itertools.product(*([widen(it) for it in arg.samples()] for arg in args)))
    results, error = [function(*corner) for corner in corners], 0
    if rule.error:
        size = functools.reduce(np.fmax, map(abs, results))
        epsilons = rule.error + (np.fmin(rule.exponent(*corners[0]), 800) if rule.exponent else 0)
        if rule.error == 1:  # A sum or a product is free of error where it is exact.
            epsilons = functools.reduce(np.logical_or, [it != np.asarray(it).astype(dtype) for it in results])
        if op in _PRODUCTS:  # Fused with a sum, a product is not rounded and so does not overflow.
            unsure = unsure | (np.isfinite(size) & (size > np.finfo(dtype).max))
        if op == "logaddexp":  # The larger operand and a logarithm, which may cancel.
            top, gap = np.maximum(*corners[0]), np.fmin(abs(corners[0][0] - corners[0][1]), 800)
            size = abs(top) + abs(results[0] - top) * (1 + gap / 8)
        error = epsilons * precision.eps * size
        if op in ("sin", "cos"):
            error += np.fmin(precision.widen(args[0].high - args[0].low) ** 2, 2) * (args[0].low < args[0].high)
    return span(results, dtype, unsure | _jumps(op, args), error)


def _view(x: Bounded, source: np.dtype, dtype: np.dtype) -> Bounded:
    x = convert(x, source)
    seen = exactly(x.value.astype(source).view(dtype))
    seen = seen._replace(unsure=x.unsure | (x.low != x.high))
    if dtype.kind not in "iu":
        return seen
    low, high = (it.astype(source).view(dtype) for it in (x.low, x.high))
    return seen._replace(low=low, high=np.where(x.unsure | ~(x.low <= x.high), ~low, high))


def _masked(bits: Bounded, mask: Bounded) -> Bounded:
    """A rounding leaves a float's upper bits alone, so a mask that keeps only those, such as the exponent, is sure."""
    unsigned = f"u{mask.value.itemsize}"
    varying, lowest_kept = (np.asarray(it).view(unsigned) for it in (bits.low ^ bits.high, mask.value & -mask.value))
    return exactly(bits.value & mask.value)._replace(unsure=mask.unsure | (bits.unsure & (varying >= lowest_kept)))


def _chosen(condition: Bounded, if_true: Bounded, if_false: Bounded) -> Bounded:
    """Where the condition is unsure, a float lies in the range of both choices. Gradients test many values for zero."""
    taken = Bounded(*(np.where(condition.value, *pair) for pair in zip(if_true, if_false)))
    if not is_float(taken.value.dtype) or not np.any(condition.unsure):
        return taken._replace(unsure=taken.unsure | condition.unsure)
    low, high = np.minimum(if_true.low, if_false.low), np.maximum(if_true.high, if_false.high)
    either = Bounded(taken.value, low, high, if_true.unsure | if_false.unsure | ~np.isfinite(high - low))
    return Bounded(*(np.where(condition.unsure, *pair) for pair in zip(either, taken)))


def scalar_operation(it: Node, args: Sequence[Bounded]) -> Bounded:
    if it.op == "astype":
        return convert(args[0], it.dtype)
    if it.op == "view":
        return _view(args[0], it.args[0].dtype, it.dtype)
    if it.op == "bitwise_and" and it.args[0].op == "view" and it.dtype.kind in "iu":
        return _masked(*args)
    if it.op == "where":
        return _chosen(*args)
    if it.op == "power" and (it.args[1].op, it.args[1].detail) == ("constant", "0.5"):  # As NumPy takes it.
        return _apply("sqrt", held_as(it.dtype), args[:1])
    return _apply(it.op, held_as(it.dtype), args)
