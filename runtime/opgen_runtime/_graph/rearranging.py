"""NumPy's functions that move elements, on traced values."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from .._arrays import Shape, shape_text
from .._errors import InvalidArgument
from .._extents import are_equal, is_equal, is_symbolic, pinned, retrace_if_equal, span
from .._revisions import in_force
from . import shapes
from .arguments import axes_of, axis_of, integer, integers, shape_of, spread
from .nodes import Node, check_element_type, common_shape
from .promotion import numpy_dtype, promoted, result_type, unsupported
from .recorder import StandIn, Trace


def _own(trace: Trace, a: Any) -> Any:
    return a if isinstance(a, StandIn) and a.trace is trace else trace.value(a)


def _only_splits(old: Shape, new: Shape) -> bool:
    """Then NumPy's reshape gives a view, whatever the strides."""
    return set(itertools.accumulate(old, operator.mul)) <= {1, *itertools.accumulate(new, operator.mul)}


def reshaped(x: Any, shape: Shape) -> Any:
    put = (lambda old, new: shapes.reshape(new, old.shape)) if _only_splits(x.shape, shape) else None
    return x.aliased(lambda it: shapes.reshape(it, shape), put)


def _reshape(trace: Trace, a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    wanted = integers("an extent", shape)
    known = math.prod(extent for extent in wanted if extent >= 0)
    free = sum(extent < 0 for extent in wanted)
    full = tuple(extent if extent >= 0 else a.size // (known or 1) for extent in wanted)
    if free > 1 or (free and not known) or math.prod(full) != a.size:
        retrace_if_equal((math.prod(full), a.size))
        raise InvalidArgument(f"the shape {shape_text(a.shape)} cannot be reshaped to {wanted}")
    if order not in ("C", "F"):
        raise unsupported(f"order={order!r}, which depends on the memory's layout,")
    result = reshaped(a, full) if order == "C" else reshaped(a.T, full[::-1]).T
    return result.copy() if copy else result


def _transpose(trace: Trace, a: Any, axes: Any = None) -> Any:
    order = tuple(reversed(range(a.ndim))) if axes is None else axes_of(axes, a.ndim)
    if len(order) != a.ndim:
        raise InvalidArgument(f"the axes {axes} are no order of the {a.ndim} axes of the array")
    return a.aliased(
        lambda it: shapes.transpose(it, order), lambda _, new: shapes.transpose(new, shapes.inverse(order))
    )


def _swapaxes(trace: Trace, a: Any, axis1: Any, axis2: Any) -> Any:
    first, second = axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    return _transpose(trace, a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


def _moveaxis(trace: Trace, a: Any, source: Any, destination: Any) -> Any:
    sources, destinations = axes_of(source, a.ndim), axes_of(destination, a.ndim)
    if len(sources) != len(destinations):
        raise InvalidArgument("source and destination must name as many axes")
    moved, others = dict(zip(destinations, sources)), (axis for axis in range(a.ndim) if axis not in sources)
    return _transpose(trace, a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


def _squeeze(trace: Trace, a: Any, axis: Any = None) -> Any:
    axes = [it for it in axes_of(axis, a.ndim) if axis is not None or is_equal(a.shape[it], 1)]
    if not all(is_equal(a.shape[it], 1) for it in axes):
        raise InvalidArgument(f"axis {axis} of the shape {shape_text(a.shape)} cannot be squeezed: its extent is not 1")
    return reshaped(a, tuple(extent for it, extent in enumerate(a.shape) if it not in axes))


def _expand_dims(trace: Trace, a: Any, axis: Any) -> Any:
    rank, extents = a.ndim + len(integers("axis", axis)), iter(a.shape)
    axes = axes_of(axis, rank)
    return reshaped(a.as_array(), tuple(1 if it in axes else next(extents) for it in range(rank)))


def _read_only(old: Node, new: Node) -> NoReturn:
    raise InvalidArgument("a broadcast array or a window is read-only; take a .copy() before writing into it")


def _broadcast_to(trace: Trace, array: Any, shape: Any, subok: bool = False) -> Any:
    return _own(trace, array).as_array().aliased(lambda it: spread(it, shape_of(shape)), _read_only)


def _broadcast_arrays(trace: Trace, *args: Any, subok: bool = False) -> Any:
    arrays = [_own(trace, it) for it in args]
    shape = common_shape(it.shape for it in arrays)
    return tuple(
        reshaped(it.as_array(), shape) if it.shape == shape else _broadcast_to(trace, it, shape) for it in arrays
    )


def _meshgrid(trace: Trace, *xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple:
    if indexing not in ("xy", "ij"):
        raise InvalidArgument(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [_expand_dims(trace, np.ravel(_own(trace, it)), sorted({*axes} - {axis})) for it, axis in zip(xi, axes)]
    return tuple(it.copy() for it in (lines if sparse else _broadcast_arrays(trace, *lines)))


def _sliding_window_view(
    trace: Trace, x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    lengths = shape_of(window_shape)
    axes = range(x.ndim) if axis is None else [axis_of(it, x.ndim) for it in integers("axis", axis)]
    if len(lengths) != len(axes):
        raise InvalidArgument(f"the window {shape_text(lengths)} needs one extent for each of {len(axes)} axes")
    if writeable:
        raise unsupported("a writeable window")

    def windows(it: Node) -> Node:
        for along, length in zip(axes, lengths):
            if length > it.shape[along]:
                raise InvalidArgument(f"the window {shape_text(lengths)} does not fit the shape {shape_text(x.shape)}")
            it = shapes.window(it, along, length)
        return it

    return x.as_array().aliased(windows, _read_only)


def _along(x: Any, axis: int, part: Any) -> Any:
    return x[(slice(None),) * axis + (part, ...)]


def _flip(trace: Trace, m: Any, axis: Any = None) -> Any:
    axes = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if it in axes else 1) for it in range(m.ndim))]


def _is_several(value: Any) -> bool:
    return isinstance(value, Sequence) or bool(getattr(value, "ndim", 0))


def _array_split(trace: Trace, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list:
    axis = axis_of(axis, ary.ndim)
    if _is_several(indices_or_sections):
        cuts = list(integers("an index", indices_or_sections))
    elif (count := pinned(integer("the number of sections", indices_or_sections))) > 0:
        size, longer = divmod(ary.shape[axis], count)
        cuts = [place * size + min(place, longer) for place in range(1, count)]
    else:
        raise InvalidArgument(f"the number of sections must be at least 1, not {count}")
    return [_along(ary, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


def _split(trace: Trace, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list:
    parts = _array_split(trace, ary, indices_or_sections, axis)
    if not _is_several(indices_or_sections) and not are_equal(parts[0].shape, parts[-1].shape):
        raise InvalidArgument(f"axis {axis} of {shape_text(ary.shape)} does not split into {len(parts)} equal parts")
    return parts


def _concatenate(trace: Trace, arrays: Sequence[Any], axis: Any = 0, *, dtype: Any = None) -> Any:
    arrays = list(arrays)
    if axis is None and in_force("NumPy's types in rare cases"):  # Only then does a Python number stay one.
        terms = [trace.term(it) for it in arrays]
        if any(type(it) in (int, float) for it in terms):
            weak = result_type(*(getattr(it, "dtype", it) for it in terms))
            arrays = [trace.value(it, weak) if type(it) in (int, float) else trace.wrap(it) for it in terms]
    parts = [trace.node(it) for it in arrays]
    parts = [shapes.reshape(it, (it.size,)) for it in parts] if axis is None else parts
    axis = axis_of(axis or 0, len(parts[0].shape))
    others = [(len(it.shape), *shapes.replaced(it.shape, axis)) for it in parts]
    if not all(are_equal(others[0], it) for it in others):
        listed = ", ".join(shape_text(it.shape) for it in parts)
        raise InvalidArgument(f"the shapes {listed} cannot be joined: they must be equal except along axis {axis}")
    kind = result_type(*(it.dtype for it in parts)) if dtype is None else numpy_dtype("dtype", dtype)
    check_element_type("the joined array", kind)
    parts = [trace.node(trace.wrap(it), kind) if kind.names else promoted(it, kind) for it in parts]
    return trace.wrap(shapes.concatenate(parts, axis))


def _stack(trace: Trace, arrays: Sequence[Any], axis: Any = 0, *, dtype: Any = None) -> Any:
    parts = [_expand_dims(trace, _own(trace, it), integer("axis", axis)) for it in arrays]
    return _concatenate(trace, parts, axis, dtype=dtype)


def _at_least(trace: Trace, a: Any, rank: int) -> Any:
    a = _own(trace, a)
    return reshaped(a, (1,) * (rank - a.ndim) + a.shape)


def _hstack(trace: Trace, tup: Sequence[Any], *, dtype: Any = None) -> Any:
    parts = [_at_least(trace, it, 1) for it in tup]
    return _concatenate(trace, parts, int(parts[0].ndim > 1), dtype=dtype)


def _repeat(trace: Trace, a: Any, repeats: Any, axis: Any = None) -> Any:
    if _is_several(repeats):
        raise unsupported("np.repeat with a count for each element")
    a = np.ravel(a) if axis is None or not a.ndim else a
    axis, (count,) = axis_of(axis or 0, a.ndim), shape_of(repeats)
    each = spread(_expand_dims(trace, a, axis + 1).node, shapes.replaced(a.shape, axis, a.shape[axis], count))
    return trace.wrap(shapes.reshape(each, shapes.replaced(a.shape, axis, a.shape[axis] * count)))


def _tile(trace: Trace, A: Any, reps: Any) -> Any:
    a = _at_least(trace, A, len(shape_of(reps)))
    pairs = list(zip((1,) * (a.ndim - len(shape_of(reps))) + shape_of(reps), a.shape))
    each = spread(_expand_dims(trace, a, range(0, 2 * a.ndim, 2)).node, tuple(itertools.chain(*pairs)))
    return trace.wrap(shapes.reshape(each, tuple(map(math.prod, pairs)))).as_array()


def _roll(trace: Trace, a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(trace, np.ravel(a), shift, 0).reshape(a.shape).as_array().copy()
    shifts = integers("shift", shift)
    for place, along in np.broadcast(range(len(shifts)), integers("axis", axis)):
        along, steps = axis_of(along, a.ndim), shifts[place]
        extent = a.shape[along]  # A slice takes a shift of less than one turn as it is.
        cut = -steps if -extent <= steps <= extent else -steps % (extent or 1)
        if is_symbolic(extent) and not -extent <= steps <= extent:  # Each remainder would need a plan of its own.
            a = np.take(a, (trace.wrap(shapes.iota(extent)) - steps) % extent, along)
        else:
            a = _concatenate(trace, _array_split(trace, a, [cut], along)[::-1], along)
    return a


def _border(x: Node, axis: int, mode: str, width: int) -> Node:
    """What `np.pad` puts before the first element."""
    extent, skipped = x.shape[axis], int(mode == "reflect")
    if (1 if mode == "edge" else width) + skipped > extent:
        raise unsupported(f"np.pad by {width} along an axis of extent {extent}, in the mode {mode},")
    if mode == "edge":
        return spread(shapes.along(x, axis, range(1)), shapes.replaced(x.shape, axis, width))
    kept = span(extent - width, extent) if mode == "wrap" else span(skipped, skipped + width)[::-1]
    return shapes.along(x, axis, kept)


def _as_objects(widths: Any) -> np.ndarray:
    """NumPy would ask an open extent for its value."""
    if isinstance(widths, tuple | list):
        return np.stack([*map(_as_objects, widths)])
    held = np.empty((), object)
    held[()] = widths
    return held if is_symbolic(widths) else np.asarray(widths, object)


def _pad(trace: Trace, array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or np.ndim(constant_values):
        raise unsupported("np.pad with several constants, or a mode other than edge, reflect, symmetric and wrap,")
    x, value = array.node, trace.node(constant_values, array.dtype) if mode == "constant" else None
    for axis, widths in enumerate(np.broadcast_to(_as_objects(pad_width), (array.ndim, 2))):
        low, high = shape_of(widths)
        if value is not None:
            before, after = ([spread(value, shapes.replaced(x.shape, axis, it))] for it in (low, high))
        else:
            before = [_border(x, axis, mode, low)] if low else []
            after = [shapes.flipped(_border(shapes.flipped(x, axis), axis, mode, high), axis)] if high else []
        x = shapes.concatenate([*before, x, *after], axis)
    return trace.wrap(x).as_array()


def _diff(trace: Trace, a: Any, n: int = 1, axis: Any = -1) -> Any:
    if shape_of(n) == (0,):
        return a
    axis, difference = axis_of(axis, a.ndim), np.not_equal if a.dtype == bool else np.subtract
    for _ in range(*shape_of(n)):
        a = difference(_along(a, axis, slice(1, None)), _along(a, axis, slice(-1)))
    return a


def _triangle(keeps: np.ufunc) -> Callable[..., Any]:
    def triangle(trace: Trace, m: Any, k: int = 0) -> Any:
        rows, columns = (trace.wrap(shapes.iota(m.shape[axis])) for axis in (-min(2, m.ndim), -1))
        return np.where(keeps(columns, rows[:, None] + k), m, trace.value(0, m.dtype))

    return triangle


REARRANGEMENTS: dict[Callable, Callable[..., Any]] = {
    np.shape: lambda trace, a: a.shape,
    np.ndim: lambda trace, a: a.ndim,
    np.size: lambda trace, a, axis=None: math.prod(a.shape[it] for it in axes_of(axis, a.ndim)),
    np.reshape: _reshape,
    np.ravel: lambda trace, a, order="C": _reshape(trace, a, a.size, order).aliased(lambda it: it, None),
    np.transpose: _transpose,
    np.matrix_transpose: lambda trace, x: x.mT,
    np.swapaxes: _swapaxes,
    np.moveaxis: _moveaxis,
    np.squeeze: _squeeze,
    np.expand_dims: _expand_dims,
    np.atleast_1d: lambda trace, a: _at_least(trace, a, 1),
    np.atleast_2d: lambda trace, a: _at_least(trace, a, 2),
    np.broadcast_to: _broadcast_to,
    np.broadcast_arrays: _broadcast_arrays,
    np.meshgrid: _meshgrid,
    np.lib.stride_tricks.sliding_window_view: _sliding_window_view,
    np.flip: _flip,
    np.flipud: lambda trace, m: _flip(trace, m, 0),
    np.fliplr: lambda trace, m: _flip(trace, m, 1),
    np.split: _split,
    np.array_split: _array_split,
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.hstack: _hstack,
    np.vstack: lambda trace, tup, *, dtype=None: _concatenate(
        trace, [_at_least(trace, it, 2) for it in tup], dtype=dtype
    ),
    np.repeat: _repeat,
    np.tile: _tile,
    np.roll: _roll,
    np.pad: _pad,
    np.diff: _diff,
    np.tril: _triangle(np.less_equal),
    np.triu: _triangle(np.greater_equal),
    np.outer: lambda trace, a, b: np.ravel(_own(trace, a))[:, None] * np.ravel(_own(trace, b)),
}
