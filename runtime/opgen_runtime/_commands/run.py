"""The `run` command of both command lines."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import InvalidArgument, OpgenError, suggestion
from .._ops import Operators, find_operator, map_leaves, read_axis, read_function, without_synonyms
from .arguments import parse_settings
from .run_files import Files, numbered_results, write_results

Parameters = Mapping[str, inspect.Parameter]


def _input_names(op: str, parameters: Parameters, given: Mapping[str, Any], count: int) -> list[str | None]:
    """The parameter that each input stands for, or None where the operator takes any number."""
    if any(it.kind is it.VAR_POSITIONAL for it in parameters.values()):
        return [None] * count
    names = [name for name, it in parameters.items() if it.default is it.empty and name not in given]
    optional = [name for name in ("weights", "bias", "mask") if name in parameters and name not in (*names, *given)]
    names += optional[: max(count - len(names), 0)]
    if count != len(names):
        raise InvalidArgument(
            f"{op} takes {len(names)} input{'s' * (len(names) != 1)} ({', '.join(names)}), not {count}"
        )
    return [*names]


def _check_settings(op: str, parameters: Parameters, given: Mapping[str, Any]) -> None:
    allowed = [
        name for name, it in parameters.items() if name not in ("out", "device") and it.kind is not it.VAR_POSITIONAL
    ]
    for key in given.keys() - set(allowed):
        raise InvalidArgument(f"{op} has no setting {key!r}; {suggestion(key, allowed)}")
    if "function" in parameters and "function" not in given:
        raise InvalidArgument(f"{op} needs --function module:function")


def run_on_files(
    operators: Operators,
    op: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    settings: Sequence[str] | None = None,
    device: str | None = None,
    **options: Any,
) -> None:
    """`options` are the operator's keywords that have flags of their own, with None for those not given."""
    op, files = find_operator(op).__name__, Files(inputs, outputs)
    operator = functools.partial(find_operator(op), operators)
    parameters = inspect.signature(operator).parameters
    given = {key: value for key, value in options.items() if value is not None} | parse_settings(settings)
    if "op" in parameters and "reduction" in given:  # As in a recipe.
        given["op"] = given.pop("reduction")
    given = without_synonyms(given)
    _check_settings(op, parameters, given)
    if "axis" in given:
        given["axis"] = read_axis(given["axis"])

    def load_operand(value: Any) -> Any:
        return files.load(str(value["file"])) if isinstance(value, dict) and value.keys() == {"file"} else value

    names = _input_names(op, parameters, given, len(inputs))
    keywords = {key: map_leaves(load_operand, value) for key, value in given.items()}
    positional = [read_function(keywords.pop("function"))] if "function" in keywords else []
    for text, name in zip(inputs, names):
        if name is None:
            positional.append(files.load(text))
        else:
            keywords[name] = files.load(text, name)
    try:
        results = operator(*positional, **keywords, device=device)
    except Exception as error:
        if "function" not in given or isinstance(error, OpgenError | MemoryError):
            raise
        raise InvalidArgument(f"{given['function']} raised {type(error).__name__}: {error}") from None

    results = results if isinstance(results, tuple) else [results]
    write_results(
        files.destinations(op, find_operator(op).definition.results or numbered_results(len(results))), results
    )
