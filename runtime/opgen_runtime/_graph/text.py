"""A function as text, for recipes, manifests and command lines. The text is interpreted, never run as Python.

    t0 = exp(x1); where(x0 > 0, t0, f32(x0) * t0), x1['y']

Inputs are x0, x1, ..., or the parameters of a leading `lambda a, b:`. Calls are NumPy's functions, and the
name of a type converts to it.
"""

import ast
import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arrays import DTYPES, is_float
from .._errors import InvalidArgument, OpgenError, suggestion
from .composites import COMPOSITES
from .nodes import flatten
from .promotion import COMMUTATIVE, OPERATIONS, SYNONYMS, is_fixed, number_as
from .tracer import Traced
from .tracing import MAX_INPUTS, Results

MAX_CHARACTERS = 100_000
# Deeper expressions get names, since Python's parser gives up at 200 brackets.
_MAX_NESTING = 12

_SYMBOLS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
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
_TYPES = DTYPES | {dtype.name: dtype for dtype in DTYPES.values()}
_CONSTANTS = {"inf": np.inf, "nan": np.nan, "pi": np.pi, "e": np.e, **_TYPES}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*OPERATIONS, *SYNONYMS, "where", "abs", "divmod") if hasattr(np, name)},
    **{function.__name__: function for function in COMPOSITES},
    **{name: lambda x, name=name: x.apply(np.tanh, x, op=name) for name in ("erf", "expit")},
    "view": lambda x, dtype: x.view(dtype),
}


class Written:
    """A function that was read from text. `arity` is the least number of inputs that it needs."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise InvalidArgument(f"a function's text has at most {MAX_CHARACTERS:,} characters, not {len(text):,}")
        try:
            *steps, last = ast.parse(text.strip()).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise _unreadable(text, "it is neither module:function nor an expression such as x0 + 5") from None
        if not isinstance(last, ast.Expr) or not all(map(_is_assignment, steps)):
            raise _unreadable(text, "it must be assignments to names, then one expression")
        self.text, self._steps, self._result = text, steps, last.value
        self._names = [f"x{place}" for place in range(MAX_INPUTS)]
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


def _is_assignment(step: ast.stmt) -> bool:
    return isinstance(step, ast.Assign) and len(step.targets) == 1 and isinstance(step.targets[0], ast.Name)


def _unreadable(text: str, reason: str) -> InvalidArgument:
    return InvalidArgument(f"cannot read the function {text[:200]!r}: {reason}")


class _Scope:
    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names
        self._trace = next(it for it in names.values() if isinstance(it, Traced))

    def _call(self, name: str, *arguments: Any) -> Any:
        if name in _TYPES:
            (value,) = arguments
            return value.astype(_TYPES[name]) if isinstance(value, Traced) else number_as(value, _TYPES[name])
        if name == "each":  # A number for each element: what np.full_like gives.
            return self._trace.beside(*arguments)
        if name not in _FUNCTIONS:
            raise ValueError(f"there is no function {name}; {suggestion(name, _FUNCTIONS)}")
        return _FUNCTIONS[name](*arguments)

    def _symbol(self, symbol: ast.AST, *trees: ast.expr) -> Any:
        values = [self.value(tree) for tree in trees]
        if type(symbol) not in _SYMBOLS or not all(isinstance(it, Traced | int | float | np.generic) for it in values):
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
            case ast.Subscript(record, ast.Constant(str(field))):
                return self.value(record)[field]
            case ast.UnaryOp(symbol, operand):
                return self._symbol(symbol, operand)
            case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):  # type: ignore[assignment]
                return self._symbol(symbol, left, right)
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np"), name), arguments, []):
                return self._call(name, *map(self.value, arguments))
            case ast.Call(ast.Attribute(owner, name), arguments, []):
                return self._call(name, *map(self.value, (owner, *arguments)))
        raise ValueError(f"{ast.unparse(tree)[:60] if tree else '**'} is not a name, number, operator or call it knows")


def write(returned: Results, scalars: Sequence[Any], inputs: Sequence[Any]) -> str:
    """Text that traces to the same expression and scalars, on inputs of the same types."""
    results = returned if isinstance(returned, tuple) else (returned,)
    steps, numbers, leaves = flatten([part for it in results for part in (it.args if it.op == "record" else [it])])
    uses = collections.Counter([*numbers, *(n for _, _, *args in steps for n in args if isinstance(n, int))])
    lines: list[str] = []
    texts: list[tuple[str, int]] = []
    for number, (op, kind, *args) in enumerate(steps):
        depth = 0
        if op == "input":
            place, field = leaves[args[0]].detail
            text = f"x{place}" if field is None else f"x{place}[{inputs[place].dtype.names[field]!r}]"
        elif op == "constant":
            text = f"{kind}({args[0]})"
        elif op == "scalar":
            value = scalars[leaves[args[0]].detail]
            text = f"{kind}({float(value) if is_float(value.dtype) else value.item()!r})"
            if _must_stay_traced(steps, number, value, uses[number]):
                text = f"each({text})"
        else:
            operands, depths = zip(*(texts[arg] for arg in args))
            call = f"{kind if op == 'astype' else op}({', '.join(operands)}{f', {kind}' * (op == 'view')})"
            text, depth = call, 1 + max(depths)
        if (uses[number] > 1 and op not in ("input", "constant")) or depth > _MAX_NESTING:
            lines.append(f"t{len(lines)} = {text}")
            text, depth = f"t{len(lines) - 1}", 0
        texts.append((text, depth))
    parts = iter(texts[number][0] for number in numbers)
    written = [
        f"{{{', '.join(f'{name!r}: {next(parts)}' for name in it.dtype.names)}}}" if it.dtype.names else next(parts)
        for it in results
    ]
    return "; ".join([*lines, ", ".join(written) + "," * (isinstance(returned, tuple) and len(written) == 1)])


def _must_stay_traced(steps: Sequence[tuple], number: int, value: Any, uses: int) -> bool:
    """Whether a bare number in this scalar's place would be folded, fixed, moved or duplicated."""
    for op, _, *args in steps[number + 1 :]:
        if number in args:
            alone = all(steps[arg][0] in ("scalar", "constant") for arg in args)
            special = op in COMMUTATIVE if args[0] == number else is_fixed(op, value)
            return uses > 1 or alone or special
    return uses > 1
