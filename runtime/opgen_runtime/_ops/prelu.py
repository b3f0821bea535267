"""PReLU, forward and backward."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import FLOATS, Shape, View, check_dtype, computing_dtype, dense, shape_text
from .._errors import InvalidArgument, Unimplemented
from .._graph import Expected, Precision
from .._launch import Caller
from .._problems import Operand, Plan, fill, problem
from .._tensors import as_output
from .arguments import check_same_dtype, check_shape, outputs, real_array, weak_array
from .definition import Definition, operator
from .samples import sprinkle, stored_as

TYPES = (*FLOATS, "s32", "s8", "u8")
MAX_RANK = 5


def missing_axes(weights: Shape, x: Shape) -> list[int]:
    """The axes to insert so that the weights have the rank of `x`."""
    if len(x) > MAX_RANK:
        raise InvalidArgument(f"PReLU takes at most {MAX_RANK} axes, not {len(x)}")
    if len(weights) == len(x) and all(a in (1, b) for a, b in zip(weights, x)):
        return []
    if not weights:
        return list(range(len(x)))
    if len(weights) == 1 and len(x) > 1 and weights[0] in (1, x[1]):
        return [0, *range(2, len(x))]
    raise InvalidArgument(
        f"weights of shape {shape_text(weights)} do not fit x of shape {shape_text(x)}: give a scalar, "
        "one weight for each index of axis 1, or the rank of x with each extent equal or 1"
    )


def _aligned(weights: View, x: View) -> View:
    if not x.shape and weights.shape == (1,):
        return weights._replace(shape=(), strides=(), blocks=())
    for axis in missing_axes(weights.shape, x.shape):
        weights = weights.with_axis(axis)
    return weights


def _check(x: View, weights: View, like_x: Mapping[str, View | None], dw: View | None = None) -> None:
    """Invalid arguments are reported before unimplemented ones."""
    pairs = [(name, view, x) for name, view in like_x.items() if view] + [("dw", dw, weights)] * bool(dw)
    _aligned(weights, x)
    for name, view, model in pairs:
        check_shape(name, view or model, model.shape)
    check_dtype("x", x.dtype, TYPES)
    check_dtype("weights", weights.dtype, TYPES)
    for name, view, model in pairs:
        check_same_dtype(name, view or model, model.dtype, Unimplemented)


def _plan_forward(options: None, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    (x, weights), (out,) = inputs, outs
    _check(x, weights, {"out": out})
    y = out or x.like()
    operands = [
        Operand("x", "input", x, 0),
        Operand("w", "input", _aligned(weights, x), 1),
        Operand("y", "output", y, 2),
    ]
    return Plan((y,), (problem("prelu.forward", x.shape, operands, light=True),))


def _plan_backward(options: None, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    x, weights, dy = inputs
    _check(x, weights, {"dy": dy, "dx": outs[0]}, outs[1])
    dx, dw = outs[0] or dy.like(), outs[1] or weights.like()
    if x.size == 0:
        return Plan((dx, dw), (fill(dw, 4, 0),))
    w = _aligned(weights, x)
    operands = [
        Operand("x", "input", x, 0),
        Operand("w", "input", w, 1),
        Operand("dy", "input", dy, 2),
        Operand("dx", "output", dx, 3),
        Operand("dw", "result", _aligned(dw, x), 4),
    ]
    shared = tuple(axis for axis, extent in enumerate(w.shape) if extent == 1)
    return Plan((dx, dw), (problem("prelu.backward", x.shape, operands, reduced=shared),))


def _widened(x: np.ndarray, weights: Any) -> tuple[Precision, np.ndarray, np.ndarray]:
    weights = np.asarray(weak_array("weights", weights, computing_dtype(x.dtype)))
    precision = Precision.above(x.dtype, weights.dtype)
    shape = _aligned(dense(weights.shape, weights.dtype), dense(x.shape, x.dtype)).shape
    return precision, precision.widen(x), precision.widen(weights).reshape(shape)


def _product(value: np.ndarray, precision: Precision) -> Expected:
    """A conversion of each factor and one multiplication."""
    return Expected(value, 2 * precision.eps * abs(value))


def _forward_reference(x: np.ndarray, weights: Any, **others: Any) -> list[Expected]:
    precision, x, w = _widened(x, weights)
    return [_product(np.where(x > 0, x, w * x), precision)]


def _backward_reference(x: np.ndarray, weights: Any, dy: np.ndarray, **others: Any) -> list[Expected]:
    precision, x, w = _widened(x, weights)
    dy, shared = precision.widen(dy), tuple(axis for axis, extent in enumerate(w.shape) if extent == 1)
    terms = np.where(x > 0, 0, x * dy)
    dw, magnitude = (np.sum(it, shared).reshape(np.shape(weights)) for it in (terms, abs(terms)))
    return [_product(np.where(x > 0, dy, w * dy), precision), Expected(dw, 10 * precision.eps * magnitude)]


def _data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    values = random.standard_normal(view.shape) * (1 if view.dtype.kind not in "iu" else 3 if name == "weights" else 20)
    return stored_as(sprinkle(values + 0.5 * (name == "dy"), [0.0, -0.0], 0.1 * (name == "x"), random), view.dtype)


def _definition(backward: bool, examples: Sequence[Mapping[str, Any]]) -> Definition:
    def arrays(x: View, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"x": x, "weights": dense(x.shape[1:2], x.dtype)} | ({"dy": x} if backward else {})

    reference = _backward_reference if backward else _forward_reference
    return Definition(arrays, reference, _data, examples, ("dx", "dw") * backward, sums=backward)


@operator(
    _definition(
        backward=False, examples=[{"shape": "4x16x9x9"}, {"shape": "3x24x5x7", "dtype": "bf16", "layout": "nhwc"}]
    )
)
def prelu(caller: Caller, x: Any, weights: Any, *, out: Any = None, device: str | None = None) -> Any:
    """`x` where it is positive, else `weights * x`. One-dimensional weights run along axis 1."""
    x = real_array("x", x)
    return caller.call(
        _plan_forward, None, (x, weak_array("weights", weights, computing_dtype(x.dtype))), (as_output(out),), device
    )[0]


@operator(
    _definition(
        backward=True,
        examples=[
            {"shape": "4x16x9x9"},
            {"shape": "3x24x5x7", "dtype": "f16", "layout": "nhwc"},
            {"shape": "7x5x10001", "weights": "1x1x1"},
        ],
    )
)
def prelu_backward(
    caller: Caller, x: Any, weights: Any, dy: Any, *, out: Any = None, device: str | None = None
) -> tuple[Any, Any]:
    """The gradients `(dx, dw)` of `prelu`, in one pass. `out` is a pair."""
    x = real_array("x", x)
    inputs = x, weak_array("weights", weights, computing_dtype(x.dtype)), weak_array("dy", dy, x.dtype)
    dx, dw = caller.call(_plan_backward, None, inputs, outputs(out, 2), device)
    return dx, dw
