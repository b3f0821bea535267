"""Making rows of different lengths equal, so that a norm and a function of the row's halves share a kernel."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._arrays import is_float
from .._extents import Indices, ceil_div, common_factor, example, is_symbolic, span
from .._graph import REDUCERS, SCATTERS, VIEWS, Node, constant, node, postorder, rebuilt, shapes
from .._problems import Problem
from .expansion import PAIRWISE
from .tasks import STANDALONE

_MAX_PARTS = 4
_LONG_LINE = 1024
_MOVES_ELEMENTS = (*VIEWS, *REDUCERS, *STANDALONE, *SCATTERS, "pick", "concatenate")


class Fold(NamedTuple):
    """Reductions that give `rows` results are made to run over `length` elements."""

    rows: int
    length: int


def breaks_vectors(extents: Sequence[int]) -> bool:
    """Whether choosing among parts of these lengths would load long rows element by element, as for padding."""
    return example(sum(extents)) >= _LONG_LINE and example(common_factor(extents)) < 4


def folds(problems: Sequence[Problem], results: Sequence[Node], is_fitted: bool) -> Iterator[Fold]:
    """Those that may save one of these kernels. Most suit only some extents, so other strategies go without."""
    sweep = next((it for it in problems if it.formula.passes and not it.formula.multiplies), None)
    if sweep is None:
        return
    rows = math.prod(extent for axis, extent in enumerate(sweep.shape) if axis not in sweep.reduced)

    def lengths_of(sizes: Iterator[int]) -> set[int]:
        lengths = {size // rows for size in sizes if size % rows == 0}
        return {it for it in lengths if not is_symbolic(it) and it > 1}

    lengths = lengths_of(math.prod(it.shape) for it in problems)
    if len(lengths) > 1:
        if (common := math.gcd(*lengths)) > 1 and max(lengths) <= _MAX_PARTS * common:
            yield Fold(rows, common)
        elif is_fitted:
            usual = min(lengths) if max(lengths) == min(lengths) + 1 else max(lengths)
            yield Fold(rows, max(lengths_of(it.size for it in results), default=usual))
    if is_fitted and math.prod(sweep.shape) // rows in range(2, _MAX_PARTS + 1):
        yield Fold(rows, 1)


def in_parts(result: Node, fold: Fold) -> Node:
    """A result with longer rows, as the concatenation of their parts."""
    count, rest = divmod(result.size, fold.rows * fold.length)
    if (
        rest
        or fold.length == 1
        or count not in range(2, _MAX_PARTS + 1)
        or shapes.viewed(result).op in ("record", *SCATTERS)
        or result.shape[-1] % count
    ):
        return result
    axis, step = len(result.shape) - 1, result.shape[-1] // count
    return shapes.concatenate([shapes.along(result, axis, span(n * step, (n + 1) * step)) for n in range(count)], axis)


def _part(x: Node, axis: int, kept: Indices) -> Node:
    """A slice, taken before the arithmetic if it then picks among the parts of a concatenation."""
    back = axis - len(x.shape)

    def spanning(it: Node) -> list[Node]:
        args = () if it.op in _MOVES_ELEMENTS else it.args
        return [arg for arg in args if len(arg.shape) >= -back and arg.shape[back] == x.shape[axis]]

    order = list(postorder([x], spanning))
    if not any(it.op == "concatenate" and it.detail == len(it.shape) + back for it in order):
        return shapes.along(x, axis, kept)
    new: dict[Node, Node] = {}
    for it in order:
        if spanning(it):
            new[it] = node(it.op, it.dtype, *(new.get(arg, arg) for arg in it.args), detail=it.detail)
        else:
            new[it] = shapes.along(it, len(it.shape) + back, kept)
    return new[x]


def _identity(op: str, dtype: np.dtype) -> Node:
    if op in ("sum", "prod") or dtype.kind == "b":
        return constant(op in ("prod", "min"), dtype)
    low, high = (-math.inf, math.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return constant(low if op == "max" else high, dtype)


def _folded(it: Node, length: int) -> Node:
    """A row's parts are first combined element by element. A short one is padded, but one element is added last."""
    (x,), axis = it.args, it.detail[0][-1]
    extent, pairwise = x.shape[axis], functools.partial(node, PAIRWISE[it.op], it.dtype)
    others = x.size // (it.size * extent)
    if is_symbolic(extent * others):
        return it
    step, left_over = divmod(length, others)
    if left_over or step == extent or ceil_div(extent, step) > _MAX_PARTS:
        return it
    rest = extent % step
    is_single = rest == others == 1 and extent > step
    if rest and not is_single and breaks_vectors([rest, step - rest]):
        return it
    parts = [_part(x, axis, range(extent)[start : start + step]) for start in range(0, extent, step)]
    last = [parts.pop()] if is_single else []
    if rest and not is_single:
        padding = shapes.broadcast(_identity(it.op, it.dtype), shapes.replaced(x.shape, axis, step - rest))
        parts[-1] = shapes.concatenate([parts[-1], padding], axis)
    terms = functools.reduce(pairwise, parts)
    return functools.reduce(pairwise, last, it.with_args([terms]) if length > 1 else terms)


def folded(values: Sequence[Node], fold: Fold) -> list[Node]:
    def replace(it: Node) -> Node:
        if it.op == "slice" and it.size and it.detail[:-1] == shapes.whole(it.args[0].shape[:-1]):
            return _part(it.args[0], len(it.shape) - 1, it.detail[-1]) if it.detail[-1].step == 1 else it
        is_foldable = it.op in PAIRWISE and it.size == fold.rows and it.args[0].size > it.size
        return _folded(it, fold.length) if is_foldable else it

    return rebuilt(values, replace)
