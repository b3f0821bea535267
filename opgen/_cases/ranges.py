"""From what a reference or an ensemble gives, to the range of each sampled result in the result's own type."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opgen_runtime._archive import POSITION, Samples
from opgen_runtime._arrays import is_float
from opgen_runtime._graph import Expected, Precision
from opgen_runtime._verify import field, part, rounded

MOST_SAMPLES = 2048
_ENDS = 16
# An estimated range is so many spreads wide on each side. Few results leave the spread itself in doubt.
_SPREADS, _SPREADS_OF_FEW, _FEW = 3, 15, 64
_LEAST_EPSILONS = 128
# A range tells something if it is no wider than this share of the value, or of a typical value.
_TELLING_WIDTH = 0.5


class Ranges(NamedTuple):
    """`share` of the results have a range that tells right from wrong."""

    samples: Samples
    share: float
    is_estimated: bool


def _places(size: int) -> np.ndarray:
    """The ends, and then others in a random order, so that any first few are a fair sample."""
    others = np.random.default_rng(size).choice(size, min(size, MOST_SAMPLES), replace=False)
    ends = [it for at in range(min(size, _ENDS)) for it in (at, size - 1 - at)]
    return np.array([*dict.fromkeys([*ends, *others.tolist()])][:MOST_SAMPLES], np.int64)


def _ranges(where: tuple, dtype: np.dtype, positions: np.ndarray, expected: Expected, is_estimated: bool) -> Ranges:
    """A result is right if some value within the error rounds to it."""
    value, is_sure = np.ma.getdata(expected.value), ~np.ma.getmaskarray(expected.value)
    if expected.error is None:
        low = high = value.astype(dtype)
        is_telling = is_sure & (low == low)
    else:
        precision = Precision.above(dtype if is_float(dtype) else np.dtype(np.float32))
        error = np.fmax(expected.error, 0) + precision.underflow * (abs(value) < precision.underflow)
        error = np.where(np.isinf(value), 0, error)
        low, high = rounded(value - error, dtype), rounded(value + error, dtype)
        is_sure &= ((low == low) == (high == high)) & (is_float(dtype) | (value == value))
        finite = is_sure & np.isfinite(value)
        typical = (abs(value[finite]).mean() if finite.any() else 0) or 1
        is_telling = finite & (error <= _TELLING_WIDTH * np.maximum(abs(value), typical))
    samples = Samples(where[0], where[1], positions[is_sure].astype(POSITION), low[is_sure], high[is_sure])
    return Ranges(samples, float(is_telling.mean()), is_estimated)


def exact_ranges(output: int, dtype: np.dtype, expected: Expected) -> Iterator[Ranges]:
    """For each field."""
    shape = np.shape(expected.value)
    places = _places(int(np.prod(shape)))
    picked = part(expected, np.unravel_index(places, shape) if shape else None)
    for number, name in enumerate(dtype.names or ()):
        yield _ranges((output, number), dtype[name], places, field(picked, name, dtype), False)
    if not dtype.names:
        yield _ranges((output, None), dtype, places, picked, False)


def estimated_ranges(where: tuple, dtype: np.dtype, positions: np.ndarray, runs: np.ndarray) -> Ranges:
    """`runs` has the plain run's values and then the noisy ones'. A spread is never less than a typical one."""
    places = _places(len(positions))
    value, noisy = runs[0, places], runs[1:, places]
    agree = ((noisy == value) | ((noisy != noisy) & (value != value))).all(0)
    if not is_float(dtype) or agree.all():
        return _ranges(where, dtype, positions[places], _settled(value, agree, dtype), not agree.all())
    precision = Precision.above(value.dtype)
    value = precision.widen(value)
    spread = np.sqrt(((noisy - value) ** 2).mean(0))
    known = np.isfinite(spread)
    pooled = [np.median(it) if it.size else 0 for it in (spread[known], (spread / abs(value))[known & (value != 0)])]
    spread = np.maximum(spread, np.maximum(pooled[0], pooled[1] * abs(value)))
    error = spread * (_SPREADS if len(places) >= _FEW else _SPREADS_OF_FEW) + _LEAST_EPSILONS * precision.eps * abs(
        value
    )
    return _ranges(where, dtype, positions[places], Expected(np.ma.masked_array(value, ~known), error), True)


def _settled(value: np.ndarray, is_sure: np.ndarray, dtype: np.dtype) -> Expected:
    if not is_float(dtype):
        return Expected(np.ma.masked_array(value, ~is_sure))
    precision = Precision.above(value.dtype)
    return Expected(precision.widen(value), _LEAST_EPSILONS * precision.eps * abs(value))
