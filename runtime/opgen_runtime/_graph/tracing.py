"""Calling a user's function on stand-ins for its inputs, and the inputs and outputs that have no memory."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import INTEGERS, Shape, check_dtype, dtype_name, make_view, parse_dtype
from .._errors import InvalidArgument
from .nodes import Node
from .promotion import Term, number_as
from .tracer import Traced, input_node

MAX_INPUTS = 64
MAX_COUNT = 2**48

Results = Node | tuple[Node, ...]


class Counting(NamedTuple):
    """What `counting` returns."""

    shape: Shape
    start: Any
    dtype: np.dtype


def counting(size: int | Sequence[int], start: int = 0, dtype: Any = None) -> Counting:
    """An input of `transform` that holds `start`, `start + 1`, ... and takes no memory.

    `size` may be a shape, which is numbered in row-major order. The type is u64, or s64 if `start` is negative.
    """
    if isinstance(start, bool) or not isinstance(start, int | np.integer):
        raise InvalidArgument(f"start must be a whole number, not {start!r}")
    kind = parse_dtype(dtype if dtype is not None else "s64" if start < 0 else "u64")
    check_dtype("a counting input", kind, INTEGERS)
    view = make_view(size if isinstance(size, tuple | list) else [size], "u8")  # type: ignore[list-item]
    if view.size > MAX_COUNT:
        raise InvalidArgument(f"a counting input has at most 2^48 elements, not {view.size:,}")
    if not np.iinfo(kind).min <= start <= np.iinfo(kind).max:
        raise InvalidArgument(f"start does not fit {dtype_name(kind)}")
    return Counting(view.shape, number_as(int(start), kind), kind)


class Discard(enum.Enum):
    """As `out=` of `transform`, or an entry of it: the result is not stored."""

    discard = "discard"

    def __repr__(self) -> str:
        return "opgen.discard"


discard = Discard.discard


def is_number(value: Any) -> bool:
    """Python's own numbers reach the function as they are, so that they take the type of what they meet."""
    return type(value) in (int, float, bool)


def _call(function: Callable, arguments: list, scalars: list) -> Results:
    """The function's result, or results. `scalars` is the list that the traced arguments share."""
    try:
        if not callable(function):
            raise InvalidArgument(f"the first argument must be a function, not {type(function).__name__}")
        if type(function) is np.ufunc and function.nin != len(arguments):
            raise TypeError(f"np.{function.__name__} takes {function.nin}")
        returned = function(*arguments)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        count = f"{len(arguments)} input{'s' * (len(arguments) > 1)}"
        raise InvalidArgument(f"the function cannot be called with {count}: {error}") from None
    except ValueError as error:
        # NumPy hides what a conversion to a number raised behind "setting an array element with a sequence".
        if isinstance(error.__cause__, InvalidArgument):
            raise error.__cause__ from None
        raise
    if type(returned) is Traced and returned.scalars is scalars:
        return returned.node
    anchor = Traced(input_node(0, np.dtype(bool)), scalars)

    def result(value: Any) -> Node:
        if value is None:
            raise InvalidArgument("the function returns None; is a return missing?")
        return (anchor.record(value) if isinstance(value, dict) else anchor.beside(value)).node

    if not isinstance(returned, tuple | list):
        return result(returned)
    if not returned:
        raise InvalidArgument("the function returns no result")
    return tuple(map(result, returned))


def trace_terms(function: Callable, terms: Sequence[Term], first: int) -> tuple[Results, tuple]:
    """The results for these input nodes and numbers, and the run-time scalars that follow the `first` ones."""
    scalars: list = [None] * first
    results = _call(function, [Traced(it, scalars) if type(it) is Node else it for it in terms], scalars)
    return results, tuple(scalars[first:])


def trace(function: Callable, inputs: Sequence[Any]) -> tuple[Results, tuple]:
    """The results and the run-time scalars, for inputs that are numbers or have a `dtype`."""
    return trace_terms(function, [it if is_number(it) else input_node(n, it.dtype) for n, it in enumerate(inputs)], 0)
