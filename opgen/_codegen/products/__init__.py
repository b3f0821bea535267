"""The tile loops of matrix products."""

from .cpu import CpuProduct
from .gpu import GpuProduct

__all__ = ["CpuProduct", "GpuProduct"]
