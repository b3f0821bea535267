"""Operators that make, copy, join and look up elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...._arrays import DTYPES, is_float
from ...._extents import count_of, part_of, settled, span
from ...._graph import checked, is_index, shapes
from .site import Declined, Site, Table, axis_of
from .views import along

TABLE = Table()


def _filled(site: Site, shape: Sequence[int], value: Any) -> Any:
    """Zero is fixed, so that a sum can see which of its terms vanish."""
    is_zero = value == 0 and not np.signbit(value)
    return np.broadcast_to(site.fixed(0, site.dtype) if is_zero else site.exact(value), tuple(shape))


@TABLE.add("full")
def _full(site: Site, size: Sequence[int], fill_value: Any, **placement: Any) -> Any:
    return _filled(site, size, fill_value)


@TABLE.add("full_like")
def _full_like(site: Site, x: Any, fill_value: Any, **placement: Any) -> Any:
    return _filled(site, x.shape, fill_value)


@TABLE.add("scalar_tensor")
def _scalar(site: Site, value: Any, **placement: Any) -> Any:
    return _filled(site, (), value)


@TABLE.add("arange.start_step")
def _count(site: Site, start: Any, end: Any, step: Any = 1, **placement: Any) -> Any:
    if not all(isinstance(it, int) for it in (start, end, step)):
        raise Declined("a range of floats")
    counted = site.trace.wrap(shapes.iota(settled(count_of(span(start, end, step)))))
    return site.exact((counted if step == 1 else counted * step) + start)


@TABLE.add("arange", "arange.start")
def _count_up(site: Site, *ends: Any, **placement: Any) -> Any:
    return _count(site, *(0, *ends)[-2:])


@TABLE.add("clone", "lift_fresh_copy")
def _clone(site: Site, x: Any, memory_format: Any = None) -> Any:
    return x


@TABLE.add("copy")
def _copy(site: Site, x: Any, src: Any, non_blocking: bool = False) -> Any:
    src = src.reshape(src.shape[max(0, src.ndim - x.ndim) :])
    return np.broadcast_to(site.exact(src if is_float(site.dtype) else src.astype(src.dtype)), x.shape)


@TABLE.add("cat")
def _join(site: Site, tensors: Sequence[Any], dim: int = 0) -> Any:
    return np.concatenate([site.loose(it) for it in tensors if it.shape != (0,)] or tensors, dim)


@TABLE.add("constant_pad_nd")
def _pad(site: Site, x: Any, pad: Sequence[int], value: Any = 0) -> Any:
    for axis, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2]):
        ends = [_filled(site, shapes.replaced(x.shape, axis, max(it, 0)), value) for it in (before, after)]
        x = np.concatenate([ends[0], x, ends[1]], axis)
        x = along(x, axis, slice(max(-before, 0), x.shape[axis] + min(after, 0)))
    return x


@TABLE.add("slice_scatter")
def _slice_scatter(
    site: Site, x: Any, src: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    axis = axis_of(x, dim)
    ranges = shapes.replaced(shapes.whole(x.shape), axis, part_of(span(x.shape[axis]), slice(start, end, step)))
    return site.trace.wrap(shapes.updated(x.node, ranges, site.loose(src).node))


@TABLE.add("select_scatter")
def _select_scatter(site: Site, x: Any, src: Any, dim: int, index: int) -> Any:
    return _slice_scatter(site, x, np.expand_dims(src, dim), dim, index, (index + 1) or None)


@TABLE.add("flip")
def _flip(site: Site, x: Any, dims: Sequence[int]) -> Any:
    return np.flip(x, tuple(dims)) if x.ndim else x


@TABLE.add("repeat")
def _repeat(site: Site, x: Any, repeats: Sequence[int]) -> Any:
    return np.tile(x, tuple(repeats)) if repeats else x


def _unsigned(indices: Any) -> Any:
    """These operators do not count from the end, so a negative index is out of range."""
    return indices.astype(DTYPES["u64"])


@TABLE.add("index_select")
def _index_select(site: Site, x: Any, dim: int, index: Any) -> Any:
    taken = np.take(np.atleast_1d(x), _unsigned(index).reshape(-1), dim)
    return taken if x.ndim else taken.reshape(())


@TABLE.add("embedding")
def _embedding(site: Site, weight: Any, indices: Any, *for_backward: Any, **named: Any) -> Any:
    return np.take(weight, _unsigned(indices), 0)


@TABLE.add("gather")
def _gather(site: Site, x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    x, at = np.atleast_1d(x), np.atleast_1d(_unsigned(index))
    x = x[tuple(slice(None if axis == axis_of(x, dim) else extent) for axis, extent in enumerate(at.shape))]
    return np.take_along_axis(x, at, dim).reshape(index.shape)


@TABLE.add("index.Tensor", "_unsafe_index.Tensor")
def _index(site: Site, x: Any, indices: Sequence[Any]) -> Any:
    if any(it is not None and it.dtype.kind != "i" for it in indices):
        raise Declined("an index that is a mask")
    return x[tuple(slice(None) if it is None else it for it in indices)]


# These read one element of their first operand for each element of the result.
LOOKUPS = {target for target, it in TABLE.items() if it in (_index_select, _embedding, _gather, _index)}


def _hits(x: Any, dim: int, index: Any) -> Any:
    """With one index to a row no two writes collide, and a scatter is a choice."""
    if not x.ndim or index.shape != shapes.replaced(x.shape, axis_of(x, dim), 1):
        raise Declined("a scatter with other than one index to each row")
    index = checked("check_index", index, is_index(_unsigned(index), x.shape[dim]))
    return x.trace.wrap(shapes.positions(x.shape, axis_of(x, dim))) == index


@TABLE.add("scatter.value")
def _scatter_value(site: Site, x: Any, dim: int, index: Any, value: Any) -> Any:
    return np.where(_hits(x, dim, index), site.exact(value), x)


@TABLE.add("scatter.src")
def _scatter(site: Site, x: Any, dim: int, index: Any, src: Any) -> Any:
    return np.where(_hits(x, dim, index), np.atleast_1d(src)[tuple(map(slice, index.shape))], x)


@TABLE.add("scatter_add")
def _scatter_add(site: Site, x: Any, dim: int, index: Any, src: Any) -> Any:
    hits, x = _hits(x, dim, index), site.wide(x)
    return np.where(hits, x + site.wide(np.atleast_1d(src)[tuple(map(slice, index.shape))]), x)
