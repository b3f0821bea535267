"""Calling a user's function on stand-ins for its inputs, and the inputs and outputs that have no memory."""

import contextlib
import enum
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import INTEGERS, Shape, check_dtype, dtype_name, is_array_type, is_float, make_view, parse_dtype
from .._errors import InvalidArgument, OpgenError
from .._revisions import in_force
from . import shapes
from .checks import guarded
from .memo import number_key, remembered
from .nodes import Node
from .promotion import Term, name_of, number_as, promoted
from .purity import is_pure_package
from .recorder import NoValue, StandIn, Trace, input_node
from .substitutes import Substitutes
from .tracer import Argument, Traced
from .trees import Structure, flattened, nested, positional
from .writes import Hazards, checked_writes

MAX_INPUTS = 64
MAX_ARRAYS = 1024  # Of a fused function.
MAX_COUNT = 2**48
LOCATION = "\n  in "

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


def is_traced(value: Any) -> bool:
    return isinstance(value, StandIn)


# The traces that are running, in any thread. While there is none, no argument can be a traced value.
running: list[Trace] = []


def _located(error: OpgenError) -> OpgenError:
    """With the user's innermost line at the end of its message."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_pure_package(frame.f_globals.get("__name__")):
            if not frame.f_code.co_filename.startswith("<string") and LOCATION not in str(error):
                place = traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name)
                error.args = (f"{error}{LOCATION}{place.filename}, line {line}{': ' * bool(place.line)}{place.line}",)
            break
    return error


def _call_with(trace: Trace, function: Callable, structure: Structure, leaves: Sequence[Any]) -> tuple[Any, Hazards]:
    """What the function returns, and the hazards of its writes into the leaves."""
    arguments, keywords = nested(structure, iter(leaves))
    returned = _call(trace.substituted(function), arguments, keywords)
    return returned, checked_writes([it for it in leaves if type(it) is Argument], returned)


def _is_weight(value: Any) -> bool:
    """NumPy itself would carry out `w.astype("f4")` on such an array, and kernels would read twice the bytes."""
    if isinstance(value, np.ndarray):
        return not is_traced(value) and value.ndim > 0 and is_float(value.dtype)
    return not is_traced(value) and is_array_type(type(value))


def inlined(function: Callable, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Call a function from within a traced one, as if it were traced by itself."""
    leaves: list = []
    structure = flattened((tuple(arguments), keywords), leaves)
    trace = next(it.trace for it in leaves if isinstance(it, StandIn))
    if not in_force("an inlined function gets copies of its arguments"):
        return trace.substituted(function)(*arguments, **keywords)
    arrays = [it for it in leaves if isinstance(it, StandIn) and isinstance(it, np.ndarray)]
    if not trace.is_elementwise and in_force("an inlined function traces the weights that it is given"):
        arrays += filter(_is_weight, leaves)
    copies = {id(it): Argument(trace.term(it), trace) for it in arrays}
    return _call_with(trace, function, structure, [copies.get(id(it), it) for it in leaves])[0]


def _call(function: Callable, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    try:
        if type(function) is np.ufunc and function.nin != len(arguments):
            raise TypeError(f"{name_of(function)} takes {function.nin}")
        return function(*arguments, **keywords)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        count = f"{len(arguments)} input{'s' * (len(arguments) > 1)}"
        raise InvalidArgument(f"the function cannot be called with {count}: {error}") from None


def _run(trace: Trace, function: Callable, structure: Structure, leaves: Sequence[Any]) -> tuple[Any, Hazards]:
    """Every trace of a user's function starts here."""
    trace.shows_scalars = True
    running.append(trace)
    try:
        returned, hazards = _call_with(trace, function, structure, [stand_in(trace, it) for it in leaves])
    except OpgenError as error:
        _located(error)
        raise
    except (ValueError, IndexError) as error:
        # NumPy hides what a conversion to a number raised behind "setting an array element with a sequence".
        if isinstance(error.__cause__, InvalidArgument):
            raise _located(error.__cause__.with_traceback(error.__traceback__)) from None
        raise
    finally:
        running.remove(trace)
    if returned is None:
        raise InvalidArgument("the function returns None; is a return missing?")
    if isinstance(returned, tuple | list) and not returned:
        raise InvalidArgument("the function returns no result")
    return returned, hazards


def trace_terms(function: Callable, terms: Sequence[Term], first: int) -> tuple[Results, tuple, Hazards]:
    """The results for these single elements and numbers, and the run-time scalars that follow the `first` ones."""
    trace = Trace(Traced, [None] * first)
    returned, hazards = _run(trace, function, positional(len(terms)), terms)

    def result(value: Any) -> Node:
        if value is None:
            raise InvalidArgument("the function returns None as one of its results")
        return trace.node(trace.record(value) if isinstance(value, dict) else value)

    results = tuple(map(result, returned)) if isinstance(returned, tuple | list) else result(returned)
    return results, tuple(trace.scalars[first:]), hazards


def remembered_trace(function: Callable, terms: Sequence[Term], first: int) -> tuple[Results, tuple, Hazards]:
    """As `trace_terms`."""
    signature = (first, *[it if type(it) is Node else number_key(it) for it in terms])
    return remembered(function, signature, (), lambda is_kept: trace_terms(function, terms, first))


def trace(function: Callable, inputs: Sequence[Any]) -> tuple[Results, tuple]:
    """The results and the run-time scalars, for inputs that are numbers or have a `dtype`."""
    terms = [it if is_number(it) else input_node(n, it.dtype) for n, it in enumerate(inputs)]
    return trace_terms(function, terms, 0)[:2]


class Graph(NamedTuple):
    """A traced function of whole arrays. Its inputs are the call's arrays, then those that it `captured`.

    `returned` has the results as the function nests them, with None wherever it returned None.
    """

    results: tuple[Node, ...]
    scalars: tuple
    captured: tuple = ()
    returned: tuple[Structure, tuple[bool, ...]] = (None, (True,))
    hazards: Hazards = ()

    def nest(self, values: Sequence[Any]) -> Any:
        """Arrange a value for each result as the function does."""
        structure, present = self.returned
        if structure is None:
            return values[0]
        remaining = iter(values)
        return nested(structure, (next(remaining) if it else None for it in present))


def stand_in(trace: Trace, value: Any) -> Any:
    """What the function gets for an argument, where an array is given as its input node."""
    if type(value) is not Counting:
        return Argument(value, trace) if type(value) is Node else value
    indices = shapes.reshape(shapes.iota(math.prod(value.shape)), value.shape)
    return Argument((trace.wrap(promoted(indices, value.dtype)) + value.start).node, trace)


def trace_arrays(function: Callable, structure: Structure, leaves: Sequence[Any], is_kept: bool = False) -> Graph:
    """`structure` nests the leaves as a pair of positional arguments and keywords. Arrays are given as input nodes."""
    trace = Trace(Traced, [], sum(type(it) is Node for it in leaves), is_kept)
    if not in_force("a traced function runs once"):
        with contextlib.suppress(NoValue):
            return _graph(trace, *_run(trace, function, structure, leaves))
        trace = Trace(Traced, [], sum(type(it) is Node for it in leaves), is_kept)
    with Substitutes(trace):
        return _graph(trace, *_run(trace, function, structure, leaves))


def _graph(trace: Trace, returned: Any, hazards: Hazards) -> Graph:
    values: list = []
    nesting = flattened(returned, values)
    results = tuple(trace.node(it) for it in values if it is not None)
    if not results:
        raise InvalidArgument("the function returns no result")
    present = tuple(it is not None for it in values)
    return Graph(
        guarded(results, trace.checks), tuple(trace.scalars), tuple(trace.captured), (nesting, present), hazards
    )


def graph_of(function: Callable, inputs: Sequence[Any]) -> Graph:
    """For positional inputs that are numbers, counting inputs, or have a shape and a type."""
    places = iter(range(len(inputs)))
    leaves = [
        it if is_number(it) or type(it) is Counting else input_node(next(places), it.dtype, tuple(it.shape))
        for it in inputs
    ]
    return trace_arrays(function, positional(len(leaves)), leaves)
