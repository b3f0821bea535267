"""Restating a Graph in the operations that kernels have.

Every choice that affects a result's bits is made here, from the graph's structure alone, so that it does not matter
how the graph is cut afterwards. Beside the Graph's own, the operations are `number` (a run-time value that the
shapes decide), `pick` (a gather whose indices are in range), `exp_nonpositive`, and quicker divisions.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import DTYPES, is_float
from .._extents import common_factor, count_of, is_symbolic, largest, smallest
from .._graph import (
    APPROXIMATE,
    PRODUCTS,
    REDUCERS,
    SCATTERS,
    VIEWS,
    Node,
    common_shape,
    constant,
    held_as,
    in_pairs,
    node,
    postorder,
    rebuilt,
    shapes,
)
from .._revisions import in_force

BOOL, INDEX, UNSIGNED = DTYPES["bool"], shapes.INDEX, DTYPES["u64"]
# A concatenation of more parts is stored before it is used.
MAX_SELECTED = 4
PAIRWISE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_MAX_UNROLLED = 25


def number(value: Any, dtype: np.dtype = INDEX) -> Node:
    return node("number", dtype, detail=value)


def _where(condition: Node, if_true: Node, if_false: Node) -> Node:
    return node("where", if_true.dtype, condition, if_true, if_false)


def _less(a: Node, b: Node) -> Node:
    return node("less", BOOL, a, b)


def _pick(x: Node, indices: Node, axis: int) -> Node:
    shape = common_shape([shapes.replaced(x.shape, axis, 1), indices.shape])
    return node("pick", x.dtype, x, indices, detail=axis, shape=shape)


def _counted_from_start(indices: Node, extent: int) -> Node:
    at = indices if indices.dtype == INDEX else node("astype", INDEX, indices)
    if indices.dtype.kind == "u":
        return at
    return _where(_less(at, constant(0, INDEX)), node("add", INDEX, at, number(extent)), at)


def _is_index(indices: Node, extent: int) -> Node:
    at = _counted_from_start(indices, extent)
    if in_force("kernels check their data"):  # One comparison, for which a negative number is a large one.
        return _less(node("astype", UNSIGNED, at), number(extent, UNSIGNED))
    return node("bitwise_and", BOOL, node("less_equal", BOOL, constant(0, INDEX), at), _less(at, number(extent)))


def _clipped(indices: Node, extent: int) -> Node:
    last = number(smallest(largest(extent, 1), 2**31) - 1, indices.dtype)
    inside = node("minimum", indices.dtype, node("maximum", indices.dtype, indices, constant(0, indices.dtype)), last)
    return node("astype", INDEX, inside)


def _is_clipped(indices: Node, extent: int) -> bool:
    original = indices
    for op in ("astype", "minimum", "maximum"):
        if original.op != op:
            return False
        original = original.args[0]
    return original.dtype == DTYPES["s32"] and indices is _clipped(original, extent)


def _gather(it: Node) -> Node:
    (x, indices), extent = it.args, it.args[0].shape[it.detail]
    missing = constant(math.nan if is_float(it.dtype) else 0, it.dtype)
    if not extent:
        return shapes.broadcast(missing, it.shape)
    if _is_clipped(indices, extent):
        return _pick(x, indices, it.detail)
    if indices.op == "check_index" and indices.args[1] is (inside := _is_index(indices.args[0], extent)):
        indices, inside = indices.args[0], node(indices.op, BOOL, inside, inside)  # One test serves both.
    else:
        inside = _is_index(indices, extent)
    at = _where(inside, _counted_from_start(indices, extent), constant(0, INDEX))
    return _where(inside, _pick(x, at, it.detail), missing)


def _selection(it: Node, is_windowed: bool) -> Node:
    """A concatenation as a choice among its parts, by blocks as long as their extents allow, so vectors stay whole.

    A window slides from block to block, which strides cannot follow.
    """
    axis, ranges = it.detail, shapes.piece_ranges(it.args, it.detail)
    block = 1 if is_windowed else common_factor(map(count_of, ranges))
    inner = () if is_windowed else (block,)
    at = shapes.positions(shapes.replaced(it.shape, axis, it.shape[axis] // block, *inner), axis)
    chosen = None
    for part, own in zip(reversed(it.args), reversed(ranges)):
        start, count = own.start // block, count_of(own) // block
        part = shapes.reshape(part, shapes.replaced(part.shape, axis, count, *inner))
        if shapes.viewed(part).op in ("constant", "scalar") and in_force("padding needs no index"):
            part = shapes.broadcast(shapes.viewed(part), shapes.replaced(it.shape, axis, at.shape[axis], *inner))
        elif it.shape[axis] != block * len(ranges):
            within = node("maximum", INDEX, node("subtract", INDEX, at, number(start)), constant(0, INDEX))
            part = _pick(part, node("minimum", INDEX, within, number(count - 1)), axis)
        chosen = part if chosen is None else _where(_less(at, number(start + count)), part, chosen)
    assert chosen is not None
    return shapes.reshape(chosen, it.shape)


def _log_sum_exp(x: Node, axes: tuple[int, ...]) -> Node:
    """The terms below the maximum have a sum of their own: log1p of it is accurate where the log of all is not."""
    kind, top, zero = x.dtype, shapes.reduced("max", x, axes), constant(0, x.dtype)
    is_shifted = shapes.is_below_its_maximum(x, axes)
    shift = x if is_shifted else node("subtract", kind, x, top)
    term = node("exp_nonpositive", kind, shift)
    total, below = (shapes.reduced("sum", it, axes) for it in (term, _where(_less(shift, zero), term, zero)))
    others = _where(_less(total, constant(1.5, kind)), below, node("subtract", kind, total, constant(1, kind)))
    excess = node("log1p", kind, others)
    return excess if is_shifted else _where(node("isfinite", BOOL, top), node("add", kind, top, excess), top)


def _total(op: str, x: Node, axes: tuple[int, ...]) -> Node:
    """A small window of an array is a map of its shifted copies, which needs no loop and keeps vectors whole."""
    count = math.prod(x.shape[axis] for axis in axes)
    views = [*postorder([x], lambda it: it.args if it.op in VIEWS else ())]
    is_window = views[0].op in ("input", *REDUCERS) and any(it.op == "window" for it in views)
    if not is_window or is_symbolic(count) or not 1 < count <= _MAX_UNROLLED:
        return shapes.reduced(op, x, axes)
    terms = [x]
    for axis in axes:
        terms = [shapes.along(it, axis, range(at, at + 1)) for it in terms for at in range(x.shape[axis])]
    return in_pairs(lambda a, b: node(PAIRWISE[op], x.dtype, a, b), terms)


def _reduction(it: Node) -> Node:
    (x,), (axes, correction) = it.args, it.detail
    count = math.prod(x.shape[axis] for axis in axes)
    if it.op == "mean":
        total = _total("sum", x, axes) if count else shapes.broadcast(constant(0, x.dtype), it.shape)
        return node(
            "divide_by",
            it.dtype,
            total,
            number(largest(count - correction, 0) if correction else count, held_as(it.dtype)),
        )
    if it.op in PAIRWISE and is_float(it.dtype) and it.dtype == x.dtype:
        return _total(it.op, x, axes)
    if it.op == "logsumexp":
        return _log_sum_exp(x, axes)
    if it.op in ("argmax", "argmin"):
        along = tuple(extent if axis in axes else 1 for axis, extent in enumerate(x.shape))
        return it.with_args([x, shapes.reshape(shapes.iota(count), along)])
    return it


def _has_an_inverse(x: Node) -> bool:
    """Whether it is never so near an end of the range that its inverse overflows or is subnormal."""
    x = shapes.viewed(x)
    while x.op == "astype" and held_as(x.dtype) == x.dtype == held_as(x.args[0].dtype):
        x = shapes.viewed(x.args[0])
    is_sum_of_exp = x.op == "sum" and x.args[0].op == "exp_nonpositive"
    return x.op == "sqrt" or (is_sum_of_exp and shapes.is_below_its_maximum(x.args[0].args[0], x.detail[0]))


def _with_its_own_maximum(difference: Node) -> Node:
    """`x.astype(wide) - x.max()` takes the maximum of the widened x instead, so that it is seen to be a shift."""
    wide, top = difference.args
    narrow = top.args[0] if wide.op == top.op == "astype" else top
    is_widened = narrow is not top and is_float(narrow.dtype) and held_as(narrow.dtype) == wide.dtype
    if is_widened and narrow.op == "max" and narrow.args == wide.args:
        return difference.with_args([wide, shapes.reduced("max", wide, narrow.detail[0])])
    return difference


def selected(values: Sequence[Node]) -> list[Node]:
    """With choices in place of the concatenations of a few parts."""
    order, new = list(postorder(values)), dict[Node, Node]()
    windows = [it for it in order if it.op == "window"]
    windowed = set(postorder(windows, lambda it: () if it.op in REDUCERS else it.args))
    for old in order:
        it = old.with_args(new[arg] for arg in old.args)
        new[old] = _selection(it, old in windowed) if it.op == "concatenate" and len(it.args) <= MAX_SELECTED else it
    return [new[it] for it in values]


def expanded(results: Sequence[Node]) -> list[Node]:
    # Those that a row shares, and those whose last bit is arbitrary anyway.
    shared: set[Node] = set()
    inexact: set[Node] = set()

    def replace(it: Node) -> Node:
        new = it
        if it.op in REDUCERS and it.op not in PRODUCTS:
            new = _reduction(it)
        elif it.op == "gather":
            new = _gather(it)
        elif it.op == "is_index":
            new = _is_index(it.args[0], it.detail)
        elif it.op == "clip_index":
            new = _clipped(it.args[0], it.detail)
        elif it.op == "astype" and it.dtype == it.args[0].dtype and shapes.viewed(it.args[0]).op in SCATTERS:
            new = it.args[0]  # It is rounded already, and may be written in place.
        elif it.op == "subtract":
            new = _with_its_own_maximum(it)
        elif it.op == "exp" and shapes.is_below_its_maximum(it.args[0]):
            new = node("exp_nonpositive", it.dtype, *it.args)
        elif it.op == "divide":
            is_by_number = it.args[1].op == "scalar" and it.args[0].op != "scalar"
            by_shared = is_by_number or (it.args[1] in shared and it.args[0] not in shared)
            new = node("quick_" * (not inexact.isdisjoint(it.args)) + "divide" + "_by" * by_shared, it.dtype, *it.args)
            if by_shared and _has_an_inverse(it.args[1]):
                inverse = node("quick_divide", it.dtype, constant(1, it.dtype), it.args[1])
                new = node("multiply", it.dtype, it.args[0], inverse)
        is_total = it.op in REDUCERS and it.op not in PRODUCTS
        if is_total or it.op in ("scalar", "constant") or (it.args and shared.issuperset(it.args)):
            shared.add(new)
        is_approximate = it.op in (*APPROXIMATE, "sqrt", "logsumexp") and it.args[-1].op != "constant"
        if is_float(it.dtype) and (is_approximate or (it.op != "astype" and not inexact.isdisjoint(it.args))):
            inexact.add(new)
        return new

    return rebuilt(results, replace)
