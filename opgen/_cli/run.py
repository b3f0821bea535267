"""`opgen run`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import typer

from opgen_runtime._arrays import dtype_name, shape_text
from opgen_runtime._errors import InvalidArgument, OpgenError, suggestion
from opgen_runtime._ops import find_operator, map_leaves, read_axis, read_function

from .._jit import operators
from . import options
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
    if "weights" in parameters and "weights" not in (*names, *given) and count > len(names):
        names.append("weights")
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
    if len(places) == 1 and places[0].is_archive and not places[0].name:
        places = [places[0]] * count
    if len(places) != count:
        advice = "give -o once" if count == 1 else "give -o for each, or one .npz or .safetensors file for all"
        raise InvalidArgument(f"{op} has {count} result{'s' * (count != 1)} ({', '.join(names)}); {advice}")
    return [it._replace(name=it.name or name) if it.is_archive else it for it, name in zip(places, names)]


def run(
    op: options.Op,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="The operator's arrays in order: .npy, .npz or .safetensors files, FILE:NAME, or numbers.",
        ),
    ],
    output: Annotated[
        list[str],
        typer.Option("-o", "--output", metavar="FILE", help="Once for each result, or one archive for all."),
    ],
    axis: options.Axis = None,
    dtype: Annotated[str | None, typer.Option(help="The result's type, for softmax and transform.")] = None,
    reduction: Annotated[str | None, typer.Option(help="none, sum or mean, for soft margin loss.")] = None,
    function: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="The function of a transform, or an expression.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help='Any other keyword, as JSON or text; {"file": "b.npy"} is an array.'
        ),
    ] = None,
    device: options.Device = "cpu",
) -> None:
    """Apply an operator to arrays in files. Only .safetensors can carry bf16 and f8.

    \b
    Examples:
      opgen run softmax logits.npy --axis -1 -o probs.npy
      opgen run prelu x.npy model.safetensors:act.weight -o y.npy
      opgen run max x.npy --axis 1 -o values.npy -o indices.npy
      opgen run soft_margin_loss_backward x.npy target.npy 1.0 -o dx.npy
      opgen run transform a.npy b.npy --function numpy:maximum -o y.npz
      opgen run softmax x.npy --dtype u8 --set src_scale=255 -o q.npy
    """
    op, places = find_operator(op).__name__, [Place.parse(text) for text in output]
    operator = getattr(operators, op)
    parameters = inspect.signature(operator).parameters
    named = {"axis": axis, "dtype": dtype, "reduction": reduction, "function": function}
    given = {key: value for key, value in named.items() if value is not None} | options.parse_settings(settings)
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
        print(
            f"{place.path}{':' + place.name if place.name else ''}  {shape_text(array.shape)} {dtype_name(array.dtype)}"
        )
