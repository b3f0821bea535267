"""Running a user's function once, with substitutes for NumPy and for the arrays that it captures.

`table[indices]`, `np.asarray(x)` and writing into `np.zeros(shape)` all ask for a traced value's contents. So what runs
is a copy of the function and of its helpers, in which `Substitutes.of` decides what each global and cell holds. The
originals stay as they are, since other threads may be running them.
"""

import functools
import math
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from .._extents import current, running_trial
from .._revisions import in_force
from .arguments import shape_of, spread
from .guards import cell_content, parts_of
from .open_functions import OpenFunctions
from .promotion import numpy_dtype, unsupported
from .purity import is_pure
from .reads import Reads, reads_of
from .recorder import StandIn, Trace
from .reductions import REDUCTIONS
from .tables import Table, Tables, plain, trace_in

# NumPy's functions that make an array out of numbers alone.
_MAKERS = {np.arange, np.linspace, np.logspace, np.geomspace, np.eye, np.identity, np.tri, np.indices, np.fromiter}
_MAKERS |= {np.fromfunction, np.concatenate, np.stack, np.repeat, np.tile, np.outer, np.where, np.zeros_like}
_MAKERS |= {np.hanning, np.hamming, np.blackman, np.bartlett, np.kaiser}
_MAKERS_NAMES = {"zeros", "ones", "empty", "full", "array", "asarray", "asanyarray", "ascontiguousarray", "arange"}
_MAKERS_NAMES |= {"linspace", "eye"}
# A copy has globals of its own, which these would show.
_INTROSPECTION = {"globals", "eval", "exec"}
_FUNCTION_TYPES = (FunctionType, BuiltinFunctionType, type(np.sum))
_SUBSTITUTED_TYPES = (*_FUNCTION_TYPES, MethodType, functools.partial, ModuleType, np.ndarray, Table)


class _Numpy:
    """The functions of NumPy that have substitutes. They give tables, unless a traced value goes in."""

    def __init__(self, trace: Trace, tables: Tables) -> None:
        self._trace, self._tables = trace, tables

    def substitute(self, function: Any) -> Any:
        if function in REDUCTIONS:
            return functools.partial(self._reduce, function)
        if function in (np.zeros, np.empty, np.ones):
            return functools.partial(self._filled, *((np.ones, 1) if function is np.ones else (np.zeros, 0)))
        if function in (np.asarray, np.asanyarray, np.array, np.ascontiguousarray):
            return functools.partial(self._converted, function)
        if function in _MAKERS:
            return functools.partial(self._tables.call, function)
        return self.full if function is np.full else function

    def _reduce(self, function: Callable, /, *arguments: Any, **options: Any) -> Any:
        """NumPy does not look for traced values in a list, or in `initial`."""
        if arguments and not isinstance(arguments[0], StandIn) and trace_in((arguments, options)):
            arguments = (self._trace.value(self._array(arguments[0])), *arguments[1:])
        return self._tables.call(function, *arguments, **options)

    def _is_traced(self, shape: Any, fill_value: Any) -> bool:
        return trace_in(fill_value) is not None or not in_force("a traced function runs once")

    def full(self, shape: Any, fill_value: Any, dtype: Any = None, *others: Any, **options: Any) -> Any:
        if not self._is_traced(shape, fill_value):
            return self._tables.call(np.full, shape, fill_value, dtype, *others, **options)
        value = self._trace.node(fill_value, None if dtype is None else numpy_dtype("dtype", dtype))
        return self._trace.wrap(spread(value, shape_of(shape))).as_array()

    def _filled(
        self, function: Callable, value: int, shape: Any, dtype: Any = None, *others: Any, **options: Any
    ) -> Any:
        if self._is_traced(shape, value):
            return self.full(shape, value, float if dtype is None else dtype)
        return self._tables.call(function, shape, dtype, *others, **options)

    def _converted(self, function: Callable, /, *arguments: Any, **options: Any) -> Any:
        if not trace_in(arguments[:1]):
            return self._tables.call(function, *arguments, **options)
        a, dtype, *others = *arguments, *[options.pop("dtype", None)] * (len(arguments) == 1)
        if others or options.keys() - {"copy"}:
            raise unsupported(f"np.{function.__name__} of a traced value with arguments other than dtype and copy")
        array = self._array(a) if dtype is None else self._array(a).astype(dtype, copy=False)
        if function is np.ascontiguousarray:
            return np.atleast_1d(array).aliased(lambda it: it, None)  # type: ignore[attr-defined]
        return array.copy() if options.get("copy", function is np.array) else array

    def _array(self, a: Any) -> Any:
        if isinstance(a, StandIn):
            return a.as_array()  # type: ignore[attr-defined]
        return np.stack([self._array(it) for it in a]) if trace_in(a) else np.asarray(a)


class _Proxy:
    """It passes for a module or a function. `attribute` has a say in what is read from it."""

    def __init__(self, real: Any, attribute: Callable[[str, Any], Any], call: Callable | None = None) -> None:
        object.__setattr__(self, "_parts", (real, attribute, call))

    def __getattribute__(self, name: str) -> Any:
        real, attribute, _ = _parts(self)
        return attribute(name, getattr(real, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_parts(self)[0], name, value)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return _parts(self)[2](*arguments, **keywords)

    def __eq__(self, other: object) -> bool:
        return other == _parts(self)[0]

    def __hash__(self) -> int:
        return hash(_parts(self)[0])


def _parts(proxy: _Proxy) -> tuple:
    return object.__getattribute__(proxy, "_parts")


class _Globals(dict):
    """Those of a copy. Every read and write goes to the real ones."""

    def __init__(self, function: Any, substitutes: "Substitutes") -> None:
        super().__init__(function.__globals__)
        self.real, self.substitutes = function.__globals__, substitutes
        self._builtins, self._reads = function.__builtins__, reads_of(function.__code__)
        self.update({name: _Tripwire(self, name) for name in self._reads.assigned})

    def __getitem__(self, name: str) -> Any:
        return self.substitutes.of(self.real[name] if name in self.real else self._builtins[name], name, self._reads)

    def get(self, name: str, default: Any = None) -> Any:
        return self.real.get(name, default)


class _Tripwire:
    """Python assigns to a global without calling `__setitem__`, but it does drop the old value, which is this."""

    def __init__(self, names: _Globals, name: str) -> None:
        self._names, self._name = weakref.ref(names), name

    def __del__(self) -> None:
        names, name = self._names(), self._name
        if names is None:  # The copy is being freed.
            return
        if (value := dict.get(names, name, _Tripwire)) is _Tripwire:
            names.real.pop(name, None)
        else:
            names.real[name] = names.substitutes.tables.stored(value)
        names[name] = _Tripwire(names, name)


def _is_users(value: Any) -> bool:
    return type(value) is FunctionType and not is_pure(value)


def _assigned_nearby(function: Any) -> set[str]:
    """The names that a function, or one in its closure, gives new values."""
    found = [function]
    for it in found:
        found += [inner for inner in parts_of(it)[2:] if _is_users(inner) and inner not in found]
    return {name for it in found for name in reads_of(it.__code__).assigned}


def _may_need_substitutes(function: Any) -> bool:
    """Whether it makes or captures an array, or has a helper that may."""
    reads = reads_of(function.__code__)
    reached = [*map(function.__globals__.get, reads.global_names), *parts_of(function)]
    return bool(reads.attributes & _MAKERS_NAMES) or any(type(it) is np.ndarray or _is_users(it) for it in reached)


class Substitutes:
    """While it is entered, the trace's `substituted` makes copies. Afterwards these see the real values."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self.tables = trace, Tables(trace)
        self._numpy = _Numpy(trace, self.tables)
        self._open = OpenFunctions(trace) if current() and not trace.is_elementwise else None
        self._copies: dict[FunctionType, FunctionType] = {}
        # For each cell that was replaced: its name, the real one, what that held, and the copy.
        self._cells: list[tuple[str, CellType, Any, CellType]] = []
        self._lent: list[CellType] = []

    def __enter__(self) -> None:
        self._outer, self._trace.substituted = self._trace.substituted, self._entry
        if self._open:
            running_trial().numpy = self._open

    def __exit__(self, kind: Any, *error: Any) -> None:
        cells, self._trace.substituted = self._cells, self._outer
        self.tables.close()
        for cell in self._lent:
            if type(cell_content(cell)) is Table:
                cell.cell_contents = cell.cell_contents.plain
        del self._trace, self._numpy, self._copies, self._cells, self._lent
        for _, _, content, copy in cells:
            copy.cell_contents = content
        for name, real, content, _ in cells:
            if kind is None and cell_content(real) is not content:
                raise unsupported(f"giving {name} a new value from outside the function, while that runs,")

    def of(self, value: Any, name: str, reads: Reads) -> Any:
        """What code sees under a name. `is` would give a substitute away, so one that is passed on stays rare."""
        if self.tables.trace is None:
            return value
        if type(value) in (np.ndarray, Table):
            is_own = type(value) is Table and value._tables is self.tables
            return value if is_own else self.tables.captured(plain(value))
        is_passed = name in reads.passed
        if is_passed and "is" in reads.features:
            return value
        if value is np or (self._open and value is math):
            return _Proxy(
                value, lambda name, it: it if name in reads.passed and not self._open else self.of(it, name, reads)
            )
        if (
            self._open
            and type(value) in (type, *_FUNCTION_TYPES)
            and (it := self._open.substitute(value, self._callable(value)))
        ):
            return it if not is_passed or isinstance(value, type) else value
        if not is_passed:
            return self._callable(value)
        if _is_users(value) and _may_need_substitutes(value):
            return _Proxy(value, lambda name, it: it, self._copy(value))
        return value

    def _passed(self, value: Any, reads: Reads) -> Any:
        """A default or another argument of the code that `reads` describes."""
        return self.of(value, "", reads._replace(passed=reads.passed | {""}))

    def _entry(self, function: Any) -> Any:
        method: Any = getattr(type(function), "__call__", None)  # noqa: B004
        return self._callable(MethodType(method, function) if _is_users(method) else function)

    def _callable(self, value: Any) -> Any:
        kind = type(value)
        if _is_users(value):
            return self._copies.get(value) or self._copy(value)
        if kind is MethodType and _is_users(value.__func__):
            return MethodType(self._callable(value.__func__), value.__self__)
        if kind is functools.partial:
            reads = reads_of(value.func.__code__) if _is_users(value.func) else None
            arguments = [self._passed(it, reads) for it in value.args] if reads else value.args
            copy = functools.partial(self._callable(value.func), *arguments, **value.keywords)
            copy.__dict__ = value.__dict__
            return copy
        return self._numpy.substitute(value) if kind in _FUNCTION_TYPES else value

    def _copy(self, old: Any) -> Any:
        code, reads = old.__code__, reads_of(old.__code__)
        if reads.global_names & _INTROSPECTION:
            return old
        assigned = _assigned_nearby(old) if old.__closure__ else ()
        cells, replaced = list(old.__closure__ or ()), []
        for place, (name, cell) in enumerate(zip(code.co_freevars, cells)):
            content = cell_content(cell)
            if name in assigned and type(content) is np.ndarray:  # All must see the write, so the cell stays.
                cell.cell_contents = self.tables.captured(content)
            if name in assigned:
                self._lent.append(cell)
            elif type(content) in _SUBSTITUTED_TYPES and name in reads.cells:
                cells[place] = CellType(content)
                replaced.append((name, cell, content, cells[place]))
        new = self._copies[old] = FunctionType(code, _Globals(old, self), old.__name__, None, tuple(cells))
        for name, _, content, copy in replaced:
            copy.cell_contents = self.of(content, name, reads)
        self._cells += replaced
        new.__defaults__ = tuple(self._passed(it, reads) for it in old.__defaults__ or ())
        new.__kwdefaults__ = {name: self._passed(it, reads) for name, it in (old.__kwdefaults__ or {}).items()}
        new.__dict__, new.__qualname__ = old.__dict__, old.__qualname__
        return new
