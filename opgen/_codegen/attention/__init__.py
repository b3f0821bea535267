"""Attention's dispatches. `opgen_runtime._schedule.attention_rules` says how the work is divided."""

from opgen_runtime._devices import Target
from opgen_runtime._schedule import Kernel

from ..nest import Stage
from .base import Attention
from .cpu_dots import DotAttention
from .cpu_rows import RowAttention
from .teams import TeamAttention
from .tensor_cores import TensorCoreAttention

__all__ = ["Attention", "attention_dispatch"]


def attention_dispatch(kernel: Kernel, target: Target, stage: Stage) -> Attention:
    if not target.is_gpu:
        return (RowAttention if kernel.schedule.column else DotAttention)(kernel, target, stage)
    return (TensorCoreAttention if kernel.fragment else TeamAttention)(kernel, target, stage)
