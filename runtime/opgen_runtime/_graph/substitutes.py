"""A second try for a function that mixes traced values into real arrays, where NumPy offers no hook.

`table[indices]`, `np.asarray(x)` and writing into `np.zeros(shape)` all ask for a traced value's contents. A copy of
the function and its helpers gets stand-ins for NumPy and for the arrays that it captures, which handle those cases.
"""

import contextlib
import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import numpy as np

from .arguments import shape_of, spread
from .guards import is_pure
from .promotion import numpy_dtype
from .reads import reads_of
from .recorder import StandIn, Trace
from .reductions import REDUCTIONS
from .trees import leaves_of


def _trace_in(tree: Any) -> Trace | None:
    return next((it.trace for it in leaves_of(tree) if isinstance(it, StandIn)), None)


class _Table(np.ndarray):
    """A real array that traced values can index."""

    def __getitem__(self, key: Any) -> Any:
        trace = _trace_in(key)
        return super().__getitem__(key) if trace is None else trace.value(np.asarray(self))[key]

    def take(self, indices: Any, *others: Any, **options: Any) -> Any:
        trace = _trace_in(indices)
        return (np.asarray(self) if trace is None else trace.value(np.asarray(self))).take(indices, *others, **options)


def _as_table(value: Any) -> Any:
    return value.view(_Table) if type(value) is np.ndarray else value


class _Numpy:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __getattr__(self, name: str) -> Any:
        found = getattr(np, name)
        if callable(found) and found in REDUCTIONS:  # NumPy does not look for traced values in a list.
            return lambda a, *arguments, **options: found(self.asarray(a), *arguments, **options)
        if not callable(found) or isinstance(found, type | np.ufunc):
            return found
        return lambda *arguments, **options: _as_table(found(*arguments, **options))

    def full(self, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
        value = self._trace.node(fill_value, None if dtype is None else numpy_dtype("dtype", dtype))
        return self._trace.wrap(spread(value, shape_of(shape)))

    def zeros(self, shape: Any, dtype: Any = float) -> Any:
        return self.full(shape, 0, dtype or float)

    def ones(self, shape: Any, dtype: Any = float) -> Any:
        return self.full(shape, 1, dtype or float)

    def asarray(self, a: Any, dtype: Any = None) -> Any:
        if _trace_in(a) is None:
            return _as_table(np.asarray(a, dtype))
        array: Any = a if isinstance(a, StandIn) else np.stack([self.asarray(it) for it in a])
        return array if dtype is None else array.astype(dtype, copy=False)

    def array(self, a: Any, dtype: Any = None) -> Any:
        return self.asarray(a, dtype).copy()

    def ascontiguousarray(self, a: Any, dtype: Any = None) -> Any:
        array = self.asarray(a, dtype)
        return np.atleast_1d(array).aliased(lambda it: it, None) if isinstance(array, StandIn) else array  # type: ignore[call-overload]

    empty, asanyarray = zeros, asarray


def with_substitutes(function: Callable, trace: Trace) -> Callable:
    copies: dict[int, Any] = {}

    def substitute(value: Any) -> Any:
        if value is np:
            return _Numpy(trace)
        if type(value) is functools.partial:
            return functools.partial(substitute(value.func), *map(substitute, value.args), **value.keywords)
        if type(value) is FunctionType and not is_pure(value):
            return copies.get(id(value)) or copied(value)
        return _as_table(value)

    def copied(old: FunctionType) -> FunctionType:
        code, names, reads = old.__code__, dict(old.__globals__), reads_of(old.__code__)
        read = {name: cell for name, cell in zip(code.co_freevars, old.__closure__ or ()) if name in reads.cells}
        cells = {
            name: CellType() if name in read else cell for name, cell in zip(code.co_freevars, old.__closure__ or ())
        }
        new = copies[id(old)] = FunctionType(code, names, old.__name__, None, tuple(cells.values()))
        new.__defaults__, new.__kwdefaults__ = tuple(map(substitute, old.__defaults__ or ())), old.__kwdefaults__
        names.update({name: substitute(names[name]) for name in reads.global_names & names.keys()})
        for name, cell in read.items():
            with contextlib.suppress(ValueError):  # It is empty.
                cells[name].cell_contents = substitute(cell.cell_contents)
        return new

    return substitute(function)
