"""Layer normalisation over the last axis, forward and backward. `norms` has the arithmetic."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays import View, computing_dtype, dense, dtype_name, is_float
from .._graph import Expected, Precision
from .._launch import Caller
from .._tensors import Array, as_output
from . import norms
from .arguments import check_same_dtype, checked_eps, outputs, real_array, repeated, weak_array
from .definition import Definition, operator
from .norms import LAYER_EPS as EPS
from .on_graph import Given, call_on_graph
from .samples import per_row, sprinkle, stored_as

_SETTINGS = (("eps", Given(0)),)


def _arguments(x: Any, weights: Any, bias: Any) -> tuple[Array, Array, Array]:
    """One that is left out takes the other's type, so that the kernels for both serve."""
    x = real_array("x", x)
    if weights is not None:
        weights = weak_array("weights", weights, computing_dtype(x.dtype))
    if bias is not None:
        bias = weak_array("bias", bias, computing_dtype(x.dtype))
    if weights is None:
        weights = repeated(1.0, x.shape[-1:], bias.dtype if bias is not None and is_float(bias.dtype) else x.dtype)
    return x, weights, repeated(-0.0, x.shape[-1:], weights.dtype) if bias is None else bias


def _mean(rows: np.ndarray) -> np.ndarray:
    return rows.sum(-1, keepdims=True) / rows.shape[-1]


def _normalised(precision: Precision, x: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows with mean 0 and variance 1, the magnitudes of their terms, and the inverse of each row's root.

    This is stricter than the accuracy rule: a constant row has no error, and the mean counts as a term only where
    `x` is narrower than the computing type.
    """
    is_narrow, x = x.itemsize < (4 if precision.dtype == np.float64 else 8), precision.widen(x)
    gaps = x - x[..., :1]
    gaps -= _mean(gaps)
    inverse = 1 / np.sqrt(_mean(gaps * gaps) + eps)
    least, mean = precision.underflow / precision.eps / 4, abs(_mean(x))
    terms = abs(gaps) + _mean(abs(gaps)) + least + mean * (1 if is_narrow else precision.eps)
    terms += abs(gaps) * np.fmin(precision.eps * mean * inverse, 1e4) ** 2
    return gaps * inverse, terms * inverse * (gaps != 0).any(-1, keepdims=True), inverse


def _forward_reference(
    x: np.ndarray, weights: Any = None, bias: Any = None, eps: float = EPS, **others: Any
) -> list[Expected]:
    given: Any = _arguments(x, weights, bias)
    precision = Precision.above(*(it.dtype for it in given))
    (unit, terms, _), w, b = _normalised(precision, x, eps), *map(precision.widen, given[1:])
    return [Expected(unit * w + b, 10 * precision.eps * (terms * abs(w) + (terms > 0) * abs(b)))]


def _backward_reference(x: np.ndarray, weights: Any, dy: Any, eps: float = EPS, **others: Any) -> list[Expected]:
    weights = _arguments(x, weights, None)[1]
    precision = Precision.above(x.dtype, weights.dtype)
    (unit, terms, inverse), dy = _normalised(precision, x, eps), precision.widen(weak_array("dy", dy, x.dtype))
    g, columns, allowed = dy * precision.widen(weights), tuple(range(x.ndim - 1)), 10 * precision.eps
    dx = g - _mean(g) - unit * _mean(g * unit)
    sizes = abs(g) + _mean(abs(g)) + terms * _mean(abs(g * unit)) + abs(unit) * _mean(abs(g) * terms)
    return [
        Expected(dx * inverse, allowed * sizes * inverse),
        Expected((dy * unit).sum(columns), allowed * (abs(dy) * terms).sum(columns)),
        Expected(dy.sum(columns), allowed * abs(dy).sum(columns)),
    ]


def _data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    """Rows of x lie near 0 or far from it, or are constant, and have sizes at which sums overflow and underflow."""
    values = random.standard_normal(view.shape)
    if name != "x" or not view.shape:
        return stored_as(values + 0.5, view.dtype)

    def each(*choices: float) -> np.ndarray:
        return per_row([*choices], view.shape, len(view.shape) - 1, random)

    far, offset = {"f16": (1e3, 30), "bf16": (1e30, 30), "f64": (1e290, 1e12)}.get(dtype_name(view.dtype), (1e30, 1e6))
    is_spread = each(1, 1, 1, 1, 1, arguments.get("eps") == 0)
    values = sprinkle(values, [0.0, -0.0, 20], 0.02, random) * is_spread + each(0, 0, 0.7, -offset / 3, offset)
    return stored_as(values * each(1, 1, 1, 30, 1e-3, far, 1 / far), view.dtype)


def _forward_arrays(x: View, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"x": x} | dict.fromkeys(("weights", "bias"), dense(x.shape[-1:], x.dtype))


def _backward_arrays(x: View, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"x": x, "weights": dense(x.shape[-1:], x.dtype), "dy": x}


_EXAMPLES: list[dict[str, Any]] = [{"shape": "33x1027"}, {"shape": "3x11x256", "dtype": "bf16"}]


@operator(Definition(_forward_arrays, _forward_reference, _data, _EXAMPLES))
def layer_norm(
    caller: Caller,
    x: Any,
    weights: Any = None,
    bias: Any = None,
    eps: float = EPS,
    *,
    out: Any = None,
    device: str | None = None,
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weights + bias`, all along the last axis. None is ones, or zeros."""
    x, weights, bias = inputs = _arguments(x, weights, bias)
    eps = checked_eps(eps, computing_dtype(x.dtype, weights.dtype, bias.dtype))
    return call_on_graph(caller, norms.layer_norm, _SETTINGS, inputs, (as_output(out),), device, (eps,))[0]


@operator(Definition(_backward_arrays, _backward_reference, _data, _EXAMPLES, ("dx", "dw", "db")))
def layer_norm_backward(
    caller: Caller, x: Any, weights: Any, dy: Any, eps: float = EPS, *, out: Any = None, device: str | None = None
) -> tuple[Any, Any, Any]:
    """The gradients `(dx, dw, db)` of `layer_norm`. `out` is a tuple of three."""
    x, weights, _ = _arguments(x, weights, None)
    dy, eps = weak_array("dy", dy, x.dtype), checked_eps(eps, computing_dtype(x.dtype, weights.dtype))
    check_same_dtype("dy", dy, x.dtype)
    function, inputs = norms.layer_norm_backward, (x, weights, dy)
    dx, dw, db = call_on_graph(caller, function, _SETTINGS, inputs, outputs(out, 3), device, (eps,))
    return dx, dw, db
