"""Attention in NumPy, with the error that the numeric rules allow."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from .bounds import Expected, Precision
from .intervals import Bounded, convert, span
from .nodes import Node, held_as, is_narrow_float


def for_query_heads(x: np.ndarray, heads: int) -> np.ndarray:
    """Keys or values, with each head repeated for the queries' heads that share it."""
    return x if x.ndim < 3 or x.shape[-3] in (1, heads) else np.repeat(x, heads // x.shape[-3], -3)


def as_bias(mask: np.ndarray | None, is_causal: bool, queries: range, keys: int) -> np.ndarray:
    """What is added to the scores of these queries."""
    bias = np.zeros(()) if mask is None else np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(float)
    return np.where(np.arange(keys) <= np.array(queries)[:, None], bias, -np.inf) if is_causal else bias


def attended(
    arrays: Sequence[np.ndarray], bias: np.ndarray, scale: float, dtype: np.dtype, slack: Sequence[np.ndarray] = ()
) -> Expected:
    """Of q, k and v, which have as many heads. `slack` says how far those and the bias may be off."""
    precision = Precision.above(dtype)
    (q, k, v), eps = map(precision.widen, arrays), precision.eps
    is_masked = bias == -np.inf
    scores = np.where(is_masked, -np.inf, q @ k.mT * scale + bias)
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    gaps = scores - np.where(top == -np.inf, 0, top)
    terms = np.exp(gaps)
    total = np.where(top == -np.inf, 1, terms.sum(-1, keepdims=True))
    y = terms @ v / total

    doubt = eps * ((10 + q.shape[-1] / 16) * abs(scale) * (abs(q) @ abs(k).mT) + abs(bias) + 2 * abs(gaps) + 10)
    error = (10 + k.shape[-2] / 16) * eps * (terms @ abs(v) / total + abs(y))
    if any(map(np.any, slack)):
        doubt = doubt + abs(scale) * (slack[0] @ (abs(k) + slack[1]).mT + abs(q) @ slack[1].mT) + slack[3]
        error += terms @ slack[2] / total
    # How far each term may be off: by its score's doubt, by underflow, and by rounding to a narrow type.
    narrow = ml_dtypes.finfo(dtype)
    off = np.exp(gaps + doubt) - terms + float(np.finfo(held_as(dtype)).tiny)
    off += is_narrow_float(dtype) * (terms * float(narrow.eps) + float(narrow.smallest_subnormal)) / 2
    off = np.where(scores == -np.inf, 0, off)
    all_off = off.sum(-1, keepdims=True)
    error += (off @ abs(v) + all_off * abs(y)) / (total - all_off)
    is_open = (all_off > total / 2) & np.isfinite(y)
    return Expected(np.ma.masked_where(is_open, y) if is_open.any() else y, error)


def attention_bounds(it: Node, args: Sequence[Bounded]) -> Bounded:
    q, k, v, scale, *masks = args
    heads = it.shape[-3] if len(it.shape) > 2 else 1
    k, v = (Bounded(*(for_query_heads(part, heads) for part in each)) for each in (k, v))
    bias = as_bias(masks[0].value if masks else None, it.detail, range(it.shape[-2]), k.value.shape[-2])

    def slack(x: Bounded) -> np.ndarray:
        value, low, high = (part.astype(np.float64) for part in x[:3])
        return np.where(low < high, np.maximum(high - value, value - low), 0)

    slacks = [*map(slack, (q, k, v)), slack(masks[0]) if masks else np.zeros(())]
    y, error = attended((q.value, k.value, v.value), bias, float(scale.value), it.dtype, slacks)
    unsure = np.ma.getmaskarray(y)
    for rows in (q, *masks):
        unsure = unsure | np.atleast_1d(rows.unsure).any(-1, keepdims=True)
    unsure = unsure | k.unsure.any((-2, -1), keepdims=True) | v.unsure.any(-2, keepdims=True)
    return convert(span([np.ma.getdata(y)], held_as(it.dtype), unsure, error), it.dtype)
