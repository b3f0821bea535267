"""The ops with opgen's arguments. torch's `dim` and `keepdim` may stand for `axis` and `keepdims`."""

from typing import Any

import torch
from torch import Tensor

from opgen_runtime._ops import MAX_RANK

from . import _gradients  # noqa: F401
from . import _ops as ops


def _axis(axis: int, dim: int | None) -> int:
    return axis if dim is None else dim


def _along(op: Any, axis: int, *tensors: Tensor) -> Tensor:
    """To torch, a scalar is a row of one."""
    return op(*tensors, axis) if tensors[0].ndim else op(*(it.reshape(1) for it in tensors), axis).reshape(())


def _tensor(value: Tensor | float, x: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.full((), value, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)


def softmax(x: Tensor, axis: int = -1, *, dim: int | None = None) -> Tensor:
    return _along(ops.softmax, _axis(axis, dim), x)


def log_softmax(x: Tensor, axis: int = -1, *, dim: int | None = None) -> Tensor:
    return _along(ops.log_softmax, _axis(axis, dim), x)


def softmax_backward(y: Tensor, dy: Tensor, axis: int = -1, *, dim: int | None = None) -> Tensor:
    return _along(ops.softmax_backward, _axis(axis, dim), y, dy)


def log_softmax_backward(y: Tensor, dy: Tensor, axis: int = -1, *, dim: int | None = None) -> Tensor:
    return _along(ops.log_softmax_backward, _axis(axis, dim), y, dy)


def prelu(x: Tensor, weights: Tensor | float) -> Tensor:
    weights = _tensor(weights, x)
    if x.ndim > MAX_RANK and weights.ndim <= 1:
        return ops.prelu(x.flatten(2), weights).reshape(x.shape)
    return ops.prelu(x, weights)


def prelu_backward(x: Tensor, weights: Tensor | float, dy: Tensor) -> tuple[Tensor, Tensor]:
    return ops.prelu_backward(x, _tensor(weights, x), dy)


def soft_margin_loss(x: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """As in torch, `target` may have another type and is broadcast to `x`, whose type the loss has."""
    if target.shape != x.shape:
        target = target.expand_as(x)
    if target.dtype == x.dtype or torch.is_autocast_enabled(x.device.type):
        return ops.soft_margin_loss(x, target if target.is_floating_point() else target.to(x.dtype), reduction)
    common = torch.promote_types(x.dtype, target.dtype)
    return ops.soft_margin_loss(x.to(common), target.to(common), reduction).to(x.dtype)


def soft_margin_loss_backward(x: Tensor, target: Tensor, dy: Tensor | float, reduction: str = "mean") -> Tensor:
    return ops.soft_margin_loss_backward(x, target, _tensor(dy, x), reduction)


def max(
    x: Tensor, axis: int = -1, keepdims: bool = False, *, dim: int | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return ops.max(x, _axis(axis, dim), keepdims or keepdim)


def min(
    x: Tensor, axis: int = -1, keepdims: bool = False, *, dim: int | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return ops.min(x, _axis(axis, dim), keepdims or keepdim)


def argmax(
    x: Tensor, axis: int = -1, keepdims: bool = False, *, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    return ops.argmax(x, _axis(axis, dim), keepdims or keepdim)


def argmin(
    x: Tensor, axis: int = -1, keepdims: bool = False, *, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    return ops.argmin(x, _axis(axis, dim), keepdims or keepdim)
