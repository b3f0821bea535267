"""How a reference states a value, and how far from it a result may be."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from .._arrays import computing_dtype

_keeps_subnormals = ContextVar("keeps_subnormals", default=False)
subnormals_are_kept = _keeps_subnormals.get


@contextlib.contextmanager
def keeping_subnormals(keeps: bool) -> Iterator[None]:
    """Whether the references of this block are for kernels that must keep subnormals. Otherwise they may flush them."""
    token = _keeps_subnormals.set(keeps)
    try:
        yield
    finally:
        _keeps_subnormals.reset(token)


class Expected(NamedTuple):
    """An output in high precision, and how far from it a result may be before its final rounding.

    Without `error`, the result must equal `value` exactly. Where `value` is masked, anything is right.
    """

    value: np.ndarray
    error: np.ndarray | None = None


class Precision(NamedTuple):
    """The type that a reference works in, and the epsilon of the kernel's type.

    `underflow` is the absolute error allowed to a result below that type's smallest normal number.
    """

    dtype: np.dtype
    eps: float
    underflow: float

    @classmethod
    def above(cls, *dtypes: Any) -> "Precision":
        info = np.finfo(computing_dtype(*(it for it in dtypes if it is not None)))
        underflow = 10 * float(info.smallest_subnormal) if subnormals_are_kept() else float(info.tiny)
        return cls(np.dtype(np.longdouble if info.bits == 64 else np.float64), float(info.eps), underflow)

    def widen(self, array: Any) -> np.ndarray:
        return np.asarray(array).astype(np.float64, copy=False).astype(self.dtype, copy=False)
