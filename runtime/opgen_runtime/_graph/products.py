"""NumPy's matrix products, on traced values. Each names its operands' axes, as `einsum` does, and contracts them."""

import collections
import functools
import string
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import is_float, shape_text
from .._errors import InvalidArgument
from .._extents import is_equal, is_plural, pinned, span
from . import shapes
from .arguments import axes_of, integer
from .nodes import Node, check_element_type, common_shape, constant, node
from .promotion import BOOL, loop_types, numpy_dtype, promoted, result_type
from .recorder import Trace

Labels = Sequence[Hashable]


class _Labelled(NamedTuple):
    """An array with a label for each axis."""

    value: Node
    labels: Labels

    def aligned(self, labels: Labels) -> Node:
        """With its axes in that order, and an extent of 1 for each label that it lacks."""
        extents = dict(zip(self.labels, self.value.shape))
        turned = shapes.transpose(self.value, tuple(self.labels.index(it) for it in labels if it in extents))
        return shapes.reshape(turned, tuple(extents.get(it, 1) for it in labels))


def _mismatch(name: str, operands: Sequence[Node], reason: str) -> InvalidArgument:
    listed = " and ".join(shape_text(it.shape) or "()" for it in operands)
    return InvalidArgument(f"{name} cannot take the shapes {listed}: {reason}")


def _arrays(trace: Trace, name: str, operands: Sequence[Any]) -> list[Node]:
    arrays = [trace.node(it) for it in operands]
    if any(it.op == "record" for it in arrays):
        raise InvalidArgument(f"{name} takes no records; pick a field, as in p['x']")
    return arrays


def _in_common_type(name: str, arrays: Sequence[Node]) -> list[Node]:
    try:
        dtype = result_type(*(it.dtype for it in arrays))
    except InvalidArgument as error:
        raise _mismatch(name, arrays, str(error)) from None
    return [promoted(it, check_element_type("the product", dtype)) for it in arrays]


def _total(factors: Sequence[Node], kept: int) -> Node:
    """The sum of one array, or of the product of two, over all axes but the first `kept`."""
    dtype, shape = factors[0].dtype, common_shape([it.shape for it in factors])
    axes = tuple(axis for axis in range(kept, len(shape)) if is_plural(shape[axis]))
    if 0 in shape:
        return shapes.broadcast(constant(0, dtype), shape[:kept])
    if len(factors) == 2 and is_float(dtype):
        return shapes.reshape(shapes.dot(factors[0], factors[1], axes), shape[:kept])
    terms = node("bitwise_and" if dtype == BOOL else "multiply", dtype, *factors) if factors[1:] else factors[0]
    total = shapes.reduced("max" if dtype == BOOL else "sum", terms, axes) if axes else terms
    return shapes.reshape(total, shape[:kept])


def _contracted(operands: Sequence[_Labelled], kept: Labels) -> _Labelled:
    labels = [*dict.fromkeys([*kept, *(label for it in operands for label in it.labels)])]
    return _Labelled(_total([it.aligned(labels) for it in operands], len(kept)), kept)


def _paired(name: str, a: Node, b: Node, pairs: Sequence[tuple[int, int]]) -> list[list[Hashable]]:
    """Labels for the axes of both, which share one for each pair."""
    left, right = (list[Hashable]((side, axis) for axis in range(len(it.shape))) for side, it in enumerate((a, b)))
    for first, second in pairs:
        if not is_equal(a.shape[first], b.shape[second]):
            raise _mismatch(name, (a, b), f"the summed axes have {a.shape[first]} and {b.shape[second]} elements")
        right[second] = left[first]
    return [left, right]


def _over_pairs(trace: Trace, name: str, arrays: Sequence[Node], pairs: Sequence[tuple[int, int]]) -> Any:
    a, b = _in_common_type(name, arrays)
    left, right = _paired(name, a, b, pairs)
    kept = [it for it in (*left, *right) if (it in left) != (it in right)]
    return trace.wrap(_contracted([_Labelled(a, left), _Labelled(b, right)], kept).value)


def matmul(trace: Trace, x1: Any, x2: Any, *, dtype: Any = None) -> Any:
    a, b = arrays = _arrays(trace, "matmul", (x1, x2))
    if not a.shape or not b.shape:
        raise _mismatch("matmul", arrays, "a number is no matrix; multiply it with *")
    left, right = _paired("matmul", a, b, [(-1, -min(2, len(b.shape)))])
    try:
        batch = range(-len(common_shape([a.shape[:-2], b.shape[:-2]])), 0)
        kind = loop_types(np.matmul, (a.dtype, b.dtype), None if dtype is None else numpy_dtype("dtype", dtype))[-1]
    except InvalidArgument as error:
        raise _mismatch("matmul", arrays, str(error)) from None
    for labels in (left, right):
        labels[:-2] = range(2 - len(labels), 0)
    kept = [*batch, *left[-2:-1], *right[1:][-1:]]
    operands = [_Labelled(promoted(a, kind), left), _Labelled(promoted(b, kind), right)]
    return trace.wrap(_contracted(operands, kept).value)


def _dot(trace: Trace, a: Any, b: Any) -> Any:
    x, y = arrays = _arrays(trace, "np.dot", (a, b))
    return _over_pairs(trace, "np.dot", arrays, [(-1, -min(2, len(y.shape)))] if x.shape and y.shape else [])


def _inner(trace: Trace, a: Any, b: Any) -> Any:
    x, y = arrays = _arrays(trace, "np.inner", (a, b))
    return _over_pairs(trace, "np.inner", arrays, [(-1, -1)] if x.shape and y.shape else [])


def _vdot(trace: Trace, a: Any, b: Any) -> Any:
    vectors = [shapes.reshape(it, (it.size,)) for it in _arrays(trace, "np.vdot", (a, b))]
    return _over_pairs(trace, "np.vdot", vectors, [(0, 0)])


def _tensordot(trace: Trace, a: Any, b: Any, axes: Any = 2) -> Any:
    arrays = _arrays(trace, "np.tensordot", (a, b))
    if not isinstance(axes, tuple | list):
        count = integer("axes", axes)
        axes = range(-count, 0), range(count)
    listed = [tuple(it) if isinstance(it, tuple | list | range) else (it,) for it in axes]
    if len(listed) != 2 or len(listed[0]) != len(listed[1]):
        raise _mismatch("np.tensordot", arrays, "axes must be a number, or two lists of one length")
    try:
        summed = [axes_of(own, len(it.shape)) for own, it in zip(listed, arrays)]
    except InvalidArgument as error:
        raise _mismatch("np.tensordot", arrays, str(error)) from None
    return _over_pairs(trace, "np.tensordot", arrays, [*zip(*summed)])


def _labels(term: str, rank: int) -> list[Hashable]:
    """The axes of an ellipsis are numbered from its end."""
    before, ellipsis, after = term.partition("...")
    hidden = rank - len(before + after)
    if not set(before + after) <= set(string.ascii_letters):
        raise InvalidArgument(f"the subscripts {term!r} must be letters, with at most one ellipsis")
    if hidden < 0 or (hidden and not ellipsis):
        raise InvalidArgument(f"the subscripts {term!r} do not name {rank} axes")
    return [*before, *range(-hidden, 0), *after]


def _subscripts(text: str, arrays: Sequence[Node]) -> tuple[list[_Labelled], list[Hashable]]:
    inputs, arrow, output = text.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(arrays):
        raise InvalidArgument(f"the subscripts {text!r} are for {len(terms)} operands")
    operands = [_Labelled(it, _labels(term, len(it.shape))) for term, it in zip(terms, arrays)]
    counts = collections.Counter(label for it in operands for label in it.labels)
    if not arrow:
        output = "..." + "".join(sorted(it for it, count in counts.items() if isinstance(it, str) and count == 1))
    kept = _labels(output, len(output.replace("...", "")) + sum(isinstance(it, int) for it in counts))
    if len(set(kept)) < len(kept) or not set(kept) <= counts.keys():
        raise InvalidArgument(f"each of the subscripts {output!r} must occur once there, and in an operand")
    return operands, kept


def _diagonal(operand: _Labelled) -> _Labelled:
    """With one axis for each label."""
    x, labels = operand
    if not (pairs := [(a, b) for b, it in enumerate(labels) for a in range(b) if labels[a] == it]):
        return operand
    (first, second), *_ = pairs
    if not is_equal(extent := x.shape[first], x.shape[second]):
        raise InvalidArgument(f"the axes named {labels[first]} of one operand differ in length")
    others = [axis for axis in range(len(labels)) if axis not in (first, second)]
    squares = shapes.transpose(x, (*others, first, second))
    lines = shapes.reshape(squares, (*squares.shape[:-2], extent * extent))
    diagonals = shapes.along(lines, len(others), span(0, extent * extent, pinned(extent) + 1))
    return _diagonal(_Labelled(diagonals, [labels[axis] for axis in (*others, first)]))


def _in_turn(operands: Sequence[_Labelled], kept: Labels) -> Node:
    """Two at a time, from the left. An axis is summed as soon as nothing later needs it."""

    def without_spare_axes(part: Sequence[_Labelled], others: Sequence[_Labelled]) -> _Labelled:
        own = dict.fromkeys(label for it in part for label in it.labels)
        needed = dict.fromkeys([*kept, *(label for it in others for label in it.labels)])
        return _contracted(part, [it for it in needed if it in own])

    so_far, *rest = (without_spare_axes([it], [*operands[:n], *operands[n + 1 :]]) for n, it in enumerate(operands))
    for place, it in enumerate(rest, 1):
        so_far = without_spare_axes([so_far, it], rest[place:])
    return so_far.value


def _einsum(trace: Trace, subscripts: Any, *operands: Any, dtype: Any = None, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise InvalidArgument("np.einsum takes its subscripts as text in a traced function, as in 'ik,kj->ij'")
    arrays = _arrays(trace, "np.einsum", operands)
    if dtype is not None:
        arrays = [promoted(it, numpy_dtype("dtype", dtype)) for it in arrays]
    arrays = _in_common_type("np.einsum", arrays)
    try:
        labelled, kept = _subscripts(subscripts, arrays)
        labelled = [*map(_diagonal, labelled)]
        labels = [*dict.fromkeys(label for it in labelled for label in it.labels)]
        common_shape([it.aligned(labels).shape for it in labelled])
    except InvalidArgument as error:
        raise _mismatch(f"np.einsum {subscripts!r}", arrays, str(error)) from None
    return trace.wrap(_in_turn(labelled, kept))


def sum_of_products(a: Any, b: Any, axes: Any, scaled: bool = False) -> Any:
    """The Graph's own node, for a function's text."""
    x, y = a.node, b.node
    if len(x.shape) != len(y.shape) or x.dtype != y.dtype or not is_float(x.dtype):
        raise _mismatch("sum_of_products", (x, y), "they must have one rank and one floating-point type")
    return a.trace.wrap(shapes.dot(x, y, tuple(sorted(axes_of(axes, len(x.shape)))), bool(scaled)))


MATRIX_PRODUCTS: dict[Callable, Callable[..., Any]] = {
    np.dot: _dot,
    np.inner: _inner,
    np.vdot: _vdot,
    np.tensordot: _tensordot,
    np.einsum: _einsum,
    np.linalg.multi_dot: lambda trace, arrays: functools.reduce(functools.partial(_dot, trace), arrays),
}
