"""The operators for PyTorch, with autograd and shape functions. Only the names in `__all__` are public.

The custom ops themselves are `torch.ops.opgen.*`.
"""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from opgen_runtime.torch import bind as _bind

from .._jit import operators as _operators

_bind(_operators, "", _sys.modules[__name__])

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any: ...


__all__ = [
    "CrossEntropyLoss",
    "LayerNorm",
    "LogSoftmax",
    "PReLU",
    "RMSNorm",
    "SoftMarginLoss",
    "Softmax",
    "argmax",
    "argmin",
    "cross_entropy",
    "cross_entropy_backward",
    "cumsum",
    "elementwise",
    "fuse",
    "layer_norm",
    "layer_norm_backward",
    "log_softmax",
    "log_softmax_backward",
    "max",
    "min",
    "prelu",
    "prelu_backward",
    "rms_norm",
    "rms_norm_backward",
    "soft_margin_loss",
    "soft_margin_loss_backward",
    "softmax",
    "softmax_backward",
    "top_k",
]
