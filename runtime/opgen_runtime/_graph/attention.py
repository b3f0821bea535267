"""Attention as one node, whose arguments are q, k, v, the scale and perhaps a mask, and whose detail is `is_causal`."""

from typing import Any

import numpy as np

from .._arrays import DTYPES, Shape, dtype_name, shape_text
from .._errors import InvalidArgument, Unimplemented
from .._extents import are_equal, is_equal, settled
from . import shapes
from .nodes import Node, common_shape, constant, held_as, node
from .promotion import BOOL, promoted
from .recorder import StandIn

MAX_HEAD_SIZE = 256
_TYPES = ("f16", "bf16", "f32", "f64")


def _described(name: str, it: Node) -> str:
    return f"{name} is {shape_text(it.shape)} {dtype_name(it.dtype)}"


def _result_shape(q: Node, k: Node, v: Node) -> Shape:
    def refusal(rule: str) -> InvalidArgument:
        return InvalidArgument(f"{rule}, but {', '.join(map(_described, 'qkv', (q, k, v)))}")

    if not q.dtype == k.dtype == v.dtype or dtype_name(q.dtype) not in _TYPES:
        raise refusal(f"q, k and v must have one type of {', '.join(_TYPES)}")
    if not len(q.shape) == len(k.shape) == len(v.shape) >= 2:
        raise refusal("q, k and v must have one rank, of at least 2")
    if not is_equal(q.shape[-1], k.shape[-1]):
        raise refusal("q and k must have the same last extent")
    if not are_equal(k.shape[-3:-1], v.shape[-3:-1]):
        raise refusal("k and v must have the same heads and length")
    if len(q.shape) > 2 and q.shape[-3] != k.shape[-3] and (not k.shape[-3] or q.shape[-3] % k.shape[-3]):
        raise refusal("the heads of q must be a multiple of those of k")
    if q.shape[-1] > MAX_HEAD_SIZE or v.shape[-1] > MAX_HEAD_SIZE:
        raise Unimplemented(f"attention takes head sizes up to {MAX_HEAD_SIZE}, not {q.shape[-1]} and {v.shape[-1]}")
    try:
        return (*common_shape(it.shape[:-3] for it in (q, k, v)), *q.shape[-3:-1], v.shape[-1])
    except InvalidArgument:
        raise refusal("the axes before the heads must broadcast together") from None


def _check_mask(mask: Node, scores: Shape, dtype: np.dtype) -> None:
    if mask.dtype not in (BOOL, DTYPES["f32"], dtype):
        raise InvalidArgument(f"a mask is bool, f32 or of the type of q, but {_described('it', mask)}")
    pairs = zip(reversed(mask.shape), reversed(scores))
    if len(mask.shape) > len(scores) or not all(own == 1 or is_equal(own, it) for own, it in pairs):
        raise InvalidArgument(f"the mask must broadcast to {shape_text(scores)}, but {_described('it', mask)}")


def attention(q: Any, k: Any, v: Any, mask: Any = None, is_causal: bool = False, scale: Any = None) -> Any:
    """On traced values. Narrow operands and the result are rounded to their type."""
    trace = next(it.trace for it in (q, k, v, mask) if isinstance(it, StandIn))
    q, k, v, *masks = (shapes.rounded(trace.node(it)) for it in (q, k, v, mask) if it is not None)
    shape, wide = _result_shape(q, k, v), held_as(q.dtype)
    for it in masks:
        _check_mask(it, (*shape[:-1], k.shape[-2]), q.dtype)
    zero = shapes.rounded(constant(0, q.dtype))
    if not all(map(settled, (*shape, k.shape[-2]))):
        return trace.wrap(shapes.broadcast(zero, shape))
    if not settled(q.shape[-1]):
        q, k = (shapes.broadcast(zero, (*it.shape[:-1], 1)) for it in (q, k))
    if not isinstance(scale, StandIn):
        scale = trace.run_time_number(1 / q.shape[-1] ** 0.5 if scale is None else scale, wide)
    if scale.node.op not in ("scalar", "constant") or scale.node.dtype != wide:
        raise InvalidArgument("the scale of attention must be a number; multiply q by an array instead")
    return trace.wrap(node("attention", q.dtype, q, k, v, scale.node, *masks, detail=bool(is_causal), shape=shape))


def spelt_out(it: Node) -> Node:
    """Attention as two products and a softmax, which store the scores. Any other node stays as it is."""
    if it.op != "attention":
        return it
    (q, k, v, scale, *masks), wide, last = it.args, held_as(it.dtype), len(it.shape) - 1
    zero, hidden = constant(0, wide), constant(-np.inf, wide)

    def spread(x: Node, *axes: int) -> Node:
        """With a head for each of the queries', and then these axes."""
        if last > 1:
            heads, group = x.shape[-3], it.shape[-3] // x.shape[-3]
            x = shapes.reshape(x, shapes.replaced(x.shape, last - 2, heads, 1))
            x = shapes.broadcast(x, shapes.replaced(x.shape, last - 1, group))
        return shapes.reshape(promoted(x, wide), (*x.shape[: max(last - 2, 0)], *it.shape[-3:-2], *axes))

    def where(test: str, a: Node, b: Node, if_true: Node, if_false: Node) -> Node:
        return node("where", wide, node(test, BOOL, a, b), if_true, if_false)

    (queries, depth), keys = q.shape[-2:], k.shape[-2]
    products = shapes.dot(spread(q, queries, 1, depth), spread(k, 1, keys, depth), (last + 1,))
    scores = node("multiply", wide, shapes.reshape(products, products.shape[:-1]), scale)
    for mask in masks:
        bias = node("where", wide, mask, zero, hidden) if mask.dtype == BOOL else promoted(mask, wide)
        scores = where("equal", bias, hidden, hidden, node("add", wide, scores, bias))
    if it.detail:
        query, key = (shapes.positions(scores.shape, axis) for axis in (last - 1, last))
        scores = where("less", query, key, hidden, scores)
    top = shapes.reduced("max", scores, (last,))
    terms = node("exp", wide, node("subtract", wide, scores, top))
    weights = where("equal", top, hidden, zero, node("divide", wide, terms, shapes.reduced("sum", terms, (last,))))
    mixed = shapes.dot(shapes.reshape(weights, (*weights.shape, 1)), spread(v, 1, *v.shape[-2:]), (last,))
    return promoted(shapes.reshape(mixed, it.shape), it.dtype)
