"""Deciding whether a result is within what its reference allows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._arrays import FLOAT8S, Shape, dtype_name, is_float
from .._graph import Expected, Precision
from .pieces import Box, boxes, for_each

PIECE_ELEMENTS = 2**15


class Verdict(NamedTuple):
    """How many elements are wrong, and the one that comes closest to its limit or is furthest past it."""

    wrong: int = 0
    error: float = 0.0
    limit: float = 0.0
    place: tuple = ()
    values: str = ""

    @property
    def where(self) -> str:
        return f"at {list(map(int, self.place))}: {self.values}"

    @property
    def share(self) -> float:
        return self.error / self.limit if self.limit else np.inf if self.error else 0.0

    def worse(self, other: "Verdict") -> "Verdict":
        worst = max(self, other, key=lambda verdict: (verdict.wrong > 0, verdict.share, verdict.limit))
        return worst._replace(wrong=self.wrong + other.wrong)


def rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round as the kernels must: half to even, integers saturating, f8 by way of f16."""
    if not is_float(dtype):
        whole = np.iinfo(dtype)
        return np.clip(np.rint(np.nan_to_num(values)), whole.min, whole.max).astype(dtype)
    if dtype.itemsize < 4:
        values = values.astype(np.float32)
    return (values.astype(np.float16) if dtype_name(dtype) in FLOAT8S else values).astype(dtype)


def _last_place(value: np.ndarray, dtype: np.dtype) -> np.ndarray | float:
    """What rounding to a type narrower than the computing one may add."""
    if not is_float(dtype):
        return 1.0
    info = ml_dtypes.finfo(dtype)
    return (
        0.0
        if dtype.itemsize >= (8 if value.dtype == np.longdouble else 4)
        else np.ldexp(float(info.eps), np.frexp(np.fmax(abs(value), float(info.tiny)))[1] - 1)
    )


def _worst(wrong: np.ndarray, errors: np.ndarray, limits: np.ndarray, got: np.ndarray, wanted: np.ndarray) -> Verdict:
    shares = np.minimum(np.fmax(errors / limits, 0), 1e30)
    at = np.unravel_index(np.argmax(np.where(wrong, shares + 1, 0) if wrong.any() else shares), got.shape)
    error, limit = float(errors[at]), float(np.nan_to_num(limits[at]))
    return Verdict(int(np.count_nonzero(wrong)), error, limit, at, f"got {got[at]}, expected {wanted[at]}")


def _compare_exactly(got: np.ndarray, wanted: np.ndarray) -> Verdict:
    wrong = got != wanted
    if is_float(got.dtype):
        wrong = (wrong | (np.signbit(got) != np.signbit(wanted))) & ~(np.isnan(got) & np.isnan(wanted))
    wrong = np.asarray(wrong)
    return _worst(wrong, wrong.astype(float), np.zeros(got.shape), got, wanted) if wrong.any() else Verdict()


def _compare_within(got: np.ndarray, value: np.ndarray, error: np.ndarray, underflow: float) -> Verdict:
    """A result is right if some value within the allowed error rounds to it."""
    dtype, wide = got.dtype, value.dtype
    tiny = np.finfo(np.float64 if dtype == np.float64 else np.float32).tiny
    error = np.where(np.isinf(value), 0, np.fmax(error, 0) + underflow * ((abs(value) < tiny) & (value != 0)))
    seen = got.astype(np.float64).astype(wide, copy=False)
    low, high = (
        rounded(end, dtype).astype(np.float64).astype(wide, copy=False) for end in (value - error, value + error)
    )
    if is_float(dtype):
        overflows = np.isnan(low) | np.isnan(high)
        if dtype_name(dtype) == "f8_e4m3":  # It has no infinity, and overflows to NaN.
            beyond = 2 * float(ml_dtypes.finfo(dtype).max)
            low = np.where(np.isnan(low), np.sign(value - error) * beyond, low)
            high = np.where(np.isnan(high), np.sign(value + error) * beyond, high)
        right = ((low <= seen) & (seen <= high)) | (np.isnan(seen) & overflows)
    else:
        right = ((low <= seen) & (seen <= high)) | np.isnan(value)
        value = np.clip(value, np.iinfo(dtype).min, np.iinfo(dtype).max)
    errors = abs(seen - value)
    # Right infinities, NaNs and subnormals say nothing about the accuracy.
    errors = np.where(right & ~((tiny <= errors) & (errors < np.inf)), 0, np.fmin(errors, np.inf))
    return _worst(~right, errors, error + _last_place(value, dtype), got, value)


def reshaped(expected: Expected, shape: Shape) -> Expected:
    value, error = expected
    error = None if error is None else np.broadcast_to(error, np.shape(value)).reshape(shape)
    return Expected(np.reshape(value, shape), error)


def part(expected: Expected, index: Any) -> Expected:
    value, error = reshaped(expected, np.shape(expected.value))
    return Expected(value[index], None if error is None else error[index])


def field(expected: Expected, name: str, record: np.dtype) -> Expected:
    """The reference of a record holds records too. Only fields of floats have an error."""
    value, error = expected
    return Expected(value[name], error[name] if error is not None and is_float(record[name]) else None)


def compare(got: np.ndarray, expected: Expected, locate: Callable[[tuple], tuple] = tuple) -> Verdict:
    """`locate` turns an index of `got` into the one to report."""
    expected = reshaped(expected, got.shape)
    if got.dtype.names:
        verdicts = (compare(got[name], field(expected, name, got.dtype), locate) for name in got.dtype.names)
        return functools.reduce(Verdict.worse, verdicts)
    underflow = Precision.above(np.dtype(np.float64) if got.dtype == np.float64 else np.dtype(np.float32)).underflow

    def piece(box: Box) -> Verdict:
        index: Any = (*box, ...)
        values, (value, error) = got[index], part(expected, index)
        with np.errstate(all="ignore"):
            if isinstance(value, np.ma.MaskedArray):
                value = np.where(value.mask, values.astype(value.dtype), value.data)
            if error is None:
                verdict = _compare_exactly(values, value)
            else:
                verdict = _compare_within(values, value, error, underflow)
        if not verdict.values:
            return verdict
        return verdict._replace(place=locate(tuple(at + cut.start for at, cut in zip(verdict.place, box))))

    return functools.reduce(Verdict.worse, for_each(piece, boxes(got.shape, PIECE_ELEMENTS)), Verdict())
