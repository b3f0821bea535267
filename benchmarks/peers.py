"""Each operator as a user of PyTorch or NumPy would write it."""

import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from opgen_runtime._arrays.dtypes import parse_dtype
from opgen_runtime._ops.cases import Case

aten = torch.ops.aten
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def backend_named(name: str) -> Any:
    """For torch.compile, which knows opgen's by name only if that is installed."""
    return pkgutil.resolve_name("opgen_runtime.torch._backend:compile_graph") if name == "opgen" else name


def _function_name(case: Case) -> str:
    return str(case.entry()["function"]).rpartition(":")[2]


def _torch_prelu_backward(x: torch.Tensor, weights: torch.Tensor, dy: torch.Tensor) -> tuple:
    """What autograd runs: one kernel for both gradients, then a sum."""
    shaped = weights.view(1, -1, *[1] * (x.ndim - 2))
    dx, dw = aten._prelu_kernel_backward(dy, x, shaped)
    return dx, dw.sum_to_size(shaped.shape).view(-1)


def torch_peer(case: Case) -> Callable[..., Any]:
    """A function of the case's arrays, in order."""
    given = case.arguments
    axis, reduction = given.get("axis", -1), given.get("reduction", "mean")
    if case.op == "transform":
        widened = torch_dtype(parse_dtype(given.get("dtype", case.first.dtype)))
        return {
            "add_5": (lambda x: x.to(widened).add_(5)) if "dtype" in given else lambda x: x + 5,
            "add": lambda a, b: a + b,
            "silu_mul": lambda a, b: functional.silu(a) * b,
        }[_function_name(case)]
    if case.op == "soft_margin_loss_backward":
        return lambda x, t, dy: aten.soft_margin_loss_backward(dy, x, t, _REDUCTIONS[reduction])
    return {
        "softmax": lambda x: torch.softmax(x, axis),
        "log_softmax": lambda x: torch.log_softmax(x, axis),
        "softmax_backward": lambda y, dy: aten._softmax_backward_data(dy, y, axis, y.dtype),
        "log_softmax_backward": lambda y, dy: aten._log_softmax_backward_data(dy, y, axis, y.dtype),
        "prelu": lambda x, weights: functional.prelu(x, weights),
        "prelu_backward": _torch_prelu_backward,
        "soft_margin_loss": lambda x, t: functional.soft_margin_loss(x, t, reduction=reduction),
        "argmax": lambda x: torch.argmax(x, axis),
        "argmin": lambda x: torch.argmin(x, axis),
        "max": lambda x: tuple(torch.max(x, axis)),
        "min": lambda x: tuple(torch.min(x, axis)),
    }[case.op]


def numpy_peer(case: Case) -> Callable[..., Any]:
    """NumPy has no fused operators, and its f16 and bf16 arithmetic is slower than going through f32."""
    given = case.arguments
    axis, reduction, dtype = given.get("axis", -1), given.get("reduction", "mean"), case.first.dtype

    def per_channel(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return w.reshape(1, -1, *[1] * (x.ndim - 2))

    def softmax(x: np.ndarray) -> np.ndarray:
        y = x - x.max(axis, keepdims=True)
        return np.divide(np.exp(y, out=y), y.sum(axis, keepdims=True), out=y)

    def log_softmax(x: np.ndarray) -> np.ndarray:
        y = x - x.max(axis, keepdims=True)
        return np.subtract(y, np.log(np.exp(y).sum(axis, keepdims=True)), out=y)

    def prelu_backward(x: np.ndarray, w: np.ndarray, dy: np.ndarray) -> tuple:
        shared = tuple(at for at, extent in enumerate(per_channel(x, w).shape) if extent == 1)
        return np.where(x > 0, dy, per_channel(x, w) * dy), (np.minimum(x, 0) * dy).sum(shared).reshape(-1)

    def extreme(x: np.ndarray) -> tuple:
        return getattr(x, case.op)(axis), getattr(x, f"arg{case.op}")(axis)

    reduce = {"none": lambda loss: loss, "sum": np.sum, "mean": np.mean}[reduction]
    share = 1 / case.first.size if reduction == "mean" else 1
    function: Callable[..., Any] = {  # type: ignore[assignment]
        "softmax": softmax,
        "log_softmax": log_softmax,
        "softmax_backward": lambda y, dy: y * (dy - (dy * y).sum(axis, keepdims=True)),
        "log_softmax_backward": lambda y, dy: dy - np.exp(y) * dy.sum(axis, keepdims=True),
        "prelu": lambda x, w: np.where(x > 0, x, per_channel(x, w) * x),
        "prelu_backward": prelu_backward,
        "soft_margin_loss": lambda x, t: reduce(np.log1p(np.exp(-x * t))),
        "soft_margin_loss_backward": lambda x, t, dy: -t / (np.exp(x * t) + 1) * (dy * share),
        "argmax": lambda x: x.argmax(axis),
        "argmin": lambda x: x.argmin(axis),
        "max": extreme,
        "min": extreme,
        "add_5": lambda x: np.add(x, 5, dtype=parse_dtype(given.get("dtype", x.dtype))),
        "add": np.add,
        "silu_mul": lambda a, b: a / (1 + np.exp(-a)) * b,
    }[_function_name(case) if case.op == "transform" else case.op]
    if dtype.itemsize > 2 or dtype.kind in "iu":
        return function

    def by_way_of_f32(*arrays: np.ndarray) -> Any:
        results = function(*(array.astype(np.float32) for array in arrays))
        results = results if isinstance(results, tuple) else (results,)
        return tuple(it.astype(dtype) if it.dtype.kind == "f" else it for it in results)

    return by_way_of_f32
