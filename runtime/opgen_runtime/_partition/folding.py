"""Making rows of different lengths equal, so that a norm and a function of the row's halves share a kernel."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._arrays import is_float
from .._extents import Indices, ceil_div, common_factor, example, is_plural, is_symbolic, span
from .._graph import REDUCERS, SCATTERS, VIEWS, Node, constant, node, postorder, rebuilt, shapes
from .._problems import Problem
from .._revisions import in_force
from .expansion import PAIRWISE
from .tasks import STANDALONE

_MAX_PARTS, _MAX_TERMS = 4, 16
_LONG_LINE = 1024
_MOVES_ELEMENTS = (*VIEWS, *REDUCERS, *STANDALONE, *SCATTERS, "pick", "concatenate")


class Fold(NamedTuple):
    """Reductions that give `rows` results are made to run over `length` elements."""

    rows: int
    length: int
    most_parts: int = _MAX_PARTS


def breaks_vectors(extents: Sequence[int]) -> bool:
    """Whether choosing among parts of these lengths would load long rows element by element, as for padding."""
    return example(sum(extents)) >= _LONG_LINE and example(common_factor(extents)) < 4


def _is_of_all_pairs(sweep: Problem) -> bool:
    """Whether rows share each of its inputs, as distances do. Storing its results then costs the most."""
    kept = [axis for axis, extent in enumerate(sweep.shape) if axis not in sweep.reduced and is_plural(extent)]
    inputs = (view for slot, view in zip(sweep.formula.slots, sweep.views) if slot.role == "input")
    is_shared = all(any(view.strides[axis] == 0 for axis in kept) for view in inputs)
    return is_shared and in_force("short rows of all pairs are spelt out")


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
    if is_fitted and math.prod(sweep.shape) // rows in range(
        2, (_MAX_TERMS if _is_of_all_pairs(sweep) else _MAX_PARTS) + 1
    ):
        yield Fold(rows, 1, max(_MAX_PARTS, math.prod(sweep.shape) // rows))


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


def _part(x: Node, axis: int, kept: Indices, is_one_of_many: bool = False) -> Node:
    """A slice, taken before the arithmetic if it then picks among the parts of a concatenation.

    So is one of many, since what is sliced in many places would be stored.
    """
    back = axis - len(x.shape)

    def spanning(it: Node) -> list[Node]:
        args = () if it.op in _MOVES_ELEMENTS else it.args
        return [arg for arg in args if len(arg.shape) >= -back and arg.shape[back] == x.shape[axis]]

    order = list(postorder([x], spanning))
    if not is_one_of_many and not any(it.op == "concatenate" and it.detail == len(it.shape) + back for it in order):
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


def _folded(it: Node, fold: Fold) -> Node:
    """A row's parts are first combined element by element. A short one is padded, but one element is added last."""
    (x,), axis, length = it.args, it.detail[0][-1], fold.length
    extent, pairwise = x.shape[axis], functools.partial(node, PAIRWISE[it.op], it.dtype)
    others = x.size // (it.size * extent)
    if is_symbolic(extent * others):
        return it
    step, left_over = divmod(length, others)
    if left_over or step == extent or ceil_div(extent, step) > fold.most_parts:
        return it
    rest = extent % step
    is_single = rest == others == 1 and extent > step
    if rest and not is_single and breaks_vectors([rest, step - rest]):
        return it
    starts = range(0, extent, step)
    parts = [_part(x, axis, range(extent)[start : start + step], len(starts) > _MAX_PARTS) for start in starts]
    last = [parts.pop()] if is_single else []
    if rest and not is_single:
        padding = shapes.broadcast(_identity(it.op, it.dtype), shapes.replaced(x.shape, axis, step - rest))
        parts[-1] = shapes.concatenate([parts[-1], padding], axis)
    while len(parts) > _MAX_PARTS:  # Long sums are trees.
        parts = [functools.reduce(pairwise, parts[start : start + 2]) for start in range(0, len(parts), 2)]
    terms = functools.reduce(pairwise, parts)
    return functools.reduce(pairwise, last, it.with_args([terms]) if length > 1 else terms)


def folded(values: Sequence[Node], fold: Fold) -> list[Node]:
    def replace(it: Node) -> Node:
        if it.op == "slice" and it.size and it.detail[:-1] == shapes.whole(it.args[0].shape[:-1]):
            return _part(it.args[0], len(it.shape) - 1, it.detail[-1]) if it.detail[-1].step == 1 else it
        is_foldable = it.op in PAIRWISE and it.size == fold.rows and it.args[0].size > it.size
        return _folded(it, fold) if is_foldable else it

    return rebuilt(values, replace)
