"""The data that benchdnn checks with."""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from opgen_runtime._arrays import View, dtype_name, is_float
from opgen_runtime._ops import Case
from opgen_runtime._verify import Data

_OPERAND_RANGES = {"mul": (0, 2), "sub": (-16, 0), "condition": (0, 1)}


def _lowest(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).min if is_float(dtype) else np.iinfo(dtype).min)


def _indices(view: View) -> np.ndarray:
    return np.arange(view.size).reshape(view.shape)


def logits(view: View, axis: int, output: np.dtype, random: np.random.Generator) -> np.ndarray:
    """Rows of the lowest value with one run of `c + 2`, `c + 1` and `c`, whose exponentials overflow."""
    outer, length, inner = math.prod(view.shape[:axis]), view.shape[axis], math.prod(view.shape[axis + 1 :])
    lowest = max(_lowest(view.dtype), _lowest(output), _lowest(np.dtype(np.float32)))
    rows = np.full((outer, length, inner), np.array(lowest).astype(view.dtype))
    ranges = ((1, 1), (1, 1), (0, 4)) if output.itemsize == 1 else ((1, 2), (2, 5), (5, 8))
    counts = [random.integers(low, high + 1, (outer, 1, inner)) for low, high in ranges]
    ends = np.minimum(np.cumsum(counts, axis=0), length)
    start = random.integers(0, length - ends[-1] + 1)
    negative = (np.arange(outer).reshape(-1, 1, 1) // 64 % 2 == 1) & (view.dtype != np.uint8)
    step = np.arange(ends[-1].max(initial=0)).reshape(-1, 1)
    # Steps past the end of a run repeat its last element.
    step = np.minimum(step, ends[-1] - 1)
    run = np.where(negative, -88, 88) + (step < ends[0]) + (step < ends[1])
    np.put_along_axis(rows, start + step, run.astype(view.dtype), axis=1)
    return rows.reshape(view.shape)


def _softmax_gradient(name: str, view: View, log: bool) -> np.ndarray:
    """One factor is positive and the other negative, so nothing cancels."""
    if (name == "y") == log:
        return (11 * _indices(view) + 37) % 8 / (8 if log else 1)
    period = 8 if dtype_name(view.dtype) == "f16" else 128
    return -((11 * _indices(view) + 56) % period) / (1 if log else period)


def _operand(op: str, view: View, random: np.random.Generator) -> np.ndarray:
    low, high = _OPERAND_RANGES.get(op, (0, 16))
    numbers = random.integers(low, high + 1, view.shape).astype(np.float32)
    numbers.flat[:1] += 0.5 * is_float(view.dtype)
    return abs(numbers) if view.dtype.kind == "u" else numbers


def _prelu(name: str, view: View, random: np.random.Generator) -> np.ndarray:
    choices = {"x": [0, 1, 2], "weights": 2.0 ** np.arange(-3, 4), "dy": [0, 1 / 16, 2 / 16]}[name]
    numbers = random.choice(np.array(choices if is_float(view.dtype) else range(6), np.float32), view.shape)
    negated = (753737 * _indices(view) % 1000003 <= 100000) & (view.dtype != np.uint8)
    return np.where(negated, -numbers, numbers)


def benchdnn_data(case: Case, output: np.dtype) -> Data:
    """Good for one check: the post-ops' arrays are told apart by their order."""
    operands = (
        label
        for name, *rest in case.arguments.get("post_ops", ())
        for label, it in zip((name, "condition"), rest)
        if isinstance(it, View)
    )

    def data(name: str, view: View, arguments: Mapping[str, Any], random: np.random.Generator) -> np.ndarray:
        if case.op.startswith("prelu"):
            numbers = _prelu(name, view, random)
        elif name == "x":
            numbers = logits(view, arguments["axis"], output, random)
        elif name == "post_ops":
            numbers = _operand(next(operands), view, random)
        else:
            numbers = _softmax_gradient(name, view, case.op.startswith("log"))
        return numbers.astype(view.dtype, copy=False)

    return data
