"""A function as text, for recipes, manifests and command lines. The text is interpreted, never run as Python.

    t0 = exp(x1); where(x0 > 0, t0, f32(x0) * t0), x1['y']

Inputs are x0, x1, ..., or the parameters of a leading `lambda a, b:`. Calls are NumPy's functions, and the
name of a type converts to it. Types have opgen's names here, even in quotes.
"""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import DTYPES, parse_dtype
from .._errors import InvalidArgument, OpgenError, suggestion
from .._faults import FAULTS
from .._fork import no_fork
from . import reductions, shapes
from .arguments import axis_of, integer
from .attention import attention
from .checks import checked, clip_index, is_index
from .composites import COMPOSITE_UFUNCS
from .dispatch import FUNCTIONS, METHODS, ON_ARRAYS
from .nodes import constant
from .operations import OPERATIONS, SYNONYMS
from .products import sum_of_products
from .promotion import number_as
from .recorder import unrounded
from .tracer import TracedArray
from .tracing import MAX_ARRAYS

MAX_CHARACTERS = 100_000

_SYMBOLS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.MatMult: operator.matmul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}


def _trace_of(*values: Any) -> Any:
    return next((it for it in values if isinstance(it, TracedArray)), values[0]).trace


def _top_k(x: Any, k: int, axis: int = -1, largest: bool = True) -> tuple:
    axis = axis_of(axis, x.ndim)
    if not 0 <= integer("k", k) <= x.shape[axis]:
        raise ValueError(f"k must be from 0 to {x.shape[axis]}")
    return tuple(map(x.trace.wrap, shapes.top_k(x.node, k, axis, bool(largest))))


def _gather(x: Any, indices: Any, axis: int) -> Any:
    """As `take_along_axis`, but with no check."""
    trace = _trace_of(x, indices)
    table, at = map(trace.node, (x, indices))
    if at.dtype.kind not in "iu" or len(at.shape) != len(table.shape):
        raise ValueError("gather takes integer indices of the array's rank")
    return trace.wrap(shapes.gather(table, at, axis_of(axis, len(table.shape))))


def _scatter(write: Callable[..., Any], x: Any, indices: Any, values: Any, axis: int) -> Any:
    trace = _trace_of(x, indices, values)
    into, at, new = map(trace.node, (x, indices, values))
    if at.dtype != shapes.INDEX or new.dtype != into.dtype or not len(at.shape) == len(new.shape) == len(into.shape):
        raise ValueError("scatter takes indices of s64 and values of the array's type, both of its rank")
    axis = axis_of(axis, len(into.shape))
    if shapes.replaced(shapes.written_shape(into, at, new, axis), axis, into.shape[axis]) != into.shape:
        raise ValueError("scatter's indices and values must broadcast to the array along its other axes")
    return trace.wrap(write(into, at, new, axis))


def _checked(op: str, value: Any, condition: Any) -> Any:
    trace = _trace_of(value, condition)
    return checked(op, trace.value(value), trace.value(condition, np.dtype(bool)))


def _guarded(value: Any, *checks: Any) -> Any:
    """The trace has them already, but their order decides the kernels."""
    checks[0].trace.checks[:0] = [it.node for it in checks if it.node.op in FAULTS]
    return value


_TYPES = DTYPES | {dtype.name: dtype for dtype in DTYPES.values()}
_CONSTANTS = {"inf": np.inf, "nan": np.nan, "pi": np.pi, "e": np.e, **_TYPES}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*OPERATIONS, *SYNONYMS, "where", "abs") if hasattr(np, name)},
    **{function.__name__: function for function in FUNCTIONS},
    **{ufunc.__name__: ufunc for ufunc in COMPOSITE_UFUNCS},
    **{name: lambda x, name=name: x.trace.apply(np.tanh, x, op=name) for name in ("erf", "expit")},
    "view": lambda x, dtype: x.view(parse_dtype(dtype)),
    "scale": lambda g, slope: _trace_of(g, slope).apply(np.multiply, g, slope, op="scale"),
    "weigh": lambda a, b: _trace_of(a, b).apply(np.multiply, a, b, op="weigh"),
    "unrounded": unrounded,
    "top_k": _top_k,
    "gather": _gather,
    "scatter": functools.partial(_scatter, shapes.scatter),
    "scatter_add": functools.partial(_scatter, shapes.scatter_add),
    "attention": attention,
    "matmul": np.matmul,
    "sum_of_products": sum_of_products,
    **{name: functools.partial(_checked, name) for name in FAULTS},
    "is_index": lambda x, extent: is_index(x, integer("an extent", extent)),
    "clip_index": lambda x, extent: clip_index(x, integer("an extent", extent)),
    "guarded": _guarded,
    "astype": lambda x, dtype: x.astype(parse_dtype(dtype)),
    "mean": lambda x, *others, **options: reductions.mean(x.trace, x, *others, **options),
    "logsumexp": lambda x, axis=None, keepdims=False: np.logaddexp.reduce(x, axis, keepdims=keepdims),
}
_ON_ARRAYS = {function.__name__ for function in ON_ARRAYS}
_ATTRIBUTES = ("shape", "ndim", "size", "dtype", "T", "mT")


class Written:
    """A function that was read from text. `arity` is the least number of inputs that it needs."""

    _is_stateless = True

    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise InvalidArgument(f"a function's text has at most {MAX_CHARACTERS:,} characters, not {len(text):,}")
        try:
            with no_fork:  # Python 3.11 raises a SystemError if two threads parse at once.
                *steps, last = ast.parse(text.strip()).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise _unreadable(text, "it is neither module:function nor an expression such as x0 + 5") from None
        if not isinstance(last, ast.Expr) or not all(map(_is_assignment, steps)):
            raise _unreadable(text, "it must be assignments to names, then one expression")
        self.text, self._steps, self._result = text, steps, last.value
        self._names = [f"x{place}" for place in range(MAX_ARRAYS)]
        if isinstance(self._result, ast.Lambda):
            self._names, self._result = [it.arg for it in self._result.args.args], self._result.body
            self.arity = len(self._names)
        else:
            used = {it.id for tree in (*steps, last) for it in ast.walk(tree) if isinstance(it, ast.Name)}
            self.arity = max((place + 1 for place, name in enumerate(self._names) if name in used), default=1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Written) and other.text == self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Written({self.text!r})"

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) < self.arity:
            raise InvalidArgument(f"the function needs {self.arity} inputs, not {len(inputs)}")
        scope = _Scope(dict(zip(self._names, inputs)))
        try:
            for step in self._steps:
                scope.names[step.targets[0].id] = scope.value(step.value)  # type: ignore[attr-defined]
            return scope.value(self._result)
        except OpgenError:
            raise
        except (TypeError, ValueError, AttributeError, ArithmeticError, LookupError, RecursionError) as error:
            raise _unreadable(self.text, str(error)) from None


def _members(arguments: list) -> list:
    return [member for it in arguments if isinstance(it, tuple | list) for member in it]


def _is_module(tree: ast.Attribute) -> bool:
    return tree.attr in ("linalg", "stride_tricks") and ast.unparse(tree) in ("np.linalg", "np.lib.stride_tricks")


def _is_assignment(step: ast.stmt) -> bool:
    return isinstance(step, ast.Assign) and len(step.targets) == 1 and isinstance(step.targets[0], ast.Name)


def _unreadable(text: str, reason: str) -> InvalidArgument:
    return InvalidArgument(f"cannot read the function {text[:200]!r}: {reason}")


class _Scope:
    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names
        self._trace = next(it.trace for it in names.values() if isinstance(it, TracedArray))

    def _call(self, name: str, trees: list[ast.expr], keywords: list[ast.keyword], is_method: bool = False) -> Any:
        arguments, options = [*map(self.value, trees)], {str(it.arg): self.value(it.value) for it in keywords}
        if is_method and name in METHODS:
            return METHODS[name](*arguments, **options)
        if name == "fixed":  # A number that is part of the kernel.
            (value,) = arguments
            return self._trace.wrap(constant(value, value.dtype))
        if name == "arange" and not self._trace.is_elementwise:
            (stop,) = arguments
            return self._trace.wrap(shapes.iota(len(range(stop))))
        if name in _TYPES:
            (value,) = arguments
            return value.astype(_TYPES[name]) if isinstance(value, TracedArray) else number_as(value, _TYPES[name])
        if name == "each":  # A number for each element: what np.full_like gives.
            return self._trace.value(*arguments)
        if name not in _FUNCTIONS:
            raise ValueError(f"there is no function {name}; {suggestion(name, _FUNCTIONS)}")
        if name in _ON_ARRAYS and not any(isinstance(it, TracedArray) for it in (*arguments, *_members(arguments))):
            raise ValueError(f"{name} needs an input")
        return _FUNCTIONS[name](*arguments, **options)

    def _symbol(self, symbol: ast.AST, *trees: ast.expr) -> Any:
        values = [self.value(tree) for tree in trees]
        if type(symbol) not in _SYMBOLS or not all(
            isinstance(it, TracedArray | int | float | np.generic) for it in values
        ):
            raise ValueError("operators are arithmetic, bitwise or comparisons, between numbers")
        # Python's integers would grow without bound.
        grows = isinstance(symbol, ast.Pow | ast.LShift | ast.Mult) and all(type(it) is int for it in values)
        if grows and (max(map(abs, values)) > 2**128 or (values[1] > 128 and not isinstance(symbol, ast.Mult))):
            raise ValueError("a number is too large")
        return _SYMBOLS[type(symbol)](*values)

    def value(self, tree: ast.expr | None) -> Any:
        match tree:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self.names:
                return self.names[name]
            case ast.Name(name) | ast.Attribute(ast.Name("np"), name) if name in _CONSTANTS:
                return _CONSTANTS[name]
            case ast.Tuple(parts) | ast.List(parts):
                return tuple(map(self.value, parts))
            case ast.Dict(keys, values):
                return dict(zip(map(self.value, keys), map(self.value, values)))
            case ast.Subscript(array, key):
                return self.value(array)[self.value(key)]
            case ast.Slice(start, stop, step):
                return slice(*(it and self.value(it) for it in (start, stop, step)))
            case ast.Attribute(array, name) if name in _ATTRIBUTES:
                return getattr(self.value(array), name)
            case ast.UnaryOp(symbol, operand):
                return self._symbol(symbol, operand)
            case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):  # type: ignore[assignment]
                return self._symbol(symbol, left, right)
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np"), name), arguments, keywords):
                return self._call(name, arguments, keywords)
            case ast.Call(ast.Attribute(ast.Attribute() as it, name), arguments, keywords) if _is_module(it):
                return self._call(name, arguments, keywords)
            case ast.Call(ast.Attribute(owner, name), arguments, keywords):
                return self._call(name, [owner, *arguments], keywords, is_method=True)
        raise ValueError(f"{ast.unparse(tree)[:60] if tree else '**'} is not a name, number, operator or call it knows")
