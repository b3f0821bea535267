"""Operators that combine the elements along axes."""

import functools
from typing import Any

import numpy as np

from ...._arrays import DTYPES, is_float
from ...._errors import OpgenError
from ...._graph import Node, held_as, shapes
from ...._problems import check_k
from .site import Declined, Site, Table, axis_of

TABLE = Table()
BOOL = DTYPES["bool"]


def _axes(x: Any, dim: Any) -> tuple[int, ...]:
    """An empty list means all."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(sorted(axis_of(x, it) for it in listed)) if x.ndim else ()


def _terms(site: Site, x: Any) -> Any:
    """`dtype=` converts the elements first."""
    return site.wide(x if x.dtype == site.dtype else x.astype(site.dtype))


def _only_term(terms: Node, axis: int) -> tuple[Node, Node] | None:
    """The index and value of `where(position == index, value, 0)`, if each row has one of both."""
    while terms.op in ("astype", "positive") and is_float(terms.args[0].dtype) and held_as(terms.dtype) == terms.dtype:
        terms = terms.args[0]
    if terms.op != "where" or terms.args[0].op != "equal" or shapes.viewed(terms.args[2]).detail != "0.0":
        return None
    (at, index), value = terms.args[0].args, terms.args[1]
    per_row = shapes.replaced(terms.shape, axis, 1)
    is_one_each = at is shapes.positions(terms.shape, axis) and index.shape == value.shape == per_row
    return (index, value) if is_one_each else None


@TABLE.add("sum", "sum.dim_IntList")
def _sum(site: Site, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    terms, axes = _terms(site, x), _axes(x, dim)
    # A loss's gradient has one term in each row, which needs no sweep.
    if keepdim and len(axes) == 1 and (only := _only_term(terms.node, axes[0])):
        index, value = map(site.trace.wrap, only)
        inside = (index >= site.fixed(0, index.dtype)) & (index < x.shape[axes[0]])
        return np.where(inside, value, site.fixed(0, value.dtype))
    return terms.sum(axes, keepdims=keepdim)


@TABLE.add("mean", "mean.dim")
def _mean(site: Site, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return _terms(site, x).mean(_axes(x, dim), keepdims=keepdim)


@TABLE.add("prod", "prod.dim_int")
def _product(site: Site, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return _terms(site, x).prod(_axes(x, dim), keepdims=keepdim)


@TABLE.add("var.correction")
def _variance(site: Site, x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return site.wide(x).var(_axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


@TABLE.add("var_mean.correction")
def _moments(site: Site, x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return _variance(site, x, dim, correction, keepdim), _mean(site, x, dim, keepdim)


def _extreme(function: Any, site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return function(x.astype(x.dtype), _axes(x, dim), keepdims=keepdim)


def _place(function: Any, site: Site, x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return function(x.astype(x.dtype), dim if x.ndim else None, keepdims=keepdim)


def _extreme_and_place(name: str, site: Site, x: Any, dim: int, keepdim: bool = False) -> Any:
    return _extreme(getattr(np, name), site, x, dim, keepdim), _place(getattr(np, f"arg{name}"), site, x, dim, keepdim)


def _truth(function: Any, site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """Here an empty list means no axis."""
    return function(x.astype(x.dtype).astype(BOOL), () if dim in ((), []) else _axes(x, dim), keepdims=keepdim)


for _name in ("max", "min"):
    TABLE.add(_name, f"a{_name}")(functools.partial(_extreme, getattr(np, _name)))
    TABLE.add(f"arg{_name}")(functools.partial(_place, getattr(np, f"arg{_name}")))
    TABLE.add(f"{_name}.dim")(functools.partial(_extreme_and_place, _name))
for _name in ("any", "all"):
    TABLE.add(_name, f"{_name}.dim", f"{_name}.dims")(functools.partial(_truth, getattr(np, _name)))


@TABLE.add("cumsum")
def _running_sum(site: Site, x: Any, dim: int, dtype: Any = None) -> Any:
    if site.dtype == BOOL:
        raise Declined("a running sum in bool")
    terms = site.loose(x) if x.dtype == site.dtype else x.astype(site.dtype)
    return np.cumsum(terms, dim) if x.ndim else terms


@TABLE.add("topk")
def _top_k(site: Site, x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not x.ndim or x.dtype == BOOL:
        raise Declined("a top-k of bools, or of rank 0")
    try:
        check_k(k, x.shape[dim])
    except OpgenError as error:
        raise Declined(str(error)) from None
    return tuple(map(site.trace.wrap, shapes.top_k(x.astype(x.dtype).node, k, axis_of(x, dim), largest)))
