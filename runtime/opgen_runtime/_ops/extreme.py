"""min, max, argmin and argmax along an axis."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._arrays import FLOATS, INTEGERS, View, check_dtype, dense, dtype_name, is_float, parse_dtype, shape_text
from .._errors import InvalidArgument
from .._graph import Expected
from .._launch import Caller
from .._plan import Operand, Plan, position, problem
from .._tensors import as_array, as_output
from .arguments import check_axis, flag, one_per_row, output_view, outputs, whole_number
from .definition import Definition, alike, operator
from .samples import per_row, sprinkle, stored_as


class Options(NamedTuple):
    largest: bool
    axis: int
    keepdims: bool
    index_dtype: np.dtype | None


_options = functools.lru_cache(256)(Options)


def _plan(options: Options, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    (x,) = inputs
    axis = check_axis(options.axis, x.shape)
    if x.shape[axis] == 0:
        raise InvalidArgument(f"axis {options.axis} of the shape {shape_text(x.shape)} is empty and has no extreme")
    index_dtype = parse_dtype(
        options.index_dtype if options.index_dtype is not None else outs[-1].dtype if outs[-1] else "s64"
    )
    if dtype_name(index_dtype) not in ("s32", "s64"):
        raise InvalidArgument(f"indices are int32 or int64, not {index_dtype}")
    if x.shape[axis] - 1 > np.iinfo(index_dtype).max:
        raise InvalidArgument(f"an axis of {x.shape[axis]:,} elements needs int64 indices")
    check_dtype("x", x.dtype, (*FLOATS, *INTEGERS, "bool"))

    operands = [
        Operand("x", "input", x, 0),
        position("at", x.shape, tuple(int(n == axis) for n in range(len(x.shape)))),
    ]
    results = [("value", x.dtype), ("index", index_dtype)][-len(outs) :]
    views = []
    for array, ((name, dtype), out) in enumerate(zip(results, outs), 1):
        default = dense(one_per_row(x, (axis,)), dtype, x.order())
        if not options.keepdims:
            default = View(_without(default.shape, axis), dtype, _without(default.strides, axis))
        views.append(output_view(out, default))
        operands.append(Operand(name, "result", views[-1] if options.keepdims else views[-1].with_axis(axis), array))
    return Plan(
        tuple(views),
        (problem("extreme.extreme", x.shape, operands, options=(options.largest,), reduced=(axis,), light=True),),
    )


def _without(values: tuple[int, ...], place: int) -> tuple[int, ...]:
    return values[:place] + values[place + 1 :]


def _run(
    caller: Caller, largest: bool, x: Any, axis: Any, keepdims: Any, index_dtype: Any, outs: Sequence, device: Any
) -> list:
    dtype = None if index_dtype is None else parse_dtype(index_dtype)
    options = _options(largest, whole_number("axis", axis), flag("keepdims", keepdims), dtype)
    return caller._call(_plan, options, (as_array("x", x),), outs, device)


def _reference(
    x: np.ndarray, axis: int = -1, *, largest: bool, dtypes: Sequence[np.dtype], keepdims: bool = False, **others: Any
) -> list[Expected]:
    comparable = x.astype(np.float32) if x.dtype.itemsize == 2 and is_float(x.dtype) else x
    index = (np.argmax if largest else np.argmin)(comparable, axis, keepdims=True)
    # Gathering the value keeps the sign of a zero, which np.max does not.
    results = [np.take_along_axis(x, index, axis), index.astype(dtypes[-1])][-len(dtypes) :]
    return [Expected(result if keepdims else result.squeeze(axis)) for result in results]


def _data(name: str, view: View, arguments: Mapping[str, Any], random: np.random.Generator) -> np.ndarray:
    """Many ties; rows of zeros, of subnormals and of the type's limits; now and then a NaN."""
    axis, shape = arguments.get("axis", -1) % len(view.shape), view.shape
    values = np.rint(random.standard_normal(shape) * per_row([2, 30, 30], shape, axis, random))
    if not is_float(view.dtype):
        return stored_as(values + per_row([0, 0, 0, 100, -1e30, 1e30], shape, axis, random), view.dtype)
    smallest = float(ml_dtypes.finfo(view.dtype).smallest_subnormal)
    values *= per_row([0.01, 0.01, 1, smallest, 0], shape, axis, random)
    limits = per_row([0] * 14 + [np.inf, -np.inf], shape, axis, random)
    values = np.where(limits == 0, values, limits)
    return stored_as(sprinkle(values, [np.nan, np.inf, -np.inf], 0.3 / (shape[axis] + 1), random), view.dtype)


def _definition(largest: bool, results: Sequence[str], *examples: Mapping[str, Any]) -> Definition:
    return Definition(alike("x"), functools.partial(_reference, largest=largest), _data, examples, results)


@operator(_definition(True, ("values", "indices"), {"shape": "57x323", "axis": 0}, {"shape": "40x1100", "dtype": "s8"}))
def max(
    caller: Caller,
    x: Any,
    axis: int = -1,
    *,
    keepdims: bool = False,
    index_dtype: Any = None,
    out: Any = None,
    device: str | None = None,
) -> tuple[Any, Any]:
    """The largest values along `axis` and their indices (int64 by default). The first of a tie or NaN wins."""
    value, index = _run(caller, True, x, axis, keepdims, index_dtype, outputs(out, 2), device)
    return value, index


@operator(_definition(False, ("values", "indices"), {"shape": "300x13", "dtype": "bf16", "index_dtype": "s32"}))
def min(
    caller: Caller,
    x: Any,
    axis: int = -1,
    *,
    keepdims: bool = False,
    index_dtype: Any = None,
    out: Any = None,
    device: str | None = None,
) -> tuple[Any, Any]:
    """The smallest values along `axis` and their indices, as `max`."""
    value, index = _run(caller, False, x, axis, keepdims, index_dtype, outputs(out, 2), device)
    return value, index


@operator(_definition(True, ["indices"], {"shape": "3x300007"}))
def argmax(
    caller: Caller,
    x: Any,
    axis: int = -1,
    *,
    keepdims: bool = False,
    index_dtype: Any = None,
    out: Any = None,
    device: str | None = None,
) -> Any:
    """The indices of `max`."""
    return _run(caller, True, x, axis, keepdims, index_dtype, (as_output(out),), device)[0]


@operator(_definition(False, ["indices"], {"shape": "2x21x33x31", "axis": 1, "dtype": "f16"}))
def argmin(
    caller: Caller,
    x: Any,
    axis: int = -1,
    *,
    keepdims: bool = False,
    index_dtype: Any = None,
    out: Any = None,
    device: str | None = None,
) -> Any:
    """The indices of `min`."""
    return _run(caller, False, x, axis, keepdims, index_dtype, (as_output(out),), device)[0]
