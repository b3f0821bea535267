"""The ops' gradients. First derivatives are our kernels.

For a second one, torch differentiates the first as stated here. So it needs no further kernel from a bundle.
"""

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


def differentiated_by_torch(op: ops.Op) -> Callable:
    """Register the gradient of a torch function that computes the same as the op, from all but its last argument."""

    def register(function: Callable[..., Any]) -> Callable:
        @gradient(op)
        def backward(needed: tuple, *saved: Any) -> tuple:
            arguments, incoming = saved[: op.arity - 1], saved[op.arity :]
            is_nested = torch.is_grad_enabled()
            with torch.enable_grad():
                # Each gets a variable of its own, since they may be one tensor, or depend on each other.
                arguments = tuple(_variable(it) if isinstance(it, Tensor) else it for it in arguments)
                results, variables = function(*arguments), [it for it in arguments if isinstance(it, Tensor)]
            return torch.autograd.grad(results, variables, incoming, create_graph=is_nested)

        return function

    return register


def _variable(x: Tensor) -> Tensor:
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


@gradient(ops.softmax, saves=lambda inputs, y: (y, *inputs[1:]))
def _softmax(needed: tuple, y: Tensor, axis: int, source: str, g: Tensor) -> tuple:
    return (ops.softmax_backward(y, g, axis, source),)


@gradient(ops.log_softmax, saves=lambda inputs, y: (y, *inputs[1:]))
def _log_softmax(needed: tuple, y: Tensor, axis: int, source: str, g: Tensor) -> tuple:
    return (ops.log_softmax_backward(y, g, axis, source),)


@differentiated_by_torch(ops.softmax_backward)
def _softmax_backward(y: Tensor, dy: Tensor, axis: int) -> Tensor:
    return y * (dy - (dy * y).sum(axis, keepdim=True))


@differentiated_by_torch(ops.log_softmax_backward)
def _log_softmax_backward(y: Tensor, dy: Tensor, axis: int) -> Tensor:
    return dy - y.exp() * dy.sum(axis, keepdim=True)


@gradient(ops.prelu)
def _prelu(needed: tuple, x: Tensor, weights: Tensor, source: str, g: Tensor) -> tuple:
    return ops.prelu_backward(x, weights, g, source)


@differentiated_by_torch(ops.prelu_backward)
def _prelu_backward(x: Tensor, weights: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    shape = weights.shape
    if weights.ndim == 1 and x.ndim != 1:
        shape = (*shape, *[1] * (x.ndim - 2)) if x.ndim else ()
    dw = torch.where(x > 0, 0, dy * x).sum_to_size(shape)
    return torch.where(x > 0, dy, dy * weights.reshape(shape)), dw.reshape(weights.shape)


@gradient(ops.soft_margin_loss)
def _soft_margin_loss(needed: tuple, x: Tensor, target: Tensor, reduction: str, source: str, g: Tensor) -> tuple:
    # The loss is symmetric in its two arguments.
    pairs = (x, target), (target, x)
    return tuple(
        ops.soft_margin_loss_backward(*it, g, reduction, source) if need else None for it, need in zip(pairs, needed)
    )


@differentiated_by_torch(ops.soft_margin_loss_backward)
def _soft_margin_loss_backward(x: Tensor, target: Tensor, dy: Tensor, reduction: str) -> Tensor:
    # torch's slope of a plain sigmoid cancels to 0 where that is near 1.
    dx = -target * torch.nn.functional.logsigmoid(-x * target).exp() * (dy.reshape(()) if dy.numel() == 1 else dy)
    return dx / x.numel() if reduction == "mean" else dx


@gradient(ops.max, ops.min, saves=lambda inputs, output: (output[1], inputs[0].shape, *inputs[1:]))
def _extreme(
    needed: tuple, index: Tensor, shape: tuple, axis: int, keepdims: bool, source: str, g: Tensor, _: Tensor
) -> tuple:
    if not keepdims:
        index, g = index.unsqueeze(axis), g.unsqueeze(axis)
    return (g.new_zeros(shape).scatter(axis, index, g),)
