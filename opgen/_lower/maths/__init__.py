"""Mathematical functions in terms of what every target does exactly.

IREE's own are too inaccurate on Vulkan, and missing for f64 on the CPU. Each function takes the target
(None for a portable form) and f32 or f64 values.
"""

from collections.abc import Callable

from opgen_runtime._devices import Target

from ..values import Value
from . import (
    basics,
    error_function,
    exponential,
    extremes,
    hyperbolic,
    inverse_trigonometric,
    power,
    remainder,
    strict,
    trigonometric,
)

_MODULES = (
    basics,
    error_function,
    exponential,
    extremes,
    hyperbolic,
    inverse_trigonometric,
    power,
    remainder,
    strict,
    trigonometric,
)
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    name: getattr(module, name) for module in _MODULES for name in module.__all__
}


def expand(name: str, target: Target | None, *args: Value) -> Value:
    return _FUNCTIONS[name](target, *args)
