"""Operators whose results share their first argument's memory."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...._extents import part_of, span
from ...._graph import shapes
from .site import Site, Table, axis_of

TABLE = Table({operator.getitem: lambda site, results, place: results[place]})


def along(x: Any, axis: int, part: slice) -> Any:
    return x.trace.wrap(shapes.along(x.node, axis, part_of(span(x.shape[axis]), part)))


@TABLE.add("alias", "detach")
def _same(site: Site, x: Any) -> Any:
    return x


@TABLE.add("view", "_unsafe_view")
def _view(site: Site, x: Any, size: Sequence[int]) -> Any:
    return np.reshape(x, tuple(size))


@TABLE.add("permute")
def _permute(site: Site, x: Any, dims: Sequence[int]) -> Any:
    return np.transpose(x, tuple(dims))


@TABLE.add("t")
def _reverse_axes(site: Site, x: Any) -> Any:
    return x.T


@TABLE.add("transpose.int")
def _transpose(site: Site, x: Any, dim0: int, dim1: int) -> Any:
    return np.swapaxes(x, dim0, dim1) if x.ndim else x


@TABLE.add("expand")
def _expand(site: Site, x: Any, size: Sequence[int], implicit: bool = False) -> Any:
    return np.broadcast_to(x, tuple(x.shape[at] if it == -1 else it for at, it in enumerate(size, -len(size))))


@TABLE.add("unsqueeze")
def _unsqueeze(site: Site, x: Any, dim: int) -> Any:
    return np.expand_dims(x, dim)


@TABLE.add("squeeze", "squeeze.dim", "squeeze.dims")
def _squeeze(site: Site, x: Any, dim: Any = None) -> Any:
    axes = range(x.ndim) if dim is None else [axis_of(x, it) for it in np.atleast_1d(dim)]
    return x.reshape(tuple(extent for axis, extent in enumerate(x.shape) if extent != 1 or axis not in axes))


@TABLE.add("slice.Tensor")
def _slice(site: Site, x: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    return along(x, axis_of(x, dim), slice(start, end, step))


@TABLE.add("select.int")
def _select(site: Site, x: Any, dim: int, index: int) -> Any:
    return x[(slice(None),) * axis_of(x, dim) + (index,)]


@TABLE.add("unbind.int")
def _unbind(site: Site, x: Any, dim: int = 0) -> list:
    return [_select(site, x, dim, index) for index in range(x.shape[dim])]


@TABLE.add("split_with_sizes")
def _split_with_sizes(site: Site, x: Any, split_sizes: Sequence[int], dim: int = 0) -> list:
    return [_slice(site, x, dim, *ends) for ends in itertools.pairwise(itertools.accumulate(split_sizes, initial=0))]


@TABLE.add("split.Tensor")
def _split(site: Site, x: Any, split_size: int, dim: int = 0) -> list:
    return [_slice(site, x, dim, start, start + split_size) for start in range(0, x.shape[dim], split_size)]
