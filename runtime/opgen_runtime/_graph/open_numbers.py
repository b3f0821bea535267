"""What NumPy makes of numbers that depend on open extents."""

import operator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .._arrays import dtype_name, is_float
from .._errors import InvalidArgument
from .._extents import (
    OPERATORS,
    REAL_FUNCTIONS,
    is_real,
    is_symbolic,
    largest,
    pinned,
    real_operation,
    running_trial,
    smallest,
)

_ON_NUMBERS: dict[np.ufunc, Any] = {
    **{ufunc: getattr(operator, f"__{name}__") for ufunc, name in OPERATORS.items() if ufunc is not np.divmod},
    **{getattr(np, it): lambda a, name=it: real_operation(name, a) for it in REAL_FUNCTIONS},
    np.maximum: largest,
    np.minimum: smallest,
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.absolute: abs,
    np.square: lambda a: a * a,
    np.floor: lambda a: a.__floor__(),
    np.ceil: lambda a: a.__ceil__(),
}


class OpenScalar(NDArrayOperatorsMixin):
    """A NumPy scalar whose value is open. Unlike a Python number, it has a type of its own."""

    shape, ndim, size = (), 0, 1

    def __init__(self, value: Any, dtype: np.dtype) -> None:
        self.value, self.dtype = value, dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        return running_trial().numpy.ufunc(ufunc, method, operands, options)

    def astype(self, dtype: Any) -> Any:
        return open_scalar(self.value, np.dtype(dtype))

    def item(self) -> Any:
        return self.value

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(pinned(self.value), dtype)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return f"np.{self.dtype.name}({self.value})"

    def _plain(self) -> Any:
        return pinned(self.value)

    __hash__ = __index__ = __int__ = __float__ = _plain


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):  # A scalar never changes.
    setattr(OpenScalar, f"__i{_name}__", getattr(OpenScalar, f"__{_name}__"))


def is_open(value: Any) -> bool:
    return type(value) is OpenScalar or is_symbolic(value)


def has_open_end(value: Any) -> bool:
    return is_open(value) or (type(value) is slice and any(map(is_open, (value.start, value.stop, value.step))))


def untyped(value: Any) -> Any:
    return value.value if type(value) is OpenScalar else value


def type_of_open(value: Any) -> Any:
    """Python's own, unless it has one of NumPy's."""
    return value.dtype if type(value) is OpenScalar else value.__class__


def open_number_as(value: Any, dtype: np.dtype) -> Any:
    """As a Python number that the type holds exactly."""
    value = untyped(value)
    if not is_symbolic(value):
        return dtype.type(value).item()
    if dtype.kind == "b":
        return pinned(value) != 0
    if not is_float(dtype):
        value = value.__trunc__()
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise InvalidArgument(f"the number {value} does not fit {dtype_name(dtype)}")
        return value
    if dtype == np.float64:
        return value if is_real(value) else real_operation("real", value)
    return real_operation(f"to_{dtype.name}", value)


def open_scalar(value: Any, dtype: np.dtype) -> Any:
    value = open_number_as(value, dtype)
    return OpenScalar(value, dtype) if is_symbolic(value) else dtype.type(value)


def scalar_ufunc(ufunc: np.ufunc, operands: tuple) -> Any:
    """On numbers alone. NumPy itself is asked for the types."""
    if ufunc not in _ON_NUMBERS:
        return ufunc(*(pinned(untyped(it)) for it in operands))
    types = (it.dtype if hasattr(it, "dtype") else it.__class__ for it in operands)
    *loop, result = ufunc.resolve_dtypes((*(np.dtype(it) if it is bool else it for it in types), None))
    values = [open_number_as(it, kind) for it, kind in zip(operands, loop)]
    if result.kind == "b" and ufunc in OPERATORS:  # A comparison by opgen's own code would miss a coincidence.
        a, b = values
        return ufunc(int(a > b), int(a < b))
    return open_scalar(_ON_NUMBERS[ufunc](*values), result)
