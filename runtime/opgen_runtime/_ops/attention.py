"""Scaled dot-product attention."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _graph
from .._arrays import DTYPES, View, dense
from .._graph import Expected
from .._launch import Caller
from .._tensors import as_array, as_output
from .arguments import flag, given_shape, real_array, real_number
from .definition import Definition, operator
from .on_graph import Given, call_on_graph, run_time
from .samples import per_row, stored_as

_MOST_SCORES = 2**23


def traced_attention(q: Any, k: Any, v: Any, mask: Any = None, is_causal: bool = False, scale: Any = None) -> Any:
    if type(scale) is Given:
        scale = run_time(q, scale, _graph.held_as(q.dtype))
    return _graph.attention(q, k, v, mask, flag("is_causal", is_causal), scale)


def _reference(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    mask: np.ndarray | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    **others: Any,
) -> list[Expected]:
    """Some queries at a time, since all their scores may not fit in memory."""
    k, v = (_graph.for_query_heads(it, (1, *q.shape)[-3]) for it in (k, v))
    (queries, size), keys = q.shape[-2:], k.shape[-2]
    step = max(1, _MOST_SCORES // max(1, math.prod(q.shape[:-2]) * keys))

    def part(first: int) -> Expected:
        rows = (..., slice(first, first + step), slice(None))
        own = mask if mask is None or mask.shape[-2:-1] != (queries,) else mask[rows]
        bias = _graph.as_bias(own, is_causal, range(queries)[rows[1]], keys)
        return _graph.attended((q[rows], k, v), bias, max(1, size) ** -0.5 if scale is None else scale, q.dtype)

    values, errors = zip(*map(part, range(0, queries or 1, step)))
    return [
        Expected(
            (np.ma if any(map(np.ma.is_masked, values)) else np).concatenate(values, -2), np.concatenate(errors, -2)
        )
    ]


def _mask(view: View, random: "np.random.Generator") -> np.ndarray:
    """Rows keep nothing, everything or a stretch of the keys, with a few holes."""
    shape = view.shape or (1,)
    at = np.arange(shape[-1]) / max(1, shape[-1])
    first, last = (per_row(it, shape, len(shape) - 1, random) for it in ([0, 0, 0, 0.3, 0.55], [0.5, 0.8, 1, 1]))
    keeps = ((at >= first) & (at < last) & (random.random(shape) < 0.9)).reshape(view.shape)
    if view.dtype == bool:
        return keeps
    return stored_as(np.where(keeps, 2 * random.standard_normal(view.shape), -np.inf), view.dtype)


def _data(name: str, view: View, arguments: Mapping[str, Any], random: "np.random.Generator") -> np.ndarray:
    """Some queries weigh all keys alike, and some have scores whose exponentials overflow."""
    if name == "mask":
        return _mask(view, random)
    values = random.standard_normal(view.shape)
    if name == "q" and view.shape:
        values *= per_row([0, 1, 1, 1, 4, 60], view.shape, len(view.shape) - 1, random)
    return stored_as(values + (name == "v"), view.dtype)


def _arrays(q: View, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """By default v is like k, and k like q."""
    shape = given_shape(arguments.get("k"), q.shape)
    k = q if shape == q.shape else dense(shape, q.dtype)
    return {"q": q, "k": q, "v": k, "mask": dense((*q.shape[-2:-1], *k.shape[-2:-1]), DTYPES["bool"])}


_EXAMPLES: list[dict[str, Any]] = [
    {"shape": "2x4x37x24", "k": "2x2x45x24", "is_causal": True},
    {"shape": "3x21x32", "dtype": "bf16", "mask": "3x1x21"},
]


@operator(Definition(_arrays, _reference, _data, _EXAMPLES, optional=("mask",)))
def attention(
    caller: Caller,
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    out: Any = None,
    device: str | None = None,
) -> Any:
    """`softmax(q @ k.mT * scale + mask) @ v` over (..., heads, length, head size), without storing the scores.

    A boolean mask is true where a key counts. `is_causal` hides the keys after each query's own position. The heads
    of `q` may be a multiple of those of `k` and `v`. `scale` is by default 1 / sqrt(head size).
    """
    inputs = [*map(real_array, "qkv", (q, k, v)), *([] if mask is None else [as_array("mask", mask)])]
    scalars = () if scale is None else (real_number("scale", scale),)
    settings = (("is_causal", flag("is_causal", is_causal)), ("scale", Given(0) if scalars else None))
    return call_on_graph(caller, traced_attention, settings, inputs, (as_output(out),), device, scalars)[0]
