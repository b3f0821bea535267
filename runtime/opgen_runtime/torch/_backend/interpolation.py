"""`F.interpolate` and its gradient as one operator each.

torch would take upsampling apart before it differentiates, and the parts' gradients are sums at indices.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx import GraphModule
from torch.nn import functional

from ..._revisions import in_force
from .aten.upsampling import MODES

aten = torch.ops.aten
_INTERPOLATING = (functional.interpolate, functional.upsample)
# Of bytes, torch's parts round otherwise than its kernel does, so that kernel is kept.
_MIXING = {aten.upsample_bilinear2d.default: "bilinear", aten.upsample_bicubic2d.default: "bicubic"}


def _in_eager(end: str, x: Tensor, shape: list[int], mode: str, aligns_corners: bool, factors: Any) -> Tensor:
    function = getattr(aten, MODES[mode].format(x.dim() - 2) + end).default
    sizes = [x.shape[2:], shape] if end else [shape[2:]]
    result = function(x, *sizes, *[aligns_corners] * ("nearest" not in mode), *(factors or ()))
    return result.contiguous(memory_format=suggest_memory_format(x))


def _fake(x: Tensor, shape: list[int], *settings: Any) -> Tensor:
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


for _end in ("", "_backward"):
    torch.library.impl(f"opgen::upsample{_end}", "default", functools.partial(_in_eager, _end))
    torch.library.register_fake(f"opgen::upsample{_end}", _fake)


class _Interpolation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, shape: list[int], *settings: Any) -> Tensor:
        context.settings = x.shape, *settings
        return torch.ops.opgen.upsample(x, shape, *settings)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple:  # type: ignore[override]
        return torch.ops.opgen.upsample_backward(dy, *context.settings), None, None, None, None


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """torch's own result is mostly left unused, but checks the arguments and tells the shape, type and layout."""
    like = functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * (input.dim() - 2)
    is_plain = mode in MODES and not antialias and type(input) is FunctionalTensor
    is_plain = is_plain and (input.is_floating_point() or mode in _MIXING.values())
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if not is_plain or is_transformed or any(type(it) not in (int, float, type(None)) for it in factors):
        return like
    given = None if scale_factor is None or recompute_scale_factor else [*map(float, factors)]
    result = _Interpolation.apply(input.to(like.dtype), [*like.shape], mode, bool(align_corners), given)
    return result.contiguous(memory_format=suggest_memory_format(like))


def mix(
    mode: str, x: Tensor, size: list[int], aligns_corners: bool, scales_h: Any = None, scales_w: Any = None
) -> Tensor:
    """For a graph that calls ATen's operator itself. That disregards a factor of 0."""
    if x.is_floating_point():
        return getattr(aten, MODES[mode].format(2)).default(x, size, aligns_corners, scales_h, scales_w)
    return torch.ops.opgen.upsample(x, [*x.shape[:2], *size], mode, aligns_corners, [scales_h or 0.0, scales_w or 0.0])


def keep_interpolations_whole(captured: GraphModule) -> None:
    """In the graph that Dynamo captured, and in those of its checkpoints."""
    for module in captured.modules() if in_force("pooling and upsampling") else ():
        if isinstance(module, GraphModule):
            for node in (calls := [it for it in module.graph.nodes if it.target in _INTERPOLATING]):
                node.target = interpolate
            for node in (direct := [it for it in module.graph.nodes if it.target in [*_MIXING] and len(it.args) > 2]):
                node.args, node.target = (_MIXING[node.target], *node.args), mix
            if calls or direct:
                module.recompile()
