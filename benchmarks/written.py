"""Each case of a benchmark set as a user would write it for `opgen.fuse`, in plain NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opgen_runtime._arrays import parse_dtype
from opgen_runtime._ops.cases import Case


def _of_floats(case: Case) -> Callable[..., Any]:
    axis, reduction = case.arguments.get("axis", -1), case.arguments.get("reduction", "mean")

    def softmax(x: Any) -> Any:
        terms = np.exp(x - x.max(axis, keepdims=True))
        return terms / terms.sum(axis, keepdims=True)

    def log_softmax(x: Any) -> Any:
        shifted = x - x.max(axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))

    def per_channel(x: Any, weights: Any) -> Any:
        return weights.reshape(1, -1, *[1] * (x.ndim - 2))

    def prelu_backward(x: Any, weights: Any, dy: Any) -> Any:
        slopes = per_channel(x, weights)
        shared = tuple(at for at, extent in enumerate(slopes.shape) if extent == 1)
        return np.where(x > 0, dy, slopes * dy), np.where(x > 0, 0, x * dy).sum(shared).reshape(weights.shape)

    def soft_margin_loss(x: Any, target: Any) -> Any:
        losses = np.logaddexp(0, -(x * target))
        return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()

    def soft_margin_loss_backward(x: Any, target: Any, dy: Any) -> Any:
        return -target / (1 + np.exp(x * target)) * (dy / x.size if reduction == "mean" else dy)

    return {  # type: ignore[return-value]
        "softmax": softmax,
        "log_softmax": log_softmax,
        "softmax_backward": lambda y, dy: y * (dy - (dy * y).sum(axis, keepdims=True)),
        "log_softmax_backward": lambda y, dy: dy - np.exp(y) * dy.sum(axis, keepdims=True),
        "prelu": lambda x, weights: np.where(x > 0, x, per_channel(x, weights) * x),
        "prelu_backward": prelu_backward,
        "soft_margin_loss": soft_margin_loss,
        "soft_margin_loss_backward": soft_margin_loss_backward,
        "argmax": lambda x: x.argmax(axis),
        "argmin": lambda x: x.argmin(axis),
        "max": lambda x: (x.max(axis), x.argmax(axis)),
        "min": lambda x: (x.min(axis), x.argmin(axis)),
    }[case.op]


def written(case: Case) -> Callable[..., Any]:
    """A function of `operands`. NumPy widens bf16 beside a Python float, so float results get the input's type."""
    function = case.arguments["function"] if case.op == "transform" else _of_floats(case)
    dtype = parse_dtype(case.arguments.get("dtype", case.first.dtype))

    def typed(result: Any) -> Any:
        return result if result.dtype in (dtype, np.int64) else result.astype(dtype)

    def whole(*arrays: Any) -> Any:
        results = function(*arrays)
        return tuple(map(typed, results)) if isinstance(results, tuple) else typed(results)

    return whole


def operands(arguments: dict[str, Any]) -> list[Any]:
    """Of a case's arguments, those that its written function takes."""
    return [
        *arguments.get("inputs", ()),
        *(arguments[it] for it in ("x", "y", "weights", "target", "dy") if it in arguments),
    ]
