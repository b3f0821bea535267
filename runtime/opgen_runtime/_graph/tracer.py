"""What a user's function is called with: stand-ins that note what NumPy is asked to do to them."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from .._arrays import Shape, dtype_name, shape_text
from .._errors import InvalidArgument
from .dispatch import ARITHMETIC, METHODS, RELATIONS, UNARY, call_function, call_ufunc
from .indexing import assign_items, items
from .nodes import MAX_FUSED_OPERATIONS, Node, common_shape, node, too_long
from .promotion import BOOL, Untraceable, converted, not_elementwise, numpy_dtype, remembered_operation, unsupported
from .recorder import NoValue, StandIn, Trace
from .shapes import broadcast

_now = itertools.count(1).__next__

# From a base's old node and its view's new one, to the base's new node.
Put = Callable[[Node, Node], Node]


class TracedArray(StandIn):
    """An array, or in `transform` one element of it. Writing into it changes its `node`."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A function that asks `isinstance(x, np.ndarray)` or `np.isscalar(x)` takes the branch that NumPy would."""
        return self.dtype.type if self.trace.shows_scalars and self._is_scalar else np.ndarray

    @property
    def _is_scalar(self) -> bool:
        """NumPy gives a scalar for most results of rank 0, and a scalar never changes."""
        return type(self) in (Traced, _ScalarView) and not self.node.shape and not self.trace.is_elementwise

    def as_array(self) -> "TracedArray":
        """As `np.asarray`. A scalar gives a new array of rank 0."""
        return Argument(self.node, self.trace) if self._is_scalar else self

    def with_node(self, new: Node) -> "TracedArray":
        """One with memory of its own, which is a scalar only if this one is."""
        made = self.trace.wrap(new)
        return made if self._is_scalar else made.as_array()

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def shape(self) -> Shape:
        if self.trace.is_elementwise:
            raise not_elementwise("the shape")
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    @property
    def real(self) -> "TracedArray":
        return self

    def aliased(self, get: Callable[[Node], Node], put: Put | None) -> "TracedArray":
        """A view. Without `put`, NumPy makes a view or a copy as the memory's layout allows."""
        view = _View(self.copy() if self._is_scalar else self, get, put)
        return _ScalarView(view.node, self.trace) if self._is_scalar and not view.shape else view

    def assign(self, result: "TracedArray") -> "TracedArray":
        """As a ufunc's `out=`."""
        shape = self.node.shape
        if common_shape([shape, result.node.shape]) != shape:
            shapes = f"{shape_text(result.node.shape)} in place of {shape_text(shape)}"
            raise InvalidArgument(f"NumPy does not store the shape {shapes}; write x = x + y, not x += y")
        if result.dtype != self.dtype:
            if not np.can_cast(result.dtype, self.dtype, "same_kind"):
                kinds = f"{dtype_name(result.dtype)} in place of {dtype_name(self.dtype)}"
                raise InvalidArgument(f"NumPy does not store {kinds}; write x = x + y, not x += y")
            result = result.astype(self.dtype)
        self.node = broadcast(result.node, shape)
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        return call_ufunc(self.trace, ufunc, method, operands, options)

    def __array_function__(self, function: Callable, types: Any, arguments: tuple, options: dict) -> Any:
        return call_function(self.trace, function, arguments, options)

    def astype(self, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True) -> "TracedArray":
        kind = numpy_dtype("the result of astype", dtype)
        if not np.can_cast(self.dtype, kind, casting):
            raise InvalidArgument(f"casting={casting!r} forbids {dtype_name(self.dtype)} to {dtype_name(kind)}")
        if copy or kind != self.dtype:
            return self.with_node(self.trace.node(self, kind))
        return self if kind.names else self.aliased(lambda it: converted(it, kind), _keep if order == "K" else None)

    def view(self, dtype: Any = ...) -> "TracedArray":
        if dtype is ...:
            return self
        kind, own = numpy_dtype("the result of view", dtype), self.dtype
        if kind.itemsize != own.itemsize or kind.names or own.names or kind == BOOL:
            raise unsupported(f"a view of {dtype_name(own)} as {dtype_name(kind)}")
        return self.aliased(lambda it: node("view", kind, it), lambda old, new: node("view", own, new))

    def copy(self, order: str = "C") -> "TracedArray":
        return self.with_node(self.node)

    def __copy__(self, memo: Any = None) -> "TracedArray":
        return self.copy()

    __deepcopy__ = __copy__

    def fill(self, value: Any) -> None:
        if not self._is_scalar:
            self[...] = value

    def _field(self, name: str) -> "TracedArray":
        if name not in (self.dtype.names or ()):
            raise InvalidArgument(f"a value of type {dtype_name(self.dtype)} has no field {name!r}")
        place = self.dtype.names.index(name)  # type: ignore[union-attr]
        return self.aliased(
            lambda it: it.args[place], lambda old, new: old.with_args((*old.args[:place], new, *old.args[place + 1 :]))
        )

    def __getitem__(self, key: Any) -> "TracedArray":
        return self._field(key) if isinstance(key, str) else items(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str):
            self._field(key)[...] = value
        else:
            assign_items(self, key, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "node":  # A write into a reshaped array took it away.
            raise _ambiguous()
        if name in (self.dtype.names or ()):
            return self[name]
        if name in METHODS:
            return lambda *arguments, **options: METHODS[name](self, *arguments, **options)
        if not hasattr(np.ndarray, name):
            raise NotNumpy(f"the function uses .{name}, but it is traced with NumPy's arrays, which have none")
        raise unsupported(f"the attribute .{name}")

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidArgument("a value of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["TracedArray"]:
        if len(self) > MAX_FUSED_OPERATIONS:
            raise too_long()
        return (self[place] for place in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise InvalidArgument(
            "the function asks whether an element is true, but it is traced once for all elements. Write "
            "np.where(condition, a, b) for if and else; &, | and ~ for and, or and not; np.maximum for max"
        )

    def _no_number(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NoValue(
            "the function turns a traced value into a number or a real array, but it is traced once for all "
            "elements. Write np.exp(x) for math.exp(x), x.astype(np.float32) for float(x) or np.float32(x), and "
            "np.where for a table; fuse can also index a table that is one of its arguments"
        )

    def __matmul__(self, other: Any) -> Any:
        return call_ufunc(self.trace, np.matmul, "__call__", (self, other), {})

    def __rmatmul__(self, other: Any) -> Any:
        return call_ufunc(self.trace, np.matmul, "__call__", (other, self), {})

    def __imatmul__(self, other: Any) -> Any:
        return call_ufunc(self.trace, np.matmul, "__call__", (self, other), {"out": (self,)})

    @classmethod
    def __torch_function__(cls, function: Any, *others: Any, **options: Any) -> Any:
        if function.__qualname__.startswith("Tensor"):
            return NotImplemented  # Python then asks the traced operand.
        raise InvalidArgument(
            f"the function calls PyTorch's {function.__name__}, but it is traced with NumPy's arrays; write it with "
            "NumPy, as in x / (1 + np.exp(-x))"
        )

    __float__ = __int__ = __index__ = __complex__ = __trunc__ = __round__ = __array__ = __contains__ = _no_number
    __hash__ = None  # type: ignore[assignment]

    def __format__(self, specification: str) -> str:
        return self._no_number() if specification else repr(self)

    def __repr__(self) -> str:
        return f"<traced {shape_text(self.node.shape) + ' ' if self.node.shape else ''}{dtype_name(self.dtype)}>"


class NotNumpy(InvalidArgument, AttributeError):
    """`hasattr` is false for it, as for an array."""


def _keep(old: Node, new: Node) -> Node:
    return new


def _ambiguous() -> Exception:
    return unsupported("using an array that may share memory with a reshaped one after a write (.copy() it first)")


class Traced(TracedArray):
    """What an operation gives."""

    __slots__ = ()


class _ScalarView(Traced):
    """A scalar's view of rank 0, which is a scalar again."""

    __slots__ = ()


class _View(Traced):
    """As in NumPy, it follows its base and writes through to it. `_seen` is its node while the root's is `_origin`.

    Without `put`, nobody knows whether a write on one side shows on the other, so that other side becomes unusable.
    """

    __slots__ = ("_base", "_get", "_origin", "_put", "_root", "_seen")

    def __init__(self, base: TracedArray, get: Callable[[Node], Node], put: Put | None) -> None:
        self._base, self._get, self._put, self.trace = base, get, put, base.trace
        self._follow(base.node)

    def _follow(self, node: Node) -> None:
        self._root: TracedArray = self._base._root if type(self._base) is _View else self._base
        self._origin, self._seen = self._root.node, self._get(node)

    def _is_current(self) -> bool:
        with contextlib.suppress(Untraceable):
            return self._root.node is self._origin
        return False

    @property
    def node(self) -> Node:
        stale: list[_View] = []
        top: TracedArray = self
        while type(top) is _View and not top._is_current():
            stale.append(top)
            top = top._base
        for view in reversed(stale):
            if view._put is None:
                raise _ambiguous()
            view._follow(view._base.node)
        if self._seen.depth > MAX_FUSED_OPERATIONS + 1:
            raise too_long()
        return self._seen

    @node.setter
    def node(self, value: Node) -> None:
        top: TracedArray = self
        while type(top) is _View:
            old = top._base.node
            if top._put is None:
                top._root.node = value
                del top._root.node
                top._base, top._get, top._put = Traced(value, self.trace), lambda it: it, _keep
            else:
                value = top._put(old, value)
            top = top._base
        top.node = value


class Argument(TracedArray):
    """An array, even at rank 0, such as a function is given. It notes when it was read and written."""

    __slots__ = ("first_write", "given", "is_detached", "last_read", "last_write", "latest")

    def __init__(self, node: Node, trace: Trace) -> None:
        self.trace, self.given, self.latest, self.is_detached = trace, node, node, False
        self.first_write = self.last_write = self.last_read = 0

    @property
    def node(self) -> Node:
        if self.is_detached:
            raise _ambiguous()
        self.last_read = _now()
        return self.latest

    @node.setter
    def node(self, value: Node) -> None:
        self.latest, self.is_detached, self.last_write = value, False, _now()
        self.first_write = self.first_write or self.last_write

    @node.deleter
    def node(self) -> None:
        """What was written now lives in a view alone, whose reads cannot be seen."""
        self.is_detached, self.last_read = True, _now()

    @property
    def dtype(self) -> np.dtype:
        return self.given.dtype

    @property
    def shape(self) -> Shape:
        return super().shape if self.trace.is_elementwise else self.given.shape


def _binary(ufunc: np.ufunc, reflected: bool = False) -> Callable[[TracedArray, Any], TracedArray]:
    def method(self: TracedArray, other: Any) -> TracedArray:
        # Some functions are traced at every call, so the commonest operands take a short cut.
        kind, own = type(other), self.node
        trace: Trace = self.trace
        if own.op != "record" and (kind is int or (kind is float and other)) and not trace.fixes_numbers:
            left, right = (other, own) if reflected else (own, other)
        elif (kind is Traced or kind is Argument) and other.trace is trace and own.op != "record" != other.node.op:
            left, right = (other.node, own) if reflected else (own, other.node)
        else:
            return trace.apply(ufunc, other, self) if reflected else trace.apply(ufunc, self, other)
        result, added = remembered_operation(ufunc, len(trace.scalars), left, right)
        trace.scalars += added
        traced = object.__new__(Traced)  # Calling the class takes twice as long.
        traced.node, traced.trace = result, trace
        return traced

    return method


def _power(self: TracedArray, exponent: Any) -> TracedArray:
    """NumPy's operator squares, which for bool gives another type than np.power does."""
    squares = type(exponent) is int and exponent == 2
    return self.trace.apply(np.square, self) if squares else self.trace.apply(np.power, self, exponent)


def _in_place(method: Callable[[TracedArray, Any], TracedArray]) -> Callable[[TracedArray, Any], TracedArray]:
    def update(self: TracedArray, other: Any) -> TracedArray:
        return method(self, other) if self._is_scalar else self.assign(method(self, other))

    return update


def _comparison(name: str, mirror: str) -> Callable[[TracedArray, Any], TracedArray]:
    """Python turns `a < view` into `view > a` if the view is of a subclass. Stored formulas do so for arguments too."""
    own, mirrored = getattr(Traced, name), getattr(Traced, mirror)
    return lambda self, other: mirrored(other, self) if type(other) in (_View, _ScalarView) else own(self, other)


def _add_operators() -> None:
    methods: dict[str, Callable] = {name: _binary(ufunc) for name, ufunc in (ARITHMETIC | RELATIONS).items()}
    methods |= {"pow": _power, "divmod": lambda a, b: np.divmod(a, b), "rdivmod": lambda a, b: np.divmod(b, a)}
    for name, ufunc in ARITHMETIC.items():
        methods[f"r{name}"] = _binary(ufunc, reflected=True)
        methods[f"i{name}"] = _in_place(methods[name])
    for name, unary in UNARY.items():
        methods[name] = lambda self, ufunc=unary: self.trace.apply(ufunc, self)
    for name, method in methods.items():
        setattr(TracedArray, f"__{name}__", method)
    for name, mirror in zip(RELATIONS, ("gt", "ge", "lt", "le", "eq", "ne")):
        setattr(Argument, f"__{name}__", _comparison(f"__{name}__", f"__{mirror}__"))


_add_operators()
