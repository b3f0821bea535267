"""Loads and runs opgen bundles. Needs no compiler. Only the names in `__all__` are public."""

from ._arrays import Descriptor
from ._bundle import Bundle, load
from ._errors import (
    BadIndex,
    BadValue,
    BundleError,
    CompileError,
    DeviceError,
    InvalidArgument,
    KernelNotFound,
    OpgenError,
    Unimplemented,
)
from ._graph import counting, discard
from ._tensors import Tensor
from ._version import __version__

__all__ = [
    "BadIndex",
    "BadValue",
    "Bundle",
    "BundleError",
    "CompileError",
    "Descriptor",
    "DeviceError",
    "InvalidArgument",
    "KernelNotFound",
    "OpgenError",
    "Tensor",
    "Unimplemented",
    "__version__",
    "counting",
    "discard",
    "load",
]
