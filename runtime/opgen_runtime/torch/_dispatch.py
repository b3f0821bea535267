"""Whose kernels a call runs, and whether it may go round torch's dispatcher."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._errors import InvalidArgument, KernelNotFound, Unimplemented
from .._ops import Operators

# A graph holds only a source's name: a bundle's checksum, or nothing for the compiler.
COMPILER = ""
sources: dict[str, Operators] = {}

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_native = torch._C


def operators_of(source: str) -> Operators:
    """All sources compute the same, so a graph that was saved with one runs on another where that one is missing."""
    if found := sources.get(source) or sources.get(COMPILER) or next(reversed(sources.values()), None):
        return found
    raise KernelNotFound("opgen's custom ops have no kernels yet; import opgen.torch, or use a loaded bundle's torch")


def refuse_vulkan(operators: Operators) -> None:
    """Its kernels for another device would run instead, unnoticed."""
    if operators._device.startswith("vulkan"):
        raise InvalidArgument(
            "the bundle is loaded for Vulkan, where torch has no tensors. With torch, kernels run on the tensors' own "
            "device, so load a bundle for the CPU, CUDA or ROCm"
        )


def needs_dispatcher(tensors: Iterable[Tensor]) -> bool:
    """Whether anything traces, transforms or intercepts the call. Autocast is for the caller to consider."""
    if torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return True
    return (
        _native._len_torch_dispatch_stack() > 0
        or _native._is_torch_function_mode_enabled()
        or _native._are_functorch_transforms_active()
        or _native._is_tracing()
        or forward_ad._current_level >= 0
    )


def refuse_forward_mode() -> None:
    """torch would take a custom op's tangent to be zero, and say nothing.

    Shape functions ask too, since the tangents of a compiled `jvp` exist only while it is traced.
    """
    if forward_ad._current_level >= 0:
        raise Unimplemented("opgen.torch has no forward-mode differentiation")
