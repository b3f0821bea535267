"""Operators whose arithmetic is a NumPy function. It is traced when a call is planned, and never again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from .._arrays import View, computing_dtype, is_float, parse_dtype
from .._errors import Unimplemented
from .._extents import is_symbolic
from .._graph import Node, graph_of, is_traced, node, rebuilt, unrounded
from .._launch import Caller
from .._partition import Request, partition
from .._problems import Plan
from .._tensors import Array, is_same_array

Function = TypeVar("Function", bound=Callable[..., Any])


class Given(NamedTuple):
    """Stands for one of the call's scalars, which a plan must not depend on."""

    place: int


def is_real_scalar(value: Any) -> bool:
    return not is_traced(value) and np.isscalar(value)


def run_time(like: Any, value: Any, dtype: np.dtype | None = None) -> Any:
    """A number as a traced value that is no part of a kernel, by default of the type of `like`."""
    trace, dtype = like.trace, like.dtype if dtype is None else dtype
    if type(value) is Given:
        return trace.wrap(node("scalar", dtype, detail=value))
    return trace.run_time_number(value, dtype) if is_real_scalar(value) else trace.value(value, dtype)


def with_constants(function: Function) -> Function:
    """The numbers that the function's own text holds become part of its kernels. The others need `run_time`."""

    @functools.wraps(function)
    def traced(*arguments: Any, **keywords: Any) -> Any:
        trace = next(it.trace for it in (*arguments, *keywords.values()) if is_traced(it))
        before, trace.fixes_numbers = trace.fixes_numbers, True
        try:
            return function(*arguments, **keywords)
        finally:
            trace.fixes_numbers = before

    return cast(Function, traced)


def traced_arrays(*values: Any) -> list[Any]:
    """Inside a fused function some arguments may be real arrays, or lists, which get the computing type."""
    trace = next(it.trace for it in values if is_traced(it))
    dtype = computing_dtype(*(it.dtype for it in values if hasattr(it, "dtype")))
    typed_values = (
        np.asarray(it, dtype) if isinstance(it, int | float | list | tuple) and not is_traced(it) else it
        for it in values
    )
    return [it if it is None or is_traced(it) else trace.value(it) for it in typed_values]


def widened(*values: Any) -> list[Any]:
    """As traced values of the computing type. The first decides the result's type, and must hold floats."""
    trace = next(it.trace for it in values if is_traced(it))
    if not is_float((first := trace.value(values[0])).dtype):
        raise Unimplemented(f"inside a fused function this operator takes floats, not {first.dtype}")
    dtype = computing_dtype(*(it.dtype for it in values if hasattr(it, "dtype")))
    return [it if it is None or (is_traced(it) and it.dtype == dtype) else trace.value(it, dtype) for it in values]


def typed(result: Any, like: Any, dtype: Any = None) -> Any:
    """With the type of `like`, or `dtype`. A narrow result is rounded only when it is stored."""
    kind = like.dtype if dtype is None else parse_dtype(dtype)
    if not is_float(kind):
        raise Unimplemented("inside a fused function this operator gives floats; convert its result with astype")
    return unrounded(result, kind)


def results_of(function: Callable, settings: tuple, inputs: tuple[View, ...]) -> tuple[Node, ...]:
    """The call brings the `Given` scalars. The others follow from the shapes, so the plan holds them."""
    graph = graph_of(lambda *arrays: function(*arrays, **dict(settings)), inputs)

    def replace(it: Node) -> Node:
        if it.op != "scalar":
            return it
        if type(it.detail) is Given:
            return node("scalar", it.dtype, detail=it.detail.place)
        return node(
            "number", it.dtype, detail=value if is_symbolic(value := graph.scalars[it.detail]) else value.item()
        )

    return tuple(rebuilt(graph.results, replace))


def _plan(options: tuple, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    function, settings, aliases = options
    return partition(Request(results_of(function, settings, inputs), aliases), inputs, outs)


def aliases_of(arrays: Sequence[Array], outs: Sequence[Array | None]) -> tuple[tuple[int, int], ...]:
    """Each given output with the inputs that are the same array."""
    return tuple(
        [
            (output, place)
            for output, out in enumerate(outs)
            if out is not None
            for place, array in enumerate(arrays)
            if is_same_array(out, array)
        ]
    )


def call_on_graph(
    caller: Caller,
    function: Callable,
    settings: tuple[tuple[str, Any], ...],
    arrays: Sequence[Array],
    outs: Sequence[Array | None],
    device: str | None,
    scalars: Sequence[Any],
) -> list[Array]:
    """Run `function(*arrays, **dict(settings))`, where each `Given` among the settings is one of `scalars`."""
    return caller.call(_plan, (function, settings, aliases_of(arrays, outs)), arrays, outs, device, scalars)
