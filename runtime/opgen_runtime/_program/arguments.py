"""From a call's arguments to a program's inputs and extents. Whatever was not declared is refused by name."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._arrays import Shape, View, dense, dtype_name, shape_text
from .._errors import InvalidArgument
from .nesting import array_numbers, gather
from .record import Axis, Input, Signature


def range_text(name: str, limits: Sequence[int | None]) -> str:
    return f"{name} from {limits[0]:,} " + ("up" if limits[1] is None else f"to {limits[1]:,}")


def extents_text(extents: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={it}" for name, it in extents.items()) or "its fixed extents"


def input_text(it: Input) -> str:
    return f"{dtype_name(it.dtype)}[{', '.join(map(str, it.shape))}]"


def inputs_of(signature: Signature, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """An argument that holds no array was fixed at export. It may be given again, or left out."""
    nestings = dict(signature.parameters)
    needed = [name for name, it in signature.parameters if any(True for _ in array_numbers(it))]
    for name in keywords.keys() - nestings.keys():
        raise InvalidArgument(f"the program has no argument {name}; it takes {', '.join(nestings)}")
    names = needed if len(arguments) <= sum(name not in keywords for name in needed) else [*nestings]
    given = dict(zip(names, arguments))
    if len(given) < len(arguments) or given.keys() & keywords.keys():
        raise InvalidArgument(f"the program is given too many arguments; it takes {', '.join(nestings)}")
    given |= keywords
    if missing := [name for name in needed if name not in given]:
        raise InvalidArgument(f"the program needs {', '.join(needed)}, and is not given {', '.join(missing)}")
    arrays: list[Any] = [None] * len(signature.inputs)
    for name, value in given.items():
        gather(nestings[name], value, name, arrays)
    return arrays


def extents_of(signature: Signature, views: Sequence[View]) -> dict[str, int]:
    extents: dict[str, int] = {}
    sources: dict[str, str] = {}
    for declared, view in zip(signature.inputs, views):

        def refusal(reason: str, declared: Input = declared, view: View = view) -> InvalidArgument:
            found = f"{declared.name} has the shape {shape_text(view.shape)} and the type {dtype_name(view.dtype)}"
            return InvalidArgument(f"{found}, but was declared as {input_text(declared)}{reason}")

        if view.dtype != declared.dtype or len(view.shape) != len(declared.shape):
            raise refusal("")
        for axis, extent in zip(declared.shape, view.shape):
            if not isinstance(axis, Axis):
                if axis != extent:
                    raise refusal("")
                continue
            value, left_over = divmod(extent - axis.offset, axis.factor)
            low, high = limits = signature.extents[axis.extent]
            if left_over or value < low or (high is not None and value > high):
                raise refusal(f", with {range_text(axis.extent, limits)}")
            if extents.setdefault(axis.extent, value) != value:
                raise refusal(f", and {sources[axis.extent]} makes {axis.extent} {extents[axis.extent]:,}")
            sources.setdefault(axis.extent, declared.name)
    return extents


def input_shape(it: Input, extents: Mapping[str, Any]) -> Shape:
    return tuple(
        [axis.factor * extents[axis.extent] + axis.offset if isinstance(axis, Axis) else axis for axis in it.shape]
    )


def input_view(it: Input, extents: Mapping[str, Any]) -> View:
    """As the steps expect it."""
    return dense(input_shape(it, extents), it.dtype, it.order, it.blocks)
