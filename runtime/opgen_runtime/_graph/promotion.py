"""From a ufunc and its operands to a node. NumPy itself is asked for the types."""

import contextlib
import functools
from typing import Any

import numpy as np

from .._arrays import DTYPES, dtype_name, is_float, parse_dtype
from .._errors import InvalidArgument, Unimplemented
from .._extents import Extent, is_symbolic
from .._revisions import revision_cache
from .nodes import (
    MAX_FUSED_OPERATIONS,
    Node,
    check_element_type,
    common_shape,
    constant,
    is_narrow_float,
    node,
    too_long,
)
from .open_numbers import is_open, open_number_as
from .operations import COMMUTATIVE, COMPARISONS, LOGICAL, OPERATIONS, SYNONYMS
from .shapes import broadcast

BOOL = DTYPES["bool"]
# Powers that a few products or a root give within the accuracy limit.
_CHEAP_EXPONENTS = (*range(-4, 9), 0.5)

# A node, a Python number, which has no type of its own, or a NumPy scalar.
Term = Any


def is_record(term: Term) -> bool:
    return type(term) is Node and term.op == "record"


def type_of(term: Term) -> Any:
    if is_symbolic(term):
        return term.__class__
    return BOOL if type(term) is bool else type(term) if type(term) in (int, float) else term.dtype


def _type_names(types: tuple) -> str:
    return " and ".join(f"a Python {it.__name__}" if isinstance(it, type) else dtype_name(it) for it in types)


def number_as(value: Any, dtype: np.dtype) -> Any:
    """The NumPy scalar that a number becomes beside an array of that type."""
    if is_open(value):
        return open_number_as(value, dtype)
    try:
        with np.errstate(all="ignore"):
            if isinstance(value, np.generic):
                return value.astype(dtype)
            return dtype.type(float(value) if is_float(dtype) else value)
    except (OverflowError, ValueError):
        shown = value if isinstance(value, float) or abs(value) < 2**200 else f"of {value.bit_length()} bits"
        raise InvalidArgument(
            f"the number {shown} does not fit {dtype_name(dtype)}; widen the other operand first, with astype"
        ) from None


def promoted(value: Node, dtype: np.dtype) -> Node:
    return value if value.dtype == dtype else node("astype", dtype, value)


def converted(value: Node, dtype: np.dtype) -> Node:
    """As `astype`, which also rounds an f16 or bf16 intermediate to its own type."""
    unrounded = is_narrow_float(dtype) and value.op not in ("input", "scalar", "astype")
    return node("astype", dtype, value) if unrounded else promoted(value, dtype)


def numpy_dtype(what: str, spec: Any) -> np.dtype:
    """A type as a traced function means it. NumPy's names win over ours, so `u8` has eight bytes."""
    dtype = None
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        dtype = np.dtype(spec)
    if dtype is not None and not dtype.isnative:
        raise Unimplemented(f"{what} has the other byte order, which a traced function cannot work in")
    if dtype == np.longdouble and isinstance(spec, str) and spec in DTYPES:
        raise Unimplemented(f"to NumPy {spec!r} is a float of 16 bytes; write np.float16 for one of 16 bits")
    return check_element_type(what, parse_dtype(spec) if dtype is None else dtype)


def term_as(term: Term, dtype: np.dtype, first: int | None, added: list) -> Node:
    """A number joins `added`, the run-time scalars that follow the `first` ones. Without those it is a constant."""
    if type(term) is Node:
        return promoted(term, dtype)
    if first is None and is_open(term):
        return node("number", dtype, detail=number_as(term, dtype))
    if first is None:
        return constant(number_as(term, dtype), dtype)
    added.append(number_as(term, dtype))
    return node("scalar", dtype, detail=first + len(added) - 1)


@functools.cache
def loop_types(ufunc: np.ufunc, types: tuple, dtype: np.dtype | None) -> tuple[np.dtype, ...]:
    """The types in which NumPy takes the operands, then that of its result."""
    if ufunc.__name__ in LOGICAL:
        return (BOOL,) * (ufunc.nin + 1)
    try:
        signature = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,)}
        loop = ufunc.resolve_dtypes((*types, None), **signature)  # type: ignore[arg-type]
    except TypeError as error:
        raise InvalidArgument(f"there is no {name_of(ufunc)} of {_type_names(types)}: {error}") from None
    return tuple(check_element_type(f"{ufunc.__name__} of {_type_names(types)}", it) for it in loop)


def is_fixed(op: str, value: Any) -> bool:
    """Whether knowing this second operand makes the kernel much faster."""
    if is_float(value.dtype):
        return op == "power" and float(value) in _CHEAP_EXPONENTS
    return op in ("power", "floor_divide", "remainder", "fmod")


def _fixed(op: str, number: Any, dtype: np.dtype) -> Node | None:
    value = number_as(number, dtype)
    if op == "power" and not is_float(dtype) and value < 0:
        raise InvalidArgument("integers have no negative powers; convert the base first, with astype")
    return constant(value, dtype) if not is_open(value) and is_fixed(op, value) else None


def _beyond(term: Term, dtype: np.dtype) -> bool:
    return type(term) in (int, Extent) and dtype.kind in "iu" and not np.iinfo(dtype).min <= term <= np.iinfo(dtype).max


def operation(
    ufunc: np.ufunc, first: int | None, *terms: Term, dtype: np.dtype | None = None, op: str | None = None
) -> tuple[Node, tuple]:
    """The result, and the run-time scalars that it adds. `op` borrows the ufunc's type rules."""
    op = op or SYNONYMS.get(ufunc.__name__, ufunc.__name__)
    if op not in OPERATIONS:
        raise unsupported(name_of(ufunc))
    *loop, result = loop_types(ufunc, tuple(map(type_of, terms)), dtype)
    added: list = []
    if op in COMPARISONS and any(map(_beyond, terms, loop)):
        # Every element compares alike with a Python integer outside its type's range.
        answer = ufunc(*(0 if type(it) is Node else 1 if it > 0 else -1 for it in terms))
        shape = common_shape(it.shape for it in terms if type(it) is Node)
        return broadcast(term_as(answer, BOOL, first, added), shape), tuple(added)
    if op in COMMUTATIVE and type(terms[0]) is not Node:
        terms, loop = terms[::-1], loop[::-1]
    args = [
        (place == 1 and type(term) is not Node and _fixed(op, term, kind)) or term_as(term, kind, first, added)
        for place, (term, kind) in enumerate(zip(terms, loop))
    ]
    if max(arg.depth for arg in args) > MAX_FUSED_OPERATIONS:
        raise too_long()
    return node(op, result, *args), tuple(added)


# It takes -0.0 for 0.0, so that number must go to `operation` itself.
remembered_operation = revision_cache(2**12, typed=True)(operation)


@functools.cache
def common_type(function: Any, *types: Any) -> np.dtype:
    """The type that `np.where` or `np.clip` gives for operands of these types."""
    samples = [it(1) if isinstance(it, type) else it if it is None else np.zeros(1, it) for it in types]
    return check_element_type(f"the result of np.{function.__name__}", function(*samples).dtype)


def result_type(*types: Any) -> np.dtype:
    try:
        return np.result_type(*types)
    except TypeError as error:
        raise InvalidArgument(f"NumPy has no common type for these arrays: {error}") from None


class Untraceable(InvalidArgument, Unimplemented):
    """The call is wrong as it stands, though NumPy could run it."""


def name_of(function: Any) -> str:
    """As the user would write it. SciPy's ufuncs do not say where they live, so they go by their bare names."""
    name, home = function.__name__, getattr(function, "__module__", None) or ""
    if getattr(np, name, None) is function:
        return f"np.{name}"
    return f"np.{home.removeprefix('numpy.')}.{name}" if home.startswith("numpy.") else name


def unsupported(what: str) -> Unimplemented:
    return Untraceable(
        f"{what} is not available in a traced function; docs/fuse.md lists what is. Do that step outside the "
        "function, or write it with operators, ufuncs, np.where, reductions and views"
    )


def not_elementwise(what: str) -> Unimplemented:
    return Unimplemented(
        f"{what} is not available in a transformed function, which sees one element at a time. opgen.fuse takes "
        "functions that reduce, slice and reshape; transform_reduce reduces all of a function's elements"
    )
