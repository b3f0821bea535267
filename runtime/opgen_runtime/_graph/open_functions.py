"""Substitutes for the functions of Python and NumPy that would ask an open extent for its value."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import DTYPES, is_float
from .._errors import InvalidArgument
from .._extents import REAL_FUNCTIONS, count_of, is_real, is_symbolic, pinned, real_operation, settled, span
from . import shapes
from .arguments import integer, shape_of, spread
from .dispatch import call_ufunc
from .open_numbers import is_open, open_number_as, open_scalar, scalar_ufunc, type_of_open, untyped
from .promotion import numpy_dtype
from .recorder import StandIn, Trace
from .trees import leaves_of

_SCALAR_TYPES = {it.type for it in DTYPES.values()}


def _real_function(name: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        x = untyped(x)
        if (name == "sqrt" and x < 0) or (name.startswith("log") and x <= -(name == "log1p")):
            raise ValueError("math domain error")
        return real_operation(name, x)

    return function


_OF_PYTHON: dict[Any, Callable[..., Any]] = {
    float: lambda x: open_number_as(x, DTYPES["f64"]),
    int: lambda x: untyped(x).__trunc__(),
    math.pow: lambda a, b: (untyped(a) * 1.0) ** untyped(b),
    **{getattr(math, name): _real_function(name) for name in REAL_FUNCTIONS},
    **{it: functools.partial(lambda kind, x: open_scalar(x, np.dtype(kind)), it) for it in _SCALAR_TYPES},
}
_OF_PYTHON[math.log] = lambda x, base=None, log=_OF_PYTHON[math.log]: log(x) if base is None else log(x) / log(base)


class _Type:
    """It passes for a type of numbers, and can make one of an open extent."""

    def __init__(self, real: type, call: Callable[..., Any]) -> None:
        self._real, self._call, self.dtype = real, call, np.dtype(real)

    def __call__(self, *arguments: Any) -> Any:
        return self._call(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._real)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self._real)

    def __or__(self, other: Any) -> Any:
        return self._real | getattr(other, "_real", other)

    __ror__ = __or__

    def __eq__(self, other: object) -> bool:
        return self._real == other

    def __hash__(self) -> int:
        return hash(self._real)


class OpenFunctions:
    """An array whose shape is open cannot be made beforehand, so it is traced."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._functions: dict[Any, Callable[..., Any]] = {
            **_OF_PYTHON,
            np.arange: self._arange,
            np.linspace: self._linspace,
            np.indices: self._indices,
            np.full: self._full,
            np.zeros: lambda shape, dtype=float: self._full(shape, 0, dtype or float),
            np.empty: lambda shape, dtype=float: self._full(shape, 0, dtype or float),
            np.ones: lambda shape, dtype=float: self._full(shape, 1, dtype or float),
            np.eye: functools.partial(self._diagonals, np.equal),
            np.identity: lambda n, dtype=float: self._diagonals(np.equal, n, dtype=dtype),
            np.tri: functools.partial(self._diagonals, np.less_equal),
            np.prod: functools.partial(self._total, np.multiply),
            np.sum: functools.partial(self._total, np.add),
            **dict.fromkeys((np.array, np.asarray), self._array),
        }

    def substitute(self, real: Any, usual: Callable[..., Any]) -> Any:
        """For a function or a type, or else None. `usual` takes the calls that involve no open extent."""
        if real is len:
            return lambda it: it.node.shape[0] if isinstance(it, StandIn) and it.node.shape else len(it)
        if real not in self._functions:
            return None

        def call(*arguments: Any, **options: Any) -> Any:
            is_needed = any(
                map(is_open, leaves_of(arguments[:1] if real in (np.sum, np.prod) else (arguments, options)))
            )
            return (self._functions[real] if is_needed else usual)(*arguments, **options)

        return _Type(real, call) if isinstance(real, type) else call

    def ufunc(self, ufunc: np.ufunc, method: str, operands: tuple, options: dict) -> Any:
        if method == "__call__" and not options and not any(isinstance(it, StandIn) or np.ndim(it) for it in operands):
            return scalar_ufunc(ufunc, operands)
        return call_ufunc(self._trace, ufunc, method, operands, options)

    def _counting(self, count: Any) -> Any:
        return self._trace.wrap(shapes.iota(settled(count) if count > 0 else 0)).as_array()

    def _arange(self, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
        ends = [untyped(it.item() if type(it) in _SCALAR_TYPES else it) for it in (start, stop, step)]
        start, stop, step = (0, ends[0], ends[2]) if stop is None else ends
        is_whole = not any(map(is_real, (start, stop, step)))
        kind = numpy_dtype("dtype", dtype) if dtype is not None else DTYPES["s64" if is_whole else "f64"]
        if not is_whole and not is_float(kind):
            raise InvalidArgument("np.arange of an open extent and a fraction gives floats; convert them with astype")
        steps = self._counting(
            count_of(span(start, stop, pinned(step))) if is_whole else math.ceil((stop - start) / step)
        )
        values = steps if is_whole and step == 1 else steps * step
        values = values if not is_symbolic(start) and start == 0 else values + start
        return values if values.dtype == kind else values.astype(kind)

    def _linspace(self, start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
        (count,), (start, stop) = shape_of(num), (untyped(it) * 1.0 for it in (start, stop))
        steps, parts = self._counting(count), count - bool(endpoint)
        values = steps * ((stop - start) / parts if parts > 0 else 0.0) + start
        values = np.where(steps == parts, stop, values) if endpoint and parts > 0 else values
        if dtype is None:
            return values
        return (values if is_float(kind := numpy_dtype("dtype", dtype)) else np.floor(values)).astype(kind)

    def _indices(self, dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
        lines = (self._counting(it).astype(dtype) for it in shape_of(dimensions))
        grids = np.meshgrid(*lines, indexing="ij", sparse=sparse)
        return grids if sparse else np.stack(grids)

    def _full(self, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
        value = self._trace.node(fill_value, None if dtype is None else numpy_dtype("dtype", dtype))
        return self._trace.wrap(spread(value, shape_of(shape))).as_array()

    def _diagonals(self, keeps: np.ufunc, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
        rows, columns = map(self._counting, shape_of((N, N if M is None else M)))
        return keeps(columns, rows[:, None] + integer("k", k)).astype(dtype)

    def _total(self, ufunc: np.ufunc, a: Any, *, dtype: Any = None) -> Any:
        """Of a shape, or of other numbers."""
        if not all(is_open(it) or np.isscalar(it) for it in leaves_of(a)):
            return ufunc.reduce(self._array(a), None, dtype)
        kind = np.result_type(*(type_of_open(it) if is_open(it) else type(it) for it in leaves_of(a)))
        return functools.reduce(ufunc, leaves_of(a), np.dtype(dtype or kind).type(ufunc.identity))

    def _array(self, a: Any, dtype: Any = None) -> Any:
        if type(a) in (tuple, list):
            return np.stack([self._array(it, dtype) for it in a])
        return self._trace.value(a, None if dtype is None else numpy_dtype("dtype", dtype)).as_array()
