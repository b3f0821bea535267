"""A function that reaches only constants traces alike every time, so its trace is kept. Any other is traced anew."""

import dis
import functools
import math
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from .._arrays import DTYPES
from .composites import COMPOSITES
from .nodes import Node
from .promotion import Term
from .tracing import Results, trace_terms

_MAX_TRACES = 256
_BUILTINS = ("abs", "bool", "divmod", "float", "int", "len", "max", "min", "pow", "range", "round", "sum")
_CONSTANT_TYPES = {type(None), int, float, bool, str, *(dtype.type for dtype in DTYPES.values())}
# What NumPy and math offer that depends on its arguments alone.
_FUNCTIONS: list[Any] = [np.where, *COMPOSITES, *_CONSTANT_TYPES]
_PURE = [
    *((name, it) for name, it in vars(np).items() if isinstance(it, np.ufunc | float)),
    *((it.__name__, it) for it in _FUNCTIONS),
    *((name, it) for name, it in vars(math).items() if not name.startswith("_")),
]
_PURE_IDS = {id(np), id(math), *(id(it) for _, it in _PURE)}
_PURE_ATTRIBUTES = {"dtype", "view", *(name for name, _ in _PURE)}

_UNSET = object()


class _Basis(NamedTuple):
    """The very objects that a trace is made from. Equal ones will not do: 1 equals 1.0, and 0.0 equals -0.0."""

    code: CodeType | np.ufunc  # Held so that nothing else takes its id.
    numbers: list[tuple[int, Any]]
    names: Sequence[tuple[str, Any]] = ()
    cells: Sequence[tuple[int, Any]] = ()
    defaults: tuple | None = None


# None stands for a function that is not worth examining again.
_traces: dict[tuple, tuple[_Basis, tuple[Results, tuple]] | None] = {}


@functools.lru_cache(maxsize=2**10)
def _global_names(code: CodeType) -> set[str] | None:
    """None if the code imports, assigns outside itself, holds other code, or takes an attribute that may change."""
    names = set()
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            names.add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _PURE_ATTRIBUTES:
            continue
        elif step.opcode in dis.hasname or step.opname in ("STORE_DEREF", "DELETE_DEREF"):
            return None
    return None if code.co_kwonlyargcount or CodeType in map(type, code.co_consts) else names


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    if isinstance(value, np.dtype):
        return not value.names  # Fields can be renamed.
    return type(value) in _CONSTANT_TYPES or id(value) in _PURE_IDS


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def _basis(function: Any, terms: Sequence[Term]) -> _Basis | None:
    """None if the function reaches something that can change."""
    numbers = [it for it in enumerate(terms) if type(it[1]) is not Node]
    if type(function) is np.ufunc:
        return _Basis(function, numbers)
    code, defaults = function.__code__, function.__defaults__
    if (used := _global_names(code)) is None or not _is_constant(defaults):
        return None
    names = []
    for name in used:
        value = function.__globals__.get(name, _UNSET)
        if not (name in _BUILTINS if value is _UNSET else _is_constant(value)):
            return None
        names.append((name, value))
    cells = tuple(map(_content, function.__closure__ or ()))
    return _Basis(code, numbers, names, list(enumerate(cells)), defaults) if _is_constant(cells) else None


def _holds(basis: _Basis, function: Any, terms: Sequence[Term]) -> bool:
    _, numbers, names, cells, defaults = basis
    for place, value in numbers:
        if terms[place] is not value:
            return False
    for name, value in names:
        if function.__globals__.get(name, _UNSET) is not value:
            return False
    for place, value in cells:
        if _content(function.__closure__[place]) is not value:
            return False
    return getattr(function, "__defaults__", None) is defaults


def remembered_trace(function: Callable, terms: Sequence[Term], first: int) -> tuple[Results, tuple]:
    """As `trace_terms`."""
    if type(function) is FunctionType:
        key = (id(function.__code__), first, *terms)
    elif type(function) is np.ufunc:
        key = (id(function), first, *terms)
    else:
        return trace_terms(function, terms, first)
    kept = _traces.get(key)
    if kept and _holds(kept[0], function, terms):
        return kept[1]
    if kept is None and key in _traces:
        return trace_terms(function, terms, first)
    basis, traced = _basis(function, terms), trace_terms(function, terms, first)
    if len(_traces) >= _MAX_TRACES:
        _traces.clear()
    # Another thread may have assigned to a name meanwhile.
    _traces[key] = (basis, traced) if basis and _holds(basis, function, terms) else None
    return traced
