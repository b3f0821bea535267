"""The ops with opgen's arguments. torch's `dim` and `keepdim` may stand for `axis` and `keepdims`."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidArgument, check_choice
from .._ops import LAST, MAX_RANK, REDUCTIONS, Axis, Extremes, check_axes
from . import _gradients  # noqa: F401
from . import _layers as layers
from . import _ops as ops
from ._elementwise import Elementwise
from ._fuse import fuse
from ._user_functions import restored

_SEVERAL = (tuple, list)


def _tensor(value: Any, like: Any = None) -> Tensor:
    """Python's numbers, and lists of them, become floats on the device of `like`, and at least as wide as it."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(like, Tensor):
        return torch.as_tensor(value, dtype=torch.get_default_dtype())
    dtype = torch.promote_types(like.dtype, torch.float32)
    if isinstance(value, list | tuple):
        return torch.tensor(value, dtype=dtype, device=like.device)
    return torch.full((), value, dtype=dtype, device=like.device)


def _as_rows(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Those axes last, and joined into one."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return x.permute([*kept, *axes]).reshape([*(x.shape[it] for it in kept), math.prod([x.shape[it] for it in axes])])


def _along(op: Callable[..., Tensor], source: str, axis: Axis, *tensors: Tensor) -> Tensor:
    x = tensors[0]
    if type(axis) is int or (axis is not None and not isinstance(axis, _SEVERAL)):
        # To torch, a scalar is a row of one.
        return op(*tensors, axis, source) if x.ndim else op(*(it.reshape(1) for it in tensors), axis, source)[0]
    axes = check_axes(axis, x.shape)
    last = tuple(range(x.ndim - len(axes), x.ndim))
    rows = op(*(_as_rows(it, axes) for it in tensors), -1, source)
    return rows.reshape(x.movedim(axes, last).shape).movedim(last, axes)


def _reduced(op: Callable[..., Any], source: str, x: Any, axis: Axis, keepdims: bool) -> Any:
    x = x if isinstance(x, Tensor) else torch.as_tensor(x)
    if axis is not None and not isinstance(axis, _SEVERAL):
        return op(x, axis, keepdims, source)
    axes = check_axes(axis, x.shape)
    results = op(_as_rows(x, axes), -1, False, source)
    if not keepdims:
        return results
    shape = [1 if place in axes else extent for place, extent in enumerate(x.shape)]
    return results.reshape(shape) if isinstance(results, Tensor) else [it.reshape(shape) for it in results]


def _row_of(value: Any, absent: float, x: Tensor, other: Any = None) -> Tensor:
    """Weights or a bias. One that is left out takes the other's type, and one element of memory."""
    if value is not None:
        return _tensor(value, x)
    return x.new_full((), absent, dtype=(other if isinstance(other, Tensor) else x).dtype).expand(x.shape[-1:])


def _labelled(logits: Any, labels: Any, weights: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    logits = _tensor(logits)
    labels = labels if isinstance(labels, Tensor) else torch.tensor(labels, device=logits.device)
    return logits, labels, None if weights is None else _tensor(weights, logits)


class Functions:
    """Each method becomes a function of `opgen.torch`, and of each bundle's `torch`."""

    def __init__(self, source: str, module: ModuleType) -> None:
        self._source, self._module = source, module

    def softmax(self, x: Any, axis: Axis = -1, *, dim: Axis = LAST) -> Tensor:
        return _along(ops.softmax, self._source, axis if dim is LAST else dim, _tensor(x))

    def log_softmax(self, x: Any, axis: Axis = -1, *, dim: Axis = LAST) -> Tensor:
        return _along(ops.log_softmax, self._source, axis if dim is LAST else dim, _tensor(x))

    def softmax_backward(self, y: Tensor, dy: Any, axis: Axis = -1, *, dim: Axis = LAST) -> Tensor:
        dy = dy if isinstance(dy, Tensor) else _tensor(dy, y).to(y.dtype).expand_as(y)
        return _along(ops.softmax_backward, self._source, axis if dim is LAST else dim, y, dy)

    def log_softmax_backward(self, y: Tensor, dy: Any, axis: Axis = -1, *, dim: Axis = LAST) -> Tensor:
        dy = dy if isinstance(dy, Tensor) else _tensor(dy, y).to(y.dtype).expand_as(y)
        return _along(ops.log_softmax_backward, self._source, axis if dim is LAST else dim, y, dy)

    def prelu(self, x: Any, weights: Any) -> Tensor:
        x = _tensor(x, weights)
        weights = _tensor(weights, x)
        if x.ndim > MAX_RANK and weights.ndim <= 1:
            return ops.prelu(x.flatten(2), weights, self._source).reshape(x.shape)
        return ops.prelu(x, weights, self._source)

    def prelu_backward(self, x: Tensor, weights: Any, dy: Any) -> tuple[Tensor, Tensor]:
        dy = dy if isinstance(dy, Tensor) else _tensor(dy, x).to(x.dtype).expand_as(x)
        return ops.prelu_backward(x, _tensor(weights, x), dy, self._source)

    def soft_margin_loss(self, x: Any, target: Any, reduction: str = "mean") -> Tensor:
        """As in torch, `target` may have another type and is broadcast to `x`, whose type the loss has."""
        x = _tensor(x, target)
        target = _tensor(target, x)
        if target.shape != x.shape:
            target = target.expand_as(x)
        if target.dtype == x.dtype or torch.is_autocast_enabled(x.device.type):
            target = target if target.is_floating_point() else target.to(x.dtype)
            return ops.soft_margin_loss(x, target, reduction, self._source)
        common = torch.promote_types(x.dtype, target.dtype)
        return ops.soft_margin_loss(x.to(common), target.to(common), reduction, self._source).to(x.dtype)

    def soft_margin_loss_backward(self, x: Tensor, target: Any, dy: Any, reduction: str = "mean") -> Tensor:
        target = target if isinstance(target, Tensor) else _tensor(target, x).to(x.dtype).expand_as(x)
        return ops.soft_margin_loss_backward(x, target, _tensor(dy, x), reduction, self._source)

    def max(
        self, x: Any, axis: Axis = -1, keepdims: bool = False, *, dim: Axis = LAST, keepdim: bool = False
    ) -> Extremes:
        return Extremes(*_reduced(ops.max, self._source, x, axis if dim is LAST else dim, keepdims or keepdim))

    def min(
        self, x: Any, axis: Axis = -1, keepdims: bool = False, *, dim: Axis = LAST, keepdim: bool = False
    ) -> Extremes:
        return Extremes(*_reduced(ops.min, self._source, x, axis if dim is LAST else dim, keepdims or keepdim))

    def argmax(
        self, x: Any, axis: Axis = -1, keepdims: bool = False, *, dim: Axis = LAST, keepdim: bool = False
    ) -> Tensor:
        return _reduced(ops.argmax, self._source, x, axis if dim is LAST else dim, keepdims or keepdim)

    def argmin(
        self, x: Any, axis: Axis = -1, keepdims: bool = False, *, dim: Axis = LAST, keepdim: bool = False
    ) -> Tensor:
        return _reduced(ops.argmin, self._source, x, axis if dim is LAST else dim, keepdims or keepdim)

    def rms_norm(self, x: Any, weights: Any = None, eps: float = 1e-6) -> Tensor:
        x = _tensor(x, weights)
        return layers.rms_norm(x, _row_of(weights, 1, x), eps, self._source)

    def rms_norm_backward(self, x: Tensor, weights: Any, dy: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
        return layers.rms_norm_backward(x, _row_of(weights, 1, x), dy, eps, self._source)

    def layer_norm(self, x: Any, weights: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
        x = _tensor(x, weights)
        weights = _row_of(weights, 1, x, bias)
        return layers.layer_norm(x, weights, _row_of(bias, -0.0, x, weights), eps, self._source)

    def layer_norm_backward(
        self, x: Tensor, weights: Any, dy: Tensor, eps: float = 1e-5
    ) -> tuple[Tensor, Tensor, Tensor]:
        return layers.layer_norm_backward(x, _row_of(weights, 1, x), dy, eps, self._source)

    def cross_entropy(
        self,
        logits: Any,
        labels: Any,
        weights: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        *,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Classes are the last axis. Under autocast the loss is f32, and the logits are read as they are."""
        logits, labels, weights = _labelled(logits, labels, weights)
        if dtype is None and logits.device.type != "meta" and torch.is_autocast_enabled(logits.device.type):
            dtype = torch.promote_types(logits.dtype, torch.float32)
        options = ignore_index, label_smoothing, reduction, dtype
        return layers.cross_entropy(logits, labels, weights, *options, self._source)

    def cross_entropy_backward(
        self,
        logits: Tensor,
        labels: Any,
        dy: Any,
        weights: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Tensor:
        logits, labels, weights = _labelled(logits, labels, weights)
        options = ignore_index, label_smoothing, reduction
        return layers.cross_entropy_backward(logits, labels, _tensor(dy, logits), weights, *options, self._source)

    def top_k(self, x: Any, k: int, axis: int = -1, largest: bool = True, *, dim: int = LAST) -> Extremes:
        x = x if isinstance(x, Tensor) else torch.as_tensor(x)
        return Extremes(*layers.top_k(x, k, axis if dim is LAST else dim, largest, self._source))

    def cumsum(self, x: Any, axis: int | None = -1, *, dim: int | None = LAST) -> Tensor:
        x, axis = x if isinstance(x, Tensor) else torch.as_tensor(x), axis if dim is LAST else dim
        if isinstance(axis, tuple | list):
            raise InvalidArgument(f"cumsum runs along one axis, or with None along all, not along {axis}")
        return _along(layers.cumsum, self._source, *((0, x.reshape(-1)) if axis is None else (axis, x)))

    def fuse(self, function: Callable) -> Callable[..., Any]:
        """`opgen.fuse(function)` for tensors, under autograd. Its gradients are fused functions too."""
        return fuse(function, self._source, self._module)

    def elementwise(self, function: Callable, *gradients: Callable | None) -> Callable[..., Tensor]:
        """A function of tensors and numbers that runs `opgen.transform(function, ...)`.

        Make it once, outside `torch.compile`. There is a gradient, or None, for each input. It takes the result's
        gradient and then the inputs.
        """
        return Elementwise((function, *gradients), self._source, self._module)

    # Pickles and the graphs of torch.fx name those that follow.

    def _saved_elementwise(self, saved: str) -> Callable[..., Tensor]:
        return Elementwise(restored(saved), self._source, self._module)

    def _call_elementwise(self, saved: str, *inputs: Any) -> Tensor:
        return self._saved_elementwise(saved)(*inputs)

    def _saved_fuse(self, saved: str) -> Callable[..., Any]:
        return self.fuse(*restored(saved))

    def _call_fuse(self, saved: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self._saved_fuse(saved)(*arguments, **keywords)

    def _norm_layer(self, x: Tensor, shape: tuple[int, ...], eps: float | None, *parameters: Tensor | None) -> Tensor:
        """torch's norms take several last axes. RMSNorm has one parameter and LayerNorm two."""
        if not shape or x.shape[-len(shape) :] != tuple(shape):
            raise InvalidArgument(f"the input has the shape {tuple(x.shape)}, but must end in {tuple(shape)}")
        norm: Any = self.rms_norm if len(parameters) == 1 else self.layer_norm
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
        if len(shape) == 1:
            return norm(x, *parameters, eps)
        rows = [None if it is None else it.flatten() for it in parameters]
        return norm(x.flatten(-len(shape)), *rows, eps).reshape(x.shape)

    def _cross_entropy_layer(
        self, x: Tensor, target: Tensor, weights: Tensor | None, ignore_index: int, smoothing: float, reduction: str
    ) -> Tensor:
        """torch has the classes on axis 1, and takes probabilities in place of labels."""
        axis = min(1, x.ndim - 1)
        if not target.is_floating_point():
            logits = x if x.ndim < 3 else x.movedim(axis, -1)
            return self.cross_entropy(logits, target, weights, ignore_index, smoothing, reduction)
        if target.shape != x.shape:
            raise InvalidArgument(f"probabilities must have the shape {tuple(x.shape)}, not {tuple(target.shape)}")
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.promote_types(x.dtype, torch.float32))
        shares = (target * (1 - smoothing) + smoothing / x.shape[axis]).movedim(axis, -1)
        terms = self.log_softmax(x, axis).movedim(axis, -1) * (shares if weights is None else shares * weights)
        losses = -terms.sum(-1)
        return losses if check_choice("reduction", reduction, REDUCTIONS) == "none" else getattr(losses, reduction)()

    def _implicit_dim(self, x: Tensor) -> int:
        """torch's own choice for a softmax layer that was given none."""
        return 0 if x.ndim in (0, 1, 3) else 1
