"""Operators that write at indices. Where an index occurs twice, any of its values may win, as in torch, unless
the site asks for the last.

A sum at indices is atomic on a GPU, if torch's is and the site allows it. Any other compares each index with each
place. That is slow for large arrays, but always gives the same bits.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...._arrays import DTYPES
from ...._extents import example, is_plural, largest, smallest, span
from ...._graph import SCATTERS, checked, common_shape, is_index, shapes
from ...._revisions import in_force
from . import movement
from .site import Declined, Site, Table, axis_of

aten = torch.ops.aten

TABLE = Table()
INDEX = shapes.INDEX
_MOST_COMPARISONS, _CHEAP_COMPARISONS = 2**32, 2**24


def _checked(index: Any, extent: int) -> Any:
    """A negative one is out of range."""
    return checked("check_index", index, is_index(index.astype(DTYPES["u64"]), extent)).astype(INDEX)


def _without_overwritten(site: Site, at: Any, axis: int) -> Any:
    """An index that comes again later writes nothing. Of very many, only the last are searched for it."""
    wrap, length = site.trace.wrap, at.shape[axis]
    count = smallest(length, largest(_CHEAP_COMPARISONS // at.size, 1))
    later = wrap(shapes.positions(shapes.replaced(at.shape, axis, count), axis)) + (length - count)
    is_equal = np.expand_dims(at, axis + 1) == np.expand_dims(wrap(shapes.gather(at.node, later.node, axis)), axis)
    is_later = np.expand_dims(wrap(shapes.positions(at.shape, axis)), axis + 1) < np.expand_dims(later, axis)
    return np.where((is_equal & is_later).any(axis + 1), site.fixed(-1, INDEX), at)


def _put(site: Site, x: Any, at: Any, values: Any, axis: int) -> Any:
    if site.last_wins and is_plural(at.shape[axis]) and is_plural(shapes.viewed(values.node).size):
        at = _without_overwritten(site, at, axis)
    return site.trace.wrap(shapes.scatter(x.node, at.node, site.loose(values).node, axis))


def _add(site: Site, x: Any, at: Any, values: Any, axis: int) -> Any:
    if example(x.size * at.shape[axis]) > _MOST_COMPARISONS:
        raise Declined(f"a sum of {example(at.shape[axis]):,} values at indices into {example(x.shape[axis]):,} places")
    places = site.trace.wrap(shapes.positions(x.shape, axis))
    hits, terms = np.expand_dims(at, axis + 1) == np.expand_dims(places, axis), site.wide(values)
    return site.wide(x) + np.where(hits, np.expand_dims(terms, axis + 1), site.fixed(0, terms.dtype)).sum(
        axis, terms.dtype
    )


def _add_in_any_order(site: Site, x: Any, at: Any, values: Any, axis: int, rounds: bool = False) -> Any:
    """`rounds` adds narrow floats in their own type. Narrow integers wrap alike if they are added as wide ones."""
    if not site.may_add_atomically:
        return _add(site, x, at, values, axis)
    if x.dtype == bool:
        raise Declined("a sum of booleans at indices")
    x, values = map(site.loose if rounds else site.wide, (x, values))
    if x.dtype not in shapes.ACCUMULATED:
        x, values = (it.astype(INDEX if it.dtype.itemsize > 4 else np.int32) for it in (x, values))
    return site.trace.wrap(shapes.scatter_add(x.node, at.node, values.node, axis))


@TABLE.add("index_copy")
def _index_copy(site: Site, x: Any, dim: int, index: Any, source: Any, write: Callable[..., Any] = _put) -> Any:
    into, axis = np.atleast_1d(x), axis_of(x, dim)
    at = _checked(index, into.shape[axis]).reshape(shapes.replaced((1,) * into.ndim, axis, index.size))
    return write(site, into, at, source.reshape(shapes.replaced(into.shape, axis, index.size)), axis).reshape(x.shape)


def adds_rows(shape: Sequence[int], dim: int) -> bool:
    return bool(shape) and any(example(it) > 1 for it in shape[dim % len(shape) + 1 :])


@TABLE.add("index_add")
def _index_add(site: Site, x: Any, dim: int, index: Any, source: Any, alpha: Any = 1) -> Any:
    """On every device, torch rounds after each row that it adds. Single elements keep f32 on the CPU."""
    if not index.size:
        return x
    if not (isinstance(alpha, int | float) and alpha == 1):
        source = site.wide(source) * site.wide(site.exact(alpha))
    return _index_copy(
        site, x, dim, index, source, functools.partial(_add_in_any_order, rounds=adds_rows(x.shape, dim))
    )


def has_one_index_to_a_row(shape: Sequence[int], dim: int, index_shape: Sequence[int]) -> bool:
    return bool(shape) and tuple(index_shape) == shapes.replaced(tuple(shape), dim % len(shape), 1)


def _is_a_choice(x: Any, dim: int, index: Any) -> bool:
    """A choice for each element joins other work, but a cache that takes a token is better left where it is."""
    if not in_force("writes at indices"):
        return True
    may_be_a_cache = axis_of(x, dim) < x.ndim - 1 and shapes.viewed(x.node).op in ("input", *SCATTERS)
    return has_one_index_to_a_row(x.shape, dim, index.shape) and not may_be_a_cache


def _along_axis(site: Site, x: Any, dim: int, index: Any, values: Any, write: Callable[..., Any] = _put) -> Any:
    """Along the other axes the indices may cover only a part of x."""
    if not index.size:
        return x
    (into, index, values), axis = (it.reshape(it.shape or 1) for it in (x, index, values)), axis_of(x, dim)
    at = _checked(index, into.shape[axis])
    ranges = shapes.replaced(shapes.whole(at.shape), axis, span(into.shape[axis]))
    part = site.trace.wrap(shapes.sliced(into.node, ranges))
    values = site.trace.wrap(shapes.sliced(values.node, shapes.whole(at.shape)))
    written = site.loose(write(site, part, at, values, axis))
    return site.trace.wrap(shapes.updated(into.node, ranges, written.node)).reshape(x.shape)


@TABLE.add("scatter.src")
def _scatter(site: Site, x: Any, dim: int, index: Any, src: Any) -> Any:
    if _is_a_choice(x, dim, index):
        return movement.TABLE[aten.scatter.src](site, x, dim, index, src)
    return _along_axis(site, x, dim, index, src)


@TABLE.add("scatter.value")
def _scatter_value(site: Site, x: Any, dim: int, index: Any, value: Any) -> Any:
    if _is_a_choice(x, dim, index):
        return movement.TABLE[aten.scatter.value](site, x, dim, index, value)
    return _along_axis(site, x, dim, index, np.broadcast_to(site.exact(value), index.shape))


@TABLE.add("scatter_add")
def _scatter_add(site: Site, x: Any, dim: int, index: Any, src: Any) -> Any:
    if has_one_index_to_a_row(x.shape, dim, index.shape):
        return movement.TABLE[aten.scatter_add.default](site, x, dim, index, src)
    return _along_axis(site, x, dim, index, src, _add_in_any_order)


def _counted(site: Site, index: Any, extent: int) -> tuple[Any, Any]:
    """From the start, and whether it is in range."""
    at = checked("check_index", index, inside := is_index(index, extent)).astype(INDEX)
    return np.where(at < site.fixed(0, INDEX), at + site.trace.run_time_number(extent, INDEX), at), inside


def _masked_put(site: Site, x: Any, indices: Sequence[Any], values: Any) -> Any:
    *skipped, mask = indices
    if values.size != 1 or any(it is not None for it in skipped):
        raise Declined("an index that is a mask")
    mask = mask.reshape(mask.shape + (1,) * (x.ndim - len(skipped) - mask.ndim))
    return np.where(mask.astype(bool), site.loose(values).reshape(()), x)


@TABLE.add("index_put", "_unsafe_index_put")
def _index_put(site: Site, x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    """The axes from the first indexed one to the last are taken for one, which a dense array's strides allow."""
    arrays = {axis: it for axis, it in enumerate(indices) if it is not None}
    first, last = min(arrays), max(arrays)
    if any(it.dtype.kind != "i" for it in arrays.values()):
        if accumulate:
            raise Declined("a sum at a mask")
        return _masked_put(site, x, indices[: last + 1], values)
    picked, between = common_shape(it.shape for it in arrays.values()), [*range(first, last + 1)]
    between = [axis for axis in between if axis not in arrays]
    before, middle, after = x.shape[:first], (*picked, *(x.shape[axis] for axis in between)), x.shape[last + 1 :]
    if not math.prod(middle):
        return x
    terms, insides = [], []
    for axis in range(first, last + 1):
        if axis in arrays:
            at, inside = _counted(site, arrays[axis].reshape(arrays[axis].shape + (1,) * len(between)), x.shape[axis])
            insides.append(inside)
        else:
            at = site.trace.wrap(shapes.positions(middle, len(picked) + between.index(axis)))
        weight = math.prod(x.shape[axis + 1 : last + 1])
        terms.append(at if axis == last else at * site.trace.run_time_number(weight, INDEX))
    at = functools.reduce(operator.add, terms)
    if first < last:
        at = np.where(functools.reduce(operator.and_, insides), at, site.fixed(-1, INDEX))
    # Where a slice parts the indices, their axes come first.
    given = (*picked, *before, *middle[len(picked) :], *after) if between else (*before, *middle, *after)
    values = np.broadcast_to(values.reshape(values.shape[max(0, values.ndim - len(given)) :]), given)
    if between:
        values = np.moveaxis(values, tuple(range(len(picked))), tuple(range(first, first + len(picked))))
    count, merged = math.prod(middle), x.reshape(*before, math.prod(x.shape[first : last + 1]), *after)
    at = at.reshape(*[1] * first, count, *[1] * len(after))
    write = _add if accumulate else _put
    return write(site, merged, at, values.reshape(*before, count, *after), first).reshape(x.shape)
