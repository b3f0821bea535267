"""From a call that a program made to the recipe entry that serves it."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import View
from .._ops import BINARY, Case, Planner, SameAs, find_operator, real_number
from .._tensors import view_of_array
from .records import Entry


def entry_of_call(op: str, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Entry:
    function, planner = find_operator(op), Planner()
    function(planner, *positional, **keywords)
    case = Case.from_call(op, positional, keywords)
    if "inputs" not in case.arguments:
        # The plan has the inputs as the operator passes them on: lists and scalars have become typed arrays.
        views = planner.plan.inputs
        arrays = function.definition.arrays(views[0], case.arguments)
        names = [name for name in inspect.signature(function).parameters if isinstance(arrays.get(name), View)]
        case.arguments.update(zip(names, views))
    if case.arguments.get("post_ops"):
        case.arguments["post_ops"] = [_with_typed_operands(spec) for spec in case.arguments["post_ops"]]
    for name in {"src_scale", "dst_scale"} & {key for key, it in keywords.items() if it is not None}:
        case.arguments[name] = real_number(name, keywords[name])
    # In a recipe a list of types would multiply, and TOML has no None: the outputs' views say both.
    several = any(type(case.arguments.get(name)) in (list, tuple) for name in ("out", "dtype"))
    if several and hasattr(planner, "plan"):
        given = case.arguments.get("out")
        given = given if type(given) in (list, tuple) else [given] * len(planner.plan.outputs)
        outputs = tuple(it if isinstance(it, SameAs) else view for it, view in zip(given, planner.plan.outputs))  # type: ignore[arg-type]
        case.arguments.pop("dtype", None)
        case.arguments["out"] = outputs if len(outputs) > 1 else outputs[0]
    return case.entry()


def _with_typed_operands(spec: Any) -> Any:
    """A NumPy scalar is an operand of its own type, which a number in a recipe would lose."""
    if isinstance(spec, str) or str(spec[0]).lower().removeprefix("binary_") not in BINARY:
        return spec
    return [view_of_array(np.asarray(it)) if isinstance(it, np.generic) else it for it in spec]
