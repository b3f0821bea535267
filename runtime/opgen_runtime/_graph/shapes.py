"""Building the nodes that move or reduce elements. The caller has checked the arguments."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from .._arrays import DTYPES, Shape
from .._extents import Indices, count_of, is_plural, pinned, span
from .nodes import SCATTERS, VIEWS, Node, common_shape, constant, is_narrow_float, node, postorder

ACCUMULATED = tuple(DTYPES[it] for it in ("f16", "bf16", "f32", "f64", "s32", "s64"))
INDEX = DTYPES["s64"]
Ranges = tuple[Indices, ...]


def _fieldwise(build: Callable[..., Node]) -> Callable[..., Node]:
    """A record's fields move together."""

    @functools.wraps(build)
    def each(x: Node, *others: Any) -> Node:
        if x.op != "record":
            return build(x, *others)
        return node("record", x.dtype, *(build(broadcast(field, x.shape), *others) for field in x.args))

    return each


def replaced(items: tuple, axis: int, *new: Any) -> tuple:
    return (*items[:axis], *new, *items[axis + 1 :])


def iota(extent: int) -> Node:
    """0, 1, 2, ..."""
    return node("iota", INDEX, shape=(extent,))


def positions(shape: Shape, axis: int) -> Node:
    """Each element's index along an axis, ready to broadcast to the shape."""
    return reshape(iota(shape[axis]), replaced((1,) * len(shape), axis, shape[axis]))


@_fieldwise
def broadcast(x: Node, shape: Shape) -> Node:
    x = x.args[0] if x.op == "broadcast" else x
    return x if x.shape == shape else node("broadcast", x.dtype, x, shape=shape)


@_fieldwise
def reshape(x: Node, shape: Shape) -> Node:
    x = x.args[0] if x.op == "reshape" else x
    return x if x.shape == shape else node("reshape", x.dtype, x, shape=shape)


@_fieldwise
def transpose(x: Node, order: Shape) -> Node:
    if order == tuple(range(len(order))):
        return x
    return node("transpose", x.dtype, x, detail=order, shape=tuple(x.shape[axis] for axis in order))


def inverse(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


def whole(shape: Shape) -> Ranges:
    return tuple(map(span, shape))


def as_slices(ranges: Ranges) -> tuple[slice, ...]:
    return tuple(slice(it.start, it.stop if it.stop >= 0 else None, it.step) if it else slice(0, 0, 1) for it in ranges)


def piece_ranges(parts: Sequence[Node], axis: int) -> list[Indices]:
    """Where each part of a concatenation lies."""
    ends = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [span(*pair) for pair in itertools.pairwise(ends)]


@_fieldwise
def sliced(x: Node, ranges: Ranges) -> Node:
    """`ranges` has the indices that each axis keeps."""
    if ranges == whole(x.shape):
        return x
    shape = tuple(map(count_of, ranges))
    if x.op == "concatenate" and 0 not in shape and ranges[x.detail].step == 1:
        axis, kept = x.detail, ranges[x.detail]
        insides = [
            span(max(kept.start - at.start, 0), min(kept.stop - at.start, count_of(at)))
            for at in piece_ranges(x.args, axis)
        ]
        return concatenate([sliced(it, replaced(ranges, axis, own)) for it, own in zip(x.args, insides) if own], axis)
    return node("slice", x.dtype, x, detail=ranges, shape=shape)


def along(x: Node, axis: int, indices: Indices) -> Node:
    return sliced(x, replaced(whole(x.shape), axis, indices))


def flipped(x: Node, axis: int) -> Node:
    return along(x, axis, span(x.shape[axis])[::-1])


@_fieldwise
def window(x: Node, axis: int, length: int) -> Node:
    """Each run of `length` neighbours along the axis, as a new last axis."""
    shape = (*replaced(x.shape, axis, x.shape[axis] - length + 1), length)
    if not is_plural(length):
        return reshape(x, shape) if length else broadcast(constant(0, x.dtype), shape)
    return node("window", x.dtype, x, detail=axis, shape=shape)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    if first.op == "record":
        columns = zip(*([broadcast(field, part.shape) for field in part.args] for part in parts))
        return node("record", first.dtype, *(concatenate(column, axis) for column in columns))
    nested = (part.args if part.op == "concatenate" and part.detail == axis else [part] for part in parts)
    parts = [part for part in itertools.chain(*nested) if part.shape[axis]] or [first]
    shape = replaced(first.shape, axis, sum(part.shape[axis] for part in parts))
    return parts[0] if len(parts) == 1 else node("concatenate", first.dtype, *parts, detail=axis, shape=shape)


def updated(x: Node, ranges: Ranges, value: Node) -> Node:
    """`x` with `value` in place of `sliced(x, ranges)`, as concatenations."""
    if value.size == 0:
        return x
    axis = next((axis for axis, it in enumerate(ranges) if it != span(x.shape[axis])), None)
    if axis is None:
        return value
    own, extent, count = ranges[axis], x.shape[axis], count_of(ranges[axis])
    if own.step < 0:
        return updated(x, replaced(ranges, axis, own[::-1]), along(value, axis, span(count)[::-1]))
    step = own.step if is_plural(count) else 1
    phase = pinned(own.start % step)
    start, stop = own.start - phase, own.start - phase + count * step
    if stop > extent:  # The last stride is cut short.
        for part in (slice(-1), slice(-1, None)):
            x = updated(x, replaced(ranges, axis, own[part]), along(value, axis, span(count)[part]))
        return x
    region = along(x, axis, span(start, stop))
    if step == 1:
        middle = updated(region, replaced(ranges, axis, span(count)), value)
    else:
        strides = reshape(region, replaced(region.shape, axis, count, step))
        value = reshape(value, replaced(value.shape, axis, count, 1))
        inner = replaced(ranges, axis, span(count), span(phase, phase + 1))
        middle = reshape(updated(strides, inner, value), region.shape)
    return concatenate([along(x, axis, span(start)), middle, along(x, axis, span(stop, extent))], axis)


@_fieldwise
def gather(x: Node, indices: Node, axis: int) -> Node:
    """As `np.take_along_axis`. An index out of range gives NaN or 0; it takes a check to make it an error."""
    shape = common_shape([replaced(x.shape, axis, 1), indices.shape])
    return node("gather", x.dtype, x, indices, detail=axis, shape=shape)


def written_shape(x: Node, indices: Node, values: Node, axis: int) -> Shape:
    """To which a scatter's indices and values broadcast."""
    return common_shape([replaced(x.shape, axis, 1), indices.shape, values.shape])


def scatter(x: Node, indices: Node, values: Node, axis: int) -> Node:
    """`x` after `np.put_along_axis`. The indices are s64, and the values have the type of `x`; both have its rank.

    An index out of range, as every negative one is, writes nothing. Of the values for one place, any may win.
    Narrow floats are rounded, since they lie in an array of their own type.
    """
    if 0 in x.shape or 0 in written_shape(x, indices, values, axis):
        return x
    return node("scatter", x.dtype, rounded(x), indices, rounded(values), detail=axis, shape=x.shape)


def scatter_add(x: Node, indices: Node, values: Node, axis: int) -> Node:
    """As `scatter`, but each value is added to its place, and each sum is rounded. A GPU adds in any order."""
    if x.dtype not in ACCUMULATED:
        raise ValueError(f"scatter_add takes f16, bf16, f32, f64, s32 or s64, not {x.dtype}")
    if 0 in x.shape or 0 in written_shape(x, indices, values, axis):
        return x
    return node("scatter_add", x.dtype, rounded(x), indices, rounded(values), detail=axis, shape=x.shape)


def reduced(op: str, x: Node, axes: Shape, correction: float = 0) -> Node:
    """A mean divides by the count less `correction`."""
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    return node(op, INDEX if op.startswith("arg") else x.dtype, x, detail=(axes, correction), shape=shape)


def dot(a: Node, b: Node, axes: Shape, scaled: bool = False) -> Node:
    """The sum of `a * b` over the axes, which are kept. Both are floats of one type and one rank."""
    shape = common_shape([a.shape, b.shape])
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
    if 0 in shape:
        return broadcast(constant(0, a.dtype), kept)
    if not any(is_plural(shape[axis]) for axis in axes):
        return node("scale" if scaled else "multiply", a.dtype, a, b)
    a, b = (broadcast(it, tuple((shape if n in axes else it.shape)[n] for n in range(len(shape)))) for it in (a, b))
    return node("scaled_dot" if scaled else "dot", a.dtype, a, b, detail=(axes, 0), shape=kept)


def top_k(x: Node, k: int, axis: int, largest: bool) -> tuple[Node, Node]:
    """The values and their indices."""
    options: dict[str, Any] = {"detail": (axis, largest), "shape": replaced(x.shape, axis, k)}
    return node("top_k", x.dtype, x, **options), node("top_k_indices", INDEX, x, **options)


def is_below_its_maximum(x: Node, axes: Shape | None = None) -> bool:
    """Whether it is `y - y.max(axes, keepdims=True)`."""
    is_shifted = x.op == "subtract" and x.args[1].op == "max" and x.args[1].args == x.args[:1]
    return is_shifted and axes in (None, x.args[1].detail[0])


def rounded(x: Node) -> Node:
    """A narrow float, rounded to its type beneath its views, so that what several of them show is stored once."""
    if not is_narrow_float(x.dtype) or x.op in ("input", "astype", "attention", *SCATTERS):
        return x
    return x.with_args([rounded(x.args[0])]) if x.op in VIEWS else node("astype", x.dtype, x)


def before_widening(x: Node) -> Node:
    """What `x` shows through views, and through conversions to wider types."""
    while (x := viewed(x)).op == "astype" and x.args[0].dtype.itemsize < x.dtype.itemsize:
        x = x.args[0]
    return x


def beneath_windows(values: Sequence[Node]) -> set[Node]:
    """The arrays over which windows slide."""
    return {viewed(it) for it in postorder(values) if it.op == "window"}


def viewed(x: Node) -> Node:
    """What a chain of views shows."""
    while x.op in VIEWS:
        x = x.args[0]
    return x
