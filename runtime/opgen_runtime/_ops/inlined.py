"""The operators as NumPy functions, for when a traced function calls them. Narrow results stay unrounded."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import computing_dtype, is_float, parse_dtype
from .._errors import InvalidArgument, Unimplemented, check_choice
from .._graph import axes_of, inlined, is_traced, leaves_of, shapes
from .._problems import check_k
from .arguments import check_axis, whole_number
from .attention import traced_attention
from .axes import without_synonyms
from .conv import traced_conv
from .extreme import Extremes
from .losses import cross_entropy, cross_entropy_backward
from .norms import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from .on_graph import typed, widened
from .prelu import missing_axes


def softmax(x: Any, axis: Any = -1, *, dtype: Any = None, inf_as_zero: bool = False) -> Any:
    (wide,) = widened(x)
    top = wide.max(axis, keepdims=True) if x.size else wide
    terms = np.exp(wide - top)
    y = terms / terms.sum(axis, keepdims=True)
    return typed(np.where(top == -np.inf, 0, y) if inf_as_zero else y, x, dtype)


def log_softmax(x: Any, axis: Any = -1, *, dtype: Any = None) -> Any:
    (wide,) = widened(x)
    if not x.size:
        return typed(wide, x, dtype)
    shifted = wide - wide.max(axis, keepdims=True)
    return typed(shifted - np.logaddexp.reduce(shifted, axis, keepdims=True), x, dtype)


def softmax_backward(y: Any, dy: Any, axis: Any = -1, *, dtype: Any = None) -> Any:
    p, g = widened(y, dy)
    return typed(p * (g - (g * p).sum(axis, keepdims=True)), dy, dtype)


def log_softmax_backward(y: Any, dy: Any, axis: Any = -1, *, dtype: Any = None) -> Any:
    logs, g = widened(y, dy)
    return typed(g - np.exp(logs) * g.sum(axis, keepdims=True), dy, dtype)


def _aligned(weights: Any, x: Any) -> Any:
    return (
        weights.reshape(()) if weights.shape == (1,) else np.expand_dims(weights, missing_axes(weights.shape, x.shape))
    )


def prelu(x: Any, weights: Any) -> Any:
    wide, slopes = widened(x, weights)
    return typed(np.where(wide > 0, wide, wide * _aligned(slopes, x)), x)


def prelu_backward(x: Any, weights: Any, dy: Any) -> Any:
    wide, slopes, g = widened(x, weights, dy)
    aligned = _aligned(slopes, x)
    axes = tuple(axis for axis in range(x.ndim) if not aligned.shape or aligned.shape[axis] == 1)
    dw = np.where(wide > 0, 0, g * wide).sum(axes).reshape(slopes.shape)
    return typed(np.where(wide > 0, g, g * aligned), x), typed(dw, weights if hasattr(weights, "dtype") else slopes)


def soft_margin_loss(x: Any, target: Any, reduction: str = "mean") -> Any:
    wide, signs = widened(x, target)
    losses = np.logaddexp(0, -(wide * signs))
    is_each = check_choice("reduction", reduction, ("none", "sum", "mean")) == "none"
    return typed(losses if is_each else getattr(losses, reduction)(), x)


def soft_margin_loss_backward(x: Any, target: Any, dy: Any, reduction: str = "mean") -> Any:
    wide, signs, g = widened(x, target, dy)
    count = x.size if check_choice("reduction", reduction, ("none", "sum", "mean")) == "mean" else 1
    return typed(-signs * wide.trace.apply(np.tanh, -(wide * signs), op="expit") * (g / count), x)


def _indices(at: Any, index_dtype: Any) -> Any:
    return at if index_dtype is None else at.astype(parse_dtype(index_dtype))


def _locating(function: Callable) -> Callable:
    def locate(x: Any, axis: Any = -1, keepdims: bool = False, *, index_dtype: Any = None) -> Any:
        if not isinstance(axis, tuple | list):
            return _indices(function(x, axis, keepdims=keepdims), index_dtype)
        axes = sorted(axes_of(axis, x.ndim))
        rows = np.moveaxis(x, axes, range(-len(axes), 0))
        at = function(rows.reshape(*rows.shape[: x.ndim - len(axes)], -1), -1)
        return _indices(np.expand_dims(at, axes) if keepdims else at, index_dtype)

    return locate


argmin, argmax = _locating(np.argmin), _locating(np.argmax)


def _choosing(function: Callable, locate: Callable) -> Callable:
    def choose(x: Any, axis: Any = -1, keepdims: bool = False, *, index_dtype: Any = None) -> Extremes:
        return Extremes(function(x, axis, keepdims=keepdims), locate(x, axis, keepdims, index_dtype=index_dtype))

    return choose


def cumsum(x: Any, axis: Any = -1, *, dtype: Any = None) -> Any:
    if dtype is None or not is_float(parse_dtype(dtype)):
        return np.cumsum(x, axis, None if dtype is None else parse_dtype(dtype))
    return typed(np.cumsum(x, axis, computing_dtype(x.dtype, parse_dtype(dtype))), x, dtype)


def top_k(x: Any, k: int, axis: int = -1, largest: bool = True, *, index_dtype: Any = None) -> Extremes:
    axis, k = check_axis(whole_number("axis", axis), x.shape), whole_number("k", k)
    check_k(k, x.shape[axis])
    values, at = map(x.trace.wrap, shapes.top_k(x.node, k, axis, bool(largest)))
    return Extremes(values, _indices(at, index_dtype))


def transform(function: Callable, *inputs: Any, dtype: Any = None) -> Any:
    trace, results = next(it.trace for it in inputs if is_traced(it)), inlined(function, inputs, {})
    like = np.broadcast_shapes(*map(np.shape, inputs))

    def finished(value: Any) -> Any:
        value = np.broadcast_to(trace.record(value) if isinstance(value, dict) else trace.value(value), like).copy()
        return value if dtype is None else value.astype(parse_dtype(dtype))

    return tuple(map(finished, results)) if isinstance(results, tuple | list) else finished(results)


def transform_reduce(function: Callable, *inputs: Any, op: str = "sum", dtype: Any = None) -> Any:
    terms = transform(function, *inputs, dtype=dtype)
    op = check_choice("op", op, ("sum", "min", "max", "any", "all"))
    return terms.sum(dtype=terms.dtype) if op == "sum" and dtype is not None else getattr(terms, op)()


INLINED: dict[str, Callable] = {
    **{it.__name__: it for it in (softmax, log_softmax, softmax_backward, log_softmax_backward, prelu, prelu_backward)},
    **{it.__name__: it for it in (rms_norm, rms_norm_backward, soft_margin_loss, soft_margin_loss_backward)},
    **{it.__name__: it for it in (layer_norm, layer_norm_backward, cross_entropy, cross_entropy_backward)},
    **{it.__name__: it for it in (cumsum, top_k, transform, transform_reduce)},
    "attention": traced_attention,
    "conv": traced_conv,
    "argmin": argmin,
    "argmax": argmax,
    "min": _choosing(np.min, argmin),
    "max": _choosing(np.max, argmax),
}


def inlined_call(name: str, arguments: tuple, keywords: dict[str, Any]) -> Any:
    """None if no argument is a traced value."""
    if not any(map(is_traced, leaves_of((arguments, keywords)))):
        return None
    if name not in INLINED:
        raise Unimplemented(f"{name} cannot be called inside a fused function")
    keywords = {
        key: it
        for key, it in without_synonyms(keywords).items()
        if (key != "device" and it is not None) or key == "axis"
    }
    try:
        inspect.signature(INLINED[name]).bind(*arguments, **keywords)
    except TypeError as error:
        raise InvalidArgument(f"inside a fused function, {name} {error}; write that step with NumPy") from None
    return INLINED[name](*arguments, **keywords)
