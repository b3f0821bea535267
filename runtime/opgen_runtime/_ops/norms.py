"""Layer and RMS normalisation as NumPy functions, for rows of any size that their type can hold."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._arrays import DTYPES, FLOATS, check_dtype, dtype_name
from .._errors import InvalidArgument
from .._graph import shapes
from .arguments import check_shape, checked_eps
from .on_graph import is_real_scalar, run_time, traced_arrays, typed, widened, with_constants
from .root_mean_square import Root, RootMeanSquare, has_room_for_squares

LAYER_EPS, RMS_EPS = 1e-5, 1e-6

# Huge rows are divided by at most this power of two, which leaves room for sums of 2^48 squares.
_MOST_SHRINKING = {"f32": 90, "f64": 600}


def check_rows(x: Any, **along_rows: Any) -> None:
    if not x.shape:
        raise InvalidArgument("x must have at least one axis, but is a scalar")
    check_dtype("x", x.dtype, FLOATS)
    for name, array in along_rows.items():
        if array is not None:
            check_shape(f"{name}, one for each index of the last axis of x,", array, x.shape[-1:])
            check_dtype(name, array.dtype, FLOATS)


def _sum(rows: Any) -> Any:
    return rows.sum(-1, keepdims=True)


def _mean(rows: Any, total: Any = None) -> Any:
    """Without a division, which on a GPU every thread of a row would repeat."""
    return (_sum(rows) if total is None else total) * run_time(rows, 1 / max(rows.shape[-1], 1))


def _eps(wide: Any, eps: Any) -> Any:
    return run_time(wide, checked_eps(eps, wide.dtype) if is_real_scalar(eps) else eps)


def _power_near(size: Any, eps: Any) -> tuple[Any, Any]:
    """A power of two near the larger of `size` and the root of `eps`, and its inverse. Both are normal numbers."""
    info, integer = np.finfo(size.dtype), DTYPES[f"s{8 * size.itemsize}"]
    one, unit = (info.maxexp - 1) << info.nmant, 1 << info.nmant
    exponents = 2 * one + unit
    least = np.where(eps > 0, (eps.view(integer) >> 1) + one // 2, unit)
    bits = np.maximum(size.view(integer) & exponents, least & exponents)
    bits = np.minimum(bits, one + _MOST_SHRINKING[dtype_name(size.dtype)] * unit)
    return bits.view(size.dtype), (2 * one - bits).view(size.dtype)


class _Standardised(NamedTuple):
    """`gaps - error` is a row less its mean, in some scale, and `inverse` turns that into unit variance.

    `error` is None where it is too small to matter. `factors` multiply to `1 / sqrt(variance + eps)`, which itself
    may be out of range.
    """

    gaps: Any
    error: Any
    inverse: Any
    factors: tuple

    @property
    def unit(self) -> Any:
        return (self.gaps if self.error is None else self.gaps - self.error) * self.inverse


def _centred(x: Any, rows: Any, mean: Any) -> tuple[Any, Any, Any]:
    """The gaps from the mean, that mean's error, and the variance. Both ways give zeros for a constant row."""
    if x.itemsize < rows.itemsize and shapes.viewed(x.node).op in ("input", "astype"):
        # The mean has bits to spare, so it only has to be one of x's own numbers when it is all but that.
        nearest = mean.astype(x.dtype).astype(rows.dtype)
        gaps = rows - np.where(abs(mean - nearest) <= abs(mean) * float(4 * np.finfo(rows.dtype).eps), nearest, mean)
        return gaps, None, _mean(gaps * gaps)
    # The mean's rounding may be as large as the gaps, which are then exact. Their own mean measures it.
    gaps = rows - mean
    error = gaps.mean(-1, keepdims=True)
    return gaps, error, abs((gaps * gaps).mean(-1, keepdims=True) - error * error)


def _standardised(x: Any, wide: Any, eps: Any) -> _Standardised:
    """In two sweeps: one for the mean and the size of a row, and one for its variance."""
    eps = _eps(wide, eps)
    if has_room_for_squares(dtype_name(x.dtype), dtype_name(wide.dtype)):
        gaps, error, variance = _centred(x, wide, _mean(wide))
        inverse = 1 / np.sqrt(variance + eps)
        return _Standardised(gaps, error, inverse, (inverse,))
    size, scale = _power_near(_mean(abs(wide)), eps)
    total = np.where(np.isfinite(_sum(wide)), _sum(wide) * scale, _sum(wide * 2.0**-64) * (scale * 2.0**64))
    gaps, error, variance = _centred(x, wide * scale, _mean(wide, total))
    square = variance + eps * scale * scale
    # Only in a huge constant row can eps vanish by scaling and still matter.
    is_flat = square < float(np.finfo(wide.dtype).tiny) * 2.0**8
    inverse = 1 / np.sqrt(np.where(is_flat, eps, square))
    scaled = np.where(is_flat & np.isfinite(inverse * size), inverse * size, inverse)
    return _Standardised(gaps, error, scaled, (inverse, np.where(is_flat, 1, scale)))


@with_constants
def layer_norm(x: Any, weights: Any = None, bias: Any = None, eps: Any = LAYER_EPS) -> Any:
    x, weights, bias = traced_arrays(x, weights, bias)
    check_rows(x, weights=weights, bias=bias)
    wide, weights, bias = widened(x, weights, bias)
    y = _standardised(x, wide, eps).unit
    y = y if weights is None else y * weights
    return typed(y if bias is None else y + bias, x)


@with_constants
def layer_norm_backward(x: Any, weights: Any, dy: Any, eps: Any = LAYER_EPS) -> Any:
    x, weights, dy = traced_arrays(x, weights, dy)
    check_rows(x, weights=weights)
    check_shape("dy", dy, x.shape)
    like = x if weights is None else weights
    wide, weights, dy = widened(x, weights, dy)
    row, g = _standardised(x, wide, eps), dy if weights is None else dy * weights
    # From the gaps and not from the unit row, so that this sum shares the variance's sweep.
    along = _mean(g * row.gaps) if row.error is None else _mean(g * row.gaps) - _mean(g) * row.error
    dx = math.prod(row.factors, start=g - _mean(g) - row.unit * (along * row.inverse))
    columns = tuple(range(x.ndim - 1))
    return typed(dx, x), typed((dy * row.unit).sum(columns), like), typed(dy.sum(columns), like)


_RMS = RootMeanSquare(np, lambda *terms: [_mean(it) for it in terms])


def _root(x: Any, wide: Any, eps: Any) -> Root:
    checked = _eps(wide, eps)
    least_eps = float(eps) if is_real_scalar(eps) else 0.0  # type: ignore[arg-type]
    return _RMS.root(wide, checked, dtype_name(x.dtype), dtype_name(wide.dtype), least_eps)


@with_constants
def rms_norm(x: Any, weights: Any = None, eps: Any = RMS_EPS) -> Any:
    x, weights = traced_arrays(x, weights)
    check_rows(x, weights=weights)
    wide, weights = widened(x, weights)
    unit = _RMS.divided(wide, _root(x, wide, eps))
    return typed(unit if weights is None else unit * weights, x)


@with_constants
def rms_norm_backward(x: Any, weights: Any, dy: Any, eps: Any = RMS_EPS) -> Any:
    x, weights, dy = traced_arrays(x, weights, dy)
    check_rows(x, weights=weights)
    check_shape("dy", dy, x.shape)
    like = x if weights is None else weights
    wide, weights, dy = widened(x, weights, dy)
    root, g = _root(x, wide, eps), dy if weights is None else dy * weights
    unit = _RMS.divided(wide, root)
    return typed(_RMS.gradient(g, unit, root), x), typed((dy * unit).sum(tuple(range(x.ndim - 1))), like)
