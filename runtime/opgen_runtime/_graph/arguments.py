"""Checking the axes and shapes that a traced function gives to NumPy."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._arrays import Shape, shape_text
from .._errors import InvalidArgument
from .._extents import Extent, pinned, settled
from .nodes import Node, common_shape
from .open_numbers import untyped
from .shapes import broadcast


def integer(what: str, value: Any) -> int:
    if type(whole := untyped(value)) is Extent:
        return settled(whole)
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{what} must be a whole number, not {value!r}") from None


def integers(what: str, value: Any) -> Shape:
    """One or several."""
    is_several = isinstance(value, Iterable) and not (type(value) is np.ndarray and not value.ndim)
    return tuple(integer(what, it) for it in (value if is_several else [value]))


def shape_of(value: Any) -> Shape:
    shape = integers("an extent", value)
    if any(extent < 0 for extent in shape):
        raise InvalidArgument(f"the shape {shape} has a negative extent")
    return shape


def axis_of(axis: Any, rank: int) -> int:
    """Counted from the front."""
    axis = pinned(integer("axis", axis))
    if not -rank <= axis < rank:
        raise InvalidArgument(f"axis {axis} is out of range for an array of rank {rank}")
    return axis % rank


def axes_of(axis: Any, rank: int) -> Shape:
    """In the order given. None stands for all."""
    axes = tuple(range(rank)) if axis is None else tuple(axis_of(it, rank) for it in integers("axis", axis))
    if len(set(axes)) < len(axes):
        raise InvalidArgument(f"the axes {axis} name an axis twice")
    return axes


def spread(x: Node, shape: Shape) -> Node:
    if common_shape([x.shape, shape]) != shape:
        raise InvalidArgument(f"the shape {shape_text(x.shape)} does not broadcast to {shape_text(shape)}")
    return broadcast(x, shape)
