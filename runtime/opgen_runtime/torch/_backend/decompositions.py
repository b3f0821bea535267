"""The operators that torch takes apart for us, into those that `aten` translates."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._inductor import inductor_prims

from ..._revisions import in_force, revision_cache
from .aten import why_overflows
from .foreach import foreach_decompositions

aten = torch.ops.aten

# Nothing here draws random numbers, since a decomposition would draw others than eager does. The last views
# become those that the partitioner of forward and backward graphs sees through.
_WITH_GRADIENTS = """
    binary_cross_entropy cudnn_batch_norm elu gelu glu hardsigmoid hardswish hardtanh huber_loss leaky_relu logit mish
    mse_loss native_batch_norm native_group_norm native_layer_norm silu smooth_l1_loss soft_margin_loss softplus
    threshold _fused_rms_norm _prelu_kernel
"""
_OTHERS = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training batch_norm_backward miopen_batch_norm
    miopen_batch_norm_backward _weight_norm_interface linalg_vector_norm norm renorm
    _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data logsumexp
    binary_cross_entropy_with_logits nll_loss_forward nll_loss2d_forward multi_margin_loss
    multilabel_margin_loss_forward
    celu hardshrink softshrink log_sigmoid_backward log_sigmoid_forward sigmoid_backward tanh_backward
    native_dropout_backward
    addcdiv addcmul clamp_max clamp_min deg2rad rad2deg frac heaviside isneginf isposinf lerp logaddexp2 masked_fill
    nan_to_num rsub sgn sinc special_entr special_xlog1py xlogy
    aminmax count_nonzero nansum std std_mean
    fill new_full new_ones new_zeros ones ones_like zero zeros zeros_like eye tril triu
    roll stack select_backward slice_backward pixel_shuffle pixel_unshuffle channel_shuffle unsafe_split
    _reshape_alias detach t transpose
"""
_NONE, _MEAN = 0, 1


def _nll_loss_backward(
    dy: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, total: Tensor
) -> Any:
    """One choice for each element, which a following sum sees through. torch's multiplies whole rows."""
    if x.dim() < 2:
        return (
            NotImplemented
            if target.dim()
            else _nll_loss_backward(dy, x[None], target[None], weight, reduction, ignore_index, total)[0]
        )
    is_kept = target != ignore_index
    labels = torch.where(is_kept, target, 0).long()
    slope = -(dy / total if reduction == _MEAN else dy)
    if weight is not None:
        slope = slope * weight.index_select(0, labels.flatten()).view(labels.shape)
    slope = torch.where(is_kept, slope, 0).to(x.dtype)
    return x.new_zeros(x.shape).scatter(1, labels.unsqueeze(1), slope.unsqueeze(1))


def why_kept_whole(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """The parts of an operator would not treat a number that does not fit as the operator does."""
    if (first := next((it for it in args if isinstance(it, Tensor)), None)) is None:
        return None
    dtype = kwargs.get("dtype") or first.dtype
    if (target, dtype) == (aten.hardsigmoid_backward.default, torch.float64):
        return "a slope that torch rounds to f32" if in_force("hardsigmoid's slope in f64 is eager's") else None
    # Here torch reads a tensor as a number. To leave it one on a GPU would make the host wait.
    is_read = target is aten.masked_fill.Tensor and args[2].is_cpu and dtype is not torch.bool
    if is_read and torch.promote_types(args[2].dtype, dtype) != dtype:
        return f"a value that may not fit {dtype}" if in_force("numbers that do not fit stay with torch") else None
    return why_overflows(target, args, kwargs, dtype)


def _if_numbers_fit(target: Any, decomposition: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if why_kept_whole(target, args, kwargs) else decomposition(*args, **kwargs)


def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Any:
    """Each element's loss stays one operator, which checks its probabilities. torch's decomposition does not."""
    if weight is None and reduction == _NONE:
        return NotImplemented
    losses = aten.binary_cross_entropy(x, target, None, _NONE).to(torch.promote_types(x.dtype, torch.float32))
    losses = losses if weight is None else losses * weight
    return (losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()).to(x.dtype)


def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    inner: int,
    groups: int,
    eps: float,
) -> Any:
    """On the CPU, torch's own folds the weights into the statistics with `as_strided`, which would end a region."""
    rows = x.to(torch.promote_types(x.dtype, torch.float32)).reshape(batch, groups, channels // groups, inner)
    variance, mean = torch.var_mean(rows, (2, 3), correction=0, keepdim=True)
    scale, per_channel = torch.rsqrt(variance + eps), (channels, *[1] * (x.dim() - 2))
    y = ((rows - mean) * scale).view(x.shape)
    y = y if weight is None else y * weight.view(per_channel)
    y = y if bias is None else y + bias.view(per_channel)
    return y.to(x.dtype), *(it.to(x.dtype).squeeze((2, 3)) for it in (mean, scale))


@revision_cache(None)
def decompositions() -> dict[Any, Callable[..., Any]]:
    names = [*_OTHERS.split(), *(name + end for name in _WITH_GRADIENTS.split() for end in ("", "_backward"))]
    table = get_decompositions([getattr(aten, name) for name in names])
    table = {target: functools.partial(_if_numbers_fit, target, it) for target, it in table.items()}
    if in_force("kernels check their data"):
        table[aten.binary_cross_entropy.default] = _binary_cross_entropy
    if in_force("group norm is the same on every device"):
        table[aten.native_group_norm.default] = _group_norm
    if in_force("foreach operators and fma"):
        table |= foreach_decompositions() | {inductor_prims.fma: lambda a, b, c: a * b + c}
    return table | dict.fromkeys((aten.nll_loss_backward.default, aten.nll_loss2d_backward.default), _nll_loss_backward)
