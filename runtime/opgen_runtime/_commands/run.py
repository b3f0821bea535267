"""The `run` command of both command lines."""

import functools
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import dtype_name, shape_text
from .._errors import InvalidArgument, OpgenError, suggestion
from .._files import STANDARD_STREAM
from .._ops import Operators, find_operator, map_leaves, read_axis, read_function, without_synonyms
from .arguments import output_path, parse_settings
from .array_files import Place, read_array, write_arrays

Parameters = Mapping[str, inspect.Parameter]


def _number(text: str) -> int | float | None:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return None


def _input_names(op: str, parameters: Parameters, given: Mapping[str, Any], count: int) -> list[str | None]:
    """The parameter that each input stands for, or None where the operator takes any number."""
    if any(it.kind is it.VAR_POSITIONAL for it in parameters.values()):
        return [None] * count
    names = [name for name, it in parameters.items() if it.default is it.empty and name not in given]
    optional = [name for name in ("weights", "bias") if name in parameters and name not in (*names, *given)]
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


def _destinations(op: str, places: Sequence[Place], count: int) -> list[Place]:
    names = find_operator(op).definition.results or (("y",) if count == 1 else tuple(f"y{n}" for n in range(count)))
    if len(places) == 1 < count and places[0].path == STANDARD_STREAM:
        places = [places[0]._replace(format="npz")]
    if len(places) == 1 and places[0].is_archive and not places[0].name:
        places = [places[0]] * count
    if len(places) != count:
        advice = "give -o once" if count == 1 else "give -o for each, or one .npz or .safetensors file for all"
        raise InvalidArgument(f"{op} has {count} result{'s' * (count != 1)} ({', '.join(names)}); {advice}")
    return [it._replace(name=it.name or name) if it.is_archive else it for it, name in zip(places, names)]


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
    op, places = find_operator(op).__name__, [Place.parse(text) for text in outputs]
    if "-" in outputs:
        if os.isatty(1):
            raise InvalidArgument("-o - writes binary data, but standard output is a terminal; pipe or redirect it")
        output_path("-")
    if inputs.count("-") > 1:
        raise InvalidArgument("only one input can be -, the standard input")
    operator = functools.partial(find_operator(op), operators)
    parameters = inspect.signature(operator).parameters
    given = {key: value for key, value in options.items() if value is not None} | parse_settings(settings)
    if "op" in parameters and "reduction" in given:  # As in a recipe.
        given["op"] = given.pop("reduction")
    given = without_synonyms(given)
    _check_settings(op, parameters, given)
    if "axis" in given:
        given["axis"] = read_axis(given["axis"])

    def load(text: str, name: str | None = None) -> Any:
        if (number := _number(text)) is not None:
            return number
        source = Place.parse(text)
        if source.is_archive and any(it.path.resolve() == source.path.resolve() for it in places):
            raise InvalidArgument(f"writing {source.path} would lose the arrays in it; choose another output")
        return read_array(source, name)

    def load_operand(value: Any) -> Any:
        return load(str(value["file"])) if isinstance(value, dict) and value.keys() == {"file"} else value

    names = _input_names(op, parameters, given, len(inputs))
    keywords = {key: map_leaves(load_operand, value) for key, value in given.items()}
    positional = [read_function(keywords.pop("function"))] if "function" in keywords else []
    for text, name in zip(inputs, names):
        if name is None:
            positional.append(load(text))
        else:
            keywords[name] = load(text, name)
    try:
        results = operator(*positional, **keywords, device=device)
    except Exception as error:
        if "function" not in given or isinstance(error, OpgenError | MemoryError):
            raise
        raise InvalidArgument(f"{given['function']} raised {type(error).__name__}: {error}") from None

    arrays = [np.asarray(it) for it in (results if isinstance(results, tuple) else [results])]
    written = list(zip(_destinations(op, places, len(arrays)), arrays))
    write_arrays(written)
    for place, array in written:
        where = f"{place.path}:{place.name}" if place.name else place.path
        print(f"{where}  {shape_text(array.shape)} {dtype_name(array.dtype)}")
