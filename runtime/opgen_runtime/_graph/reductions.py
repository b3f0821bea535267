"""NumPy's reductions and running sums, on traced values."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import DTYPES, Shape, dtype_name, is_float, shape_text
from .._errors import InvalidArgument
from .arguments import axes_of, axis_of, integer, spread
from .nodes import Node, check_element_type, node
from .promotion import BOOL, converted, name_of, numpy_dtype, promoted, unsupported
from .recorder import Trace
from .shapes import reduced, reshape

# For each ufunc: the reduction, and what it gives for no elements.
_UFUNCS: dict[np.ufunc, tuple[str, Any]] = {
    np.add: ("sum", 0),
    np.multiply: ("prod", 1),
    np.maximum: ("max", None),
    np.minimum: ("min", None),
    np.logical_or: ("max", False),
    np.logical_and: ("min", True),
    np.logaddexp: ("logsumexp", -math.inf),
}


def _array(trace: Trace, a: Any, dtype: Any = None) -> Node:
    x = trace.node(a)
    if x.op == "record":
        raise InvalidArgument("records cannot be reduced; pick a field, as in p['x']")
    kind = x.dtype if dtype is None else numpy_dtype("dtype", dtype)
    return x if kind == x.dtype else converted(x, kind)


def _axes(x: Node, axis: Any) -> Shape:
    """NumPy lets a scalar be reduced along axis 0 or -1."""
    return () if not x.shape and axis in (0, -1) else tuple(sorted(axes_of(axis, len(x.shape))))


def _finished(trace: Trace, result: Node, axes: Shape, keepdims: Any) -> Any:
    shape = tuple(extent for axis, extent in enumerate(result.shape) if keepdims or axis not in axes)
    return trace.wrap(reshape(result, shape))


@functools.cache
def _type_from(function: Callable, dtype: np.dtype) -> np.dtype:
    try:
        with np.errstate(all="ignore"):
            return check_element_type("the result", np.asarray(function(np.ones(2, dtype))).dtype)
    except TypeError as error:
        raise InvalidArgument(f"NumPy cannot reduce {dtype_name(dtype)} in this way: {error}") from None


def _is_empty(x: Node, axes: Shape) -> bool:
    return any(x.shape[axis] == 0 for axis in axes)


def reduce(
    trace: Trace,
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = _array(trace, array, dtype)
    if x.dtype == BOOL:
        ufunc = np.logical_or if ufunc is np.bitwise_or else np.logical_and if ufunc is np.bitwise_and else ufunc
    if ufunc not in _UFUNCS:
        raise unsupported(f"{name_of(ufunc)}.reduce")
    (op, identity), axes = _UFUNCS[ufunc], _axes(x, axis)
    x = promoted(x, _type_from(ufunc.reduce, x.dtype)) if dtype is None else x
    if x.dtype == BOOL and op in ("sum", "prod"):
        op = "max" if op == "sum" else "min"
    if getattr(initial, "ndim", 0):
        raise InvalidArgument("initial= must be one number")
    identity = initial if identity is None else identity
    if identity is None and (where is not True or _is_empty(x, axes)):
        reason = "where=" if where is not True else f"the empty shape {shape_text(x.shape)}"
        raise InvalidArgument(f"a {op} with {reason} needs initial=")
    if where is not True:
        x = node("where", x.dtype, spread(trace.node(where, BOOL), x.shape), x, trace.node(identity, x.dtype))
    result = reduced(op, x, axes)
    if _is_empty(x, axes):
        result = spread(trace.node(identity, x.dtype), result.shape)
    total = _finished(trace, result, axes, keepdims)
    return total if initial is None else trace.apply(ufunc, total, trace.value(initial, x.dtype))


def _adding(ufunc: np.ufunc) -> Callable[..., Any]:
    def function(
        trace: Trace, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, **others: Any
    ) -> Any:
        return reduce(trace, ufunc, a, axis, dtype, keepdims, **others)

    return function


def _choosing(ufunc: np.ufunc) -> Callable[..., Any]:
    def function(trace: Trace, a: Any, axis: Any = None, *, keepdims: Any = False, **others: Any) -> Any:
        return reduce(trace, ufunc, a, axis, None, keepdims, **others)

    return function


def _locating(op: str) -> Callable[..., Any]:
    def function(trace: Trace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        x = _array(trace, a)
        axes = _axes(x, axis if axis is None else integer("axis", axis))
        if _is_empty(x, axes):
            raise InvalidArgument(f"the shape {shape_text(x.shape)} is empty along the axis and has no {op}")
        return _finished(trace, reduced(op, x, axes), axes, keepdims)

    return function


def _averaged(trace: Trace, a: Any, dtype: Any) -> Node:
    x = _array(trace, a, dtype)
    if dtype is not None and not is_float(x.dtype):
        raise unsupported(f"a mean in {dtype_name(x.dtype)}")
    return x if is_float(x.dtype) else promoted(x, DTYPES["f64"])


def _average(trace: Trace, x: Node, axes: Shape, correction: float, where: Any) -> Node:
    if where is True:
        return reduced("mean", x, axes, correction)
    mask = trace.wrap(spread(trace.node(where, BOOL), x.shape))
    count = np.maximum(mask.sum(axes, keepdims=True) - correction, 0)
    return promoted((trace.wrap(x).sum(axes, keepdims=True, where=mask) / count).node, x.dtype)


def mean(
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    where: Any = True,
    ddof: Any = 0,
) -> Any:
    """NumPy's has no `ddof`; a variance written as text needs it."""
    x = _averaged(trace, a, dtype)
    axes = _axes(x, axis)
    return _finished(trace, _average(trace, x, axes, ddof, where), axes, keepdims)


def _var(
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: Any = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    x = _averaged(trace, a, dtype)
    axes, ddof = _axes(x, axis), float(ddof if correction is None else correction)
    centre = trace.wrap(_average(trace, x, axes, 0, where)) if mean is None else mean
    squares = np.square(trace.wrap(x) - centre).node
    return _finished(trace, _average(trace, squares, axes, ddof, where), axes, keepdims)


def _norm(trace: Trace, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    array = _array(trace, x)
    axes = axes_of(axis, len(array.shape))
    if len(axes) == 1 or (ord is None and axis is None):
        return _vector_norm(trace, trace.wrap(array), axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise InvalidArgument(f"np.linalg.norm takes one axis or two, not {len(axes)}")
    if ord in (None, "fro", "f"):
        return _vector_norm(trace, trace.wrap(array), axis=axes, keepdims=keepdims)
    if ord not in (1, -1, math.inf, -math.inf):
        raise unsupported(f"the matrix norm of order {ord!r}")
    summed, chosen = axes if abs(ord) == 1 else axes[::-1]
    sums = _vector_norm(trace, trace.wrap(array), axis=summed, keepdims=True, ord=1)
    return _finished(trace, (np.max if ord > 0 else np.min)(sums, chosen, keepdims=True).node, axes, keepdims)


def _vector_norm(trace: Trace, x: Any, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    if isinstance(ord, str):
        raise InvalidArgument(f"a vector has no norm of order {ord!r}")
    array = _array(trace, x)
    x = trace.wrap(promoted(array, _type_from(np.linalg.norm, array.dtype)))
    if ord == math.inf:
        return abs(x).max(axis, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return abs(x).min(axis, keepdims=keepdims)
    terms = (x != 0).astype(x.dtype) if ord == 0 else abs(x) if ord == 1 else x**2 if ord == 2 else abs(x) ** float(ord)
    total = terms.sum(axis, keepdims=keepdims)
    if ord in (0, 1, 2):
        return np.sqrt(total) if ord == 2 else total
    root = total ** (1 / float(ord))
    return trace.where(total == 0, np.zeros_like(root), root) if ord > 0 else root  # At zero its gradient is zero.


def accumulate(trace: Trace, ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None) -> Any:
    x = _array(trace, array, dtype)
    x = promoted(x, _type_from(np.cumsum, x.dtype)) if dtype is None else x
    if ufunc is not np.add or x.dtype == BOOL:
        raise unsupported(f"{name_of(ufunc)}.accumulate in {dtype_name(x.dtype)}")
    x = reshape(x, (x.size,)) if axis is None or not x.shape else x
    return trace.wrap(node("cumsum", x.dtype, x, detail=axis_of(axis or 0, len(x.shape))))


REDUCTIONS: dict[Callable, Callable[..., Any]] = {
    np.sum: _adding(np.add),
    np.prod: _adding(np.multiply),
    **dict.fromkeys((np.max, np.amax), _choosing(np.maximum)),
    **dict.fromkeys((np.min, np.amin), _choosing(np.minimum)),
    np.any: _choosing(np.logical_or),
    np.all: _choosing(np.logical_and),
    np.argmax: _locating("argmax"),
    np.argmin: _locating("argmin"),
    np.mean: mean,
    np.var: _var,
    np.std: lambda trace, *arguments, **options: np.sqrt(_var(trace, *arguments, **options)),
    np.ptp: lambda trace, a, axis=None, *, keepdims=False: (
        a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)
    ),
    np.count_nonzero: lambda trace, a, axis=None, *, keepdims=False: a.astype(bool).sum(axis, keepdims=keepdims),
    np.linalg.norm: _norm,
    np.linalg.vector_norm: _vector_norm,
    np.cumsum: lambda trace, a, axis=None, dtype=None: accumulate(trace, np.add, a, axis, dtype),
}
