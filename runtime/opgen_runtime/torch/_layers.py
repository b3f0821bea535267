"""The custom ops of the norms, cross-entropy, top-k and running sums, with their gradients.

A second derivative is the fused gradient of the NumPy function that states the first.
"""

from typing import Any

import torch
from torch import Tensor

from .._errors import Unimplemented
from .._ops import INLINED, check_axis
from ._fuse import gradients_of
from ._gradients import gradient
from ._ops import Op


@Op
def rms_norm(x: Tensor, weights: Tensor, eps: float = 1e-6, source: str = "") -> Tensor:
    return torch.empty_like(x)


@Op
def rms_norm_backward(
    x: Tensor, weights: Tensor, dy: Tensor, eps: float = 1e-6, source: str = ""
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), weights.new_empty(weights.shape)


@Op
def layer_norm(x: Tensor, weights: Tensor, bias: Tensor, eps: float = 1e-5, source: str = "") -> Tensor:
    return torch.empty_like(x)


@Op
def layer_norm_backward(
    x: Tensor, weights: Tensor, dy: Tensor, eps: float = 1e-5, source: str = ""
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(x), weights.new_empty(weights.shape), weights.new_empty(weights.shape)


@Op
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    dtype: torch.dtype | None = None,
    source: str = "",
) -> Tensor:
    return logits.new_empty(logits.shape[:-1] if reduction == "none" else (), dtype=dtype)


@Op
def cross_entropy_backward(
    logits: Tensor,
    labels: Tensor,
    dy: Tensor,
    weights: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    source: str = "",
) -> Tensor:
    return torch.empty_like(logits)


@Op
def top_k(x: Tensor, k: int, axis: int = -1, largest: bool = True, source: str = "") -> tuple[Tensor, Tensor]:
    axis = check_axis(axis, x.shape)
    shape = (*x.shape[:axis], max(k, 0), *x.shape[axis + 1 :])
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


@Op
def cumsum(x: Tensor, axis: int = -1, source: str = "") -> Tensor:
    return torch.empty_like(x, dtype=x.dtype if x.is_floating_point() else torch.int64)


@gradient(rms_norm)
def _rms_norm(needed: tuple, x: Tensor, weights: Tensor, eps: float, source: str, g: Tensor) -> tuple:
    return rms_norm_backward(x, weights, g, eps, source)


@gradient(layer_norm, saves=lambda inputs, y: (*inputs[:2], *inputs[3:]))
def _layer_norm(needed: tuple, x: Tensor, weights: Tensor, eps: float, source: str, g: Tensor) -> tuple:
    return layer_norm_backward(x, weights, g, eps, source)


@gradient(cross_entropy, saves=lambda inputs, loss: (*inputs[:6], inputs[7]))
def _cross_entropy(needed: tuple, logits: Tensor, labels: Tensor, *others: Any) -> tuple:
    if any(needed[1:]):
        raise Unimplemented("cross_entropy has no gradient for its class weights; detach them")
    return (cross_entropy_backward(logits, labels, others[-1], *others[:-1]),)


def _differentiate_again(op: Op, name: str, results: int) -> None:
    @gradient(op)
    def second(needed: tuple, *saved: Any) -> tuple:
        (*arguments, source), dys = saved[:-results], saved[-results:]
        return tuple(gradients_of(INLINED[name], source, arguments, needed, dys))


_differentiate_again(rms_norm_backward, "rms_norm_backward", 2)
_differentiate_again(layer_norm_backward, "layer_norm_backward", 3)
_differentiate_again(cross_entropy_backward, "cross_entropy_backward", 1)


@gradient(top_k, saves=lambda inputs, output: (output[1], inputs[0].shape, inputs[2]))
def _top_k(needed: tuple, indices: Tensor, shape: tuple, axis: int, g: Tensor, _: Tensor) -> tuple:
    return (g.new_zeros(shape).scatter(axis, indices, g),)


@gradient(cumsum, saves=lambda inputs, y: inputs[1:])
def _cumsum(needed: tuple, axis: int, source: str, g: Tensor) -> tuple:
    return (cumsum(g.flip(axis), axis, source).flip(axis),)


# Where autocast runs torch's own versions in f32. Cross-entropy widens only its result, which `Functions` sees to.
for _op in (rms_norm, layer_norm, cumsum):
    _op.register_autocast("cuda")
