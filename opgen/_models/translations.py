"""The translations of what torch.compile leaves to torch: products, attention, convolution and a few more."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opgen_runtime._arrays import DTYPES
from opgen_runtime._extents import example, is_symbolic, largest
from opgen_runtime._graph import (
    VIEWS,
    Node,
    attention,
    checked,
    common_shape,
    constant,
    held_as,
    is_traced,
    node,
    shapes,
)
from opgen_runtime._ops import traced_conv
from opgen_runtime._problems import MAX_K
from opgen_runtime.torch._backend import TRANSLATIONS as BACK_END_TRANSLATIONS
from opgen_runtime.torch._backend import Declined, Site, Table

from .experts import EXPERTS, translate_experts
from .whole_operators import ATTENTION, CONVOLUTION, LINEAR

aten = torch.ops.aten

_TABLE = Table()
ALWAYS = constant(True, DTYPES["bool"])


def as_type(x: Node, dtype: np.dtype) -> Node:
    """Converted beneath its views, where that may undo a widening."""
    if x.op in VIEWS:
        shown = as_type(x.args[0], dtype)
        return node(x.op, dtype, shown, detail=x.detail, shape=x.shape)
    if x.op == "astype" and x.args[0].dtype == dtype and held_as(dtype) == x.dtype:
        x = x.args[0]
    return shapes.rounded(x) if x.dtype == dtype else node("astype", dtype, x)


def _rounded(x: Any) -> Any:
    """Tensor cores take nothing else."""
    return x.trace.wrap(shapes.rounded(x.node))


@_TABLE.add("mm", "bmm", "mv", "dot")
def _product(site: Site, a: Any, b: Any) -> Any:
    return _rounded(a) @ _rounded(b)


@_TABLE.add("addmm", "baddbmm")
def _added_product(site: Site, added: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    """With a `beta` of 0 not even a NaN is added."""
    y = site.wide(_product(site, a, b))
    y = y if alpha == 1 else y * site.wide(alpha)
    return y if beta == 0 else y + (site.wide(added) if beta == 1 else site.wide(added) * site.wide(beta))


def _translate_linear(site: Site, x: Any, weight: Any, bias: Any = None) -> Any:
    y = _product(site, x, weight.T)
    return y if bias is None else site.wide(y) + site.wide(bias)


def _with_own_heads(x: Node) -> Node:
    """Keys or values before a model repeated each head for the queries that share it."""
    spread = x.args[0] if x.op == "reshape" else x
    if spread.op == "broadcast" and len(spread.shape) == len(x.shape) + 1 > 3:
        *batch, heads, _, keys, depth = spread.shape
        if (*batch, keys, depth) == (*x.shape[:-3], *x.shape[-2:]) and spread.args[0].shape == (
            *batch,
            heads,
            1,
            keys,
            depth,
        ):
            return shapes.reshape(spread.args[0], (*batch, heads, keys, depth))
    return x


def _translate_attention(site: Site, q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: Any) -> Any:
    keys, values = _with_own_heads(k.node), _with_own_heads(v.node)
    if keys.shape[:-1] == values.shape[:-1]:
        k, v = map(site.trace.wrap, (keys, values))
    if mask is not None and shapes.viewed(mask.node) is ALWAYS:
        mask = None
    elif mask is not None and mask.dtype not in (DTYPES["bool"], q.dtype):
        mask = mask.astype(DTYPES["f32"])
    return attention(q, k, v, mask, is_causal, scale)


def _spread(x: Any, axis: int, stride: int, before: int, after: int) -> Any:
    """With zeros between its elements and at its ends. A negative count of zeros cuts elements off."""
    count, ends = x.shape[axis], [(0, 0)] * x.ndim
    if stride > 1:
        x = np.pad(np.expand_dims(x, axis + 1), [*ends[: axis + 1], (0, stride - 1), *ends[axis + 1 :]])
        x, after = (
            x.reshape(shapes.replaced(x.shape[: axis + 1], axis, count * stride) + x.shape[axis + 2 :]),
            after - (stride - 1),
        )
    x = np.pad(x, shapes.replaced(tuple(ends), axis, (max(before, 0), max(after, 0))))
    return x[(slice(None),) * axis + (slice(max(-before, 0), x.shape[axis] + min(after, 0)),)]


def _translate_convolution(
    site: Site,
    x: Any,
    w: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    if (rank := w.ndim - 2) > 2:
        raise Declined("a transposed convolution in three dimensions")
    if transposed:
        settings = (tuple(it) * (rank // len(it)) for it in (stride, padding, dilation, output_padding))
        for axis, (step, cut, apart, more) in enumerate(zip(*settings), 2):
            border = apart * (w.shape[axis] - 1) - cut
            x = _spread(x, axis, step, border, border + more)
        w = np.swapaxes(w.reshape(groups, -1, *w.shape[1:]), 1, 2)
        w, stride, padding = np.flip(w.reshape(-1, *w.shape[2:]), tuple(range(2, 2 + rank))), [1], [0]
    y = traced_conv(x, w, None, stride, padding, dilation, groups, is_laid_out=not transposed)
    return y if bias is None else site.wide(y) + site.wide(bias).reshape(-1, *[1] * rank)


@_TABLE.add("_assert_async", "_assert_async.msg")
def _assertion(site: Site, holds: Any, message: str = "") -> Any:
    holds = holds.astype(DTYPES["bool"])
    return checked("check_assertion", holds, holds)


@_TABLE.add("empty.memory_format", "empty_strided", "empty_permuted")
def _empty(site: Site, size: Sequence[int], *layout: Any, **placement: Any) -> Any:
    return np.broadcast_to(site.fixed(0, site.dtype), tuple(size))


@_TABLE.add("arange", "arange.start", "arange.start_step")
def _count(site: Site, *ends: Any, **placement: Any) -> Any:
    """torch counts fractions in f64, which not every device has. Whole numbers come out the same either way."""
    start, end, step = (*(0, *ends)[-max(len(ends), 2) :], 1)[:3]
    if site.dtype == shapes.INDEX and is_symbolic(end) and (start, step) == (0, 1) and isinstance(example(end), int):
        return site.trace.wrap(shapes.iota(largest(end, 0)))
    if all(isinstance(it, int) for it in (start, end, step)):
        return BACK_END_TRANSLATIONS[aten.arange.start_step](site, start, end, step)
    steps = site.trace.wrap(shapes.iota(math.ceil((end - start) / step)))
    return site.wide(steps) * site.wide(step) + site.wide(start)


@_TABLE.add("add.Tensor")
def _add(site: Site, x: Any, other: Any, **scale: Any) -> Any:
    """Positions with an offset of 0 are still seen to be positions."""
    if is_traced(x) and x.dtype == site.dtype == shapes.INDEX and type(other) is int and other == 0:
        return x
    return BACK_END_TRANSLATIONS[aten.add.Tensor](site, x, other, **scale)


@_TABLE.add("ge.Scalar")
def _at_least(site: Site, x: Any, other: Any) -> Any:
    """transformers starts a mask so, and one that always holds need not be read."""
    if shapes.viewed(x.node).op == "iota" and type(other) is int and other <= 0:
        return site.trace.wrap(shapes.broadcast(ALWAYS, x.shape))
    return BACK_END_TRANSLATIONS[aten.ge.Scalar](site, x, other)


@_TABLE.add("bitwise_and.Tensor")
def _both(site: Site, a: Any, b: Any) -> Any:
    for always, other in ((a, b), (b, a)):
        if (
            site.dtype == ALWAYS.dtype
            and is_traced(other)
            and is_traced(always)
            and shapes.viewed(always.node) is ALWAYS
        ):
            return np.broadcast_to(other, common_shape([a.shape, b.shape]))
    return BACK_END_TRANSLATIONS[aten.bitwise_and.Tensor](site, a, b)


@_TABLE.add("sort", "sort.stable")
def _sort(site: Site, x: Any, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    if not x.ndim:
        return x, site.fixed(0, shapes.INDEX)
    return _top_k(site, x, x.shape[dim], dim, descending)


@_TABLE.add("topk")
def _top_k(site: Site, x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Where the kernel for a top-k cannot serve, each element counts those that come before it."""
    if not x.ndim or (not is_symbolic(k) and k <= MAX_K and x.dtype != ALWAYS.dtype):
        return BACK_END_TRANSLATIONS[aten.topk.default](site, x, k, dim, largest)

    def precedes(a: Any, b: Any) -> Any:
        low, high = (b, a) if largest else (a, b)
        return (low < high) | ((high != high) & (low == low))

    x = np.moveaxis(x.astype(x.dtype), dim, -1)
    numbers, own, other = site.trace.wrap(shapes.iota(x.shape[-1])), x[..., None], x[..., None, :]
    ranks = np.where(numbers < numbers[:, None], ~precedes(own, other), precedes(other, own)).sum(-1)
    start = shapes.broadcast(constant(0, shapes.INDEX), (*x.shape[:-1], k))
    places = shapes.scatter(start, ranks.node, shapes.positions(x.shape, x.ndim - 1), x.ndim - 1)
    return [np.moveaxis(site.trace.wrap(it), -1, dim) for it in (shapes.gather(x.node, places, x.ndim - 1), places)]


@_TABLE.add("unfold")
def _unfold(site: Site, x: Any, dimension: int, size: int, step: int) -> Any:
    windows = np.lib.stride_tricks.sliding_window_view(x, size, dimension)
    return windows[(slice(None),) * (dimension % x.ndim) + (slice(None, None, step),)]


def _shift(ufunc: np.ufunc, site: Site, x: Any, count: Any) -> Any:
    return ufunc(site.wide(x), site.wide(count))


for _side, _ufunc in (("left", np.left_shift), ("right", np.right_shift)):
    _names = [f"bitwise_{_side}_shift.{it}" for it in ("Tensor", "Tensor_Scalar")]
    _TABLE.add(*_names, *(f"__{_side[0]}shift__.{it}" for it in ("Tensor", "Scalar")))(
        functools.partial(_shift, _ufunc)
    )

_TABLE[aten.convolution.default], _TABLE[EXPERTS] = _translate_convolution, translate_experts
TRANSLATIONS: dict[Any, Any] = (
    BACK_END_TRANSLATIONS
    | _TABLE
    | {LINEAR: _translate_linear, ATTENTION: _translate_attention, CONVOLUTION: _translate_convolution}
)
