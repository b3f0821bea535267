"""The operators for PyTorch, with autograd and shape functions. Only the names in `__all__` are public.

The custom ops themselves are `torch.ops.opgen.*`.
"""

from ._elementwise import elementwise
from ._functions import (
    argmax,
    argmin,
    log_softmax,
    log_softmax_backward,
    max,
    min,
    prelu,
    prelu_backward,
    soft_margin_loss,
    soft_margin_loss_backward,
    softmax,
    softmax_backward,
)
from ._modules import LogSoftmax, PReLU, SoftMarginLoss, Softmax

__all__ = [
    "LogSoftmax",
    "PReLU",
    "SoftMarginLoss",
    "Softmax",
    "argmax",
    "argmin",
    "elementwise",
    "log_softmax",
    "log_softmax_backward",
    "max",
    "min",
    "prelu",
    "prelu_backward",
    "soft_margin_loss",
    "soft_margin_loss_backward",
    "softmax",
    "softmax_backward",
]
