"""Checks that several operators share."""

import functools
import numbers
import operator
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays import Shape, View, dtype_name, is_float, make_view, parse_dtype, shape_text, whole_numbers
from .._errors import InvalidArgument
from .._extents import current
from .._tensors import Array, Tensor, as_array, as_output

_NORMAL_RANGES = {np.dtype(it): (float(np.finfo(it).tiny), float(np.finfo(it).max)) for it in ("f4", "f8")}


def whole_number(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidArgument(f"{name} must be a whole number, not {value!r}")
    return operator.index(value)


def real_number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    try:
        if np.size(value) == 1 and np.asarray(value).dtype.kind in "biufV":
            return float(np.asarray(value).reshape(()))
    except (TypeError, ValueError):
        pass
    raise InvalidArgument(f"{name} must be one real number, not {value!r}")


def checked_eps(value: Any, computing: np.dtype) -> float:
    """One that became 0 in the kernel would turn a row of zeros into NaN."""
    eps, (lowest, highest) = real_number("eps", value), _NORMAL_RANGES[computing]
    if eps != 0 and not lowest <= eps <= highest:
        raise InvalidArgument(f"eps must be 0, or from {lowest:.3g} to {highest:.3g}, not {eps!r}")
    return eps


def flag(name: str, value: Any) -> bool:
    """Not `bool(value)`, for which the text "False" is true."""
    if type(value) is bool:
        return value
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise InvalidArgument(f"{name} must be true or false, not {value!r}")
    return bool(value)


def parse_shape(shape: Any) -> Shape:
    """`64x1000`, `()` for a scalar, or a list of extents."""
    if not isinstance(shape, str):
        return whole_numbers("a shape", shape)
    if shape.strip() in ("", "()"):
        return ()
    if not re.fullmatch(r"\s*-?[0-9]{1,19}(\s*[xX,]\s*-?[0-9]{1,19})*\s*", shape):
        raise InvalidArgument(f"the shape {shape!r} must be whole numbers joined by x, as in 64x1000")
    return tuple(map(int, re.split("[xX,]", shape)))


def given_shape(argument: Any, default: Shape) -> Shape:
    """That of an array argument as a case or its entry has it: a view, a table, a shape, or nothing."""
    shape = argument.get("shape") if isinstance(argument, Mapping) else getattr(argument, "shape", argument)
    return default if shape is None else shape if isinstance(argument, View) else parse_shape(shape)


def optional_dtype(dtype: Any) -> np.dtype | None:
    return None if dtype is None else parse_dtype(dtype)


def optional_text(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise InvalidArgument(f"{name} must be a string, not {value!r}")
    return value


def check_axis(axis: int, shape: Shape) -> int:
    """The axis counted from the front."""
    rank = len(shape)
    if not -rank <= axis < rank:
        rule = f"it must be from {-rank} to {rank - 1}" if rank else "a scalar has no axis"
        raise InvalidArgument(f"axis {axis} is out of range for the shape {shape_text(shape)}: {rule}")
    return axis % rank


def check_shape(name: str, view: View, shape: Shape) -> None:
    if view.shape != shape:
        raise InvalidArgument(f"{name} has the shape {shape_text(view.shape)}, but must have {shape_text(shape)}")


def check_same_dtype(name: str, view: View, dtype: np.dtype, error: type[Exception] = InvalidArgument) -> None:
    if view.dtype != dtype:
        raise error(f"{name} has type {dtype_name(view.dtype)}, but must have {dtype_name(dtype)}")


def real_array(name: str, value: Any) -> Array:
    """For an operator that works on floats: Python's integers, alone or in lists, become f64 as its floats do."""
    if (type(value) is np.ndarray and value.dtype.isnative) or type(value) is Tensor:
        return value
    array = as_array(name, value)
    is_untyped = type(array) is np.ndarray and type(value) in (int, bool, list, tuple, range)
    return np.asarray(array, np.float64) if is_untyped and array.dtype in (np.int64, np.bool_) else array


def weak_array(name: str, value: Any, dtype: np.dtype) -> Array:
    """Python numbers and lists have no type of their own: they get `dtype`."""
    array = as_array(name, value)
    if type(array) is not np.ndarray or type(value) not in (int, float, list, tuple) or array.dtype.kind == "c":
        return array
    if not is_float(dtype) and dtype.kind not in "iu":
        return array  # The operator refuses that type.
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if not is_float(dtype) and not np.array_equal(converted, array):
        raise InvalidArgument(f"{name} holds values that {dtype_name(dtype)} cannot")
    return converted


@functools.lru_cache(64)
def _repeated(value: float, shape: Shape, dtype: np.dtype) -> np.ndarray:
    return np.broadcast_to(np.array(value, dtype), shape)


def repeated(value: float, shape: Shape, dtype: np.dtype) -> Array:
    """For an argument that is left out. It is one element in memory, so the same kernels serve and read no more."""
    if current() is None:
        return _repeated(value, shape, dtype)
    # NumPy takes no open extent.
    return Tensor(View(shape, dtype, (0,) * len(shape)), np.array([value], dtype).view(np.uint8), "nowhere")


def output_view(out: View | None, default: View, layout: str | None = None) -> View:
    """The view of an output: that of `out`, checked, or else a fresh one."""
    if layout not in (None, "any"):
        default = make_view(default.shape, default.dtype, layout)
    if out is None:
        return default
    check_shape("out", out, default.shape)
    check_same_dtype("out", out, default.dtype)
    if layout not in (None, "any") and out.placement() != default.placement():
        raise InvalidArgument(f"out does not have the layout {layout}")
    return out


def outputs(out: Any, count: int) -> tuple[Array | None, ...]:
    """`out=` of an operator with several outputs: a tuple, in which None asks for a fresh array."""
    if out is None:
        return (None,) * count
    if isinstance(out, np.ndarray | Tensor) or not isinstance(out, tuple | list) or len(out) != count:
        raise InvalidArgument(f"out must be a tuple of {count} arrays")
    return tuple(map(as_output, out))


def one_per_row(view: View, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(view.shape))
