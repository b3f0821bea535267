"""Reading and writing `x[key]`, and NumPy's gathers, on traced values."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Shape, dtype_name, shape_text
from .._errors import BadIndex, InvalidArgument
from .._extents import Indices, count_of, is_symbolic, part_of, span
from . import shapes
from .arguments import axis_of, integer, spread
from .checks import checked_indices
from .nodes import Node, common_shape
from .promotion import BOOL, not_elementwise, unsupported
from .recorder import StandIn, Trace


class _Key(NamedTuple):
    """Slice by `ranges` and reshape to `shape`; then index the axes of `arrays`, which number that shape.

    `is_apart` says that a slice parts the arrays and integers, so that their axes come first.
    """

    ranges: shapes.Ranges
    shape: Shape
    arrays: dict[int, Any]
    is_apart: bool


def _is_array(part: Any) -> bool:
    return isinstance(part, StandIn | list | tuple | range) or bool(getattr(part, "ndim", 0))


def _is_mask(part: Any) -> bool:
    return isinstance(part, bool) or (np.asarray(part) if isinstance(part, list) else part).dtype == BOOL


def _whole_ends(part: slice) -> slice:
    return slice(*(it if it is None else integer("a slice's end", it) for it in (part.start, part.stop, part.step)))


def _read_key(shape: Shape, key: Any) -> _Key:
    parts = list(key) if isinstance(key, tuple) else [key]
    if any(_is_mask(it) for it in parts if isinstance(it, bool | list | np.ndarray | np.generic)):
        raise unsupported("indexing by a mask, whose result has no fixed shape (use np.where),")
    picks = [place for place, it in enumerate(parts) if not (it is None or it is ... or isinstance(it, slice))]
    missing = len(shape) - sum(it is not None and it is not ... for it in parts)
    dots = [place for place, it in enumerate(parts) if it is ...] or [len(parts)]
    if missing < 0 or len(dots) > 1:
        raise InvalidArgument(f"the index has too many entries for the shape {shape_text(shape)}")
    parts[dots[0] : dots[0] + 1] = [slice(None)] * missing
    ranges: list[Indices] = []
    extents: list[int] = []
    arrays = {}
    for part in parts:
        if part is None:
            extents.append(1)
            continue
        indices = span(shape[len(ranges)])
        if _is_array(part):
            arrays[len(extents)], part = part, slice(None)
        try:
            chosen = part_of(indices, _whole_ends(part) if isinstance(part, slice) else integer("an index", part))
        except InvalidArgument:
            raise
        except (IndexError, TypeError, ValueError) as error:
            kind = BadIndex if isinstance(error, IndexError) else InvalidArgument
            raise kind(f"{part} is no index for an axis of extent {count_of(indices)}: {error}") from None
        ranges.append(chosen if isinstance(part, slice) else span(chosen, chosen + 1))
        extents += [count_of(chosen)] if isinstance(part, slice) else []
    return _Key(tuple(ranges), tuple(extents), arrays, bool(picks) and picks[-1] - picks[0] >= len(picks))


def _indices(trace: Trace, value: Any) -> Node:
    is_empty_list = isinstance(value, list | tuple | range) and not len(value)
    indices = trace.node(np.zeros(0, np.int64) if is_empty_list else value)
    if indices.dtype.kind not in "iu":
        raise InvalidArgument(f"indices must be integers, not {dtype_name(indices.dtype)}")
    return indices


def _counts_along(array: Any, extent: int, shape: Shape) -> int | None:
    """The axis of `shape` that a real array numbers from end to end, as `np.arange(n)` does."""
    if isinstance(array, StandIn):  # One of open length.
        whole = array.node.args[0] if array.node.op == "reshape" else array.node
        if not (is_symbolic(extent) and whole is shapes.iota(extent) and extent in array.node.shape):
            return None
        axis = len(shape) - len(array.node.shape) + array.node.shape.index(extent)
        return axis if shape[axis] == extent else None
    if not issubclass(type(array), np.ndarray | range) or np.size(array) != extent or extent not in np.shape(array):
        return None
    axis = len(shape) - np.ndim(array) + np.shape(array).index(extent)
    return axis if shape[axis] == extent and np.array_equal(np.ravel(array), np.arange(extent)) else None


def _picked(trace: Trace, x: Node, arrays: Sequence[Any]) -> Node:
    """`x[*arrays]`. Arrays that only count rows are not read, so `x[np.arange(n), labels]` gathers along a row."""
    shape = common_shape(tuple(np.shape(it)) for it in arrays)
    rest = x.shape[len(arrays) :]
    counted: dict[int, int] = {}
    for axis, array in enumerate(arrays[:-1]):
        if (place := _counts_along(array, x.shape[axis], shape)) is not None and place not in counted:
            counted[place] = axis
    looked_up = [axis for axis in range(len(arrays)) if axis not in counted.values()]
    x = shapes.transpose(x, (*looked_up, *(counted[it] for it in sorted(counted)), *range(len(arrays), len(x.shape))))
    rows = tuple(extent if place in counted else 1 for place, extent in enumerate(shape))
    x = shapes.reshape(x, (*x.shape[: len(looked_up)], *rows, *rest))
    for place, axis in enumerate(looked_up):
        indices = _indices(trace, arrays[axis])
        padded = (1,) * (len(looked_up) + len(shape) - len(indices.shape)) + indices.shape + (1,) * len(rest)
        at = shapes.reshape(indices, padded)
        x = shapes.gather(x, at if 0 in shape else checked_indices(trace, at, x.shape[place]), place)
    return shapes.reshape(x, shape + rest)


def _indexed(trace: Trace, x: Node, arrays: dict[int, Any], is_apart: bool) -> Node:
    others = [axis for axis in range(len(x.shape)) if axis not in arrays]
    picked = _picked(trace, shapes.transpose(x, (*arrays, *others)), list(arrays.values()))
    rank, before = len(picked.shape) - len(others), 0 if is_apart else min(arrays)
    return shapes.transpose(
        picked, (*range(rank, rank + before), *range(rank), *range(rank + before, len(picked.shape)))
    )


def _is_all(key: Any) -> bool:
    return key is ... or (isinstance(key, slice) and key == slice(None))


def items(x: Any, key: Any) -> Any:
    if x.trace.is_elementwise:
        if _is_all(key):
            return x
        raise not_elementwise("indexing")
    ranges, shape, arrays, is_apart = _read_key(x.shape, key)

    def get(base: Node) -> Node:
        return shapes.reshape(shapes.sliced(base, ranges), shape)

    def put(old: Node, new: Node) -> Node:
        return shapes.updated(old, ranges, shapes.reshape(new, tuple(map(count_of, ranges))))

    if arrays:
        return x.trace.wrap(_indexed(x.trace, get(x.node), arrays, is_apart))
    is_scalar = not shape and not any(it is ... for it in (key if isinstance(key, tuple) else [key]))
    return x.trace.wrap(get(x.node)) if is_scalar else x.as_array().aliased(get, put)


def assign_items(x: Any, key: Any, value: Any) -> None:
    trace: Trace = x.trace
    is_alike = not trace.is_elementwise and hasattr(value, "dtype") and value.dtype == x.dtype
    new = trace.node(value, None if is_alike else x.dtype)
    if isinstance(key, np.ndarray | StandIn) and _is_mask(key):
        mask = trace.node(key)
        if new.size != 1 or mask.shape != x.node.shape[: len(mask.shape)]:
            raise unsupported("x[mask] = value, unless the value is one number and the mask has the leading axes of x,")
        mask = shapes.reshape(mask, mask.shape + (1,) * (len(x.node.shape) - len(mask.shape)))
        x.node = trace.where(trace.wrap(mask), trace.wrap(shapes.reshape(new, ())), x).node
    elif trace.is_elementwise:
        items(x, key).node = new
    else:
        ranges, shape, arrays, _ = _read_key(x.shape, key)
        if arrays:
            raise unsupported("writing at an array of indices")
        if len(new.shape) > len(shape) and math.prod(new.shape[: -len(shape) or None]) == 1:
            new = shapes.reshape(new, new.shape[len(new.shape) - len(shape) :])
        x.node = shapes.updated(x.node, ranges, shapes.reshape(spread(new, shape), tuple(map(count_of, ranges))))


def _take(trace: Trace, a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    x = trace.node(a)
    x = shapes.reshape(x, (x.size,)) if axis is None or not x.shape else x
    axis, at = axis_of(axis or 0, len(x.shape)), trace.wrap(_indices(trace, indices))
    if mode not in ("raise", "wrap", "clip"):
        raise InvalidArgument(f"mode must be raise, wrap or clip, not {mode!r}")
    if mode != "raise":
        at = at.astype(np.int64) % np.full_like(at, x.shape[axis], np.int64) if mode == "wrap" else at
        at = np.clip(at, 0, x.shape[axis] - 1)
    return trace.wrap(_indexed(trace, x, {axis: at}, is_apart=False))


def _take_along_axis(trace: Trace, arr: Any, indices: Any, axis: Any = -1) -> Any:
    x, at = trace.node(arr), _indices(trace, indices)
    x = shapes.reshape(x, (x.size,)) if axis is None else x
    if len(x.shape) != len(at.shape):
        raise InvalidArgument(f"the indices, {shape_text(at.shape)}, need the rank of the array, {shape_text(x.shape)}")
    if shapes.gather(x, at, axis := axis_of(axis or 0, len(x.shape))).size:
        at = checked_indices(trace, at, x.shape[axis])
    return trace.wrap(shapes.gather(x, at, axis))


GATHERS: dict[Callable, Callable[..., Any]] = {np.take: _take, np.take_along_axis: _take_along_axis}
