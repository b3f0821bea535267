"""What an operator declares about itself, so that verifying, recording and recipes work for it."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from .._arrays import View
from .._errors import KernelNotFound, Unimplemented
from .._graph import Expected, running
from .._revisions import current_revision, planning_as

Function = TypeVar("Function", bound=Callable[..., Any])

# Each is told (operator name, positional arguments, keywords) after a call has succeeded.
observers: list[Callable[[str, tuple, dict[str, Any]], None]] = []


class Definition(NamedTuple):
    """`arrays` maps the first input and the other arguments to a default view for each array argument.

    `reference` takes the operator's own arguments, with NumPy arrays, and `dtypes`: those of the outputs.
    `data` takes an argument's name, its view, all arguments with views for arrays, and a generator.
    `examples` are recipe entries, less `op`, that `opgen verify` runs.
    `results` name the outputs, where `y`, or `y0`, `y1`, ..., will not do.
    `optional` names the arrays that a case has only if its entry mentions them.
    If it `sums`, a reduction gives its last result as a sum of one term for each element. If it `averages`, its results
    are divided by the number of elements unless `reduction` says otherwise.
    """

    arrays: Callable[[View, Mapping[str, Any]], dict[str, Any]]
    reference: Callable[..., Sequence[Expected]]
    # Quoted here and in the operators, since importing np.random would slow the start.
    data: Callable[[str, View, Mapping[str, Any], "np.random.Generator"], np.ndarray]
    examples: Sequence[Mapping[str, Any]]
    results: Sequence[str] = ()
    optional: Sequence[str] = ()
    sums: bool = False
    averages: bool = False


def alike(*names: str) -> Callable[[View, Mapping[str, Any]], dict[str, Any]]:
    """For operators whose array arguments all look like the first."""
    return lambda first, arguments: dict.fromkeys(names, first)


def _refuse_attributes(function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
    """oneDNN lets one ask any operator for these, and calls a refusal "unimplemented"."""
    for name in keywords:
        is_attribute = name == "post_ops" or name.endswith(("_scale", "zero_point", "zero_points"))
        if is_attribute and name not in inspect.signature(function).parameters:
            raise Unimplemented(f"{function.__name__} has no {name}") from None


def operator(definition: Definition) -> Callable[[Function], Function]:
    """Mark a function, whose first parameter is a `Caller`, as an operator."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def observed(*arguments: Any, **keywords: Any) -> Any:
            if running and (inlined := arguments[0]._inlined(function.__name__, arguments[1:], keywords)) is not None:
                return inlined
            if arguments[0]._revision != current_revision():
                with planning_as(arguments[0]._revision):
                    return observed(*arguments, **keywords)
            try:
                result = function(*arguments, **keywords)  # The caller stays in the tuple, which saves building two.
            except TypeError:
                _refuse_attributes(function, keywords)
                raise
            except KernelNotFound as miss:
                arguments[0]._missed(miss, function.__name__, arguments[1:], keywords)
                raise
            if observers and arguments[0]._observed:
                for observer in tuple(observers):
                    observer(function.__name__, arguments[1:], keywords)
            return result

        observed.definition = definition  # type: ignore[attr-defined]
        return cast(Function, observed)

    return decorate
