"""Deciding whether a result is within what its reference allows."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from .._dtypes import FLOAT8S, dtype_name, is_float
from .._ops.definition import Expected


class Verdict(NamedTuple):
    """How many elements are wrong, and the one that comes closest to its limit or is furthest past it."""

    wrong: int = 0
    error: float = 0.0
    limit: float = 0.0
    where: str = ""

    @property
    def share(self) -> float:
        return self.error / self.limit if self.limit else np.inf if self.error else 0.0

    def worse(self, other: "Verdict") -> "Verdict":
        worst = max(self, other, key=lambda verdict: (verdict.wrong > 0, verdict.share))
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
        if dtype.itemsize >= 4
        else np.ldexp(float(info.eps), np.frexp(np.fmax(abs(value), float(info.tiny)))[1] - 1)
    )


def _worst(wrong: np.ndarray, errors: np.ndarray, limits: np.ndarray, got: np.ndarray, wanted: np.ndarray) -> Verdict:
    shares = np.nan_to_num(errors / limits, nan=0, posinf=1e30)
    at = np.unravel_index(np.argmax(np.where(wrong, shares + 1, 0) if wrong.any() else shares), got.shape)
    where = f"at {list(map(int, at))}: got {got[at]}, expected {wanted[at]}"
    return Verdict(int(wrong.sum()), float(errors[at]), float(limits[at]), where)


def _compare_exactly(got: np.ndarray, wanted: np.ndarray) -> Verdict:
    wrong = got != wanted
    if is_float(got.dtype):
        wrong = (wrong | (np.signbit(got) != np.signbit(wanted))) & ~(np.isnan(got) & np.isnan(wanted))
    wrong = np.asarray(wrong)
    return _worst(wrong, wrong.astype(float), np.zeros(got.shape), got, wanted) if wrong.any() else Verdict()


def _compare_within(got: np.ndarray, value: np.ndarray, error: np.ndarray) -> Verdict:
    """A result is right if some value within the allowed error rounds to it."""
    dtype, wide = got.dtype, value.dtype
    tiny = np.finfo(np.float64 if dtype == np.float64 else np.float32).tiny
    # Subnormal results may be flushed to zero.
    error = np.nan_to_num(error, posinf=np.inf) + tiny * (abs(value) < tiny) * (value != 0)
    error = np.where(np.isinf(value), 0, error)
    seen = got.astype(np.float64).astype(wide)
    low, high = (rounded(end, dtype).astype(np.float64).astype(wide) for end in (value - error, value + error))
    if is_float(dtype):
        # e4m3 has no infinity, and overflows to NaN.
        overflows = np.isnan(low) | np.isnan(high)
        largest = float(ml_dtypes.finfo(dtype).max)
        low, high = (
            np.where(np.isnan(end), np.sign(at) * 2 * largest, end)
            for end, at in ((low, value - error), (high, value + error))
        )
        right = np.where(np.isnan(seen), overflows, (low <= seen) & (seen <= high))
    else:
        right = ((low <= seen) & (seen <= high)) | np.isnan(value)
        value = np.clip(value, np.iinfo(dtype).min, np.iinfo(dtype).max)
    errors = np.where(
        right & ~np.isfinite(seen - value), 0, np.nan_to_num(abs(seen - value), nan=np.inf, posinf=np.inf)
    )
    limits = error + _last_place(value, dtype)
    return _worst(~right, errors, np.nan_to_num(limits), got, value)


def compare(got: np.ndarray, expected: Expected) -> Verdict:
    if got.size == 0:
        return Verdict()
    value = np.reshape(expected.value, got.shape)
    with np.errstate(all="ignore"):
        if expected.error is None:
            return _compare_exactly(got, value)
        return _compare_within(got, value, np.broadcast_to(expected.error, expected.value.shape).reshape(got.shape))
