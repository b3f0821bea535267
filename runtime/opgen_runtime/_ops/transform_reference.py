"""The references and test data of `transform` and `transform_reduce`. They evaluate the trace, not the Python."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import DTYPES, Shape, View, is_float
from .._errors import Unimplemented
from .._graph import (
    Bounded,
    Counting,
    Expected,
    Node,
    Precision,
    convert,
    evaluate,
    fields,
    grouped,
    held_as,
    is_number,
    stored_nodes,
    trace,
)
from .samples import any_bits, sprinkle, stored_as

MAX_COUNTED = 2**26


def _elements(value: Any) -> Any:
    if not isinstance(value, Counting):
        return value
    size = math.prod(value.shape)
    if size > MAX_COUNTED:
        raise Unimplemented(f"NumPy checks at most {MAX_COUNTED:,} counted elements; see the suite large-index")
    return (np.arange(size).astype(value.dtype) + value.start).reshape(value.shape)


def _evaluate(nodes: Sequence[Node], scalars: Sequence[Any], inputs: Sequence[Any]) -> tuple[list[Bounded], Shape]:
    arrays = [_elements(it) for it in inputs]
    return evaluate(nodes, arrays, scalars), np.broadcast_shapes(*(it.shape for it in arrays if not is_number(it)))


def _judged(x: Bounded, dtype: np.dtype, shape: Shape) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """The values, their errors and which are unsure. The rounding to a narrow float is left to the comparison."""
    precision = Precision.above(x.value.dtype, dtype)
    if not (is_float(dtype) and is_float(x.value.dtype)):
        x = convert(x, held_as(dtype))
    value, low, high, unsure = (np.broadcast_to(part, shape) for part in x)
    if not is_float(dtype):
        return value, None, unsure
    value, low, high = map(precision.widen, (value, low, high))
    error = np.where(low < high, np.maximum(value - low, high - value), 0)
    if x.value.dtype == np.float64 and dtype.itemsize < 4:  # The comparison rounds twice.
        error += abs(value) * 2.0**-23
    return value, error, unsure


def _expected(value: np.ndarray, error: np.ndarray | None, unsure: np.ndarray) -> Expected:
    if unsure.size and unsure.all():
        raise Unimplemented("on this data every result hangs on a rounding, so nothing could be checked")
    return Expected(np.ma.masked_array(value, unsure) if unsure.any() else value, error)


def _as_record(parts: Sequence[Expected], dtype: np.dtype) -> Expected:
    """Each array has the record's fields, in the types that the comparison needs."""

    def joined(arrays: Sequence[Any]) -> np.ndarray:
        return np.rec.fromarrays(arrays, names=dtype.names).view(np.ndarray)  # type: ignore[arg-type]

    errors = [np.zeros(it.value.shape) if it.error is None else it.error for it in parts]
    unsure = joined([np.ma.getmaskarray(it.value) for it in parts])
    return Expected(np.ma.masked_array(joined([it.value for it in parts]), unsure), joined(errors))


def expected_values(values: Sequence[Bounded], dtypes: Sequence[np.dtype], shapes: Sequence[Shape]) -> list[Expected]:
    """`values` has one entry for each field of each output."""
    remaining, expected = iter(values), []
    for dtype, shape in zip(dtypes, shapes):
        parts = [_expected(*_judged(next(remaining), kind, shape)) for kind, _ in fields(dtype)]
        expected.append(_as_record(parts, dtype) if dtype.names else parts[0])
    return expected


def each(function: Callable, inputs: Sequence[Any], *, dtypes: Sequence[np.dtype], **others: Any) -> list[Expected]:
    returned, scalars = trace(function, inputs)
    results = grouped(returned, dtypes[0] if len(dtypes) == 1 else tuple(dtypes), None)[0]
    nodes = [part for result, dtype in zip(results, dtypes) for part in stored_nodes(result, dtype)]
    values, shape = _evaluate(nodes, scalars, inputs)
    return expected_values(values, dtypes, [shape] * len(dtypes))


def reduced(
    function: Callable, inputs: Sequence[Any], *, dtypes: Sequence[np.dtype], op: str = "sum", **others: Any
) -> list[Expected]:
    returned, scalars = trace(function, inputs)
    assert isinstance(returned, Node)
    (dtype,), ((x,), shape) = dtypes, _evaluate([returned], scalars, inputs)
    value, error, unsure = _judged(convert(x, held_as(dtype)), held_as(dtype), shape)
    doubt = np.asarray(unsure.any())
    if dtype == DTYPES["bool"]:
        settles = op not in ("all", "min")
        settled = np.any((value == settles) & ~unsure)
        return [_expected(np.asarray(settled == settles), None, np.asarray(doubt & ~settled))]
    total = np.asarray(value.sum(dtype=value.dtype) if op == "sum" else getattr(value, op)())
    if error is not None and op == "sum":
        error = np.asarray(error.sum() + 10 * Precision.above(dtype).eps * abs(value).sum())
    elif error is not None:
        ends = [getattr(end, op)() for end in (value - error, value + error)]
        error = np.asarray(max(total - ends[0], ends[1] - total))
    return [_expected(total, error, doubt)]


def _values(view: View, random: "np.random.Generator", specials: list[float]) -> np.ndarray:
    if view.dtype.names:
        records = np.zeros(view.shape, view.dtype)
        for name in view.dtype.names:
            records[name] = _values(view._replace(dtype=view.dtype[name]), random, specials)
        return records
    values = random.standard_normal(view.shape) * random.choice([0.3, 3, 3, 30], view.shape)
    if is_float(view.dtype):
        return stored_as(sprinkle(values, specials, 0.05, random), view.dtype)
    small = stored_as(sprinkle(values, [-1e30, 1e30], 0.05, random), view.dtype)
    return np.where(random.random(view.shape) < 0.3, any_bits(view, random), small)


def data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    """Small numbers, which meet and divide each other; a type's whole range; infinities and NaN."""
    return _values(view, random, [0, 1, -1, 2, 0.5, 1e4, -1e-4, np.inf, -np.inf, np.nan])


def finite_data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    """One NaN would hide every other element of a reduction."""
    return _values(view, random, [1, -1, 2, 0.5])
