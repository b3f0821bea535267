"""How a reference states a value, and how far from it a result may be."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays import computing_dtype


class Expected(NamedTuple):
    """An output in high precision, and how far from it a result may be before its final rounding.

    Without `error`, the result must equal `value` exactly. Where `value` is masked, anything is right.
    """

    value: np.ndarray
    error: np.ndarray | None = None


class Precision(NamedTuple):
    """The type that a reference works in, and the epsilon and smallest normal of the kernel's type."""

    dtype: np.dtype
    eps: float
    tiny: float

    @classmethod
    def above(cls, *dtypes: Any) -> "Precision":
        info = np.finfo(computing_dtype(*(it for it in dtypes if it is not None)))
        return cls(np.dtype(np.longdouble if info.bits == 64 else np.float64), float(info.eps), float(info.tiny))

    def widen(self, array: Any) -> np.ndarray:
        return np.asarray(array).astype(np.float64, copy=False).astype(self.dtype, copy=False)
