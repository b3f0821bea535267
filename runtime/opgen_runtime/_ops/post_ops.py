"""oneDNN's post-ops: how they are written, what they require, and their references."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import FLOAT8S, FLOATS, Shape, View, check_dtype, shape_text
from .._errors import InvalidArgument, Unimplemented, check_choice
from .._graph import Expected, Precision
from .._plan import Operand
from .._tensors import Array
from .arguments import real_number, weak_array

MAX_POST_OPS = 32
OPERAND_TYPES = (*FLOATS, *FLOAT8S, "s32", "s8", "u8")
CONDITION_TYPES = ("s8", "u8", "bool")

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sigmoid(v: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(v, 0)) / (1 + np.exp(-np.abs(v)))


def _gelu_argument(v: np.ndarray) -> np.ndarray:
    return 2 * math.sqrt(2 / math.pi) * (v + 0.044715 * v**3)


class Eltwise(NamedTuple):
    """`constants` is how many of alpha and beta it reads.

    `terms` is the magnitude that rounding errors scale with, where that is more than the result's.
    """

    constants: int
    value: Callable[..., np.ndarray]
    terms: Callable[..., np.ndarray] | None = None


ELTWISE = {
    "abs": Eltwise(0, np.abs),
    "exp": Eltwise(0, np.exp),
    "log": Eltwise(0, np.log),
    "sqrt": Eltwise(0, np.sqrt),
    "tanh": Eltwise(0, np.tanh),
    "square": Eltwise(0, np.square),
    "round": Eltwise(0, np.rint, np.zeros_like),
    "logistic": Eltwise(0, _sigmoid),
    "mish": Eltwise(0, lambda v: v * np.tanh(np.logaddexp(0, v))),
    "gelu_erf": Eltwise(0, lambda v: v / 2 * _erfc(-v / math.sqrt(2)), np.abs),
    "gelu_tanh": Eltwise(0, lambda v: v * _sigmoid(_gelu_argument(v)), np.abs),
    "relu": Eltwise(1, lambda v, a: np.where(v > 0, v, a * v)),
    "elu": Eltwise(1, lambda v, a: np.where(v > 0, v, a * np.expm1(v))),
    "swish": Eltwise(1, lambda v, a: v * _sigmoid(a * v)),
    "soft_relu": Eltwise(1, lambda v, a: np.where(a * v >= 88.72, v, np.logaddexp(0, a * v) / a)),
    "linear": Eltwise(2, lambda v, a, b: a * v + b, lambda v, a, b: abs(a * v) + abs(b)),
    "pow": Eltwise(2, lambda v, a, b: a * v**b),
    "clip": Eltwise(2, lambda v, a, b: np.minimum(np.maximum(v, a), b)),
    "hardsigmoid": Eltwise(2, lambda v, a, b: np.clip(a * v + b, 0, 1), lambda v, a, b: abs(a * v) + abs(b)),
    "hardswish": Eltwise(
        2, lambda v, a, b: v * np.clip(a * v + b, 0, 1), lambda v, a, b: abs(v) * (abs(a * v) + abs(b))
    ),
}
BINARY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "eq": np.equal,
    "ne": np.not_equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "select": lambda v, other, condition: np.where(condition != 0, v, other),
}
_COMPARISONS = ("eq", "ne", "ge", "gt", "le", "lt")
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
    return PostOp(name, (alpha, beta)[: ELTWISE[name].constants])


def parse_post_ops(specs: Any, computing: np.dtype) -> list[PostOp]:
    if not isinstance(specs, tuple | list):
        raise InvalidArgument(f"post_ops must be a list, not {specs!r}")
    if len(specs) > MAX_POST_OPS:
        raise InvalidArgument(f"there are {len(specs)} post-ops, and the limit is {MAX_POST_OPS}")
    return [_parse_one(spec, computing) for spec in specs]


def constant_names(names: Sequence[str]) -> list[str]:
    counts = (ELTWISE[name].constants if name in ELTWISE else 0 for name in names)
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


def apply_reference(op: PostOp, before: Expected, precision: Precision) -> Expected:
    """Apply a post-op to a value and to both ends of its allowed error."""
    v, error = before
    assert error is not None
    stored = np.float64 if precision.dtype == np.longdouble else np.float32
    extras = [precision.widen(it) for it in (*map(stored, op.constants), *op.arrays)]
    function = BINARY[op.name] if op.name in BINARY else ELTWISE[op.name].value
    value = precision.widen(function(v, *extras)) if op.name in _COMPARISONS else function(v, *extras)
    # A function's own rounding of its argument counts too, as in exp(a * v).
    reach = np.nan_to_num(error + (op.name in ELTWISE and op.name != "round") * 2 * precision.eps * abs(v), posinf=0)
    ends = [abs(function(end, *extras) - value) for end in (v - reach, v + reach)]
    if op.name in ("log", "sqrt", "pow"):  # The error must not carry a positive value out of the domain.
        ends[0] = np.where(v >= 0, abs(function(np.maximum(v - reach, 0), *extras) - value), ends[0])
    if op.name in ("eq", "ne"):
        ends.append((abs(v - extras[0]) <= error) & (error > 0))
    terms = abs(value) * (op.name not in _COMPARISONS)
    if op.name in ELTWISE and (magnitude := ELTWISE[op.name].terms):
        terms = magnitude(v, *extras)
    elif op.name in ("add", "sub"):
        terms = abs(v) + abs(extras[0])
    moved = np.nan_to_num(np.fmax.reduce(np.broadcast_arrays(*ends)), posinf=np.inf)
    return Expected(value, moved + 10 * precision.eps * terms)
