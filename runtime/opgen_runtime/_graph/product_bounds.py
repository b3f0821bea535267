"""A matrix product evaluated by NumPy, with the range that the accuracy rule allows."""

import math

import numpy as np

from .._arrays import Shape
from .bounds import Precision
from .intervals import Bounded, span


def product_error(terms: int) -> float:
    """In epsilons of the sum of the terms' magnitudes."""
    return 10 + terms / 16


def summed_products(a: np.ndarray, b: np.ndarray, axes: Shape, scaled: bool = False) -> np.ndarray:
    """`(a * b).sum(axes, keepdims=True)`, without the array of products. If `scaled`, a zero of `a` gives zero."""
    if scaled and not np.isfinite(b).all():
        return np.where(a == 0, 0, a * b).sum(axes, keepdims=True)
    kept = [axis for axis in range(a.ndim) if axis not in axes]
    rows = [axis for axis in kept if b.shape[axis] == 1]
    columns = [axis for axis in kept if a.shape[axis] == 1 and axis not in rows]
    batch = [axis for axis in kept if axis not in rows + columns]

    def matrices(x: np.ndarray, own: list[int], absent: list[int]) -> np.ndarray:
        extents = (math.prod(x.shape[axis] for axis in group) for group in (batch, own, axes))
        return x.transpose([*batch, *own, *axes, *absent]).reshape(*extents)

    shape, order = np.broadcast_shapes(a.shape, b.shape), [*batch, *rows, *columns, *axes]
    total = matrices(a, rows, columns) @ matrices(b, columns, rows).mT
    return total.reshape([1 if axis in axes else shape[axis] for axis in order]).transpose(np.argsort(order))


def bounded_product(a: Bounded, b: Bounded, axes: Shape, scaled: bool) -> Bounded:
    dtype, precision = a.value.dtype, Precision.above(a.value.dtype)
    x, y = (precision.widen(it.value) for it in (a, b))
    dx, dy = (
        np.where(it.low < it.high, np.maximum(it.high - value, value - it.low), 0) for it, value in ((a, x), (b, y))
    )
    size = summed_products(abs(x) + dx, abs(y) + dy, axes, scaled)
    terms = math.prod(x.shape[axis] for axis in axes)
    error = product_error(terms) * precision.eps * size + np.where(size > 0, terms * precision.underflow, 0)
    if dx.any() or dy.any():
        error = error + (size - summed_products(abs(x), abs(y), axes, scaled))
    # Whether a partial sum overflows depends on the order.
    overflows = (size > np.finfo(dtype).max) & np.isfinite(size)
    unsure = a.unsure.any(axes, keepdims=True) | b.unsure.any(axes, keepdims=True) | overflows
    return span([summed_products(x, y, axes, scaled)], dtype, unsure, error)
