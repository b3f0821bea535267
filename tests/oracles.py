"""The operators and their error limits as docs/numerics.md states them, sharing no code with the product."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": BF16, "f64": np.float64}

quiet = np.errstate(all="ignore")


class Truth(NamedTuple):
    """A result in high precision, and the error allowed to it in units of the computing type's eps."""

    value: np.ndarray
    allowed: np.ndarray


def wide(array):
    array = np.asarray(array)
    return array.astype(np.longdouble if array.dtype == np.float64 else np.float64)


def _finite(array):
    return np.where(np.isfinite(array), array, 0)


@quiet
def softmax(x, axis=-1):
    shifted = wide(x) - wide(x).max(axis, keepdims=True)
    y = np.exp(shifted) / np.exp(shifted).sum(axis, keepdims=True)
    return Truth(y, (10 + _finite(-shifted)) * y)


@quiet
def log_softmax(x, axis=-1):
    shifted = wide(x) - wide(x).max(axis, keepdims=True)
    log_sum = np.logaddexp.reduce(shifted, axis, keepdims=True)
    from_exponentials = _finite(-shifted * np.exp(shifted - log_sum)).sum(axis, keepdims=True)
    return Truth(shifted - log_sum, 10 * (log_sum - shifted) + from_exponentials)


def softmax_backward(y, dy, axis=-1):
    y, dy = wide(y), wide(dy)
    total, magnitude = (it.sum(axis, keepdims=True) for it in (y * dy, abs(y * dy)))
    return Truth(y * (dy - total), 10 * abs(y) * (abs(dy) + magnitude))


def log_softmax_backward(y, dy, axis=-1):
    y, dy = wide(y), wide(dy)
    total, magnitude = (it.sum(axis, keepdims=True) for it in (dy, abs(dy)))
    return Truth(dy - np.exp(y) * total, 10 * abs(dy) + (10 + abs(y)) * np.exp(y) * magnitude)


@quiet
def prelu(x, weights):
    """`weights` has the rank of `x`."""
    y = np.where(wide(x) > 0, wide(x), wide(weights) * wide(x))
    return Truth(y, 10 * abs(y))


def prelu_backward(x, weights, dy):
    x, weights, dy = wide(x), wide(weights), wide(dy)
    dx, terms = np.where(x > 0, dy, weights * dy), np.where(x > 0, 0, x * dy)
    shared = tuple(axis for axis, extent in enumerate(weights.shape) if extent == 1)
    dw, magnitude = (it.sum(shared, keepdims=True) for it in (terms, abs(terms)))
    return Truth(dx, 10 * abs(dx)), Truth(dw, 10 * magnitude)


@quiet
def soft_margin_loss(x, target, reduction="mean"):
    margin = wide(x) * wide(target)
    loss = np.logaddexp(0, -margin)
    reduce = {"none": np.asarray, "sum": np.sum, "mean": np.mean}[reduction]
    return Truth(reduce(loss), reduce((10 + np.maximum(margin, 0)) * loss))


@quiet
def soft_margin_loss_backward(x, target, dy, reduction="mean"):
    margin = wide(x) * wide(target)
    dx = -wide(target) / (np.exp(margin) + 1) * wide(dy) / (margin.size if reduction == "mean" else 1)
    return Truth(dx, (10 + np.maximum(margin, 0)) * abs(dx))


def extreme(name, x, axis=-1):
    """`name` is min or max. Taking the value from its index keeps the sign of a zero."""
    index = getattr(np, f"arg{name}")(x.astype(np.float32) if x.dtype == BF16 else x, axis, keepdims=True)
    return np.take_along_axis(x, index, axis).squeeze(axis), index.squeeze(axis)


@quiet
def assert_within(result, truth):
    result, (value, allowed) = np.asarray(result), map(np.asarray, truth)
    assert result.shape == value.shape
    computing = np.finfo(np.float64 if result.dtype == np.float64 else np.float32)
    limit = _finite(allowed) * computing.eps + computing.tiny
    if result.itemsize < 4:
        stored = ml_dtypes.finfo(result.dtype)
        last_place = 2 ** np.floor(np.log2(abs(_finite(value)))) * float(stored.eps)
        limit = limit + np.maximum(last_place, float(stored.smallest_subnormal))
    got, rounded = wide(result), wide(value.astype(np.float64).astype(result.dtype))
    right = (abs(got - value) <= limit) | (np.isinf(got) & (got == rounded)) | (np.isnan(got) & np.isnan(value))
    at = np.unravel_index(np.argmin(right), right.shape) if right.size else ()
    assert right.all(), f"{(~right).sum()} wrong; at {at}: {got[at]}, not {value[at]} within {limit[at]}"


@quiet
def assert_same(result, expected):
    """Equal in type, shape and bits, except that one NaN is as good as another."""
    result, expected = np.asarray(result), np.asarray(expected)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    bits = f"u{result.itemsize}"
    wrong = (result.view(bits) != expected.view(bits)) & ~((result != result) & (expected != expected))
    assert not wrong.any(), (
        f"{wrong.sum()} wrong; at {np.argwhere(wrong)[0]}: {result[wrong][0]}, not {expected[wrong][0]}"
    )
