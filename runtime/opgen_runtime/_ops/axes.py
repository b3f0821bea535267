"""The `axis` argument: one axis, several, or None for all. PyTorch calls it `dim`."""

import contextlib
from collections.abc import Mapping
from typing import Any

from .._arrays import Shape, shape_text
from .._errors import InvalidArgument
from .arguments import check_axis, whole_number

Axis = int | tuple[int, ...] | None

SYNONYMS = {"dim": "axis", "keepdim": "keepdims"}


class _Default(int):
    """A default that can be told from the same number given by the caller."""


LAST: Any = _Default(-1)


def given_axis(axis: Any, dim: Any) -> Axis:
    """The one of the two keywords that the caller used, in a form that can be hashed."""
    if dim is not LAST:
        if axis is not LAST:
            raise InvalidArgument("axis and dim are the same argument; give one of them")
        axis = dim
    if isinstance(axis, tuple | list | range):
        return tuple(whole_number("each axis", it) for it in axis)
    return None if axis is None else int(whole_number("axis", axis))


def check_axes(axis: Any, shape: Shape) -> Shape:
    """The axes counted from the front, in rising order."""
    if axis is None:
        return tuple(range(len(shape)))
    axes = sorted(check_axis(it, shape) for it in (axis if isinstance(axis, tuple | list | range) else [axis]))
    if len(set(axes)) < len(axes):
        raise InvalidArgument(f"the axes {axis} name an axis of the shape {shape_text(shape)} twice")
    return tuple(axes)


def without_synonyms(arguments: Mapping[str, Any]) -> dict[str, Any]:
    for theirs, ours in SYNONYMS.items():
        if theirs in arguments and ours in arguments:
            raise InvalidArgument(f"{ours} and {theirs} are the same argument; give one of them")
    return {SYNONYMS.get(name, name): value for name, value in arguments.items()}


def read_axis(value: Any) -> Any:
    """An entry writes `all` for None and `0,2` for a tuple, since TOML has no None and a recipe's lists multiply."""
    if not isinstance(value, str):
        return tuple(value) if isinstance(value, list) else value
    if value.strip().lower() in ("all", "none"):
        return None
    with contextlib.suppress(ValueError):
        axes = tuple(int(it) for it in value.strip("()[] ").split(",") if it.strip())
        return axes[0] if len(axes) == 1 else axes
    raise InvalidArgument(f"axis must be a whole number, several joined by commas, or all, not {value!r}")


def write_axis(axis: Any) -> int | str:
    axis = given_axis(axis, LAST)
    if isinstance(axis, tuple):
        return axis[0] if len(axis) == 1 else ",".join(map(str, axis)) or "()"
    return "all" if axis is None else axis
