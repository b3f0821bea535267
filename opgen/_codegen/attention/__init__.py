"""Attention's dispatches. `opgen_runtime._schedule.attention_rules` says how the work is divided."""

from collections.abc import Callable

from opgen_runtime._devices import Target
from opgen_runtime._schedule import Kernel

from ..nest import Stage
from .amd import AmdAttention
from .base import Attention
from .cpu_dots import DotAttention
from .cpu_rows import RowAttention
from .nvidia import NvidiaAttention
from .teams import TeamAttention
from .vulkan import VulkanAttention

__all__ = ["Attention", "attention_dispatch"]

_ON_TENSOR_CORES: dict[str, Callable[[Kernel, Target, Stage], Attention]] = {
    "cuda": NvidiaAttention,
    "rocm": AmdAttention,
    "vulkan": VulkanAttention,
}


def attention_dispatch(kernel: Kernel, target: Target, stage: Stage) -> Attention:
    if not target.is_gpu:
        return (RowAttention if kernel.schedule.column else DotAttention)(kernel, target, stage)
    if not kernel.fragment:
        return TeamAttention(kernel, target, stage)
    return _ON_TENSOR_CORES[target.kind](kernel, target, stage)
