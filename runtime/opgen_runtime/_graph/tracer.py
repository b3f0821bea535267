"""What a user's function is called with: stand-ins that note what NumPy is asked to do to them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from .._arrays import dtype_name, parse_dtype
from .._errors import InvalidArgument
from .._tensors import Tensor
from .composites import call_composite
from .nodes import Node, check_element_type, fields, node
from .promotion import (
    BOOL,
    Term,
    common_type,
    converted,
    is_record,
    operation,
    remembered_operation,
    term_as,
    type_of,
    unsupported,
)

_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_RELATIONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}


class Traced:
    """One element of an array, or of a record array. `scalars` are the run-time numbers of its trace."""

    __slots__ = ("node", "scalars")

    def __init__(self, node: Node, scalars: list) -> None:
        self.node, self.scalars = node, scalars

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    def term(self, value: Any) -> Term:
        """What an operand beside this one stands for."""
        if isinstance(value, Traced):
            if value.scalars is not self.scalars:
                raise InvalidArgument("the function uses a value that it kept from another call")
            return value.node
        if type(value) in (int, float, bool):
            return value
        if isinstance(value, Tensor | list | tuple) or getattr(value, "ndim", None):
            raise InvalidArgument("the function captures an array; pass it to transform as one more input")
        number = np.asarray(value)
        check_element_type(f"the function's value {value!r}", number.dtype.newbyteorder("="))
        if number.dtype.names:
            raise InvalidArgument("the function captures a record; use its fields one by one")
        return number[()]

    def beside(self, value: Any, dtype: np.dtype | None = None) -> "Traced":
        """A new value of this trace, converted. A number alone has the type that NumPy gives it."""
        term = self.term(value)
        if dtype is not None and dtype.names:
            parts = term.args if is_record(term) else [term] * len(dtype.names)
            if len(parts) != len(dtype.names):
                raise InvalidArgument(f"a record of {len(parts)} fields cannot become {dtype_name(dtype)}")
            parts = (self.beside(self._wrap(it), kind).node for it, (kind, _) in zip(parts, fields(dtype)))
            return Traced(node("record", dtype, *parts), self.scalars)
        if type(term) is not Node:
            dtype = check_element_type("a number", np.asarray(term).dtype) if dtype is None else dtype
            return Traced(term_as(term, dtype, 0, self.scalars), self.scalars)
        if dtype is not None and is_record(term):
            raise InvalidArgument(f"a record cannot become {dtype_name(dtype)}; pick a field, as in p['x']")
        return Traced(term if dtype is None else converted(term, dtype), self.scalars)

    def _wrap(self, term: Term) -> Any:
        return Traced(term, self.scalars) if type(term) is Node else term

    def each_field(self, function: Callable[..., "Traced"], terms: list[Term]) -> "Traced":
        """Records take part in arithmetic field by field."""
        names = {term.dtype.names for term in terms if is_record(term)}
        if len(names) > 1:
            raise InvalidArgument(f"the records have different fields: {' and '.join(map(str, sorted(names)))}")
        results = {
            name: function(*(self._wrap(it.args[place] if is_record(it) else it) for it in terms))
            for place, name in enumerate(names.pop())
        }
        return self.record(results)

    def record(self, values: dict) -> "Traced":
        if not values or not all(type(name) is str and name for name in values):
            raise InvalidArgument("a dict that stands for a record needs fields, with strings as their names")
        parts = [self.beside(value).node for value in values.values()]
        dtype = check_element_type("a record", np.dtype([(name, it.dtype) for name, it in zip(values, parts)]))
        return Traced(node("record", dtype, *parts), self.scalars)

    def apply(self, ufunc: np.ufunc, *operands: Any, **options: Any) -> "Traced":
        terms, make = [], remembered_operation
        for operand in operands:
            terms.append(term := self.term(operand))
            if type(term) is not Node:
                if not term and math.copysign(1, term) < 0:
                    make = operation  # type: ignore[assignment]
            elif term.op == "record":
                return self.each_field(functools.partial(self.apply, ufunc, **options), [*map(self.term, operands)])
        result, added = make(ufunc, len(self.scalars), *terms, **options)
        self.scalars += added
        return Traced(result, self.scalars)

    def unary(self, ufunc: np.ufunc) -> "Traced":
        if self.node.op == "record":
            return self.apply(ufunc, self)
        return Traced(remembered_operation(ufunc, 0, self.node)[0], self.scalars)

    def where(self, condition: Any, if_true: Any, if_false: Any) -> "Traced":
        terms = [self.term(if_true), self.term(if_false)]
        if any(map(is_record, terms)):
            return self.each_field(functools.partial(self.where, condition), terms)
        dtype = common_type(np.where, BOOL, *map(type_of, terms))
        args = [self.beside(condition, BOOL).node, *(term_as(it, dtype, 0, self.scalars) for it in terms)]
        return Traced(node("where", dtype, *args), self.scalars)

    def assign(self, result: "Traced") -> "Traced":
        """As a ufunc's `out=`."""
        if result.dtype != self.dtype:
            if not np.can_cast(result.dtype, self.dtype, "same_kind"):
                kinds = f"{dtype_name(result.dtype)} in place of {dtype_name(self.dtype)}"
                raise InvalidArgument(f"NumPy does not store {kinds}; write x = x + y, not x += y")
            result = result.astype(self.dtype)
        self.node = result.node
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__":
            raise unsupported(f"np.{ufunc.__name__}.{method}")
        if not options:
            if len(operands) == 1:
                return self.unary(ufunc)
            return _divmod(*operands) if ufunc is np.divmod else self.apply(ufunc, *operands)
        (out, *_), mask, dtype = options.pop("out", [None]), options.pop("where", True), options.pop("dtype", None)
        if options or not (isinstance(out, Traced) or (out is None and mask is True)):
            raise unsupported(f"np.{ufunc.__name__} with {', '.join(options) or 'such an out or where'}=")
        result = self.apply(ufunc, *operands, dtype=None if dtype is None else parse_dtype(dtype))
        if out is None:
            return result
        return out.assign(result if mask is True else self.where(mask, out.copy().assign(result), out))

    def __array_function__(self, function: Callable, types: Any, arguments: tuple, options: dict) -> Any:
        if function is np.where and len(arguments) == 3:
            return self.where(*arguments)
        return call_composite(self, function, arguments, options)

    def astype(self, dtype: Any, *, copy: bool = True) -> "Traced":
        return self.beside(self, check_element_type("the result of astype", parse_dtype(dtype)))

    def view(self, dtype: Any) -> "Traced":
        kind = check_element_type("the result of view", parse_dtype(dtype))
        if kind.itemsize != self.dtype.itemsize or kind.names or self.dtype.names or kind == BOOL:
            raise unsupported(f"a view of {dtype_name(self.dtype)} as {dtype_name(kind)}")
        return Traced(node("view", kind, self.node), self.scalars)

    def copy(self) -> "Traced":
        return Traced(self.node, self.scalars)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return np.clip(self, min, max)

    def round(self, decimals: int = 0) -> Any:
        return np.round(self, decimals)

    def _field(self, name: Any) -> int:
        if not isinstance(name, str):
            raise unsupported("indexing")
        if name not in (self.dtype.names or ()):
            raise InvalidArgument(f"a value of type {dtype_name(self.dtype)} has no field {name!r}")
        return self.dtype.names.index(name)  # type: ignore[union-attr]

    def __getitem__(self, name: Any) -> "Traced":
        return _Field(self, self._field(name))

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, Traced) and key.dtype == BOOL:
            self.node = self.where(key, self.beside(value, self.dtype), self).node
        else:
            target = self if key is ... or key == slice(None) else self[key]
            target.node = self.beside(value, target.dtype).node

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in (self.dtype.names or ()):
            return self[name]
        raise unsupported(f"the attribute .{name}")

    def __bool__(self) -> NoReturn:
        raise InvalidArgument(
            "the function asks whether an element is true, but it is traced once for all elements. Write "
            "np.where(condition, a, b) for if and else; &, | and ~ for and, or and not; np.maximum for max"
        )

    def _no_number(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InvalidArgument(
            "the function turns an element into a number or an array, but it is traced once for all elements. Write "
            "np.exp(x) for math.exp(x), x.astype(np.float32) for float(x) or np.float32(x), and np.where for a table"
        )

    def _no_sequence(self, *arguments: Any) -> NoReturn:
        raise unsupported("len, iteration, round() or @")

    __float__ = __int__ = __index__ = __complex__ = __trunc__ = __array__ = _no_number
    __len__ = __iter__ = __round__ = __matmul__ = __rmatmul__ = _no_sequence
    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<traced {dtype_name(self.dtype)}>"


class _Field(Traced):
    """A field of a record. As in NumPy it is a view: it follows the record, and writes through to it."""

    __slots__ = ("_place", "_record")

    def __init__(self, record: Traced, place: int) -> None:
        self._record, self._place, self.scalars = record, place, record.scalars

    @property
    def node(self) -> Node:
        return self._record.node.args[self._place]

    @node.setter
    def node(self, value: Node) -> None:
        parts = list(self._record.node.args)
        parts[self._place] = value
        self._record.node = node("record", self._record.dtype, *parts)


@functools.lru_cache(maxsize=2**10)
def input_node(position: int, dtype: np.dtype) -> Node:
    check_element_type(f"input {position}", dtype)
    if not dtype.names:
        return node("input", dtype, detail=(position, None))
    parts = (node("input", kind, detail=(position, field)) for field, (kind, _) in enumerate(fields(dtype)))
    return node("record", dtype, *parts)


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    return np.floor_divide(a, b), np.remainder(a, b)


def _binary(ufunc: np.ufunc, reflected: bool = False) -> Callable[[Traced, Any], Traced]:
    def method(self: Traced, other: Any) -> Traced:
        # Some functions are traced at every call, so the commonest operands take a short cut.
        kind, scalars, own = type(other), self.scalars, self.node
        if own.op != "record" and (kind is int or (kind is float and other)):
            left, right = (other, own) if reflected else (own, other)
        elif kind is Traced and other.scalars is scalars and own.op != "record" != other.node.op:
            left, right = (other.node, own) if reflected else (own, other.node)
        else:
            return self.apply(ufunc, other, self) if reflected else self.apply(ufunc, self, other)
        result, added = remembered_operation(ufunc, len(scalars), left, right)
        scalars += added
        traced = object.__new__(Traced)  # Calling the class takes twice as long.
        traced.node, traced.scalars = result, scalars
        return traced

    return method


def _power(self: Traced, exponent: Any) -> Traced:
    """NumPy's operator squares, which for bool gives another type than np.power does."""
    squares = type(exponent) is int and exponent == 2
    return self.unary(np.square) if squares else self.apply(np.power, self, exponent)


def _add_operators() -> None:
    methods: dict[str, Callable] = {name: _binary(ufunc) for name, ufunc in (_OPERATORS | _RELATIONS).items()}
    methods |= {"pow": _power, "divmod": _divmod, "rdivmod": lambda self, other: _divmod(other, self)}
    for name, ufunc in _OPERATORS.items():
        methods[f"r{name}"] = _binary(ufunc, reflected=True)
        methods[f"i{name}"] = lambda self, other, method=methods[name]: self.assign(method(self, other))
    for name, unary in _UNARY.items():
        methods[name] = lambda self, ufunc=unary: self.unary(ufunc)
    for name, method in methods.items():
        setattr(Traced, f"__{name}__", method)


_add_operators()
