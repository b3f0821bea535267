"""Cross-entropy of logits and labels, forward and backward. `losses` has the arithmetic."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import DTYPES, View, computing_dtype, dense
from .._errors import check_choice
from .._graph import Expected, Precision
from .._launch import Caller
from .._tensors import Array, as_array, as_output
from . import losses
from .arguments import optional_dtype, real_array, weak_array
from .definition import Definition, operator
from .losses import IGNORED, checked_ignore_index, checked_smoothing
from .on_graph import Given, call_on_graph
from .samples import per_row, sprinkle, stored_as
from .soft_margin import REDUCTIONS


def _inputs(logits: Any, labels: Any, weights: Any) -> list[Array]:
    inputs = [logits := real_array("logits", logits), as_array("labels", labels)]
    return inputs if weights is None else [*inputs, weak_array("weights", weights, computing_dtype(logits.dtype))]


@functools.cache
def _settings(smooths: bool, reduction: str, **others: Any) -> tuple[tuple[str, Any], ...]:
    """Without smoothing a kernel has less to do, and masked classes cannot make the loss infinite."""
    given = {"ignore_index": Given(0), "label_smoothing": Given(1) if smooths else 0, "reduction": reduction}
    return tuple((given | others).items())


class _Exact(NamedTuple):
    """All have the logits' shape, or one value for each row. `targets` are weighted."""

    precision: Precision
    shifts: np.ndarray
    log_total: np.ndarray
    targets: np.ndarray
    is_kept: np.ndarray
    divisor: Any

    @classmethod
    def of(
        cls,
        logits: np.ndarray,
        labels: Any,
        weights: Any = None,
        ignore_index: int = IGNORED,
        label_smoothing: float = 0,
        reduction: str = "mean",
        *,
        dtypes: Sequence[np.dtype],
        **others: Any,
    ) -> "_Exact":
        _, labels, *given = _inputs(logits, labels, weights)
        precision, count = Precision.above(logits.dtype, dtypes[0], *(it.dtype for it in given)), logits.shape[-1]
        x, w = precision.widen(logits), precision.widen(given[0] if given else np.ones(count))
        labels = labels[..., None]
        is_label, is_kept = labels == np.arange(count, dtype=np.uint64), labels != ignore_index
        shifts = x - x.max(-1, keepdims=True)
        is_top = np.arange(count) == x.argmax(-1, keepdims=True)
        log_total = np.log1p((np.exp(shifts) - is_top).sum(-1, keepdims=True))
        targets = w * (is_label * (1 - label_smoothing) + label_smoothing / count)
        counted = (is_label * w).sum(-1, keepdims=True)
        divisor = (counted * is_kept).sum() if reduction == "mean" else 1
        return cls(precision, shifts, log_total, targets, is_kept, divisor)

    @property
    def exponents(self) -> np.ndarray:
        """What each exponential adds to the epsilons that are allowed."""
        return np.fmin(-self.shifts, 800)


def _forward_reference(logits: np.ndarray, labels: Any, **arguments: Any) -> list[Expected]:
    it = _Exact.of(logits, labels, **arguments)
    terms = np.where(it.targets == 0, 0 * it.log_total, it.targets * (it.log_total - it.shifts))
    moment = (np.exp(it.shifts - it.log_total) * it.exponents).sum(-1, keepdims=True)
    errors = it.precision.eps * (10 * abs(terms) + abs(it.targets) * moment)
    errors += abs(it.targets) * it.precision.underflow * logits.shape[-1]
    rows = [np.where(it.is_kept, part, 0).sum(-1) for part in (terms, errors)]
    if arguments.get("reduction", "mean") != "none":
        rows = [np.asarray(part.sum() / it.divisor) for part in rows]
    return [Expected(rows[0], abs(rows[1]))]


def _backward_reference(logits: np.ndarray, labels: Any, dy: Any, **arguments: Any) -> list[Expected]:
    it = _Exact.of(logits, labels, **arguments)
    dy = it.precision.widen(dy)
    dy = dy.reshape(()) if dy.size == 1 else dy[..., None]
    g, shares = dy / it.divisor, np.exp(it.shifts - it.log_total)
    mass, size = (part.sum(-1, keepdims=True) for part in (it.targets, abs(it.targets)))
    moment = (shares * it.exponents).sum(-1, keepdims=True)
    errors = it.precision.eps * ((10 + it.exponents + moment) * shares * size + 10 * abs(it.targets))
    dx, errors = g * (shares * mass - it.targets), abs(g) * (errors + it.precision.underflow * size)
    return [Expected(*(np.where(it.is_kept & (dy != 0), part, 0) for part in (dx, errors)))]


def _data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    """Some labels are ignored."""
    if name == "labels":
        count, whole = arguments["logits"].shape[-1], np.iinfo(view.dtype)
        specials = [0, count - 1, *[arguments.get("ignore_index", IGNORED)] * 2]
        labels = random.integers(0, min(count - 1, whole.max), view.shape, view.dtype, endpoint=True)
        fitting: Any = np.array([it for it in specials if whole.min <= it <= whole.max], view.dtype)
        return sprinkle(labels, fitting, 0.3, random)
    if name != "logits" or not view.shape:
        return stored_as(random.uniform(0.2, 2, view.shape) * (1 if name == "weights" else -1), view.dtype)

    def each(*choices: float) -> np.ndarray:
        return per_row([*choices], view.shape, len(view.shape) - 1, random)

    values = random.standard_normal(view.shape) * each(0.1, 3, 3, 20) + each(0, 0, 310, -310, 8000)
    masks = not arguments.get("label_smoothing") and arguments.get("reduction") == "none"
    return stored_as(sprinkle(values, [-np.inf], 0.05 * masks, random), view.dtype)


def _forward_arrays(logits: View, arguments: Mapping[str, Any]) -> dict[str, Any]:
    labels, weights = dense(logits.shape[:-1], DTYPES["s64"]), dense(logits.shape[-1:], logits.dtype)
    return {"logits": logits, "labels": labels, "weights": weights}


def _backward_arrays(logits: View, arguments: Mapping[str, Any]) -> dict[str, Any]:
    dy = dense(logits.shape[:-1] if arguments.get("reduction") == "none" else (), logits.dtype)
    return _forward_arrays(logits, arguments) | {"dy": dy}


_EXAMPLES: list[dict[str, Any]] = [
    {"shape": "33x1027", "reduction": "none"},
    {"shape": "3x11x256", "dtype": "bf16", "weights": {}, "label_smoothing": 0.1},
]


@operator(Definition(_forward_arrays, _forward_reference, _data, _EXAMPLES, ("loss",), optional=("weights",)))
def cross_entropy(
    caller: Caller,
    logits: Any,
    labels: Any,
    weights: Any = None,
    ignore_index: int = IGNORED,
    label_smoothing: float = 0,
    reduction: str = "mean",
    *,
    dtype: Any = None,
    out: Any = None,
    device: str | None = None,
) -> Any:
    """`-log_softmax(logits)` at each row's label: for each row ("none"), or their "sum" or "mean".

    Classes are the last axis. Class weights, ignored labels and smoothing follow PyTorch's formulas.
    """
    scalars = checked_ignore_index(ignore_index), checked_smoothing(label_smoothing)
    settings = _settings(scalars[1] > 0, check_choice("reduction", reduction, REDUCTIONS), dtype=optional_dtype(dtype))
    inputs = _inputs(logits, labels, weights)
    return call_on_graph(caller, losses.cross_entropy, settings, inputs, (as_output(out),), device, scalars)[0]


@operator(Definition(_backward_arrays, _backward_reference, _data, _EXAMPLES, ("dx",), optional=("weights",)))
def cross_entropy_backward(
    caller: Caller,
    logits: Any,
    labels: Any,
    dy: Any,
    weights: Any = None,
    ignore_index: int = IGNORED,
    label_smoothing: float = 0,
    reduction: str = "mean",
    *,
    out: Any = None,
    device: str | None = None,
) -> Any:
    """The gradient of `cross_entropy` for the logits, which `out` may be. `dy` is a scalar or has the loss's shape."""
    scalars = checked_ignore_index(ignore_index), checked_smoothing(label_smoothing)
    settings = _settings(scalars[1] > 0, check_choice("reduction", reduction, REDUCTIONS))
    inputs = _inputs(logits, labels, weights)
    inputs.insert(2, weak_array("dy", dy, computing_dtype(inputs[0].dtype, inputs[-1].dtype)))
    return call_on_graph(caller, losses.cross_entropy_backward, settings, inputs, (as_output(out),), device, scalars)[0]
