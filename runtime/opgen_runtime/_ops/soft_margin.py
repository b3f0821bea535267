"""Soft margin loss, forward and backward."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays import FLOATS, INTEGERS, View, check_dtype, computing_dtype, dense, dtype_name
from .._errors import check_choice
from .._graph import Expected, Precision
from .._launch import Caller
from .._problems import Operand, Plan, Scalar, fill, problem
from .._tensors import Array, as_output
from .arguments import check_same_dtype, check_shape, output_view, real_array, weak_array
from .definition import Definition, alike, operator
from .samples import sprinkle, stored_as

REDUCTIONS = ("none", "sum", "mean")


def _inputs(x: View, target: View) -> list[Operand]:
    check_shape("target", target, x.shape)
    check_same_dtype("target", target, x.dtype)
    check_dtype("x", x.dtype, FLOATS)
    return [Operand("x", "input", x, 0), Operand("target", "input", target, 1)]


def _count(reduction: str, x: View) -> Scalar:
    return Scalar("count", dtype_name(computing_dtype(x.dtype)), x.size if reduction == "mean" else 1)


def _as_scalar(view: View) -> View:
    return View((), view.dtype, (), (), view.offset)


def _plan_forward(reduction: str, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    (x, target), (out,) = inputs, outs
    operands = _inputs(x, target)
    if reduction == "none":
        loss = output_view(out, x.like())
        return Plan((loss,), (problem("soft_margin.each", x.shape, [*operands, Operand("loss", "output", loss, 2)]),))
    # As in MIOpen, any array of one element may take a reduced result.
    loss = output_view(out, dense(out.shape if out and out.size == 1 else (), x.dtype))
    if x.size == 0:
        return Plan((loss,), (fill(loss, 2, math.nan if reduction == "mean" else 0),))
    operands.append(Operand("loss", "result", _as_scalar(loss), 2))
    everything = tuple(range(len(x.shape)))
    total = problem("soft_margin.total", x.shape, operands, scalars=[_count(reduction, x)], reduced=everything)
    return Plan((loss,), (total,))


def _plan_backward(reduction: str, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    x, target, dy = inputs
    operands = _inputs(x, target)
    if dy.size != 1:
        check_shape("dy, unless it is a scalar,", dy, x.shape)
    if dy.size != 1 or dy.dtype != computing_dtype(x.dtype):
        check_same_dtype("dy", dy, x.dtype)
    dx = output_view(outs[0], x.like())
    operands += [Operand("dy", "input", _as_scalar(dy) if dy.size == 1 else dy, 2), Operand("dx", "output", dx, 3)]
    return Plan((dx,), (problem("soft_margin.backward", x.shape, operands, scalars=[_count(reduction, x)]),))


def _margin(x: np.ndarray, target: Any) -> tuple[Precision, np.ndarray, np.ndarray]:
    """The margin, and the relative error allowed to a function of its exponential."""
    precision = Precision.above(x.dtype)
    margin = precision.widen(x) * precision.widen(target)
    return precision, margin, precision.eps * (10 + np.nan_to_num(np.maximum(margin, 0), posinf=0))


def _forward_reference(x: np.ndarray, target: Any, reduction: str = "mean", **others: Any) -> list[Expected]:
    _, margin, relative = _margin(x, target)
    loss = np.logaddexp(0, -margin)
    if reduction == "none":
        return [Expected(loss, relative * loss)]
    count = x.size if reduction == "mean" else 1
    return [Expected(np.asarray(loss.sum() / count), np.asarray((relative * loss).sum() / count))]


def _backward_reference(x: np.ndarray, target: Any, dy: Any, reduction: str = "mean", **others: Any) -> list[Expected]:
    precision, margin, relative = _margin(x, target)
    factor = -precision.widen(target) * precision.widen(_incoming(dy, x)) / (x.size if reduction == "mean" else 1)
    dx = factor * np.exp(-np.logaddexp(0, margin))
    return [Expected(dx.reshape(x.shape), (relative * abs(dx) + precision.underflow * abs(factor)).reshape(x.shape))]


def _data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    if name == "target":
        return stored_as(sprinkle(random.choice([-1.0, 1.0], view.shape), [0, 0.3, -1.7], 0.05, random), view.dtype)
    values = 2 * random.standard_normal(view.shape)
    return stored_as(sprinkle(values, [-120, 95, 19, -25, 0], 0.02 * (name == "x"), random), view.dtype)


def _incoming(dy: Any, x: Array) -> Array:
    """A scalar on the host takes the computing type, whatever it came in."""
    array = weak_array("dy", dy, x.dtype if isinstance(dy, list | tuple) else computing_dtype(x.dtype))
    if isinstance(array, np.ndarray) and array.size == 1 and dtype_name(array.dtype) in FLOATS + INTEGERS:
        return array.astype(computing_dtype(x.dtype)).reshape(())
    return array


@operator(
    Definition(
        arrays=alike("x", "target"),
        reference=_forward_reference,
        results=["loss"],
        sums=True,
        averages=True,
        data=_data,
        examples=[
            {"shape": "200x50", "strides": [505, 1], "reduction": "none", "dtype": "f16"},
            {"shape": "3x100003", "reduction": "mean"},
        ],
    )
)
def soft_margin_loss(
    caller: Caller, x: Any, target: Any, reduction: str = "mean", *, out: Any = None, device: str | None = None
) -> Any:
    """`log(1 + exp(-x * target))`: for each element ("none"), or their "sum" or "mean"."""
    x = real_array("x", x)
    inputs = x, weak_array("target", target, x.dtype)
    reduction = check_choice("reduction", reduction, REDUCTIONS)
    return caller.call(_plan_forward, reduction, inputs, (as_output(out),), device)[0]


@operator(
    Definition(
        arrays=alike("x", "target", "dy"),
        reference=_backward_reference,
        results=["dx"],
        averages=True,
        data=_data,
        examples=[{"shape": "131x37", "reduction": "sum"}, {"shape": "10001", "dtype": "bf16", "dy": 1.5}],
    )
)
def soft_margin_loss_backward(
    caller: Caller, x: Any, target: Any, dy: Any, reduction: str = "mean", *, out: Any = None, device: str | None = None
) -> Any:
    """The gradient of `soft_margin_loss` with respect to `x`. `dy` is a scalar, or shaped like `x`."""
    x = real_array("x", x)
    inputs = x, weak_array("target", target, x.dtype), _incoming(dy, x)
    reduction = check_choice("reduction", reduction, REDUCTIONS)
    return caller.call(_plan_backward, reduction, inputs, (as_output(out),), device)[0]
