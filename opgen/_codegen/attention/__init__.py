"""Attention's dispatches. `opgen_runtime._schedule.attention_rules` says how the work is divided."""

from opgen_runtime._devices import Target
from opgen_runtime._schedule import Kernel

from ..nest import Stage
from .amd import AmdAttention
from .base import Attention
from .cpu_dots import DotAttention
from .cpu_rows import RowAttention
from .nvidia import NvidiaAttention
from .teams import TeamAttention

__all__ = ["Attention", "attention_dispatch"]


def attention_dispatch(kernel: Kernel, target: Target, stage: Stage) -> Attention:
    if not target.is_gpu:
        return (RowAttention if kernel.schedule.column else DotAttention)(kernel, target, stage)
    if not kernel.fragment:
        return TeamAttention(kernel, target, stage)
    return (NvidiaAttention if target.kind == "cuda" else AmdAttention)(kernel, target, stage)
