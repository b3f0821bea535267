"""Running sums along an axis."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import DTYPES, View, bits_dtype, check_dtype, dense, dtype_name, is_float
from .._errors import InvalidArgument
from .._graph import Expected, Precision
from .._launch import Caller
from .._problems import Operand, Plan, cumsum_problems, problem
from .._tensors import as_array, as_output
from .arguments import check_axis, optional_dtype, output_view
from .axes import LAST, given_axis
from .definition import Definition, alike, operator
from .samples import any_bits, per_row, sprinkle, stored_as


def _result_dtype(x: np.dtype, asked: np.dtype | None) -> np.dtype:
    check_dtype("x", x, DTYPES)
    if asked is None:
        return x if is_float(x) else DTYPES["u64" if x.kind == "u" else "s64"]
    check_dtype("the result", asked, [name for name in DTYPES if name != "bool"])
    if is_float(x) and not is_float(asked):
        raise InvalidArgument(f"the sums of {dtype_name(x)} are floats, not {dtype_name(asked)}")
    return asked


def _plan(options: tuple[Any, np.dtype | None], inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    (axis, dtype), (x,), (out,) = options, inputs, outs
    dtype = _result_dtype(x.dtype, out.dtype if out and dtype is None else dtype)
    if isinstance(axis, tuple):
        raise InvalidArgument(f"cumsum runs along one axis, or with None along all, not along {axis}")
    if axis is not None:
        axis, y = check_axis(axis, x.shape), output_view(out, x.like(dtype))
        return Plan((y,), tuple(cumsum_problems(Operand("x", "input", x, 0), Operand("y", "output", y, 1), axis)))

    y, flat = output_view(out, dense((x.size,), dtype)), dense((x.size,), x.dtype)
    target = Operand("y", "output", y, 1)
    if x.is_row_major():
        return Plan((y,), tuple(cumsum_problems(Operand("x", "input", flat._replace(offset=x.offset), 0), target, 0)))
    bits = bits_dtype(x.dtype)
    copy = [Operand("source", "input", x._replace(dtype=bits), 0), Operand("target", "output", dense(x.shape, bits), 2)]
    sums = cumsum_problems(Operand("x", "input", flat, 2), target, 0)
    return Plan((y,), (problem("memory.copy", x.shape, copy, light=True), *sums), (flat,))


def _running_sums(rows: np.ndarray) -> np.ndarray:
    """Along the last axis, in two levels, so that the reference's own error stays small for any length."""
    *others, length = rows.shape
    side = math.isqrt(length) + 1
    square = np.zeros((*others, length // side + 1, side), rows.dtype)
    flat = square.reshape(*others, square.shape[-2] * side)[..., :length]
    flat[...] = rows
    np.cumsum(square, -1, out=square)
    square[..., 1:, :] += np.cumsum(square[..., :-1, -1:], -2)
    return flat


def _reference(x: np.ndarray, axis: int | None = -1, *, dtypes: Sequence[np.dtype], **others: Any) -> list[Expected]:
    if not is_float(dtypes[0]):
        return [Expected(np.cumsum(x, axis, dtypes[0]))]
    precision, (x, axis) = Precision.above(x.dtype, dtypes[0]), (x.reshape(-1), 0) if axis is None else (x, axis)
    rows = np.moveaxis(precision.widen(x), axis, -1)
    sums, sizes = (np.moveaxis(_running_sums(it), -1, axis) for it in (rows, abs(rows)))
    return [Expected(sums, 10 * precision.eps * sizes)]


def _data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    """Rows that cancel, rows that grow, and rows of one number, whose roundings all lean the same way."""
    if not is_float(view.dtype):
        return any_bits(view, random)
    axis, shape = arguments.get("axis", -1), view.shape
    axes = tuple(range(len(shape))) if axis is None else (check_axis(axis, shape),)
    length = math.prod(shape[it] for it in axes)
    kinds = per_row([0, 1, 2], shape, axes, random)
    values = random.standard_normal(shape) * (kinds < 2) + np.where(kinds == 1, 3, 0.1 * (kinds == 2))
    if view.dtype.itemsize < 4:
        values *= min(1, 1000 / (length + 1))  # Keeps f16's sums finite.
    # Only near a row's end, since nothing after one of them is tested.
    late = np.indices(shape, sparse=True)[axes[0]] >= 0.9 * shape[axes[0]] if axes else False
    special = sprinkle(values, [np.nan, np.inf, -np.inf], min(0.2, 3 / (length + 1)), random)
    return stored_as(np.where(late, special, values), view.dtype)


_EXAMPLES: list[dict[str, Any]] = [{"shape": "33x1027"}, {"shape": "3x100x24", "axis": 1, "dtype": "bf16"}]


@operator(Definition(alike("x"), _reference, _data, _EXAMPLES))
def cumsum(
    caller: Caller,
    x: Any,
    axis: int | None = LAST,
    *,
    dtype: Any = None,
    out: Any = None,
    device: str | None = None,
    dim: int | None = LAST,
) -> Any:
    """The running sums of `x` along `axis`, or with None of all its elements in row-major order.

    Floats keep their type and integers become 64 bits wide, as in NumPy, unless `dtype` or `out` says otherwise.
    """
    options = given_axis(axis, dim), optional_dtype(dtype)
    return caller.call(_plan, options, (as_array("x", x),), (as_output(out),), device)[0]
