"""What is particular to the cases of `transform`, `transform_reduce` and `fuse`: their function and their inputs."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .. import functions
from .._arrays import View
from .._errors import InvalidArgument, suggestion
from .._graph import Counting, Graph, Written, discard, graph_of, grouped, is_number, trace, write
from .._tensors import Tensor, as_array, as_output, is_same_array, view_of_array

_NAMED = re.compile(r"\s*(\w[\w.]*):(\w[\w.]*)\s*")


class SameAs(NamedTuple):
    """As `out`: the call works in place on this argument."""

    argument: str


def stand_in(view: View) -> Tensor:
    """A tensor that can be planned with, and that shares memory with no other."""
    return Tensor(view, SimpleNamespace(address=None), "nowhere")


def _imported(module_name: str, path: str) -> Any:
    """The working directory is searched too, as it would be by `python -m`."""
    added = [] if os.getcwd() in sys.path else [os.getcwd()]
    sys.path += added
    try:
        found: Any = importlib.import_module(module_name)
    except Exception as error:
        raise InvalidArgument(f"cannot import {module_name}: {type(error).__name__}: {error}") from None
    finally:
        sys.path[:] = [it for it in sys.path if it not in added]
    for name in path.split("."):
        if not hasattr(found, name):
            known = [it for it in dir(found) if callable(getattr(found, it, None)) and not it.startswith("_")]
            raise InvalidArgument(f"{module_name} has no function {path!r}; {suggestion(name, known[:200])}")
        found = getattr(found, name)
    return found


def is_expression(value: Any) -> bool:
    """Whether an entry's function is written out, as a recorded one is, and not named."""
    return isinstance(value, str) and value not in functions.__all__ and not _NAMED.fullmatch(value)


def read_function(value: Any) -> Callable:
    """`module:function`, the name of one of `opgen_runtime.functions`, or an expression."""
    if isinstance(value, str):
        if value in functions.__all__:
            return getattr(functions, value)
        named = _NAMED.fullmatch(value)
        value = _imported(*named.groups()) if named else Written(value)
    if not callable(value):
        raise InvalidArgument("function must be module:function, or an expression such as x0 + 5")
    return value


def _is_shipped(function: Callable) -> bool:
    return any(function is getattr(functions, name) for name in functions.__all__)


def write_expression(function: Callable, inputs: Sequence[Any]) -> str:
    """The function as it behaves now, on inputs of these types, as text for `Written`."""
    return write(*trace(function, inputs), inputs)


def write_function(function: Callable, inputs: Sequence[Any]) -> str:
    """Text that needs none of the user's code to be read back."""
    if _is_shipped(function):
        return f"{functions.__name__}:{function.__name__}"
    return function.text if isinstance(function, Written) else write_expression(function, inputs)


def as_data(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, with the function as it behaves now: what it captures may change."""
    inputs, function = arguments["inputs"], arguments["function"]
    numbers_only = all(map(is_number, inputs))
    inputs = tuple(
        it if isinstance(it, Counting | View) or (is_number(it) and not numbers_only) else as_array("an input", it)
        for it in inputs
    )
    frozen = function if _is_shipped(function) else Written(write_expression(function, inputs))
    return without_discards(arguments | {"function": frozen, "inputs": inputs})


def undecorated(function: Callable) -> Callable:
    """What a fused function traces. Any other stays as it is."""
    return getattr(function, "_plain", function)


def written(graph: Graph, inputs: Sequence[Any]) -> Written:
    """A function of these inputs, among which are the arrays that the graph captured, that traces to the graph."""
    return Written(write(graph.results if len(graph.results) > 1 else graph.results[0], graph.scalars, inputs))


def fused_as_text(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a case of `fuse`, with its numbers written into the function and what it captures as inputs."""
    function, inputs = arguments["function"], arguments["inputs"]
    if isinstance(function, Written) or _is_shipped(function):
        return arguments
    graph = graph_of(undecorated(function), inputs)
    places = [place for place, it in enumerate(inputs) if isinstance(it, View)]
    views = [inputs[it] for it in places] + [view_of_array(as_array("a captured array", it)) for it in graph.captured]
    renamed = {SameAs(f"x{old}"): SameAs(f"x{new}") for new, old in enumerate(places)}
    arguments = arguments | {"function": written(graph, views), "inputs": tuple(views) or inputs}
    if type(out := arguments.get("out")) in (list, tuple):
        return arguments | {"out": tuple(renamed.get(it, it) for it in out)}  # type: ignore[union-attr]
    return arguments | ({"out": renamed[out]} if out in renamed else {})


def with_aliases(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `fuse`. Its plan depends on which outputs are inputs too, so those are named."""
    inputs = [
        it if isinstance(it, Counting) or is_number(it) else as_array("an input", it) for it in arguments["inputs"]
    ]
    arrays = {f"x{place}": it for place, it in enumerate(inputs) if isinstance(it, np.ndarray | Tensor)}

    def named(out: Any) -> Any:
        same = (name for name, it in arrays.items() if out is not None and is_same_array(as_output(out), it))  # type: ignore[arg-type]
        return next(map(SameAs, same), out)

    arguments = arguments | {"inputs": tuple(inputs)}
    if "out" in arguments:
        out = arguments["out"]
        arguments["out"] = tuple(map(named, out)) if isinstance(out, tuple | list) else named(out)
    return arguments


def _arity(function: Callable) -> int:
    if derivative := getattr(function, "_derivative", None):
        return _arity(function.__wrapped__) + (not derivative.with_value)  # type: ignore[attr-defined]
    if isinstance(function, Written | np.ufunc):
        return function.arity if isinstance(function, Written) else function.nin
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return 1
    return max(1, sum(it.default is it.empty and it.kind <= it.POSITIONAL_OR_KEYWORD for it in parameters))


def default_inputs(first: View, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """One array like the first for each parameter of the function."""
    if "function" not in arguments:
        raise InvalidArgument("function is missing; give module:function, or an expression such as x0 + 5")
    return {"inputs": (first,) * _arity(read_function(arguments["function"]))}


def without_discards(arguments: dict[str, Any]) -> dict[str, Any]:
    """An equal call whose function has only the results that are kept. If none is, all are."""
    out = arguments.get("out")
    outs = out if type(out) in (list, tuple) else [out]
    kept = [place for place, it in enumerate(outs) if it is not discard]  # type: ignore[arg-type]
    if not kept:
        return {name: value for name, value in arguments.items() if name != "out"}
    if len(kept) == len(outs):  # type: ignore[arg-type]
        return arguments
    returned, scalars = trace(arguments["function"], arguments["inputs"])
    results, dtypes, _, _ = grouped(returned, arguments.get("dtype"), [None] * len(outs))  # type: ignore[arg-type]

    def pick(values: Any) -> Any:
        return tuple(values[place] for place in kept) if len(kept) > 1 else values[kept[0]]

    changed = {"function": Written(write(pick(results), scalars, arguments["inputs"])), "out": pick(outs)}
    return arguments | changed | ({} if arguments.get("dtype") is None else {"dtype": pick(dtypes)})
