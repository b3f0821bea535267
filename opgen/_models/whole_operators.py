"""The operators that tracing keeps whole."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._meta_registrations import calc_conv_nd_return_shape
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opgen_runtime._graph import MAX_HEAD_SIZE
from opgen_runtime.torch._backend import arguments_by_name

from .experts import EXPERTS

aten = torch.ops.aten


# As operators of our own these stay whole. torch would choose their parts by device, strides and extents.
@torch.library.custom_op("opgen_export::linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


@_linear.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], *weight.shape[:-1]))


@torch.library.custom_op("opgen_export::attention", mutates_args=())
def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    is_grouped = q.dim() > 2 and q.shape[-3] != k.shape[-3]
    return aten.scaled_dot_product_attention(q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    return q.new_empty((*torch.broadcast_shapes(q.shape[:-3], k.shape[:-3]), *q.shape[-3:-1], v.shape[-1]))


@torch.library.custom_op("opgen_export::convolution", mutates_args=())
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    return aten.convolution(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups)


@_convolution.register_fake
def _(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, more, groups = settings
    shape = calc_conv_nd_return_shape(
        x, weight, stride, padding, dilation, transposed, groups, more if transposed else None
    )
    return x.new_empty(shape)


LINEAR, ATTENTION = torch.ops.opgen_export.linear.default, torch.ops.opgen_export.attention.default
CONVOLUTION = torch.ops.opgen_export.convolution.default


def _whole_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    is_usual = q.dim() == k.dim() == v.dim() and (q.dim() < 3 or q.shape[-3] >= k.shape[-3] == v.shape[-3])
    if is_usual and not dropout_p and max(q.shape[-1], v.shape[-1]) <= MAX_HEAD_SIZE and not torch.is_tensor(scale):
        return ATTENTION(q, k, v, attn_mask, is_causal, scale)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(q.dtype)
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return aten._scaled_dot_product_attention_math(q, k, v, attn_mask, dropout_p, is_causal, **options)[0]


def _in_three_dimensions(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list, padding: list, dilation: list, groups: int
) -> Tensor:
    """The frames of each window become further channels of one image."""
    x = aten.constant_pad_nd(x, [0, 0, 0, 0, padding[0], padding[0]])
    windows = x.unfold(2, dilation[0] * (weight.shape[2] - 1) + 1, stride[0])[..., :: dilation[0]]
    images = windows.permute(0, 2, 1, 5, 3, 4).flatten(2, 3)
    y = CONVOLUTION(
        images.flatten(0, 1), weight.flatten(1, 2), bias, stride[1:], padding[1:], dilation[1:], False, [0, 0], groups
    )
    return y.unflatten(0, images.shape[:2]).transpose(1, 2)


def _whole_convolution(target: Any, *args: Any, **kwargs: Any) -> Tensor:
    """For `conv2d` and its like, each of which has its own order of parameters."""
    given = arguments_by_name(target, args, kwargs)
    x, weight = given["input"], given["weight"]
    if x.dim() < weight.dim():
        return _whole_convolution(target, **given | {"input": x[None]})[0]
    if isinstance(padding := given["padding"], str):
        totals = [
            apart * (it - 1) * (padding == "same")
            for apart, it in zip(itertools.cycle(given["dilation"]), weight.shape[2:])
        ]
        x = aten.constant_pad_nd(x, [side for it in totals[::-1] for side in (0, it % 2)])
        given["padding"] = [it // 2 for it in totals]
    stride, padding, dilation, more = (
        (list(given.get(name, [0])) * weight.dim())[: weight.dim() - 2]
        for name in ("stride", "padding", "dilation", "output_padding")
    )
    transposed = given.get("transposed", "transpose" in target.name())
    if weight.dim() == 5 and not transposed:
        return _in_three_dimensions(x, weight, given["bias"], stride, padding, dilation, given["groups"])
    return CONVOLUTION(x, weight, given["bias"], stride, padding, dilation, transposed, more, given["groups"])


def _adaptive_average(target: Any, x: Tensor, output_size: Sequence[int]) -> Tensor:
    """torch's own changes the strides of a mean in place."""
    if all(statically_known_true(it == 1) for it in output_size):
        return x.mean(tuple(range(-len(output_size), 0)), keepdim=True)
    return target(x, output_size)


def _lstm(x: Tensor, first: Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    """torch 2.11 traces its last states with an axis too many."""
    y, *last = aten.lstm.input(x, first, *settings)
    return y, *(it.reshape(like.shape) for it, like in zip(last, first))


_AVERAGES = (aten.adaptive_avg_pool1d.default, aten.adaptive_avg_pool2d.default)
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.conv_transpose1d, aten.conv_transpose2d, aten.convolution)
KEPT_WHOLE: dict[Any, Callable[..., Tensor]] = {
    **{
        it: functools.partial(_whole_convolution, it)
        for it in (getattr(each, name) for each in _CONVOLUTIONS for name in each.overloads() if name != "out")
    },
    **{it: functools.partial(_adaptive_average, it) for it in _AVERAGES},
    aten.lstm.input: _lstm,
    aten.linear.default: lambda input, weight, bias=None: LINEAR(input, weight, bias),
    aten.scaled_dot_product_attention.default: _whole_attention,
}
# The places of the arguments that each multiplies.
FACTORS: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys(
        (LINEAR, CONVOLUTION, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default), (0, 1)
    ),
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default), (1, 2)),
    ATTENTION: (0, 1, 2),
    EXPERTS: (0, 1),
}
# Each writes its last tensor into part of its first.
WRITES = {aten.index_copy, aten.index_put, aten.scatter, aten.slice_scatter, aten.select_scatter, aten.copy}
