"""Real arrays that traced values can index, or be written into. NumPy offers no hook for either."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from .._extents import current
from .open_numbers import has_open_end
from .recorder import NoValue, StandIn, Substitute, Trace
from .shapes import broadcast
from .trees import flattened, leaves_of, nested

_WRITERS = ("fill", "__setitem__")


def _is_numbers(tree: Any) -> bool:
    """A long list of them would be slow to walk."""
    return type(tree) is not dict and {int, float, bool}.issuperset(map(type, tree))


def trace_in(tree: Any) -> Trace | None:
    return next((it.trace for it in leaves_of(tree, _is_numbers) if isinstance(it, StandIn)), None)


def plain(value: Any) -> Any:
    return value.plain if type(value) is Table else value


class Tables:
    """Makes the tables of one trace. Once that is over, those that the function kept give plain arrays again."""

    def __init__(self, trace: Trace) -> None:
        self.trace: Trace | None = trace
        self._captured: dict[int, Table] = {}

    def close(self) -> None:
        self.trace = None
        self._captured.clear()

    def _new(self, array: np.ndarray, sharers: list | None = None, retrace: Callable | None = None) -> "Table":
        table = array.view(Table)
        vars(table).update(plain=array, _tables=self, _sharers=sharers, _retrace=retrace)
        if sharers is not None:
            sharers.append(weakref.ref(table))
        return table

    def captured(self, array: np.ndarray) -> "Table":
        if id(array) not in self._captured:
            self._captured[id(array)] = self._new(array)
        return self._captured[id(array)]

    def trace_if_open(self, tree: Any) -> Trace | None:
        """NumPy cannot apply an open extent to a real array."""
        return self.trace if current() and any(map(has_open_end, leaves_of(tree))) else None

    def stored(self, value: Any) -> Any:
        """What goes into a global, from which the same table comes back."""
        if type(value) is Table and value._tables is self and self.trace:
            self._captured[id(value.plain)] = value
        return plain(value)

    def call(self, function: Callable, /, *arguments: Any, **options: Any) -> Any:
        """NumPy's own result. If the arguments are all real, it has tables for arrays."""
        if trace := self.trace_if_open((arguments, options)):
            return function(*(trace.value(it) if type(it) is Table else it for it in arguments), **options)
        leaves: list = []
        structure = flattened((arguments, options), leaves, _is_numbers)
        if any(isinstance(it, StandIn) for it in leaves):
            return function(*arguments, **options)
        positional, named = nested(structure, map(plain, leaves))
        returned = function(*positional, **named)
        if self.trace is None:
            return returned
        arrays = [it for it in leaves if isinstance(it, np.ndarray)]

        def table(place: int, result: Any) -> Any:
            if type(result) is not np.ndarray:
                return result
            owners = [it for it in arrays if np.may_share_memory(plain(it), result) or plain(it) is result]
            if not owners:
                return self._new(result, [], lambda: _as_it_is(self.trace, result))
            if (same := next((it for it in owners if type(it) is Table and it.plain is result), None)) is not None:
                return same
            sharers = owners[0]._sharers if type(owners[0]) is Table and owners[0]._tables is self else None
            return self._new(result, sharers, lambda: leaves_of(function(*arguments, **options))[place])

        if type(returned) in (tuple, list) and returned and type(returned[0]) is np.ndarray:
            return type(returned)(itertools.starmap(table, enumerate(returned)))
        return table(0, returned)


def _as_it_is(trace: Any, array: np.ndarray) -> Any:
    """One that is still filled with a single number takes no memory."""
    if array.size and not array.dtype.names and array.itemsize <= 8:
        bits = array.view(f"u{array.itemsize}")
        if bits.min() == bits.max():
            return trace.wrap(broadcast(trace.node(array.flat[0]), array.shape)).as_array()
    return trace.value(array.copy()).as_array()


def writable(target: Any, trace: Trace) -> Any:
    """A stand-in to write into. An array that the function has made turns into one, and so do its views."""
    if isinstance(target, StandIn):
        return target
    if type(target) is not Table or target._sharers is None or target._tables.trace is not trace:
        raise NoValue(
            "the function writes a traced value into a real array. Write total = total + x for total += x, "
            "or make the array from a traced one, as np.zeros_like(x) does"
        )
    for table in [it() for it in target._sharers]:
        if table is not None:
            vars(table)["_traced"] = table._retrace()
            # NumPy's own code would still read the old elements, so they are taken away.
            np.ndarray.__setstate__(table, (1, table.plain.shape, np.dtype([]), False, b""))  # type: ignore[arg-type]
            table.__class__ = _Written
    return target


def _method(name: str) -> Callable[..., Any]:
    def on_any(array: Any, /, *arguments: Any, **options: Any) -> Any:
        return getattr(array, name)(*arguments, **options)

    def method(self: "Table", /, *arguments: Any, **options: Any) -> Any:
        if (trace := trace_in((arguments, options)) or self._tables.trace_if_open((arguments, options))) is None:
            return self._tables.call(on_any, self, *arguments, **options)
        return on_any(writable(self, trace) if name in _WRITERS else trace.value(self), *arguments, **options)

    return method


class Table(Substitute):
    """It shows the memory of `plain`, on which NumPy does all that involves no traced value.

    If the function made that memory, `_sharers` lists all its tables, and `_retrace` gives a stand-in for this one.
    """

    _tables: Tables
    _sharers: list | None
    _retrace: Callable[[], Any]

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        return np.ndarray(*arguments, **options)

    def __array_finalize__(self, source: Any) -> None:
        """One that NumPy derives by itself cannot be written into."""
        if isinstance(source, Table):
            vars(self).update(plain=np.ndarray.view(self, np.ndarray), _tables=source._tables, _sharers=None)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name == "plain":
            return super().__getattribute__(name)
        found = getattr(self.plain, name)
        if type(found) is np.ndarray:
            return self._tables.call(operator.attrgetter(name), self)
        return functools.partial(_method(name), self) if callable(found) else found

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            setattr(self.plain, name, value)
        super().__setattr__(name, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if trace_in((operands, options)):
            return NotImplemented
        return self._tables.call(getattr(ufunc, method), *operands, **options)

    def __array_function__(self, function: Callable, types: Any, arguments: Any, options: Any) -> Any:
        traced: Any = next((it for it in leaves_of((arguments, options)) if isinstance(it, StandIn)), None)
        if traced is not None:
            first = [traced.trace.value(self) if it is self else it for it in arguments[:1]]
            return traced.__array_function__(function, types, (*first, *arguments[1:]), options)
        return self._tables.call(functools.partial(_undispatched, function), *arguments, **options)

    def __iter__(self) -> Any:
        return (self[place] for place in range(len(self)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.plain)

    __getitem__, __setitem__ = _method("__getitem__"), _method("__setitem__")
    __copy__, __deepcopy__ = _method("__copy__"), _method("__deepcopy__")


def _undispatched(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """A container of an unusual kind may still hold a table, which NumPy would ask again and again."""
    is_real = trace_in((arguments, options)) is None
    return (getattr(function, "_implementation", function) if is_real else function)(*arguments, **options)


class _Written(Substitute):
    """A table into which a traced value was written. It passes everything on to its stand-in."""

    def __getattribute__(self, name: str) -> Any:
        traced = super().__getattribute__("_traced")
        return type(traced) if name == "__class__" else getattr(traced, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(super().__getattribute__("_traced"), name, value)


def _pass_on_operators() -> None:
    others = "array_ufunc array_function getitem setitem len iter contains bool int float index complex repr str format"
    operators = [name for name, it in vars(np.lib.mixins.NDArrayOperatorsMixin).items() if callable(it)]
    for name in (*operators, *(f"__{it}__" for it in others.split()), "__copy__"):
        setattr(_Written, name, lambda self, *given, _name=name, **options: getattr(self, _name)(*given, **options))


_pass_on_operators()
