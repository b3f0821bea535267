"""Numbers that follow from a program's extents. They are data: a table of operations, and never Python's text."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np


def _floor_divide(a: int, b: int) -> int:
    return a // b if b else 0


def _as_numpy_does(ufunc: np.ufunc) -> Callable[..., float]:
    """Where Python would raise an error, it gives an infinity or NaN."""

    def apply(*operands: float) -> float:
        with np.errstate(all="ignore"):
            return float(ufunc(*map(float, operands)))

    return apply


def _rounding(dtype: np.dtype) -> Callable[[float], float]:
    def rounded(value: float) -> float:
        with np.errstate(all="ignore"):
            return float(dtype.type(float(value)))

    return rounded


def _divide(a: float, b: float) -> float:
    return a / b if b else _as_numpy_does(np.divide)(a, b)


_NARROWER_FLOATS = (np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
REAL_FUNCTIONS = ("sqrt", "exp", "log", "log2", "log10", "log1p", "exp2", "sin", "cos", "tanh")

# Each with its number of operands. A comparison gives 0 or 1. Stored programs depend on their meanings.
OPERATIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "add": (2, operator.add),
    "multiply": (2, operator.mul),
    "floor_divide": (2, _floor_divide),
    "minimum": (2, min),
    "maximum": (2, max),
    "less_equal": (2, operator.le),
    "equal": (2, operator.eq),
    "select": (3, lambda condition, a, b: a if condition else b),
    "bit_length": (1, int.bit_length),
    "two_to_the": (1, lambda exponent: 1 << min(max(exponent, 0), 126)),
    "isqrt": (1, lambda value: math.isqrt(max(value, 0))),
    "floor": (1, lambda value: math.floor(value) if math.isfinite(value) else 0),
    "real": (1, float),
    "divide": (2, _divide),
    "power": (2, _as_numpy_does(np.power)),
    **{name: (1, _as_numpy_does(getattr(np, name))) for name in REAL_FUNCTIONS},
    **{f"to_{it.name}": (1, _rounding(it)) for it in map(np.dtype, _NARROWER_FLOATS)},
}


class Expression:
    """An operation on numbers and other expressions; or `extent`, whose one operand is an extent's name."""

    __slots__ = ("__weakref__", "function", "op", "operands")

    def __init__(self, op: str, operands: tuple) -> None:
        self.op, self.operands = op, operands
        self.function = None if op in ("extent", "select") else OPERATIONS[op][1]


# What a program holds wherever a number may depend on its extents.
Number = Any


def _value(extents: Mapping[str, int], known: dict[Expression, Any], number: Number) -> Any:
    if type(number) is not Expression:
        return number
    if (found := known.get(number)) is None:
        function, operands = number.function, number.operands
        if function is not None:
            found = function(*map(functools.partial(_value, extents, known), operands))
        elif number.op == "select":
            found = _value(extents, known, operands[1] if _value(extents, known, operands[0]) else operands[2])
        else:
            found = extents[operands[0]]
        known[number] = found
    return found


def evaluator(extents: Mapping[str, int]) -> Callable[[Number], Any]:
    """Gives the value of a number at these extents. It works each expression out once, and only if it is needed."""
    return functools.partial(_value, extents, {})
