"""The ops' gradients. First derivatives are our kernels; second ones are written in torch, and so have their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _ops as ops


def gradient(*custom_ops: ops.Op, saves: Callable[[tuple, Any], tuple] = lambda inputs, output: inputs) -> Callable:
    """Register a function of (which inputs need a gradient, what was saved, the outputs' gradients).

    It returns the gradients of the op's tensors, which come before its other arguments.
    """

    def setup(ctx: Any, inputs: tuple, output: Any) -> None:
        saved = saves(inputs, output)
        ctx.save_for_backward(*(it for it in saved if isinstance(it, Tensor)))
        ctx.options = [it for it in saved if not isinstance(it, Tensor)]

    def register(function: Callable[..., tuple]) -> Callable:
        def backward(ctx: Any, *incoming: Tensor) -> tuple:
            gradients = function(ctx.needs_input_grad, *ctx.saved_tensors, *ctx.options, *incoming)
            return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

        for op in custom_ops:
            op.register_autograd(backward, setup)
        return function

    return register


@gradient(ops.softmax, saves=lambda inputs, y: (y, *inputs[1:]))
def _softmax(needed: tuple, y: Tensor, axis: int, source: str, g: Tensor) -> tuple:
    return (ops.softmax_backward(y, g, axis, source),)


@gradient(ops.log_softmax, saves=lambda inputs, y: (y, *inputs[1:]))
def _log_softmax(needed: tuple, y: Tensor, axis: int, source: str, g: Tensor) -> tuple:
    return (ops.log_softmax_backward(y, g, axis, source),)


@gradient(ops.softmax_backward)
def _softmax_backward(needed: tuple, y: Tensor, dy: Tensor, axis: int, source: str, g: Tensor) -> tuple:
    by_y = g * (dy - (dy * y).sum(axis, keepdim=True)) - dy * (g * y).sum(axis, keepdim=True)
    return by_y, ops.softmax_backward(y, g, axis, source)


@gradient(ops.log_softmax_backward)
def _log_softmax_backward(needed: tuple, y: Tensor, dy: Tensor, axis: int, source: str, g: Tensor) -> tuple:
    weighted = g * y.exp()
    return -weighted * dy.sum(axis, keepdim=True), g - weighted.sum(axis, keepdim=True)


@gradient(ops.prelu)
def _prelu(needed: tuple, x: Tensor, weights: Tensor, source: str, g: Tensor) -> tuple:
    return ops.prelu_backward(x, weights, g, source)


@gradient(ops.prelu_backward)
def _prelu_backward(
    needed: tuple, x: Tensor, weights: Tensor, dy: Tensor, source: str, g_dx: Tensor, g_dw: Tensor
) -> tuple:
    shape = weights.shape
    if weights.ndim == 1 and x.ndim != 1:
        shape = (*shape, *[1] * (x.ndim - 2)) if x.ndim else ()
    w, g_dw, positive = weights.reshape(shape), g_dw.reshape(shape), x > 0
    by_weights = torch.where(positive, 0, g_dx * dy).sum_to_size(shape).reshape(weights.shape)
    return torch.where(positive, 0, g_dw * dy), by_weights, torch.where(positive, g_dx, w * g_dx + x * g_dw)


@gradient(ops.soft_margin_loss)
def _soft_margin_loss(needed: tuple, x: Tensor, target: Tensor, reduction: str, source: str, g: Tensor) -> tuple:
    # The loss is symmetric in its two arguments.
    pairs = (x, target), (target, x)
    return tuple(
        ops.soft_margin_loss_backward(*it, g, reduction, source) if need else None for it, need in zip(pairs, needed)
    )


@gradient(ops.soft_margin_loss_backward)
def _soft_margin_loss_backward(
    needed: tuple, x: Tensor, target: Tensor, dy: Tensor, reduction: str, source: str, g: Tensor
) -> tuple:
    margin, g = x * target, g / x.numel() if reduction == "mean" else g
    slope, scaled = torch.sigmoid(-margin), g * (dy.reshape(()) if dy.numel() == 1 else dy)
    curvature, by_dy = slope * torch.sigmoid(margin), -g * target * slope
    by_dy = by_dy.sum().reshape(dy.shape) if dy.numel() == 1 else by_dy
    return scaled * target * target * curvature, scaled * (margin * curvature - slope), by_dy


@gradient(ops.max, ops.min, saves=lambda inputs, output: (output[1], inputs[0].shape, *inputs[1:]))
def _extreme(
    needed: tuple, index: Tensor, shape: tuple, axis: int, keepdims: bool, source: str, g: Tensor, _: Tensor
) -> tuple:
    if not keepdims:
        index, g = index.unsqueeze(axis), g.unsqueeze(axis)
    return (g.new_zeros(shape).scatter(axis, index, g),)
