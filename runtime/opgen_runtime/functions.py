"""The functions that the standard bundle has `transform` kernels for. One that is written alike finds them too."""

from typing import Any

import numpy as np

__all__ = ["add", "add_5", "silu_mul"]


def add_5(x: Any) -> Any:
    return x + 5


def add(a: Any, b: Any) -> Any:
    return a + b


def silu_mul(a: Any, b: Any) -> Any:
    """`a * sigmoid(a) * b`."""
    return a / (1 + np.exp(-a)) * b
