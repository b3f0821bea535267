"""A Graph evaluated by NumPy, with the range in which each result of a correct kernel lies."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .._arrays import Shape, is_float
from .._faults import FAULTS, Fault
from .attention_bounds import attention_bounds
from .bounds import Precision
from .intervals import Bounded, exactly, scalar_operation, span
from .nodes import PRODUCTS, REDUCERS, VIEWS, Node, constant_value, held_as, is_narrow_float, postorder
from .product_bounds import bounded_product
from .shapes import as_slices, replaced

# A sum's error, in epsilons of the sum of its terms' magnitudes.
_SUM_ERROR = 10


def _full(x: Bounded, shape: Shape) -> Bounded:
    return Bounded(*(np.broadcast_to(part, shape) for part in x))


def _moved(it: Node, part: np.ndarray) -> np.ndarray:
    if it.op == "slice":
        return part[as_slices(it.detail)]
    if it.op == "transpose":
        return part.transpose(it.detail)
    if it.op == "window":
        return np.lib.stride_tricks.sliding_window_view(part, it.shape[-1], it.detail)
    return part.reshape(it.shape) if it.op == "reshape" else np.broadcast_to(part, it.shape)


def _is_index(at: np.ndarray, extent: int) -> np.ndarray:
    return (at >= -extent) & (at < extent)


def _gathered(it: Node, x: Bounded, indices: Bounded) -> Bounded:
    extent, at = x.value.shape[it.detail], indices.value
    inside, missing = _is_index(at, extent), exactly(held_as(it.dtype).type(math.nan if is_float(it.dtype) else 0))
    if not extent:
        return missing
    at = np.where(inside, at, 0).astype(np.int64)
    taken = Bounded(
        *(np.where(inside, np.take_along_axis(part, at, it.detail), other) for part, other in zip(x, missing))
    )
    return taken._replace(unsure=taken.unsure | indices.unsure)


def scattered(
    x: np.ndarray, indices: np.ndarray, values: np.ndarray, axis: int, combine: np.ufunc | None = None
) -> np.ndarray:
    """What `shapes.scatter` means. The values for one place are combined with what is there, or else the last wins."""
    shape = np.broadcast_shapes(replaced(x.shape, axis, 1), indices.shape, values.shape)
    at, result = np.broadcast_to(indices, shape), np.array(x, np.result_type(x, values))
    inside = (at >= 0) & (at < x.shape[axis])
    places, written = replaced(np.nonzero(inside), axis, at[inside]), np.broadcast_to(values, shape)[inside]
    if combine:
        combine.at(result, places, written)
    else:
        result[places] = written
    return result


def _scattered(it: Node, x: Bounded, indices: Bounded, values: Bounded) -> Bounded:
    """A place is unsure if different values compete for it, or if any index along its axis is."""
    at, axis = indices.value, it.detail
    value, low, high, unsure = (scattered(old, at, new, axis) for old, new in zip(x, values))
    winners = np.take_along_axis(value, np.clip(at, 0, it.shape[axis] - 1), axis)
    loses = values.unsure | ((winners != values.value) & ((winners == winners) | (values.value == values.value)))
    unsure = scattered(unsure, at, loses, axis, np.logical_or) | indices.unsure.any(axis, keepdims=True)
    low, high = scattered(low, at, values.low, axis, np.minimum), scattered(high, at, values.high, axis, np.maximum)
    return Bounded(value, low, high, unsure)


def _accumulated(it: Node, x: Bounded, indices: Bounded, values: Bounded) -> Bounded:
    """The terms of a place are added one by one, so each may cost a rounding."""
    at, axis, extent = indices.value, it.detail, it.shape[it.detail]
    shape = np.broadcast_shapes(replaced(it.shape, axis, 1), at.shape, values.value.shape)
    terms = Bounded(*(np.concatenate(parts, axis) for parts in zip(x, _full(values, shape))))

    def add(part: np.ndarray) -> np.ndarray:
        old, new = np.split(part, [extent], axis)
        return scattered(old, at, new, axis, np.add)

    unsure = add(terms.unsure) | indices.unsure.any(axis, keepdims=True)
    roundings = add(np.ones(terms.value.shape))
    if not is_narrow_float(it.dtype):
        return _summed(terms, add, unsure, roundings)
    limits, held = ml_dtypes.finfo(it.dtype), held_as(it.dtype)
    found = _summed(terms, add, unsure, (roundings - 1) * (float(limits.eps) / float(np.finfo(held).eps)))
    may_overflow = add(abs(terms.value)) > float(limits.max)
    return Bounded._make([*(part.astype(it.dtype).astype(held) for part in found[:3]), found.unsure | may_overflow])


def _rows(part: np.ndarray, axes: Shape) -> np.ndarray:
    """With the reduced axes merged into the last."""
    moved = np.moveaxis(part, axes, range(-len(axes), 0))
    kept = moved.shape[: moved.ndim - len(axes)]
    return moved.reshape((*kept, math.prod(moved.shape[len(kept) :])))


def _located(x: Bounded, largest: bool) -> Bounded:
    """A position is unsure if another element's range reaches the winner's."""
    at = (np.argmax if largest else np.argmin)(x.value, -1, keepdims=True)
    low, high = (np.take_along_axis(part, at, -1) for part in (x.low, x.high))
    rivals = (x.high >= low if largest else x.low <= high) & (np.arange(x.value.shape[-1]) != at)
    # Subnormals are compared exactly, even where arithmetic may flush them.
    loose = (x.low < x.high) | (low < high)
    return Bounded(at, at, at, (rivals & loose | x.unsure).any(-1, keepdims=True))


def _best(it: Node, x: Bounded) -> Bounded:
    """The n-th best lies between the n-th best of the lows and that of the highs."""
    (axis, largest), extent = it.detail, x.value.shape[it.detail[0]]

    def order(part: np.ndarray) -> np.ndarray:
        if not largest:
            return np.argsort(part, axis, stable=True)
        return extent - 1 - np.flip(np.argsort(np.flip(part, axis), axis, stable=True), axis)

    def first(part: np.ndarray) -> np.ndarray:
        return np.take(part, range(it.shape[axis]), axis)

    at, unsure = order(x.value), x.unsure.any(axis, keepdims=True)
    if it.op == "top_k":
        return Bounded._make([*(first(np.take_along_axis(part, order(part), axis)) for part in x[:3]), unsure])
    low, high = (np.moveaxis(np.take_along_axis(part, at, axis), axis, -1) for part in (x.low, x.high))
    near = (low[..., :-1] <= high[..., 1:] if largest else high[..., :-1] >= low[..., 1:]) & (low < high).any(
        -1, keepdims=True
    )
    edge = np.zeros((*near.shape[:-1], 1), bool)
    doubt = np.moveaxis(np.concatenate([edge, near], -1) | np.concatenate([near, edge], -1), -1, axis)
    return Bounded(first(at), first(at), first(at), first(doubt) | unsure)


def _log_sum_exp(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value, and the magnitudes of its terms."""
    top = x.max(-1, keepdims=True)
    shifts = np.where(np.isfinite(top), x - top, -np.inf)
    terms = np.exp(shifts)
    others = np.where(np.arange(x.shape[-1]) == x.argmax(-1, keepdims=True), 0, terms).sum(-1, keepdims=True)
    moments = (terms * np.fmin(-shifts, 800)).sum(-1, keepdims=True) / (1 + others)
    return top + np.log1p(others), abs(top) + 2 * np.log1p(others) + moments / 8


def _summed(
    x: Bounded, add: Callable[[np.ndarray], np.ndarray], unsure: np.ndarray, error: Any = _SUM_ERROR
) -> Bounded:
    dtype, precision = x.value.dtype, Precision.above(x.value.dtype)
    if not is_float(dtype):
        return span([add(x.value).astype(dtype)], dtype, unsure)
    ends = [precision.widen(part) for part in x[:3]]
    size = add(np.fmax(abs(ends[1]), abs(ends[2])))
    # Whether a partial sum overflows depends on the order.
    unsure = unsure | ((size > np.finfo(dtype).max) & np.isfinite(size))
    return span([add(end) for end in ends], dtype, unsure, error * precision.eps * size)


def _multiplied(x: Bounded, unsure: np.ndarray) -> Bounded:
    dtype, precision = x.value.dtype, Precision.above(x.value.dtype)
    if not is_float(dtype):
        return span([x.value.prod(-1, dtype, keepdims=True)], dtype, unsure)
    value, low, high = map(precision.widen, x[:3])
    product, sizes = value.prod(-1, keepdims=True), abs(value)
    most = (sizes + np.where(low < high, np.maximum(value - low, high - value), 0)).prod(-1, keepdims=True)
    # Whether a partial product leaves the range depends on the order.
    powers = np.where(np.isfinite(sizes) & (sizes > 0), np.log2(sizes), 0)
    reach = np.maximum(*(np.maximum(sign * powers, 0).sum(-1, keepdims=True) for sign in (1, -1)))
    error = most - abs(product) + value.shape[-1] * precision.eps * most
    return span([product], dtype, unsure | (reach > -np.finfo(dtype).minexp), error)


def _reduced(op: str, x: Bounded, correction: float) -> Bounded:
    """Along the last axis."""
    dtype, unsure = x.value.dtype, np.asarray(x.unsure.any(-1, keepdims=True))
    if op in ("argmax", "argmin"):
        return _located(x, op == "argmax")
    if op in ("max", "min"):
        ends = [getattr(part, op)(-1, keepdims=True) for part in x[:3]]
        if dtype.kind == "b":  # One sure element settles it.
            unsure = unsure & ~((x.value == (op == "max")) & ~x.unsure).any(-1, keepdims=True)
        elif is_float(dtype):  # Either zero may win.
            ends += [np.where(ends[0] == 0, sign * np.finfo(dtype).smallest_subnormal, ends[0]) for sign in (1, -1)]
        return span(ends, dtype, unsure)
    if op == "prod":
        return _multiplied(x, unsure)
    if op == "logsumexp":
        precision = Precision.above(dtype)
        ends, sizes = zip(*(_log_sum_exp(precision.widen(part)) for part in x[:3]))
        return span(ends, dtype, unsure, _SUM_ERROR * precision.eps * sizes[0])
    total = _summed(x, lambda part: part.sum(-1, part.dtype, keepdims=True), unsure)
    if op == "sum":
        return total
    count, precision = max(x.value.shape[-1] - correction, 0), Precision.above(dtype)
    ends = [precision.widen(part) / count for part in total[:3]]
    return span(ends, dtype, total.unsure, 3 * precision.eps * abs(ends[0]))


def _value(it: Node, args: Sequence[Bounded]) -> Bounded:
    if it.op in VIEWS:
        return Bounded(*(_moved(it, part) for part in args[0]))
    if it.op == "concatenate":
        return Bounded(*(np.concatenate(parts, it.detail) for parts in zip(*args)))
    if it.op == "gather":
        return _gathered(it, *args)
    if it.op == "scatter":
        return _scattered(it, *args)
    if it.op == "scatter_add":
        return _accumulated(it, *args)
    if it.op == "is_index":
        return exactly(_is_index(args[0].value, it.detail))._replace(unsure=args[0].unsure)
    if it.op == "clip_index":
        clipped = np.clip(args[0].value.astype(np.int64), 0, max(0, it.detail - 1))
        return exactly(clipped)._replace(unsure=args[0].unsure)
    if it.op == "guarded" or it.op in FAULTS:
        return args[0]
    if it.op in ("top_k", "top_k_indices"):
        return _best(it, args[0])
    if it.op == "attention":
        return attention_bounds(it, args)
    if it.op == "cumsum":
        unsure = np.logical_or.accumulate(args[0].unsure, it.detail)
        return _summed(args[0], functools.partial(np.cumsum, axis=it.detail), unsure)
    if it.op in PRODUCTS:
        return bounded_product(args[0], args[1], it.detail[0], it.op == "scaled_dot")
    if it.op in REDUCERS:
        axes, correction = it.detail
        rows = _reduced(it.op, Bounded(*(_rows(part, axes) for part in args[0])), correction)
        return Bounded(*(np.broadcast_to(part, rows.value.shape).reshape(it.shape) for part in rows))
    return scalar_operation(it, args)


def evaluate(results: Sequence[Node], inputs: Sequence[Any], scalars: Sequence[Any]) -> list[Bounded]:
    """`inputs` has an array, or its bounds, for each position. Narrow floats come back in f32, unrounded.

    In a function of single elements the inputs broadcast as they are; else each value has its node's shape.
    """
    values: dict[Node, Bounded] = {}
    order = list(postorder(results))
    last_use = {arg: it for it in order for arg in it.args}
    with np.errstate(all="ignore"):
        for it in order:
            if it.op == "input":
                array, field = inputs[it.detail[0]], it.detail[1]
                array = array if field is None else array[array.dtype.names[field]]
                value = array if type(array) is Bounded else exactly(array)
            elif it.op in ("scalar", "constant"):
                value = exactly(scalars[it.detail] if it.op == "scalar" else constant_value(it))
            elif it.op == "iota":
                value = exactly(np.arange(it.size))
            else:
                value = _value(it, [_full(values[arg], arg.shape) if arg.shape else values[arg] for arg in it.args])
            values[it] = value
            for arg in set(it.args).difference(results):
                if last_use[arg] is it:
                    del values[arg]
    return [_full(values[it], it.shape) if it.shape else values[it] for it in results]


def first_fault(results: Sequence[Node], inputs: Sequence[Any], scalars: Sequence[Any]) -> Fault | None:
    """That of the first check that fails. `evaluate` goes on past it, as a kernel does."""
    checks = [it for it in postorder(results) if it.op in FAULTS and it.size]
    conditions = evaluate([it.args[1] for it in checks], inputs, scalars)
    return next((FAULTS[it.op] for it, condition in zip(checks, conditions) if not condition.value.all()), None)
