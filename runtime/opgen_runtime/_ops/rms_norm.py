"""RMS normalisation over the last axis, forward and backward."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays import View, bits_dtype, computing_dtype, dense, dtype_name
from .._extents import ceil_div
from .._graph import Expected, Precision
from .._launch import Caller
from .._partition import band_for, is_worth_a_tally
from .._problems import Fallback, Operand, Plan, Scalar, fill, problem
from .._tensors import Array, as_output
from .arguments import (
    check_same_dtype,
    check_shape,
    checked_eps,
    one_per_row,
    output_view,
    outputs,
    real_array,
    repeated,
    weak_array,
)
from .definition import Definition, operator
from .norms import RMS_EPS as EPS
from .norms import check_rows
from .samples import per_row, sprinkle, stored_as


def _last_axis(x: View, weights: View) -> int:
    check_rows(x, weights=weights)
    return len(x.shape) - 1


def _scalars(x: View, weights: View) -> list[Scalar]:
    type = dtype_name(computing_dtype(x.dtype, weights.dtype))
    return [Scalar("count", type, x.shape[-1]), Scalar("eps", type, argument=0)]


def _plan_forward(options: None, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    (x, weights), (out,) = inputs, outs
    axis, y = _last_axis(x, weights), output_view(out, x.like())
    operands = [Operand("x", "input", x, 0), Operand("w", "input", weights, 1), Operand("y", "output", y, 2)]
    rows = problem("rms_norm.forward", x.shape, operands, scalars=_scalars(x, weights), reduced=(axis,), revisits=True)
    return Plan((y,), (rows,))


def _one_sweep(inputs: tuple[View, ...], dx: View, dw: View) -> Plan:
    """The kernel of dx tallies dw by bands of rows, and a second one adds the bands up."""
    (x, weights, _), length = inputs, dw.size
    band = band_for(x.size // length, length, [x.dtype])
    bands = dense((ceil_div(x.size // length, band), length), computing_dtype(x.dtype, weights.dtype))
    operands = [Operand(name, "input", view, array) for array, (name, view) in enumerate(zip(("x", "w", "dy"), inputs))]
    operands += [Operand("dx", "output", dx, 3), Operand("dw", "tally", dense((length,), bands.dtype), 5)]
    axes = (len(x.shape) - 1,)
    rows = problem("rms_norm.backward", x.shape, operands, scalars=_scalars(x, weights), reduced=axes, revisits=True)
    sums = [Operand("bands", "input", bands, 5), Operand("dw", "result", dw, 4)]
    problems = (rows._replace(band=band), problem("rms_norm.bands", bands.shape, sums, reduced=(0,)))
    return Plan((dx, dw), problems, (bands,), fallback=Fallback(_plan_backward, False))


def _plan_backward(may_tally: bool, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    x, weights, dy = inputs
    axis = _last_axis(x, weights)
    dx, dw = outs[0] or x.like(), outs[1] or weights.like()
    for name, view, model in (("dy", dy, x), ("dx", dx, x), ("dw", dw, weights)):
        check_shape(name, view, model.shape)
        check_same_dtype(name, view, model.dtype)
    if x.size == 0:
        return Plan((dx, dw), (fill(dw, 4, 0),))
    is_along_rows = x.order()[-1] == axis and not any(it.blocks for it in (*inputs, dx))
    if may_tally and is_along_rows and is_worth_a_tally(x.size // dw.size, dw.size):
        return _one_sweep(inputs, dx, dw)

    # dx may overwrite what dw needs, and dw what dx needs, so dw comes first and waits in a temporary.
    factor = dense(one_per_row(x, (axis,)), computing_dtype(x.dtype, weights.dtype))
    waiting, bits = dense(dw.shape, dw.dtype), bits_dtype(dw.dtype)
    source, (count, eps) = Operand("x", "input", x, 0), _scalars(x, weights)
    factors = [Operand("shift", "result", factor, 5), Operand("inverse", "result", factor, 6)]
    known = [source, Operand("dy", "input", dy, 2), *(it._replace(role="input") for it in factors)]
    for_dx = [*known, Operand("w", "input", weights, 1), Operand("dx", "output", dx, 3)]
    copy = [
        Operand("source", "input", waiting._replace(dtype=bits), 7),
        Operand("target", "output", dw._replace(dtype=bits), 4),
    ]
    problems = (
        problem("rms_norm.factors", x.shape, [source, *factors], scalars=[count, eps], reduced=(axis,)),
        problem("rms_norm.dw", x.shape, [*known, Operand("dw", "result", waiting, 7)], reduced=tuple(range(axis))),
        problem("rms_norm.dx", x.shape, for_dx, scalars=[count], reduced=(axis,), revisits=True),
        problem("memory.copy", dw.shape, copy),
    )
    return Plan((dx, dw), problems, (factor, factor, waiting))


def _arguments(x: Any, weights: Any, eps: Any) -> tuple[Array, Array, float]:
    x = real_array("x", x)
    if weights is None:
        weights = repeated(1.0, x.shape[-1:], x.dtype)
    weights = weak_array("weights", weights, computing_dtype(x.dtype))
    return x, weights, checked_eps(eps, computing_dtype(x.dtype, weights.dtype))


def _widened(x: Any, weights: Any, eps: float) -> tuple[Precision, np.ndarray, np.ndarray, np.ndarray]:
    """The normalised rows, the inverse of each row's root, and the weights."""
    x, weights, eps = _arguments(x, weights, eps)
    precision = Precision.above(x.dtype, weights.dtype)
    x = precision.widen(x)
    inverse = 1 / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps)
    return precision, x * inverse, inverse, precision.widen(weights)


def _forward_reference(x: np.ndarray, weights: Any = None, eps: float = EPS, **others: Any) -> list[Expected]:
    precision, unit, _, w = _widened(x, weights, eps)
    return [Expected(unit * w, 10 * precision.eps * abs(unit * w))]


def _backward_reference(x: np.ndarray, weights: Any, dy: Any, eps: float = EPS, **others: Any) -> list[Expected]:
    precision, unit, inverse, w = _widened(x, weights, eps)
    dy, rows = precision.widen(weak_array("dy", dy, x.dtype)), tuple(range(x.ndim - 1))
    shares = dy * w * unit / x.shape[-1]
    dx = (dy * w - unit * shares.sum(-1, keepdims=True)) * inverse
    terms = (abs(dy * w) + abs(unit) * abs(shares).sum(-1, keepdims=True)) * inverse
    allowed = 10 * precision.eps
    return [Expected(dx, allowed * terms), Expected((dy * unit).sum(rows), allowed * abs(dy * unit).sum(rows))]


def _data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    """Rows of x have sizes at which eps rules, and at which squares overflow and underflow."""
    values = random.standard_normal(view.shape)
    if name != "x" or not view.shape:
        return stored_as(values + 0.5, view.dtype)
    far = {"f16": 1e3, "f64": 1e200}.get(dtype_name(view.dtype), 1e25)
    sizes = per_row([1, 1, 30, 1e-3, far, 1 / far], view.shape, len(view.shape) - 1, random)
    return stored_as(sprinkle(values, [0.0, -0.0], 0.02, random) * sizes, view.dtype)


def _forward_arrays(x: View, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"x": x, "weights": dense(x.shape[-1:], x.dtype)}


def _backward_arrays(x: View, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return _forward_arrays(x, arguments) | {"dy": x}


_EXAMPLES: list[dict[str, Any]] = [{"shape": "33x1027", "eps": 0.0}, {"shape": "3x11x256", "dtype": "bf16"}]


@operator(Definition(_forward_arrays, _forward_reference, _data, _EXAMPLES))
def rms_norm(
    caller: Caller, x: Any, weights: Any = None, eps: float = EPS, *, out: Any = None, device: str | None = None
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weights`, with the mean and the weights along the last axis. None is ones."""
    x, weights, eps = _arguments(x, weights, eps)
    return caller.call(_plan_forward, None, (x, weights), (as_output(out),), device, (eps,))[0]


@operator(Definition(_backward_arrays, _backward_reference, _data, _EXAMPLES, ("dx", "dw")))
def rms_norm_backward(
    caller: Caller, x: Any, weights: Any, dy: Any, eps: float = EPS, *, out: Any = None, device: str | None = None
) -> tuple[Any, Any]:
    """The gradients `(dx, dw)` of `rms_norm`. `out` is a pair."""
    x, weights, eps = _arguments(x, weights, eps)
    inputs = x, weights, weak_array("dy", dy, x.dtype)
    dx, dw = caller.call(_plan_backward, True, inputs, outputs(out, 2), device, (eps,))
    return dx, dw
