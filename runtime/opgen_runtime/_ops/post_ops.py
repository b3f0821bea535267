"""oneDNN's post-ops: how they are written, what they require, and their arithmetic as NumPy functions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import DTYPES, FLOAT8S, FLOATS, Shape, View, check_dtype, shape_text
from .._errors import InvalidArgument, Unimplemented, check_choice
from .._graph import Expected, Node, convert, evaluate, exactly, graph_of, span
from .._problems import Operand
from .._tensors import Array
from .arguments import real_number, weak_array
from .on_graph import with_constants

MAX_POST_OPS = 32
OPERAND_TYPES = (*FLOATS, *FLOAT8S, "s32", "s8", "u8")
CONDITION_TYPES = ("s8", "u8", "bool")


def _special(op: str, v: Any) -> Any:
    """One of the Graph's operations that only SciPy has a ufunc for."""
    return v.trace.apply(np.tanh, v, op=op)


def _clip(v: Any, low: Any, high: Any) -> Any:
    """Keeps a NaN in `v`. Unlike np.clip it need not order zeros, which makes it quicker."""
    v = np.where(v < low, low, v)
    return np.where(v > high, high, v)


def _as_number(relation: np.ufunc) -> Callable[..., Any]:
    return lambda v, u: np.where(relation(v, u), np.ones_like(v), 0)


# Functions of the value, and of as many of the constants alpha and beta as they read.
ELTWISE: dict[str, Callable[..., Any]] = {
    "abs": lambda v: abs(v),
    "exp": lambda v: np.exp(v),
    "log": lambda v: np.log(v),
    "sqrt": lambda v: np.sqrt(v),
    "tanh": lambda v: np.tanh(v),
    "square": lambda v: v * v,
    "round": lambda v: np.rint(v),
    "logistic": lambda v: _special("expit", v),
    "mish": lambda v: v * np.tanh(np.logaddexp(0, v)),
    "gelu_erf": lambda v: v * 0.5 * (1 + _special("erf", v * math.sqrt(0.5))),
    "gelu_tanh": lambda v: v * _special("expit", 2 * math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)),
    "relu": lambda v, a: np.where(v > 0, v, a * v),
    "elu": lambda v, a: np.where(v > 0, v, a * np.expm1(v)),
    "swish": lambda v, a: v * _special("expit", a * v),
    "soft_relu": lambda v, a: np.where(a * v >= 88.72, v, np.logaddexp(0, a * v) / a),
    "linear": lambda v, a, b: a * v + b,
    "pow": lambda v, a, b: a * v**b,
    "clip": _clip,
    "hardsigmoid": lambda v, a, b: _clip(a * v + b, 0, 1),
    "hardswish": lambda v, a, b: v * _clip(a * v + b, 0, 1),
}
# Functions of the value and of arrays.
BINARY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": lambda v, u: np.where(np.isnan(u), u, np.where(v > u, u, v)),
    "max": lambda v, u: np.where(np.isnan(u), u, np.where(v < u, u, v)),
    "eq": _as_number(np.equal),
    "ne": _as_number(np.not_equal),
    "ge": _as_number(np.greater_equal),
    "gt": _as_number(np.greater),
    "le": _as_number(np.less_equal),
    "lt": _as_number(np.less),
    "select": lambda v, u, condition: np.where(condition != 0, v, u),
}
_ALIASES = {
    "clip_v2": "clip",
    "clip_v2_dst": "clip",
    **{f"{name}_dst": name for name in ("relu", "elu", "tanh", "sqrt", "logistic", "exp")},
}


class PostOp(NamedTuple):
    name: str
    constants: tuple[float, ...] = ()
    arrays: tuple[Array, ...] = ()


def _array_count(name: str) -> int:
    return 2 if name == "select" else int(name in BINARY)


def constant_count(name: str) -> int:
    return ELTWISE[name].__code__.co_argcount - 1 if name in ELTWISE else 0


@functools.cache
def post_op_node(name: str, computing: np.dtype) -> Node:
    """Its inputs are the value, and then the post-op's constants or arrays."""
    types = [computing] * (1 + constant_count(name) + _array_count(name))
    function = with_constants((ELTWISE | BINARY)[name])
    return graph_of(function, [np.empty((), it) for it in types]).results[0]


def _parse_one(spec: Any, computing: np.dtype) -> PostOp:
    if not isinstance(spec, str | tuple | list) or not spec:
        raise InvalidArgument(f"a post-op is a name, or a tuple such as ('linear', 0.5, 2), not {spec!r}")
    written, *values = (spec,) if isinstance(spec, str) else spec
    written = str(written).lower().removeprefix("eltwise_").removeprefix("binary_")
    if written in ("sum", "prelu"):
        raise Unimplemented(f"softmax has no {written} post-op")
    name = _ALIASES.get(written) or check_choice("post-op", written, [*ELTWISE, *BINARY])
    if name in BINARY:
        if len(values) != _array_count(name):
            wanted = "an array and a condition" if name == "select" else "one array"
            raise InvalidArgument(f"the post-op {name} takes {wanted}, not {len(values)} values")
        return PostOp(name, (), tuple(weak_array(f"the operand of {name}", value, computing) for value in values))
    if len(values) > 2:
        raise InvalidArgument(f"the post-op {name} takes at most alpha and beta, not {len(values)} values")
    alpha, beta = [*(real_number(f"a constant of {name}", value) for value in values), 0.0, 0.0][:2]
    if name == "clip" and beta < alpha:
        raise InvalidArgument(f"clip needs alpha <= beta, not {alpha} and {beta}")
    if written in ("relu_dst", "elu_dst") and alpha < 0:
        raise InvalidArgument(f"{written} needs alpha >= 0, not {alpha}")
    return PostOp(name, (alpha, beta)[: constant_count(name)])


def parse_post_ops(specs: Any, computing: np.dtype) -> list[PostOp]:
    if not isinstance(specs, tuple | list):
        raise InvalidArgument(f"post_ops must be a list, not {specs!r}")
    if len(specs) > MAX_POST_OPS:
        raise InvalidArgument(f"there are {len(specs)} post-ops, and the limit is {MAX_POST_OPS}")
    return [_parse_one(spec, computing) for spec in specs]


def constant_names(names: Sequence[str]) -> list[str]:
    counts = map(constant_count, names)
    return [f"{letter}{place}" for place, count in enumerate(counts) for letter in ("alpha", "beta")[:count]]


def post_op_operands(names: Sequence[str], views: Sequence[View], shape: Shape, first: int) -> list[Operand]:
    """Check the post-ops' arrays, which are the call's inputs from number `first` on."""
    labels = [
        (label, place, name)
        for place, name in enumerate(names)
        for label in ("operand", "condition")[: _array_count(name)]
    ]
    operands = []
    for array, ((label, place, name), view) in enumerate(zip(labels, views), first):
        what = f"the {label} of the post-op {name}"
        if view.shape and (len(view.shape) != len(shape) or any(a not in (1, b) for a, b in zip(view.shape, shape))):
            raise InvalidArgument(
                f"{what} has the shape {shape_text(view.shape)}; it needs the rank of {shape_text(shape)}, "
                "with each extent equal or 1"
            )
        check_dtype(what, view.dtype, OPERAND_TYPES if label == "operand" else CONDITION_TYPES)
        operands.append(Operand(f"{label}{place}", "input", view, array))
    return operands


def apply_reference(ops: Sequence[PostOp], before: Expected, computing: np.dtype, is_signed: bool = True) -> Expected:
    """The value after the post-ops, in f64, and how far from it the Graph's bounds reach in the computing type."""
    if not ops:
        return before
    value, error = before
    precise, bounds = np.asarray(value, np.float64), span([value], computing, False, error)
    bounds = bounds if is_signed else bounds._replace(low=np.maximum(bounds.low, 0))
    for op in ops:
        others = [convert(exactly(it), computing) for it in (*op.constants, *op.arrays)]
        (bounds,) = evaluate([post_op_node(op.name, computing)], [bounds, *others], ())
        inputs = [precise, *(it.value.astype(np.float64) for it in others)]
        precise = evaluate([post_op_node(op.name, DTYPES["f64"])], inputs, ())[0].value
        precise = np.where(np.isfinite(bounds.value), precise, bounds.value)  # It may overflow where f64 does not.
    reach = np.nan_to_num(np.maximum(bounds.high - precise, precise - bounds.low), posinf=np.inf)
    return Expected(precise, np.where(bounds.unsure, np.inf, reach))
