"""From a function and an example to a program for every extent: regions of one plan each, and their steps' kernels."""

from .dims import Dim
from .exported import Exported, export

__all__ = ["Dim", "Exported", "export"]
