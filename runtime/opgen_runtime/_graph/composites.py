"""NumPy's functions that are not ufuncs, in terms of those that are. The first argument gives the trace."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from .._arrays import is_float, parse_dtype
from .nodes import check_element_type
from .promotion import common_type, is_record, type_of, unsupported

Traced = Any

_signature = functools.cache(inspect.signature)


def _clip(trace: Traced, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = (a_min if min is None else min), (a_max if max is None else max)
    x = trace.beside(a)
    if is_record(x.node):
        return trace.each_field(lambda field: _clip(trace, field, low, high), [x.node])
    dtype = common_type(np.clip, x.dtype, *(it if it is None else type_of(trace.term(it)) for it in (low, high)))
    if x.dtype.kind in "iu":  # NumPy ignores a Python integer that is no bound for the type.
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    for ufunc, bound in ((np.maximum, low), (np.minimum, high)):
        x = x if bound is None else trace.apply(ufunc, x, bound, dtype=dtype)
    return x


def _round(trace: Traced, a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind in "iu":
        return a.copy() if decimals >= 0 else _round(trace, a.astype(np.float64), decimals).astype(a.dtype)
    scale = 10.0 ** abs(decimals)
    return np.rint(a) if decimals == 0 else np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


def _full_like(trace: Traced, a: Any, fill_value: Any, dtype: Any = None) -> Traced:
    return trace.beside(fill_value, check_element_type("dtype", a.dtype if dtype is None else parse_dtype(dtype)))


def _nan_to_num(trace: Traced, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    result = x.copy()
    if is_float(x.dtype):
        largest = float(ml_dtypes.finfo(x.dtype).max)
        result[np.isnan(x)] = nan
        result[x == np.inf] = largest if posinf is None else posinf
        result[x == -np.inf] = -largest if neginf is None else neginf
    return result


def _select(trace: Traced, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    dtype = np.result_type(*choicelist, default)
    result = trace.beside(default, dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = trace.where(condition, choice, result)
    return result


def _isclose(trace: Traced, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    b = float(b) if type(b) is int else b if type(b) is float or is_float(b.dtype) else b.astype(np.float64)
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


COMPOSITES: dict[Callable, Callable[..., Any]] = {
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.nan_to_num: _nan_to_num,
    np.select: _select,
    np.isclose: _isclose,
    np.full_like: _full_like,
    np.zeros_like: lambda trace, a, dtype=None: _full_like(trace, a, 0, dtype),
    np.empty_like: lambda trace, prototype, dtype=None: _full_like(trace, prototype, 0, dtype),
    np.ones_like: lambda trace, a, dtype=None: _full_like(trace, a, 1, dtype),
    np.astype: lambda trace, x, dtype, copy=True: x.astype(dtype),
    np.copy: lambda trace, a: a.copy(),
    np.isposinf: lambda trace, x: x == np.inf,
    np.isneginf: lambda trace, x: x == -np.inf,
    np.result_type: lambda trace, *values: np.result_type(
        *(it.dtype if isinstance(it, type(trace)) else it for it in values)
    ),
}


def call_composite(trace: Traced, function: Callable, arguments: tuple, options: dict) -> Any:
    if function not in COMPOSITES:
        raise unsupported(f"np.{function.__name__}" + " with one argument" * (function is np.where))
    try:
        return COMPOSITES[function](trace, *arguments, **options)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        allowed = ", ".join(list(_signature(COMPOSITES[function]).parameters)[1:])
        raise unsupported(f"np.{function.__name__} with arguments other than {allowed}") from None
