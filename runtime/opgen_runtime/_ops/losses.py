"""Cross-entropy as NumPy functions. Each sweeps a row of logits once for its maximum and its sum of exponentials."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays import DTYPES, FLOATS, INTEGERS, check_dtype, dtype_name, parse_dtype
from .._errors import InvalidArgument, check_choice
from .._graph import checked, is_traced, shapes
from .arguments import check_shape, real_number, whole_number
from .on_graph import Given, run_time, traced_arrays, typed, widened, with_constants
from .soft_margin import REDUCTIONS

IGNORED = -100


def checked_smoothing(value: Any) -> float:
    if not 0 <= (smoothing := real_number("label_smoothing", value)) <= 1:
        raise InvalidArgument(f"label_smoothing must be from 0 to 1, not {smoothing!r}")
    return smoothing


def checked_ignore_index(value: Any) -> int:
    if not -(2**63) <= (index := whole_number("ignore_index", value)) < 2**63:
        raise InvalidArgument(f"ignore_index must fit 64 bits, but is {index}")
    return index


class _Rows(NamedTuple):
    """`logits` and `weights` have the computing type. The next three have one value for each row.

    `weight` is that of the row's label, and NaN for a bad one, which is an error. The mean divides by `divisor`.
    `smoothing` is the share of the target that is spread over all classes, and None if there is none.
    """

    logits: Any
    weights: Any
    labels: Any
    is_ignored: Any
    weight: Any
    divisor: Any
    smoothing: Any

    @property
    def classes(self) -> Any:
        return run_time(self.logits, self.logits.shape[-1])

    @property
    def own_share(self) -> Any:
        """The weighted target at the label, beside what smoothing gives to every class."""
        return self.weight if self.smoothing is None else self.weight * (1 - self.smoothing)


def _rows(logits: Any, labels: Any, weights: Any, ignore_index: Any, smoothing: Any, *deciding: Any) -> _Rows:
    if not logits.shape or not logits.shape[-1]:
        raise InvalidArgument("logits must have a last axis with at least one class")
    check_dtype("logits", logits.dtype, FLOATS)
    if dtype_name(labels.dtype) not in INTEGERS:
        raise InvalidArgument(f"labels has type {dtype_name(labels.dtype)}, but must hold the classes' numbers")
    check_shape("labels, one for each row of logits,", labels, logits.shape[:-1])
    if weights is not None:
        check_shape("weights, one for each class,", weights, logits.shape[-1:])
        check_dtype("weights", weights.dtype, FLOATS)
    if type(ignore_index) is not Given:
        ignore_index = checked_ignore_index(ignore_index)
    if type(smoothing) is not Given and not is_traced(smoothing):
        smoothing = checked_smoothing(smoothing) or None
    logits, weights, *_ = widened(logits, weights, *deciding)

    at = labels[..., None].astype(shapes.INDEX)
    is_ignored = at == run_time(at, ignore_index)
    is_ignored = is_ignored & (at >= 0) if labels.dtype == np.uint64 else is_ignored
    is_class = at.view(np.uint64) < run_time(at, logits.shape[-1], DTYPES["u64"])
    at = checked("check_label", np.where(is_class, at, 0).view(np.uint64), is_class | is_ignored)
    counted = np.ones_like(at, logits.dtype) if weights is None else np.where(is_class, weights[at], 1)
    divisor = np.where(is_ignored, 0, counted).sum()
    smoothing = None if smoothing is None else run_time(logits, smoothing)
    return _Rows(logits, weights, at, is_ignored, np.where(is_class, counted, np.nan), divisor, smoothing)


def _traced(logits: Any, labels: Any, *others: Any) -> list[Any]:
    labels = np.asarray(labels) if isinstance(labels, int | list | tuple) else labels
    return traced_arrays(logits, labels, *others)


def _scaled(g: Any, factor: Any) -> Any:
    """A row with no cotangent gets zeros, whatever it holds."""
    return g.trace.apply(np.multiply, g, factor, op="scale")


def _weight_of_all(rows: _Rows) -> Any:
    """Summed for each row, which saves a kernel."""
    if rows.weights is None:
        return rows.classes
    return np.broadcast_to(rows.weights, rows.logits.shape).sum(-1, keepdims=True)


@with_constants
def cross_entropy(
    logits: Any,
    labels: Any,
    weights: Any = None,
    ignore_index: Any = IGNORED,
    label_smoothing: Any = 0,
    reduction: str = "mean",
    *,
    dtype: Any = None,
) -> Any:
    logits, labels, weights = _traced(logits, labels, weights)
    dtype = logits.dtype if dtype is None else parse_dtype(dtype)
    rows = _rows(logits, labels, weights, ignore_index, label_smoothing, *[np.float64(0)] * (dtype == np.float64))
    check_dtype("the loss", dtype, FLOATS)
    x, reduction = rows.logits, check_choice("reduction", reduction, REDUCTIONS)
    top, own = x.max(-1, keepdims=True), np.take_along_axis(x, rows.labels, -1)
    # Apart from the maximum, so that neither huge logits nor tiny losses lose their digits.
    excess = np.logaddexp.reduce(x - top, -1, keepdims=True)
    losses = rows.own_share * (excess + (top - own))
    if rows.smoothing is not None:
        # Measured from the label's logit, which unlike the maximum is known before the sweep.
        pivot = np.where(np.isfinite(own), own, 0)
        below = (pivot - x if rows.weights is None else (pivot - x) * rows.weights).sum(-1, keepdims=True)
        losses += rows.smoothing / rows.classes * (below + _weight_of_all(rows) * (excess + (top - pivot)))
    losses = np.where(rows.is_ignored, 0, losses)[..., 0]
    total = losses if reduction == "none" else losses.sum()
    return typed(total / rows.divisor if reduction == "mean" else total, logits, dtype)


@with_constants
def cross_entropy_backward(
    logits: Any,
    labels: Any,
    dy: Any,
    weights: Any = None,
    ignore_index: Any = IGNORED,
    label_smoothing: Any = 0,
    reduction: str = "mean",
) -> Any:
    logits, labels, dy, weights = _traced(logits, labels, dy, weights)
    rows = _rows(logits, labels, weights, ignore_index, label_smoothing)
    x, reduction = rows.logits, check_choice("reduction", reduction, REDUCTIONS)
    check_dtype("dy", dy.dtype, FLOATS)
    if dy.size != 1:
        check_shape("dy, unless it is a scalar,", dy, labels.shape if reduction == "none" else ())
    dy = (dy.reshape(()) if dy.size == 1 else dy[..., None]).astype(x.dtype)
    g = np.where(rows.is_ignored, 0, dy / rows.divisor if reduction == "mean" else dy)

    index = DTYPES["u32" if x.shape[-1] <= 2**32 else "u64"]  # Most devices compare 64 bits in several steps.
    is_label = x.trace.wrap(shapes.iota(x.shape[-1])).astype(index) == rows.labels.astype(index)
    mass = own = _scaled(g, rows.own_share)
    targets = np.where(is_label, own, 0)
    if rows.smoothing is not None:
        each = g * (rows.smoothing / rows.classes)
        mass = own + each * _weight_of_all(rows)
        targets += each if rows.weights is None else each * rows.weights
    terms = np.exp(x - x.max(-1, keepdims=True))
    return typed(_scaled(_scaled(mass, 1 / terms.sum(-1, keepdims=True)), terms) - targets, logits)
