"""Fused functions: any NumPy function of maps, views and reductions, as a few kernels."""

import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from .._arrays import View
from .._errors import InvalidArgument, KernelNotFound, OpgenError
from .._graph import (
    MAX_ARRAYS,
    Counting,
    Derivative,
    Graph,
    check_apart,
    check_plain,
    counting,
    flattened,
    inlined,
    input_node,
    is_constant,
    is_number,
    is_traced,
    leaves_of,
    number_key,
    positional,
    remembered,
    running,
    trace_arrays,
    types_in,
)
from .._launch import Caller, make_plan
from .._partition import Request, partition
from .._revisions import at_own_revision, current_revision, planning_as
from .._tensors import Array, Tensor, as_array, as_output, library_of, view_of_array
from .definition import observers
from .explanation import Explanation, explanation_of
from .function_entries import stand_in, written
from .on_graph import aliases_of

_CONTAINERS = (tuple, list, dict)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor) or library_of(type(value)) is not None  # type: ignore[arg-type]


def _is_data(value: Any) -> bool:
    """A list of numbers is an array, as it is for any operator. A tuple stays one, since it may name axes."""
    return type(value) is list and all(is_number(it) or _is_data(it) for it in value)


def split_arguments(arguments: tuple, keywords: dict[str, Any]) -> tuple[Any, Sequence[Any]]:
    """How the arguments nest, and what they hold. The plainest calls are told by their number of arguments."""
    for it in arguments:
        if isinstance(it, _CONTAINERS):
            break
    else:
        if not keywords:
            return len(arguments), arguments
    arguments = tuple(as_array("an argument", it) if _is_data(it) else it for it in arguments)
    leaves: list[Any] = []
    return flattened((arguments, keywords), leaves, lambda it: type(it) is Counting), leaves


def outputs_of(out: Any, count: int) -> list[Array | None]:
    if out is None:
        return [None] * count
    given = leaves_of(out)
    if len(given) != count:
        raise InvalidArgument(f"the function has {count} result{'s' * (count > 1)}, so out needs as many arrays")
    return [as_output(it) for it in given]


class Fused:
    """A function that runs as generated kernels. It takes its own arguments, and `out=` and `device=`."""

    _is_traced_wrapper = True
    _device: str | None
    _derivative: Derivative | None

    def __init__(
        self, caller: Caller, function: Callable, device: str | None = None, derivative: Derivative | None = None
    ) -> None:
        if not callable(function):
            raise InvalidArgument(f"the first argument must be a function, not {type(function).__name__}")
        if isinstance(function, Fused):
            device = function._device if device is None else device
            if function._derivative is None or derivative is None:
                derivative = derivative or function._derivative
                function = function.__wrapped__
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__: Callable = function
        self._caller, self._device, self._derivative = caller, device, derivative
        self._revision = caller._revision
        self._plain = function if derivative is None else functools.partial(derivative.apply, function)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<fused {'gradient of ' * (self._derivative is not None)}{getattr(self, '__name__', 'function')}>"

    def __deepcopy__(self, memo: dict) -> "Fused":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A decorated function is pickled by its name, as a plain one is."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Fused, (self._caller, self.__wrapped__, self._device, self._derivative)

    def _traced(self, structure: Any, leaves: Sequence[Any]) -> tuple[Graph, list[Array]]:
        """The graph for these arguments, and its input arrays."""
        if self._revision != current_revision():
            with planning_as(self._revision):
                return self._traced(structure, leaves)
        signature, arrays, reached, given = [self._derivative, structure], [], [], list(leaves)
        for place, value in enumerate(leaves):
            if (type(value) is np.ndarray and value.dtype.isnative) or _is_array(value):
                if type(value) is not np.ndarray:
                    check_plain("an argument", value)
                given[place] = value = as_array("an argument", value)
                signature += (value.shape, value.dtype)
                arrays.append(value)
            elif is_constant(value) or type(value) is Counting:
                signature.append(number_key(value))
            else:
                signature.append(id(value))
                reached.append(value)
        if not arrays and Counting not in map(type, leaves):
            numbers = [np.asarray(it) if is_number(it) or isinstance(it, np.generic) else it for it in leaves]
            if not any(map(_is_array, numbers)):
                raise InvalidArgument("a fused function needs at least one array among its arguments")
            return self._traced(structure, numbers)

        def trace(is_kept: bool) -> Graph:
            if len(arrays) > MAX_ARRAYS:
                raise InvalidArgument(f"a fused function takes at most {MAX_ARRAYS:,} arrays, not {len(arrays):,}")
            nesting = positional(structure) if type(structure) is int else structure
            places = iter(range(len(arrays)))
            nodes = [input_node(next(places), it.dtype, it.shape) if _is_array(it) else it for it in given]
            return trace_arrays(self._plain, nesting, nodes, is_kept)

        if type(structure) is not int:
            reached = itertools.chain(reached, types_in(structure))  # type: ignore[assignment]
        graph = remembered(self.__wrapped__, tuple(signature), reached, trace)
        return graph, arrays + [as_array("a captured array", it) for it in graph.captured]

    def _inlined(self, arguments: tuple, keywords: dict[str, Any], out: Any) -> Any:
        """Within another traced function, this one is just more of it."""
        result = inlined(self._plain, arguments, keywords)
        if out is None:
            return result
        for target, value in zip(leaves_of(out), [it.copy() for it in leaves_of(result)], strict=True):
            target[...] = value
        return out

    def __call__(self, /, *arguments: Any, out: Any = None, device: str | None = None, **keywords: Any) -> Any:
        structure, leaves = split_arguments(arguments, keywords)
        if running and any(map(is_traced, leaves)):
            return self._inlined(arguments, keywords, out)
        graph, arrays = self._traced(structure, leaves)
        outs = outputs_of(out, len(graph.results))
        return graph.nest(run_graph(self._caller, graph, arrays, outs, self._device if device is None else device))

    @at_own_revision
    def explain(self, /, *arguments: Any, out: Any = None, device: str | None = None, **keywords: Any) -> Explanation:
        """The kernels that this call would run, and the bytes that each moves. Nothing is compiled or run."""
        graph, arrays = self._traced(*split_arguments(arguments, keywords))
        outs = outputs_of(out, len(graph.results))
        views = tuple(None if it is None else view_of_array(it) for it in outs)
        return explanation_of(
            make_plan(partition, request_of(graph, arrays, outs), tuple(map(view_of_array, arrays)), views)
        )


def request_of(graph: Graph, arrays: Sequence[Array], outs: Sequence[Array | None]) -> Request:
    return Request(graph.results, aliases_of(arrays, outs))


def run_graph(
    caller: Caller, graph: Graph, arrays: Sequence[Array], outs: Sequence[Array | None], device: str | None
) -> list[Array]:
    if graph.hazards:
        check_apart(graph.hazards, arrays)
    try:
        results = caller.call(partition, request_of(graph, arrays, outs), arrays, outs, device, graph.scalars)
    except KernelNotFound as miss:
        announce(caller, graph, arrays, outs, device, miss)
        raise
    if observers:
        announce(caller, graph, arrays, outs, device)
    return results


@at_own_revision
def announce(
    caller: Caller,
    graph: Graph,
    inputs: Sequence[View | Array],
    outs: Sequence[View | Array | None],
    device: str | None,
    miss: KernelNotFound | None = None,
) -> None:
    """Tell `record()` of a call of a graph; or, with a `miss`, add the recipe entry for that call to its message.

    `inputs` includes the arrays that the graph captured. A view stands for an array that shares memory with no other.
    """
    if miss is None and not (observers and caller._observed):
        return
    arrays, given = ([stand_in(it) if isinstance(it, View) else it for it in group] for group in (inputs, outs))
    try:
        function = written(graph, arrays)
    except OpgenError as error:
        if miss is None:
            warnings.warn(f"a fused call is left out of the recording: {error}", stacklevel=5)
        return
    keywords = {"device": device} | ({"out": tuple(given)} if any(it is not None for it in given) else {})
    positional = (function, *arrays) if arrays else (function, counting(1))
    if miss is not None:
        caller._missed(miss, "fuse", positional, keywords)
    else:
        for observer in tuple(observers):
            observer("fuse", positional, keywords)


def fuse(caller: Caller, function: Callable | None = None, *, device: str | None = None) -> Any:
    """Turn a NumPy function of maps, views and reductions into one that runs as a few kernels.

    The result takes the function's own arguments, and `out=` and `device=`. Its `explain` shows the kernels of a call.
    """
    return functools.partial(fuse, caller, device=device) if function is None else Fused(caller, function, device)


def vjp(caller: Caller, function: Callable, argnums: Any = None, *, device: str | None = None) -> Fused:
    """The fused function `(dy, *arguments)` that gives the gradients of `function` for the cotangent `dy`.

    It gives a tuple, with a gradient for each float array among the positional arguments or for each of `argnums`.
    If `argnums` is one number, it gives that gradient alone. `dy` is a tuple if there are several results.
    """
    return Fused(caller, function, device, Derivative.of(argnums, with_value=False))


def value_and_grad(caller: Caller, function: Callable, argnums: Any = 0, *, device: str | None = None) -> Fused:
    """The fused function that gives the scalar `function(*arguments)` and its gradients, chosen as for `vjp`."""
    return Fused(caller, function, device, Derivative.of(argnums, with_value=True))
