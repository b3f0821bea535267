"""Loads and runs opgen bundles. Needs no compiler. Only the names in `__all__` are public."""

from typing import Any

from ._arrays import Descriptor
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
from ._loading import Bundle, load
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


def __getattr__(name: str) -> Any:
    """These belong to the tracer, which a program does without."""
    if name not in ("counting", "discard"):
        raise AttributeError(f"module 'opgen_runtime' has no attribute {name!r}")
    from . import _graph

    return getattr(_graph, name)
