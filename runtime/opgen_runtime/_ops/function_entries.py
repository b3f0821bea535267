"""What is particular to the cases of `transform` and `transform_reduce`: their function and their inputs."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import functions
from .._arrays import View
from .._errors import InvalidArgument, suggestion
from .._graph import Counting, Written, discard, grouped, is_number, trace, write
from .._tensors import as_array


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


def read_function(value: Any) -> Callable:
    """`module:function`, the name of one of `opgen_runtime.functions`, or an expression."""
    if isinstance(value, str):
        if value in functions.__all__:
            return getattr(functions, value)
        named = re.fullmatch(r"\s*(\w[\w.]*):(\w[\w.]*)\s*", value)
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


def _arity(function: Callable) -> int:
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
