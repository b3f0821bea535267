"""min, max, argmin and argmax along one axis or several."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._arrays import (
    DTYPES,
    FLOATS,
    INTEGERS,
    Shape,
    View,
    check_dtype,
    dense,
    dtype_name,
    is_float,
    parse_dtype,
    shape_text,
)
from .._errors import InvalidArgument
from .._graph import Expected
from .._launch import Caller
from .._problems import ExtremeOptions, Operand, Plan, position, problem
from .._tensors import as_array, as_output
from .arguments import flag, one_per_row, output_view, outputs
from .axes import LAST, Axis, check_axes, given_axis
from .definition import Definition, alike, operator
from .samples import per_row, sprinkle, stored_as


class Extremes(NamedTuple):
    """What `min` and `max` return."""

    values: Any
    indices: Any


class Options(NamedTuple):
    largest: bool
    axis: Axis
    keepdims: bool
    index_dtype: np.dtype | None


_options = functools.lru_cache(256)(Options)
_pair = functools.partial(tuple.__new__, Extremes)  # A third of the constructor's time.


def _plan(options: Options, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    (x,) = inputs
    axes = check_axes(options.axis, x.shape)
    row = dense(tuple(x.shape[axis] if axis in axes else 1 for axis in range(len(x.shape))), DTYPES["u8"])
    if row.size == 0:
        empty = options.axis if isinstance(options.axis, int) else row.shape.index(0)
        raise InvalidArgument(f"axis {empty} of the shape {shape_text(x.shape)} is empty and has no extreme")
    index_dtype = parse_dtype(
        options.index_dtype if options.index_dtype is not None else outs[-1].dtype if outs[-1] else "s64"
    )
    if dtype_name(index_dtype) not in ("s32", "s64"):
        raise InvalidArgument(f"indices are int32 or int64, not {index_dtype}")
    if row.size - 1 > np.iinfo(index_dtype).max:
        raise InvalidArgument(f"an axis of {row.size:,} elements needs int64 indices")
    check_dtype("x", x.dtype, (*FLOATS, *INTEGERS, "bool"))

    operands = [
        Operand("x", "input", x, 0),
        position("at", x.shape, tuple(step * (axis in axes) for axis, step in enumerate(row.strides))),
    ]
    results = [("value", x.dtype), ("index", index_dtype)][-len(outs) :]
    views = []
    for array, ((name, dtype), out) in enumerate(zip(results, outs), 1):
        default = dense(one_per_row(x, axes), dtype, x.order())
        if not options.keepdims:
            default = View(_without(default.shape, axes), dtype, _without(default.strides, axes))
        views.append(output_view(out, default))
        aligned = functools.reduce(View.with_axis, () if options.keepdims else axes, views[-1])
        operands.append(Operand(name, "result", aligned, array))
    wanted = ExtremeOptions(options.largest)
    search = problem("extreme.extreme", x.shape, operands, options=wanted, reduced=axes, light=True)
    return Plan(tuple(views), (search,))


def _without(values: Shape, places: Shape) -> Shape:
    return tuple(it for place, it in enumerate(values) if place not in places)


def _run(
    caller: Caller,
    largest: bool,
    x: Any,
    axis: Any,
    dim: Any,
    keepdims: Any,
    keepdim: Any,
    index_dtype: Any,
    outs: Sequence,
    device: Any,
) -> list:
    if dim is not LAST or (axis is not LAST and type(axis) is not int):
        axis = given_axis(axis, dim)
    if keepdim is not None:
        if keepdims is not False:
            raise InvalidArgument("keepdims and keepdim are the same argument; give one of them")
        keepdims = keepdim
    dtype = None if index_dtype is None else parse_dtype(index_dtype)
    options = _options(largest, axis, flag("keepdims", keepdims), dtype)
    return caller.call(_plan, options, (as_array("x", x),), outs, device)


def _reference(
    x: np.ndarray, axis: Axis = -1, *, largest: bool, dtypes: Sequence[np.dtype], keepdims: bool = False, **others: Any
) -> list[Expected]:
    axes = check_axes(axis, x.shape)
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    rows = rows.reshape(*_without(x.shape, axes), math.prod(x.shape[it] for it in axes))
    comparable = rows.astype(np.float32) if x.dtype.itemsize == 2 and is_float(x.dtype) else rows
    index = (np.argmax if largest else np.argmin)(comparable, -1, keepdims=True)
    # Gathering the value keeps the sign of a zero, which np.max does not.
    results = [np.take_along_axis(rows, index, -1), index.astype(dtypes[-1])][-len(dtypes) :]
    return [Expected(np.expand_dims(it.squeeze(-1), axes if keepdims else ())) for it in results]


def _data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    """Many ties; rows of zeros, of subnormals and of the type's limits; now and then a NaN."""
    axis, shape = check_axes(arguments.get("axis", -1), view.shape), view.shape
    length = math.prod(shape[it] for it in axis)
    values = np.rint(random.standard_normal(shape) * per_row([2, 30, 30], shape, axis, random))
    if not is_float(view.dtype):
        return stored_as(values + per_row([0, 0, 0, 100, -1e30, 1e30], shape, axis, random), view.dtype)
    smallest = float(ml_dtypes.finfo(view.dtype).smallest_subnormal)
    values *= per_row([0.01, 0.01, 1, smallest, 0], shape, axis, random)
    limits = per_row([0] * 14 + [np.inf, -np.inf], shape, axis, random)
    values = np.where(limits == 0, values, limits)
    return stored_as(sprinkle(values, [np.nan, np.inf, -np.inf], 0.3 / (length + 1), random), view.dtype)


def _definition(largest: bool, results: Sequence[str], *examples: Mapping[str, Any]) -> Definition:
    return Definition(alike("x"), functools.partial(_reference, largest=largest), _data, examples, results)


@operator(_definition(True, ("values", "indices"), {"shape": "57x323", "axis": 0}, {"shape": "40x1100", "dtype": "s8"}))
def max(
    caller: Caller,
    x: Any,
    axis: Axis = LAST,
    *,
    keepdims: bool = False,
    index_dtype: Any = None,
    out: Any = None,
    device: str | None = None,
    dim: Axis = LAST,
    keepdim: bool | None = None,
) -> Extremes:
    """The largest values along `axis` and their indices (int64 by default). The first of a tie or NaN wins.

    Over several axes, or all with None, an index counts their elements in row-major order. `dim` and `keepdim` are
    PyTorch's names for `axis` and `keepdims`.
    """
    return _pair(_run(caller, True, x, axis, dim, keepdims, keepdim, index_dtype, outputs(out, 2), device))


@operator(_definition(False, ("values", "indices"), {"shape": "300x13", "dtype": "bf16", "index_dtype": "s32"}))
def min(
    caller: Caller,
    x: Any,
    axis: Axis = LAST,
    *,
    keepdims: bool = False,
    index_dtype: Any = None,
    out: Any = None,
    device: str | None = None,
    dim: Axis = LAST,
    keepdim: bool | None = None,
) -> Extremes:
    """The smallest values along `axis` and their indices, as `max`."""
    return _pair(_run(caller, False, x, axis, dim, keepdims, keepdim, index_dtype, outputs(out, 2), device))


@operator(_definition(True, ["indices"], {"shape": "3x300007"}))
def argmax(
    caller: Caller,
    x: Any,
    axis: Axis = LAST,
    *,
    keepdims: bool = False,
    index_dtype: Any = None,
    out: Any = None,
    device: str | None = None,
    dim: Axis = LAST,
    keepdim: bool | None = None,
) -> Any:
    """The indices of `max`."""
    return _run(caller, True, x, axis, dim, keepdims, keepdim, index_dtype, (as_output(out),), device)[0]


@operator(_definition(False, ["indices"], {"shape": "2x21x33x31", "axis": 1, "dtype": "f16"}))
def argmin(
    caller: Caller,
    x: Any,
    axis: Axis = LAST,
    *,
    keepdims: bool = False,
    index_dtype: Any = None,
    out: Any = None,
    device: str | None = None,
    dim: Axis = LAST,
    keepdim: bool | None = None,
) -> Any:
    """The indices of `min`."""
    return _run(caller, False, x, axis, dim, keepdims, keepdim, index_dtype, (as_output(out),), device)[0]
