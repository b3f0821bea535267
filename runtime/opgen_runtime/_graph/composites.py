"""NumPy's functions of single elements that are no primitives, in terms of those that are."""

import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from .._arrays import DTYPES, is_float
from .._revisions import in_force
from .arguments import shape_of, spread
from .nodes import held_as, node
from .promotion import (
    common_type,
    is_record,
    loop_types,
    not_elementwise,
    numpy_dtype,
    result_type,
    type_of,
    unsupported,
)
from .recorder import StandIn, Trace, unrounded


def _where(trace: Trace, condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        raise unsupported("np.where with one argument")
    return trace.where(condition, *choices).as_array()


def _clip(trace: Trace, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = (a_min if min is None else min), (a_max if max is None else max)
    x = trace.value(a)
    if is_record(x.node):
        return trace.each_field(lambda field: _clip(trace, field, low, high), [x.node])
    if x.dtype.kind in "iu":  # NumPy ignores a Python integer that is no bound for the type.
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    dtype = common_type(np.clip, x.dtype, *(it if it is None else type_of(trace.term(it)) for it in (low, high)))
    for ufunc, bound in ((np.maximum, low), (np.minimum, high)):
        if bound is not None:
            x = trace.apply(ufunc, x, bound, dtype=dtype)
            if not trace.is_elementwise:  # At a bound the gradient is not shared, as that of a maximum is.
                x = trace.wrap(node(x.node.op, x.dtype, *x.node.args, detail="clip"))
    return x


def _round(trace: Trace, a: Any, decimals: int = 0) -> Any:
    decimals = operator.index(decimals)
    if a.dtype.kind in "iu":
        return trace.value(a) if decimals >= 0 else _round(trace, a.astype(np.float64), decimals).astype(a.dtype)
    scale = 10.0 ** abs(decimals) if abs(decimals) <= 308 else math.inf
    result = np.rint(a) if decimals == 0 else np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    is_widened = is_float(a.dtype) and result.dtype != a.dtype and in_force("NumPy's types in rare cases")
    return unrounded(result, a.dtype) if is_widened else result


def _full_like(trace: Trace, a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    if shape is not None and trace.is_elementwise:
        raise not_elementwise("an array of another shape")
    value = trace.node(fill_value, a.dtype if dtype is None else numpy_dtype("dtype", dtype))
    return trace.wrap(spread(value, a.node.shape if shape is None else shape_of(shape))).as_array()


def _nan_to_num(trace: Trace, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    result = trace.value(x)
    if is_float(x.dtype):
        largest = float(ml_dtypes.finfo(x.dtype).max)
        result[np.isnan(x)] = nan
        result[x == np.inf] = largest if posinf is None else posinf
        result[x == -np.inf] = -largest if neginf is None else neginf
    return result


def _result_type(trace: Trace, *values: Any) -> np.dtype:
    return result_type(*(it.node.dtype if isinstance(it, StandIn) else it for it in values))


def _select(trace: Trace, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result = trace.value(default, _result_type(trace, *choicelist, default))
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = trace.where(condition, choice, result)
    return result.as_array()


def _isclose(trace: Trace, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = (trace.wrap(trace.term(it)) for it in (a, b))
    b = float(b) if isinstance(b, int) else b if type(b) is float or is_float(b.dtype) else b.astype(np.float64)
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


def _sinc(trace: Trace, x: Any) -> Any:
    angle = x * math.pi
    return trace.where(angle == 0, 1, np.sin(angle) / angle)


def _in_loop_types(trace: Trace, ufunc: np.ufunc, *operands: Any) -> list[Any]:
    terms = [trace.term(it) for it in operands]
    kinds = loop_types(ufunc, tuple(map(type_of, terms)), None)
    return [trace.wrap(trace.promoted(it, kind)) for it, kind in zip(terms, kinds)]


def _ldexp(trace: Trace, x: Any, exponent: Any) -> Any:
    """Three normal powers of two reach from one end of the range to the other."""
    x, exponent = _in_loop_types(trace, np.ldexp, x, exponent)
    result = x.astype(held_as(x.dtype))
    limits, integer = np.finfo(result.dtype), DTYPES[f"s{8 * result.itemsize}"]
    left = np.clip(exponent, 3 * limits.minexp, 3 * limits.maxexp).astype(integer)
    for _ in range(3):
        part = np.clip(left, limits.minexp, limits.maxexp - 1)
        result, left = result * ((part + (limits.maxexp - 1)) << limits.nmant).view(result.dtype), left - part
    return result.astype(x.dtype)


def _logaddexp2(trace: Trace, a: Any, b: Any) -> Any:
    a, b = _in_loop_types(trace, np.logaddexp2, a, b)
    result = trace.where(a == b, a + 1, np.maximum(a, b) + np.log1p(np.exp2(-abs(a - b))) * math.log2(math.e))
    return result if result.dtype == a.dtype else result.astype(a.dtype)


def _filled(value: int) -> Callable[..., Any]:
    return lambda trace, a, dtype=None, order="K", *, shape=None: _full_like(trace, a, value, dtype, shape=shape)


COMPOSITE_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.divmod: lambda trace, a, b: (trace.apply(np.floor_divide, a, b), trace.apply(np.remainder, a, b)),
    np.ldexp: _ldexp,
    np.logaddexp2: _logaddexp2,
}
COMPOSITES: dict[Callable, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.nan_to_num: _nan_to_num,
    np.select: _select,
    np.isclose: _isclose,
    np.sinc: _sinc,
    np.full_like: _full_like,
    np.zeros_like: _filled(0),
    np.empty_like: _filled(0),
    np.ones_like: _filled(1),
    np.astype: lambda trace, x, dtype, copy=True: x.astype(dtype, copy=copy),
    np.copy: lambda trace, a, order="K": a.as_array().copy(),
    np.real: lambda trace, val: val,
    np.isposinf: lambda trace, x: x == np.inf,
    np.isneginf: lambda trace, x: x == -np.inf,
    np.result_type: _result_type,
}
