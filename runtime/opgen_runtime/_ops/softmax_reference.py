"""Softmax in NumPy, with the error that the numeric rules allow, and data that provokes it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import Shape, View, computing_dtype
from .._graph import Expected, Precision
from .axes import Axis, check_axes
from .dropout import kept, parse_dropout
from .post_ops import PostOp, apply_reference, parse_post_ops
from .samples import per_row, sprinkle, stored_as


def _plain(x: np.ndarray, axis: Shape, log: bool, inf_as_zero: bool, precision: Precision) -> Expected:
    top = x.max(axis, keepdims=True, initial=-np.inf)
    shifted = x - top
    exps = np.exp(shifted)
    # Leaving out one maximum keeps log(sum) accurate when that maximum is nearly all of the sum.
    ties = (shifted == 0).sum(axis, keepdims=True)
    rest = np.where(shifted == 0, 0, exps).sum(axis, keepdims=True) + (ties - 1)
    y = exps / (1 + rest)
    distance = np.nan_to_num(-shifted, posinf=0)
    in_sum = (y * distance).sum(axis, keepdims=True)
    if log:
        terms = distance + np.log1p(rest)
        lost = precision.underflow * math.prod(x.shape[it] for it in axis)
        return Expected(shifted - np.log1p(rest), precision.eps * (10 * terms + in_sum) + lost)
    error = precision.eps * (10 + distance + in_sum) * y + precision.underflow * (shifted > -np.inf)
    if inf_as_zero:
        y, error = (np.where(top == -np.inf, 0, it) for it in (y, error))
    return Expected(y, error)


def forward(
    x: np.ndarray,
    axis: Axis = -1,
    *,
    log: bool,
    dtypes: Sequence[np.dtype],
    src_scale: float | None = None,
    dst_scale: float | None = None,
    post_ops: Sequence[Any] | None = None,
    dropout: float | None = None,
    dropout_key: int = 0,
    dropout_offset: int = 0,
    inf_as_zero: bool = False,
    **others: Any,
) -> list[Expected]:
    precision = Precision.above(x.dtype, *dtypes)
    expected = _plain(precision.widen(x), check_axes(axis, x.shape), log, inf_as_zero, precision)
    steps = parse_post_ops(post_ops or (), computing := computing_dtype(x.dtype, *dtypes))
    masks = []
    if dropout is not None:
        drawn = parse_dropout(dropout, dropout_key, dropout_offset)
        masks = [kept(drawn, x.shape).view(np.uint8)]
        steps[:0] = [PostOp("mul", (drawn.gain,)), PostOp("select", (), (np.zeros(()), masks[0]))]
    if src_scale is not None:
        steps.insert(0, PostOp("mul", (src_scale,)))
    if dst_scale is not None:
        steps.append(PostOp("div", (dst_scale,)))
    return [apply_reference(steps, expected, computing, is_signed=log), *map(Expected, masks)][: len(dtypes)]


def backward(
    y: np.ndarray, dy: np.ndarray, axis: Axis = -1, *, log: bool, dtypes: Sequence[np.dtype], **others: Any
) -> list[Expected]:
    precision = Precision.above(y.dtype, *dtypes)
    y, dy = precision.widen(y), precision.widen(dy)
    terms, axis = dy if log else dy * y, check_axes(axis, y.shape)
    total, magnitude = terms.sum(axis, keepdims=True), abs(terms).sum(axis, keepdims=True)
    if not log:
        return [Expected(y * (dy - total), 10 * precision.eps * abs(y) * (abs(dy) + magnitude))]
    relative = precision.eps * (10 + np.nan_to_num(abs(y), posinf=0))
    error = 10 * precision.eps * abs(dy) + (relative * np.exp(y) + precision.underflow) * magnitude
    return [Expected(dy - np.exp(y) * total, error)]


def _logits(view: View, axis: Shape, random: "np.random.Generator") -> np.ndarray:
    """Rows that are flat, peaked, slowly rising, far from zero, or partly masked."""
    shape = view.shape
    row = [extent if at in axis else 1 for at, extent in enumerate(shape)]
    ramp = np.linspace(0, 1, math.prod(row)).reshape(row)
    x = random.standard_normal(shape) * per_row([1, 1, 3, 12, 0], shape, axis, random)
    x += ramp * per_row([0, 0, 1, -20], shape, axis, random)
    x += per_row([0, 0, 90, -310] if view.dtype.itemsize > 1 else [0, 90], shape, axis, random)
    masked = random.random(shape) < per_row([0, 0, 0, 0.3], shape, axis, random)
    return np.where(masked & (ramp < 1) & (ramp.size > 1), -np.inf, x)


def data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator", log: bool) -> np.ndarray:
    axis = check_axes(arguments.get("axis", -1), view.shape) if name in ("x", "y", "dy") else ()
    if name == "x":
        values = _logits(view, axis, random)
    elif name == "y":
        values = _plain(3 * random.standard_normal(view.shape), axis, log, False, Precision.above()).value
    elif name == "dy":
        values = random.standard_normal(view.shape) + per_row([0, 2], view.shape, axis, random)
    else:
        values = sprinkle(3 * random.standard_normal(view.shape), [0, 1], 0.1, random)
    return stored_as(values, view.dtype)
