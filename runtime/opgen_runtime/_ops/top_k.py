"""The k largest or smallest elements along an axis."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._arrays import DTYPES, View, check_dtype, dense, dtype_name, is_float, parse_dtype
from .._errors import InvalidArgument
from .._graph import Expected
from .._launch import Caller
from .._problems import Operand, Plan, check_k, top_k_problems
from .._tensors import as_array
from .arguments import check_axis, flag, optional_dtype, output_view, outputs, whole_number
from .axes import LAST, given_axis
from .definition import Definition, operator
from .extreme import Extremes
from .samples import per_row, sprinkle, stored_as


class Options(NamedTuple):
    k: int
    axis: int
    largest: bool
    index_dtype: np.dtype | None


_options = functools.lru_cache(256)(Options)


def _plan(options: Options, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    (x,), (k, axis, largest, index_dtype) = inputs, options
    check_dtype("x", x.dtype, DTYPES)
    axis = check_axis(axis, x.shape)
    check_k(k, x.shape[axis])
    index_dtype = parse_dtype(index_dtype if index_dtype is not None else outs[1].dtype if outs[1] else "s64")
    if dtype_name(index_dtype) not in ("s32", "s64"):
        raise InvalidArgument(f"indices are int32 or int64, not {index_dtype}")
    if x.shape[axis] - 1 > np.iinfo(index_dtype).max:
        raise InvalidArgument(f"an axis of {x.shape[axis]:,} elements needs int64 indices")
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    values, indices = (output_view(out, dense(shape, it, x.order())) for out, it in zip(outs, (x.dtype, index_dtype)))
    results = Operand("values", "output", values, 1), Operand("indices", "output", indices, 2)
    return Plan((values, indices), tuple(top_k_problems(Operand("x", "input", x, 0), *results, axis, largest)))


def _reference(
    x: np.ndarray, k: int, axis: int = -1, largest: bool = True, *, dtypes: Sequence[np.dtype], **others: Any
) -> list[Expected]:
    """A stable sort, in which NumPy puts NaN last. That of the reversed row, reversed, is stable and descends."""
    rows = np.moveaxis(x.astype(np.float32) if is_float(x.dtype) and x.itemsize < 4 else x, axis, -1)
    if largest:
        order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1][..., :k]
    else:
        order = np.argsort(rows, kind="stable")[..., :k]
    indices = np.moveaxis(order, -1, axis)
    return [Expected(np.take_along_axis(x, indices, axis)), Expected(indices.astype(dtypes[1]))]


def _data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    """Rows with few ties and with many; rising, falling and equal ones; subnormals, limits and a few NaNs."""
    axis, shape = check_axis(arguments.get("axis", -1), view.shape), view.shape
    ramp = np.indices(shape, sparse=True)[axis] / (shape[axis] + 1)
    values = random.standard_normal(shape) * per_row([0, 1, 30, 30, 3000, 3000], shape, axis, random)
    values = np.rint(values + ramp * per_row([0, 0, 0, 0, 100, -100, 30000], shape, axis, random))
    if not is_float(view.dtype):
        return stored_as(values + per_row([0] * 6 + [100, -1e30, 1e30], shape, axis, random), view.dtype)
    smallest = float(ml_dtypes.finfo(view.dtype).smallest_subnormal)
    values *= per_row([0.01, 0.01, 0.01, -1, 1, smallest, 0], shape, axis, random)
    limits = per_row([0] * 14 + [np.inf, -np.inf], shape, axis, random)
    values = np.where(limits == 0, values, limits)
    specials = [np.nan, -np.nan, np.inf, -np.inf]
    return stored_as(sprinkle(values, specials, min(0.1, 2 / (shape[axis] + 1)), random), view.dtype)


def _arrays(x: View, arguments: Mapping[str, Any]) -> dict[str, Any]:
    if "k" not in arguments:
        raise InvalidArgument("k is missing: write k = 50 in a recipe, or --set k=50")
    return {"x": x}


_EXAMPLES: list[dict[str, Any]] = [
    {"shape": "19x9001", "k": 50},
    {"shape": "300x24", "k": 8, "dtype": "bf16", "largest": False},
]


@operator(Definition(_arrays, _reference, _data, _EXAMPLES, ("values", "indices")))
def top_k(
    caller: Caller,
    x: Any,
    k: int,
    axis: int = LAST,
    largest: bool = True,
    *,
    index_dtype: Any = None,
    out: Any = None,
    device: str | None = None,
    dim: int = LAST,
) -> Extremes:
    """The `k` largest values along `axis`, or the smallest, best first, and their indices (int64 by default).

    The lowest index wins a tie, and NaN is the largest. `dim` is PyTorch's name for `axis`.
    """
    along = whole_number("axis", given_axis(axis, dim))
    options = _options(whole_number("k", k), along, flag("largest", largest), optional_dtype(index_dtype))
    return Extremes(*caller.call(_plan, options, (as_array("x", x),), outputs(out, 2), device))
