"""torch's expressions of extents, worked out on ours."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from opgen_runtime._extents import largest, smallest

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _OnExtents(PythonReferenceAnalysis):
    """Where torch's own would need a plain number, or a guard."""

    minimum, maximum = staticmethod(smallest), staticmethod(largest)
    int_truediv = staticmethod(operator.truediv)
    to_dtype = staticmethod(lambda x, dtype: x * 1.0)
    sqrt = staticmethod(lambda x: x**0.5)
    trunc_to_int = staticmethod(lambda x, dtype: x.__trunc__())
    floor = staticmethod(lambda x: x.__floor__() * 1.0)
    ceil = staticmethod(lambda x: x.__ceil__() * 1.0)


def evaluated(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    """`symbols` has a number, which may be open, for each of sympy's."""
    return sympy_interp(_OnExtents, dict(symbols), expression)


class Numbers:
    """torch writes the length after several strides in another form than we do, so its quotients take ours."""

    def __init__(self, symbols: Mapping[Any, Any]) -> None:
        self._symbols, self._quotients = dict(symbols), dict[Any, Any]()

    def learn(self, theirs: Sequence[Any], ours: Sequence[Any]) -> None:
        """From the two forms of a shape."""
        for extent, own in zip(theirs, ours):
            offset, quotient = extent.node.expr.as_coeff_Add() if isinstance(extent, torch.SymInt) else (0, None)
            if isinstance(quotient, FloorDiv) and quotient not in self._quotients:
                self._quotients[quotient] = symbol = sympy.Dummy(integer=True)
                self._symbols[symbol] = own - int(offset)

    def value(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLS):
            return number
        return evaluated(number.node.expr.xreplace(self._quotients), self._symbols)
