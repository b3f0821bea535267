"""The tile loops of matrix products."""

from .cpu_dots import CpuDots
from .cpu_panels import CpuPanels
from .direct import DirectProduct
from .pipeline import StagedProduct
from .product import Product

__all__ = ["CpuDots", "CpuPanels", "DirectProduct", "Product", "StagedProduct"]
