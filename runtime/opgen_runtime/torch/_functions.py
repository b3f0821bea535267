"""The ops with opgen's arguments. torch's `dim` and `keepdim` may stand for `axis` and `keepdims`."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._ops import LAST, MAX_RANK, Axis, Extremes, check_axes
from . import _gradients  # noqa: F401
from . import _ops as ops
from ._elementwise import Elementwise, restored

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

    def elementwise(self, function: Callable, *gradients: Callable | None) -> Callable[..., Tensor]:
        """A function of tensors and numbers that runs `opgen.transform(function, ...)`.

        Make it once, outside `torch.compile`. There is a gradient, or None, for each input. It takes the result's
        gradient and then the inputs.
        """
        return Elementwise((function, *gradients), self._source, self._module)

    # Pickles and the graphs of torch.fx name the next three.

    def _saved_elementwise(self, saved: str) -> Callable[..., Tensor]:
        return Elementwise(restored(saved), self._source, self._module)

    def _call_elementwise(self, saved: str, *inputs: Any) -> Tensor:
        return self._saved_elementwise(saved)(*inputs)

    def _implicit_dim(self, x: Tensor) -> int:
        """torch's own choice for a softmax layer that was given none."""
        return 0 if x.ndim in (0, 1, 3) else 1
