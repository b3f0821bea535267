"""One run of a user's function: the numbers and arrays that it meets, and operations on its values."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import dtype_name, frozen, is_array_type
from .._errors import InvalidArgument
from .._revisions import in_force
from .._tensors import Tensor, as_array
from .nodes import MAX_FUSED_OPERATIONS, Node, check_element_type, fields, held_as, node, too_long
from .open_numbers import is_open, type_of_open
from .promotion import (
    BOOL,
    Term,
    common_type,
    converted,
    is_record,
    operation,
    promoted,
    remembered_operation,
    term_as,
    type_of,
)
from .shapes import broadcast

# A function that reaches a larger array is traced at every call, which is quicker than comparing it.
MAX_COMPARED_BYTES = 4 << 20
# What a subclass of NumPy's array may define without changing any result.
_HARMLESS = {"__new__", "__doc__", "__array_finalize__", "__array_priority__", "__hash__", "__repr__", "__str__"}
_HARMLESS |= {"__reduce__", "__reduce_ex__", "__setstate__", "__copy__", "__deepcopy__", "__class_getitem__"}


@functools.lru_cache(maxsize=2**10)
def input_node(position: int, dtype: np.dtype, shape: tuple[int, ...] = ()) -> Node:
    check_element_type(f"input {position}", dtype)
    if not dtype.names:
        return node("input", dtype, detail=(position, None), shape=shape)
    parts = (node("input", kind, detail=(position, n), shape=shape) for n, (kind, _) in enumerate(fields(dtype)))
    return node("record", dtype, *parts)


class NoValue(InvalidArgument):
    """A function asked for the contents of a traced value."""


class StandIn:
    """What belongs to a trace. `Traced` adds NumPy's interface."""

    __slots__ = ("node", "trace")

    def __init__(self, node: Node, trace: "Trace") -> None:
        self.node, self.trace = node, trace


class Substitute(np.ndarray):
    """What a function gets in place of a real array. `Table` adds the behaviour."""

    plain: np.ndarray


@functools.lru_cache(maxsize=2**6)
def _computes_otherwise(kind: type) -> bool:
    own = (vars(it) for it in kind.__mro__ if it not in (np.ndarray, np.memmap, np.recarray, object))
    return not issubclass(kind, Substitute) and any(
        names.keys() & (vars(np.ndarray).keys() - _HARMLESS) for names in own
    )


def check_plain(what: str, value: Any) -> None:
    """A subclass such as np.matrix gives operators and methods other meanings, which a stand-in would not have."""
    if issubclass(type(value), np.ndarray) and _computes_otherwise(type(value)):  # type: ignore[arg-type]
        advice = "fill the masked entries first" if hasattr(value, "mask") else "convert it with np.asarray"
        name = "masked array" if hasattr(value, "mask") else type(value).__name__
        raise InvalidArgument(f"{what} is a {name}, for which NumPy computes differently; {advice}")


class Trace:
    """`wrap` makes the stand-ins. Without `inputs`, the number of input arrays, they are single elements.

    Arrays that the function captures or makes follow the inputs. `copies` says that all must be frozen as they are
    now, since the trace will be kept. While `fixes_numbers` is set, numbers become part of the kernel.
    `substituted` gives what to call in place of one of the user's functions. With `shows_scalars`, `isinstance` tells
    NumPy's scalars from its arrays.
    """

    def __init__(
        self, wrap: Callable[..., Any], scalars: list, inputs: int | None = None, copies: bool = False
    ) -> None:
        self._wrap, self.scalars, self._inputs, self._copies = wrap, scalars, inputs, copies
        self.captured: list = []
        self.fixes_numbers = self.shows_scalars = False
        self.substituted: Callable[[Callable], Callable] = lambda function: function
        self.checks: list[Node] = []
        self._places: dict[int, int] = {}

    @property
    def is_elementwise(self) -> bool:
        return self._inputs is None

    @property
    def _first(self) -> int | None:
        return None if self.fixes_numbers else len(self.scalars)

    def wrap(self, term: Term) -> Any:
        if type(term) is not Node:
            return term
        if term.depth > MAX_FUSED_OPERATIONS + 1:
            raise too_long()
        return self._wrap(term, self)

    def _capture(self, value: Any) -> Node:
        if self._inputs is None:
            raise InvalidArgument("the function captures an array; pass it to transform as one more input")
        if isinstance(value, list | tuple) and any(isinstance(it, StandIn) for it in value):
            raise InvalidArgument("a list of traced values is not an array; join them with np.stack")
        if isinstance(value, Substitute) and in_force("a traced function runs once"):
            value = value.plain
        array, place = as_array("a captured array", value), self._places.get(id(value))
        if isinstance(array, np.ndarray):
            value = array
            if self._copies or array.nbytes <= MAX_COMPARED_BYTES:
                stored = array[tuple(slice(None if stride else 1) for stride in array.strides)]
                value = np.broadcast_to(frozen(stored), array.shape)
        if place is None or not _is_same(self.captured[place], value):
            place = self._places[id(array)] = len(self.captured)
            self.captured.append(value)
        return input_node(self._inputs + place, array.dtype, tuple(array.shape))

    def term(self, value: Any) -> Term:
        """What an operand stands for."""
        if isinstance(value, StandIn):
            if value.trace is not self:
                raise InvalidArgument("the function uses a value that it kept from another call")
            return value.node
        if type(value) in (int, float, bool) or is_open(value):
            return value
        check_plain("a captured array", value)
        if isinstance(value, Tensor | list | tuple | range) or getattr(value, "ndim", None):
            return self._capture(value)
        if self._inputs is not None and is_array_type(type(value)) and not isinstance(value, np.ndarray):
            return self._capture(value)
        number = np.asarray(value)
        check_element_type(f"the function's value {value!r}", number.dtype.newbyteorder("="))
        if number.dtype.names:
            raise InvalidArgument("the function captures a record; use its fields one by one")
        return number[()]

    def node(self, value: Any, dtype: np.dtype | None = None) -> Node:
        """Converted, if a type is given. A number alone has the type that NumPy gives it."""
        term = self.term(value)
        if dtype is not None and dtype.names:
            parts = term.args if is_record(term) else [term] * len(dtype.names)
            if len(parts) != len(dtype.names):
                raise InvalidArgument(f"a record of {len(parts)} fields cannot become {dtype_name(dtype)}")
            return node(
                "record", dtype, *(self.node(self.wrap(it), kind) for it, (kind, _) in zip(parts, fields(dtype)))
            )
        if type(term) is not Node:
            dtype = check_element_type("a number", _own_type(term)) if dtype is None else dtype
            return self.promoted(term, dtype)
        if dtype is not None and is_record(term):
            raise InvalidArgument(f"a record cannot become {dtype_name(dtype)}; pick a field, as in p['x']")
        return term if dtype is None else converted(term, dtype)

    def promoted(self, term: Term, dtype: np.dtype) -> Node:
        return term_as(term, dtype, None if self.fixes_numbers else 0, self.scalars)

    def run_time_number(self, value: Any, dtype: np.dtype) -> Any:
        """One that the shapes decide, and that therefore stays out of the kernel."""
        return self.wrap(term_as(value, dtype, 0, self.scalars))

    def value(self, value: Any, dtype: np.dtype | None = None) -> Any:
        """A new stand-in, which shares no memory with another."""
        return self.wrap(self.node(value, dtype))

    def each_field(self, function: Callable[..., Any], terms: list[Term]) -> Any:
        """Records take part in arithmetic field by field."""
        names = {term.dtype.names for term in terms if is_record(term)}
        if len(names) > 1:
            raise InvalidArgument(f"the records have different fields: {' and '.join(map(str, sorted(names)))}")
        results = {
            name: function(*(self.wrap(it.args[place] if is_record(it) else it) for it in terms))
            for place, name in enumerate(names.pop())
        }
        return self.record(results)

    def record(self, values: dict) -> Any:
        if not values or not all(type(name) is str and name for name in values):
            raise InvalidArgument("a dict that stands for a record needs fields, with strings as their names")
        parts = [self.node(value) for value in values.values()]
        dtype = check_element_type("a record", np.dtype([(name, it.dtype) for name, it in zip(values, parts)]))
        shape = node("record", dtype, *parts).shape
        return self.wrap(node("record", dtype, *(broadcast(part, shape) for part in parts)))

    def apply(self, ufunc: np.ufunc, *operands: Any, **options: Any) -> Any:
        terms, make = [self.term(operand) for operand in operands], remembered_operation
        for term in terms:
            if type(term) is not Node:
                if is_open(term) or (not term and math.copysign(1, term) < 0):
                    make = operation  # type: ignore[assignment]
            elif term.op == "record":
                return self.each_field(functools.partial(self.apply, ufunc, **options), terms)
        result, added = make(ufunc, self._first, *terms, **options)
        self.scalars += added
        return self._wrap(result, self)

    def where(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        terms = [self.term(if_true), self.term(if_false)]
        if any(map(is_record, terms)):
            return self.each_field(functools.partial(self.where, condition), terms)
        dtype = common_type(np.where, BOOL, *map(type_of, terms))
        return self.wrap(node("where", dtype, self.node(condition, BOOL), *(self.promoted(it, dtype) for it in terms)))


def unrounded(x: Any, dtype: np.dtype) -> Any:
    """A traced float as one of another type. If that is narrow, it keeps the bits of f32 as any intermediate does."""
    wide = promoted(x.node, held_as(dtype))
    return x.trace.wrap(wide if wide.dtype == dtype else node("positive", dtype, wide))


def _own_type(number: Term) -> np.dtype:
    return np.dtype(type_of_open(number)) if is_open(number) else np.asarray(number).dtype


def _is_same(kept: Any, value: Any) -> bool:
    if not (isinstance(kept, np.ndarray) and isinstance(value, np.ndarray)) or kept is value:
        return kept is value
    return (kept.shape, kept.dtype) == (value.shape, value.dtype) and kept.tobytes() == value.tobytes()
