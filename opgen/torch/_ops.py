"""The custom ops. Each is written as the function that allocates its outputs.

That function is the op's shape function and also supplies `out=` to the real call, so the two agree on strides.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import opgen
from opgen_runtime._ops import check_axis

# A call blocks on the stream, which the capture of a CUDA graph does not allow.
TAGS = (torch.Tag.cudagraph_unsafe,)


def refuse_forward_mode() -> None:
    """torch would take a custom op's tangent to be zero, and say nothing."""
    if torch.autograd.forward_ad._current_level >= 0:
        raise opgen.Unimplemented("opgen.torch has no forward-mode differentiation")


def _custom_op(allocate: Callable[..., Any]) -> Any:
    function, names = getattr(opgen, allocate.__name__), list(inspect.signature(allocate).parameters)

    def run(*arguments: Any) -> Any:
        refuse_forward_mode()
        out = allocate(*arguments)
        with torch.no_grad():
            function(**dict(zip(names, arguments)), out=out)
        return out

    schema = torch.library.infer_schema(allocate, mutates_args=())
    op = torch.library.custom_op(f"opgen::{allocate.__name__}", run, mutates_args=(), schema=schema, tags=TAGS)
    op.register_fake(allocate)
    return op


@_custom_op
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return torch.empty_like(x)


@_custom_op
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return torch.empty_like(x)


@_custom_op
def softmax_backward(y: Tensor, dy: Tensor, axis: int = -1) -> Tensor:
    return torch.empty_like(y)


@_custom_op
def log_softmax_backward(y: Tensor, dy: Tensor, axis: int = -1) -> Tensor:
    return torch.empty_like(y)


@_custom_op
def prelu(x: Tensor, weights: Tensor) -> Tensor:
    return torch.empty_like(x)


@_custom_op
def prelu_backward(x: Tensor, weights: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(weights)


@_custom_op
def soft_margin_loss(x: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return torch.empty_like(x) if reduction == "none" else x.new_empty(())


@_custom_op
def soft_margin_loss_backward(x: Tensor, target: Tensor, dy: Tensor, reduction: str = "mean") -> Tensor:
    return torch.empty_like(x)


def _one_per_row(x: Tensor, axis: int, keepdims: bool, dtype: torch.dtype) -> Tensor:
    axis = check_axis(axis, x.shape)
    return x.new_empty((*x.shape[:axis], *[1] * keepdims, *x.shape[axis + 1 :]), dtype=dtype)


@_custom_op
def max(x: Tensor, axis: int = -1, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    return _one_per_row(x, axis, keepdims, x.dtype), _one_per_row(x, axis, keepdims, torch.int64)


@_custom_op
def min(x: Tensor, axis: int = -1, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    return _one_per_row(x, axis, keepdims, x.dtype), _one_per_row(x, axis, keepdims, torch.int64)


@_custom_op
def argmax(x: Tensor, axis: int = -1, keepdims: bool = False) -> Tensor:
    return _one_per_row(x, axis, keepdims, torch.int64)


@_custom_op
def argmin(x: Tensor, axis: int = -1, keepdims: bool = False) -> Tensor:
    return _one_per_row(x, axis, keepdims, torch.int64)


# Where autocast runs torch's own versions in f32.
for _op, _device in ((softmax, "cuda"), (log_softmax, "cuda"), (soft_margin_loss, "cuda"), (soft_margin_loss, "cpu")):
    _op.register_autocast(_device, torch.float32)
