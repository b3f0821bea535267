"""The tile loops of matrix products."""

from .cpu_dots import CpuDots
from .cpu_panels import CpuPanels
from .gpu import GpuProduct
from .product import Product

__all__ = ["CpuDots", "CpuPanels", "GpuProduct", "Product"]
