"""NumPy's functions of whole arrays that are a line or two of its others."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arrays import is_float, shape_text
from .._errors import InvalidArgument
from .._extents import are_equal, is_equal
from .._revisions import in_force
from .arguments import axes_of, axis_of, integer
from .nodes import constant, node
from .promotion import loop_types, promoted
from .recorder import Trace


def _skipping_nan(function: Callable) -> Callable[..., Any]:
    def skipping(trace: Trace, a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
        if is_float(a.dtype):
            options["where"] = ~np.isnan(a) & options.get("where", True)
        return function(a, axis, dtype, **options)

    return skipping


def _spread_without_nan(finish: Callable) -> Callable[..., Any]:
    def spread(trace: Trace, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
        if not is_float(a.dtype):
            return finish(a.var(axis, ddof=ddof, keepdims=keepdims))
        known, options = ~np.isnan(a), {"axis": axis, "keepdims": keepdims}
        variance = np.where(known, a, np.zeros_like(a)).var(ddof=ddof, where=known, **options)
        return finish(trace.where(known.sum(**options) > ddof, variance, np.full_like(variance, np.nan)))

    return spread


def _extreme_without_nan(function: Callable, neutral: float) -> Callable[..., Any]:
    def extreme(trace: Trace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        if not is_float(a.dtype):
            return function(a, axis, keepdims=keepdims)
        known = ~np.isnan(a)
        # A constant is not rounded to the array's type, which may have no infinity.
        filled = node("where", a.dtype, known.node, a.node, constant(neutral, a.dtype))
        found = function(trace.wrap(filled), axis, keepdims=keepdims)
        return trace.where(known.any(axis, keepdims=keepdims), found, np.full_like(found, np.nan))

    return extreme


def _average(trace: Trace, a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    """Where the weights sum to zero, NumPy raises an error and this divides by zero."""
    a = trace.value(a)
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    weights, axes = trace.value(weights), axes_of(axis, a.ndim)
    if not are_equal(weights.shape, a.shape):
        if axis is None or weights.shape != tuple(a.shape[it] for it in axes):
            shapes = f"{shape_text(weights.shape)}, must be that of the array, {shape_text(a.shape)}"
            raise InvalidArgument(f"the shape of the weights, {shapes}, or that of its axes that are averaged")
        weights = weights.transpose(np.argsort(axes)).reshape([n if it in axes else 1 for it, n in enumerate(a.shape)])
    kind = np.result_type(a.dtype, weights.dtype, *[np.float64] * (not is_float(a.dtype)))
    a, weights = (trace.wrap(promoted(it.node, kind)) for it in (a, weights))
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


def vecdot(trace: Trace, x1: Any, x2: Any, *, axis: Any = -1) -> Any:
    a, b = (np.moveaxis(trace.value(it), axis, -1) for it in (x1, x2))
    if not is_equal(a.shape[-1], b.shape[-1]):
        raise InvalidArgument(f"np.vecdot needs vectors of one length, not {a.shape[-1]} and {b.shape[-1]}")
    if in_force("NumPy's types in rare cases"):
        kinds = loop_types(np.vecdot, (a.dtype, b.dtype), None)
        a, b = (trace.wrap(promoted(it.node, kind)) for it, kind in zip((a, b), kinds))
    products = a * b
    return products.sum(-1, products.dtype)


def outer(trace: Trace, ufunc: np.ufunc, a: Any, b: Any) -> Any:
    is_weak = np.add.outer(np.uint8(1), 1).dtype == np.uint8  # From NumPy 2.6 on, as in a plain call.
    if is_weak and {type(a), type(b)} & {int, float}:
        return ufunc(a, b)
    a, b = trace.value(a), trace.value(b)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)


def _dstack(trace: Trace, tup: Sequence[Any]) -> Any:
    parts = [np.atleast_2d(trace.value(it)) for it in tup]
    return np.concatenate([it[..., None] if it.ndim == 2 else it for it in parts], 2)


def _column_stack(trace: Trace, tup: Sequence[Any]) -> Any:
    return np.concatenate([it.reshape(-1, 1) if it.ndim < 2 else it for it in map(trace.value, tup)], 1)


def _rot90(trace: Trace, m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    if len(pair := axes_of(axes, m.ndim)) != 2:
        raise InvalidArgument(f"np.rot90 takes two axes, not {len(pair)}")
    for _ in range(integer("k", k) % 4):
        m = np.flip(m, pair[1]).swapaxes(*pair)
    return m


def _array_equal(trace: Trace, a1: Any, a2: Any) -> Any:
    a, b = trace.value(a1), trace.value(a2)
    return (a == b).all() if are_equal(a.shape, b.shape) else False


SHORTHANDS: dict[Callable, Callable[..., Any]] = {
    np.nansum: _skipping_nan(np.sum),
    np.nanprod: _skipping_nan(np.prod),
    np.nanmean: _skipping_nan(np.mean),
    np.nanvar: _spread_without_nan(lambda it: it),
    np.nanstd: _spread_without_nan(np.sqrt),
    np.nanmax: _extreme_without_nan(np.max, -np.inf),
    np.nanmin: _extreme_without_nan(np.min, np.inf),
    np.average: _average,
    np.allclose: lambda trace, *arguments, **options: np.isclose(*arguments, **options).all(),
    np.array_equal: _array_equal,
    np.append: lambda trace, arr, values, axis=None: np.concatenate([trace.value(arr), trace.value(values)], axis),
    np.dstack: _dstack,
    np.column_stack: _column_stack,
    np.hsplit: lambda trace, ary, indices_or_sections: np.split(ary, indices_or_sections, int(ary.ndim > 1)),
    np.vsplit: lambda trace, ary, indices_or_sections: np.split(ary, indices_or_sections),
    np.rot90: _rot90,
    np.unstack: lambda trace, x, *, axis=0: tuple(np.moveaxis(x, axis_of(axis, x.ndim), 0)),
}
