"""Keeping traces, so that a repeated call does not run the function again while all it reaches is unchanged."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from .._extents import current
from .._revisions import current_revision
from .guards import TraceGuard, Unguardable, parts_of
from .purity import is_constant

Kept = TypeVar("Kept")

_MAX_TRACES = 512

# No guard means that the function is traced at every call, and is not worth examining again.
_traces: dict[tuple, tuple[TraceGuard | None, Any]] = {}


def number_key(value: Any) -> Any:
    """Unlike the number, it tells 1 from 1.0 and 0.0 from -0.0, and equals itself for a NaN."""
    if type(value) is float:
        return value.hex()
    return (value.dtype, value.tobytes()) if isinstance(value, np.generic) else (type(value), value)


def _keep(key: tuple, guard: TraceGuard | None, trace: Any) -> None:
    with contextlib.suppress(RuntimeError, KeyError, StopIteration):  # Another thread is making room.
        while len(_traces) >= _MAX_TRACES:
            del _traces[next(iter(_traces))]
    _traces[key] = guard, trace


def remembered(function: Callable, signature: tuple, reached: Iterable[Any], trace: Callable[[bool], Kept]) -> Kept:
    """`trace(is_kept)`, or what it gave before. `reached` has the arguments that `signature` knows only by identity."""
    signature = (current_revision(), signature)
    if current():  # A kept trace would not record its guards again.
        return trace(False)
    own = (id(function), signature)
    is_plain = type(function) is FunctionType
    # A lambda written in a loop is a new function each time, with the same code.
    kept = _traces.get(own) or (_traces.get((id(function.__code__), signature)) if is_plain else None)
    if kept and kept[0] is None:
        return trace(False)
    if kept and kept[0].holds(function):  # type: ignore[union-attr]
        return kept[1]
    try:
        guard = TraceGuard(function, reached)
    except Unguardable:
        guard = None
    result = trace(guard is not None)
    if guard is not None and not guard.holds(function):  # The function, or another thread, changed something.
        return result
    if is_plain and own not in _traces:
        weakref.finalize(function, _traces.pop, own, None).atexit = False
    if is_plain and all(map(is_constant, parts_of(function)[2:])):
        _keep((id(function.__code__), signature), guard, result if guard else function.__code__)
    _keep(own, guard, result if guard else None)
    return result
