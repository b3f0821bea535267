"""Operators that compile on first use. Only the names in `__all__` are public."""

from importlib import import_module as _import_module

from opgen_runtime import (
    BadIndex,
    BadValue,
    BundleError,
    CompileError,
    Descriptor,
    DeviceError,
    InvalidArgument,
    KernelNotFound,
    OpgenError,
    Tensor,
    Unimplemented,
    __version__,
    counting,
    discard,
)

from ._build import build, export, record, save
from ._export import Dim
from ._jit import operators as _operators

asarray = _operators.asarray
empty = _operators.empty
prepare = _operators.prepare
reorder = _operators.reorder
softmax = _operators.softmax
log_softmax = _operators.log_softmax
softmax_backward = _operators.softmax_backward
log_softmax_backward = _operators.log_softmax_backward
prelu = _operators.prelu
prelu_backward = _operators.prelu_backward
rms_norm = _operators.rms_norm
rms_norm_backward = _operators.rms_norm_backward
layer_norm = _operators.layer_norm
layer_norm_backward = _operators.layer_norm_backward
cross_entropy = _operators.cross_entropy
cross_entropy_backward = _operators.cross_entropy_backward
soft_margin_loss = _operators.soft_margin_loss
soft_margin_loss_backward = _operators.soft_margin_loss_backward
min = _operators.min
max = _operators.max
argmin = _operators.argmin
argmax = _operators.argmax
top_k = _operators.top_k
cumsum = _operators.cumsum
attention = _operators.attention
conv = _operators.conv
transform = _operators.transform
transform_reduce = _operators.transform_reduce
fuse = _operators.fuse
vjp = _operators.vjp
value_and_grad = _operators.value_and_grad

__all__ = [
    "BadIndex",
    "BadValue",
    "BundleError",
    "CompileError",
    "Descriptor",
    "DeviceError",
    "Dim",
    "InvalidArgument",
    "KernelNotFound",
    "OpgenError",
    "Tensor",
    "Unimplemented",
    "__version__",
    "argmax",
    "argmin",
    "asarray",
    "attention",
    "build",
    "conv",
    "counting",
    "cross_entropy",
    "cross_entropy_backward",
    "cumsum",
    "discard",
    "empty",
    "export",
    "fuse",
    "layer_norm",
    "layer_norm_backward",
    "log_softmax",
    "log_softmax_backward",
    "max",
    "min",
    "prelu",
    "prelu_backward",
    "prepare",
    "record",
    "reorder",
    "rms_norm",
    "rms_norm_backward",
    "save",
    "soft_margin_loss",
    "soft_margin_loss_backward",
    "softmax",
    "softmax_backward",
    "top_k",
    "transform",
    "transform_reduce",
    "value_and_grad",
    "vjp",
]


def __getattr__(name: str) -> object:
    """`opgen.torch` is imported on first use, since it needs torch."""
    if name != "torch":
        raise AttributeError(f"module 'opgen' has no attribute {name!r}")
    return _import_module("opgen.torch")
