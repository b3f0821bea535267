"""torch's expressions of extents, worked out on ours."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from opgen_runtime._extents import largest, smallest

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _OnExtents(PythonReferenceAnalysis):
    """Where torch's own would need a plain number, or a guard."""

    minimum, maximum = staticmethod(smallest), staticmethod(largest)
    to_dtype = staticmethod(lambda x, dtype: x * 1.0)
    sqrt = staticmethod(lambda x: x**0.5)
    trunc_to_int = staticmethod(lambda x, dtype: x.__trunc__())
    floor = staticmethod(lambda x: x.__floor__() * 1.0)
    ceil = staticmethod(lambda x: x.__ceil__() * 1.0)


def evaluated(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    """`symbols` has a number, which may be open, for each of sympy's."""
    return sympy_interp(_OnExtents, dict(symbols), expression)
