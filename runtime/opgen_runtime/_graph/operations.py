"""The table of scalar operations: what each costs, how far it may err, and its derivatives."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_APPROXIMATE_ERROR = 8


class Operation(NamedTuple):
    """`error` counts epsilons of the result, and `cost` is roughly the instructions of one element.

    `slopes` has, for each operand, a function from the result and the operands to the derivative. It is empty
    where all are zero. `exponent` gives the t of an exp(t) that enters, which adds |t| epsilons.
    """

    error: int = 0
    cost: int = 1
    slopes: tuple[Callable[..., Any] | None, ...] = ()
    exponent: Callable[..., Any] | None = None


def _exact(*slopes: Callable[..., Any] | None, cost: int = 1) -> Operation:
    return Operation(0, cost, slopes)


def _rounded(error: int, *slopes: Callable[..., Any]) -> Operation:
    return Operation(error, error, slopes)


def _approximate(cost: int, *slopes: Callable[..., Any], exponent: Callable[..., Any] | None = None) -> Operation:
    return Operation(_APPROXIMATE_ERROR, cost, slopes, exponent)


def _share(wins: Any, ties: Any, like: Any) -> Any:
    """Operands that tie share the gradient."""
    return np.where(ties, 0.5, wins.astype(like.dtype))


def _extreme(loses: np.ufunc, skips_nan: bool) -> Operation:
    def first(y: Any, a: Any, b: Any) -> Any:
        return _share(~(loses(a, b) | np.isnan(a)) if skips_nan else ~loses(a, b), a == b, y)

    return _exact(first, lambda y, a, b: first(y, b, a), cost=3)


def _sigmoid(x: Any) -> Any:
    return x.trace.apply(np.tanh, x, op="expit")


def _one(*values: Any) -> int:
    return 1


def _minus_one(*values: Any) -> int:
    return -1


COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_STEPS = ("sign", "signbit", "floor", "ceil", "trunc", "rint", "isnan", "isinf", "isfinite")
_BITS = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift")

# SciPy has erf and expit, and NumPy all the others but scale and weigh.
OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys((*COMPARISONS, *_STEPS, *_BITS), _exact()),
    "bitwise_count": _exact(cost=12),
    "add": _rounded(1, _one, _one),
    "subtract": _rounded(1, _one, _minus_one),
    "multiply": _rounded(1, lambda y, a, b: b, lambda y, a, b: a),
    # A cotangent times a slope. It is zero wherever the cotangent is, whatever the slope.
    "scale": Operation(1, 2, (lambda y, g, slope: slope, lambda y, g, slope: g)),
    # A product that need not be rounded on its way into a sum.
    "weigh": Operation(1, 2, (lambda y, a, b: b, lambda y, a, b: a)),
    "square": _rounded(1, lambda y, x: x * 2),
    "divide": _rounded(3, lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "reciprocal": _rounded(3, lambda y, x: -(y * y)),
    "sqrt": _rounded(3, lambda y, x: 0.5 / y),
    "deg2rad": _rounded(3, lambda y, x: math.pi / 180),
    "rad2deg": _rounded(3, lambda y, x: 180 / math.pi),
    "floor_divide": _exact(cost=50),
    "remainder": _exact(_one, lambda y, a, b: -(a // b), cost=50),
    "fmod": _exact(_one, lambda y, a, b: -np.rint((a - y) / b), cost=40),
    "negative": _exact(_minus_one),
    "positive": _exact(_one),
    "absolute": _exact(lambda y, x: np.sign(x)),
    "copysign": _exact(lambda y, a, b: np.sign(a) * np.sign(y), None),
    "heaviside": _exact(None, lambda y, a, b: (a == 0).astype(y.dtype)),
    "minimum": _extreme(np.greater, skips_nan=False),
    "maximum": _extreme(np.less, skips_nan=False),
    "fmin": _extreme(np.greater, skips_nan=True),
    "fmax": _extreme(np.less, skips_nan=True),
    "exp": _approximate(8, lambda y, x: y, exponent=abs),
    "exp2": _approximate(8, lambda y, x: y * math.log(2), exponent=abs),
    "expm1": _approximate(12, lambda y, x: np.exp(x), exponent=lambda x: np.maximum(x, 0)),
    "log": _approximate(15, lambda y, x: 1 / x),
    "log2": _approximate(15, lambda y, x: 1 / math.log(2) / x),
    "log10": _approximate(15, lambda y, x: 1 / math.log(10) / x),
    "log1p": _approximate(15, lambda y, x: 1 / (x + 1)),
    "logaddexp": _approximate(
        25,
        lambda y, a, b: np.where(a == b, 0.5, _sigmoid(a - b)),
        lambda y, a, b: np.where(a == b, 0.5, _sigmoid(b - a)),
    ),
    "power": _approximate(
        50,
        lambda y, a, b: np.where(b == 0, 0, b * a ** (b - 1)),
        lambda y, a, b: np.where((a == 0) & (b >= 0), 0, y * np.log(a)),
        exponent=lambda a, b: abs(b * np.log(abs(a))),
    ),
    "cbrt": _approximate(25, lambda y, x: 1 / 3 / (y * y)),
    "hypot": _approximate(15, lambda y, a, b: a / y, lambda y, a, b: b / y),
    "erf": _approximate(25, lambda y, x: np.exp(-(x * x)) * (2 / math.sqrt(math.pi))),
    "expit": _approximate(12, lambda y, x: y * _sigmoid(-x), exponent=lambda x: np.maximum(-x, 0)),
    "sin": _approximate(40, lambda y, x: np.cos(x)),
    "cos": _approximate(40, lambda y, x: -np.sin(x)),
    "tan": _approximate(45, lambda y, x: y * y + 1),
    "arcsin": _approximate(25, lambda y, x: 1 / np.sqrt((1 - x) * (1 + x))),
    "arccos": _approximate(25, lambda y, x: -1 / np.sqrt((1 - x) * (1 + x))),
    "arctan": _approximate(20, lambda y, x: 1 / (x * x + 1)),
    "arctan2": _approximate(
        30, lambda y, a, b: b / np.hypot(a, b) / np.hypot(a, b), lambda y, a, b: -a / np.hypot(a, b) / np.hypot(a, b)
    ),
    "sinh": _approximate(20, lambda y, x: np.cosh(x), exponent=abs),
    "cosh": _approximate(20, lambda y, x: np.sinh(x), exponent=abs),
    "tanh": _approximate(15, lambda y, x: 1 - y * y),
    "arcsinh": _approximate(25, lambda y, x: 1 / np.hypot(x, 1)),
    "arccosh": _approximate(25, lambda y, x: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1))),
    "arctanh": _approximate(25, lambda y, x: 1 / ((1 - x) * (1 + x))),
}
# Those that no device rounds correctly.
APPROXIMATE = tuple(name for name, it in OPERATIONS.items() if it.error == _APPROXIMATE_ERROR)

LOGICAL = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor"}
LOGICAL["logical_not"] = "invert"
SYNONYMS = {
    "fabs": "absolute",
    "float_power": "power",
    "radians": "deg2rad",
    "degrees": "rad2deg",
    "conjugate": "positive",
    **LOGICAL,
}
COMMUTATIVE = ("add", "multiply", "minimum", "maximum", "equal", "not_equal", "bitwise_and", "bitwise_or")
