"""The windows that pooling slides along an axis, and the elements that they hold. Nothing is padded in memory."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._arrays import DTYPES
from ...._extents import ceil_div, is_symbolic, span
from ...._graph import is_index, shapes
from .site import Site

INDEX, UNSIGNED = shapes.INDEX, DTYPES["u64"]
# Larger windows are reduced in a loop.
_MOST_UNROLLED = 16
_MOST_AT_ONCE = 9


def counting(site: Site, rank: int, axis: int, count: int) -> Any:
    """0, 1, 2, ... along one axis."""
    return site.trace.wrap(shapes.positions(shapes.replaced((1,) * rank, axis, count), axis))


def number(site: Site, value: int) -> Any:
    """One that depends on the extents."""
    return site.trace.run_time_number(value, INDEX)


def taken(x: Any, at: Any, axis: int) -> Any:
    """Where an index is out of range, as a negative one is, the result is of no use."""
    return x.trace.wrap(shapes.gather(x.node, (at if at.node.op == "clip_index" else at.astype(UNSIGNED)).node, axis))


def is_within(at: Any, extent: int) -> Any:
    return is_index(at.astype(UNSIGNED), extent)


def all_true(conditions: Sequence[Any]) -> Any:
    """None stands for one that always holds."""
    real = [it for it in conditions if it is not None]
    return functools.reduce(operator.and_, real) if real else None


def shifted(site: Site, at: Any, distance: int) -> Any:
    return at + site.fixed(distance, INDEX) if distance else at


def scaled(site: Site, at: Any, factor: int) -> Any:
    return at * site.fixed(factor, INDEX) if factor != 1 else at


class Windows(NamedTuple):
    """`count` windows along an axis, each of `taps` places that are `dilation` apart.

    They start at `starts`. If they are regular, that is every `stride` elements from `-padding` on, and no tap beyond
    `last_inside` or before the padding's end can leave the array. Otherwise each window stops before its `ends`.
    """

    axis: int
    extent: int
    count: int  # type: ignore[assignment]
    taps: int
    starts: Any
    stride: int = 0
    padding: int = 0
    dilation: int = 1
    last_inside: int = -1
    ends: Any = None

    def stays_inside(self, tap: int) -> bool:
        return self.ends is None and self.padding <= tap * self.dilation <= self.last_inside

    def holds(self, at: Any) -> Any:
        return is_within(at, self.extent) if self.ends is None else at < self.ends

    def strided(self, x: Any, first: int) -> Any:
        kept = span(first, first + self.count * self.stride, self.stride)
        return x.trace.wrap(shapes.along(x.node, self.axis, kept))


def sliding(site: Site, shape: Sequence[int], axis: int, *settings: int, ceil_mode: bool = False) -> Windows:
    """`settings` are the taps, stride, padding and dilation. No window starts in the padding after the array."""
    (taps, stride, padding, dilation), extent = settings, shape[axis]
    reach = (taps - 1) * dilation
    room = min(2 * padding - reach + stride - 1, padding) if ceil_mode else 2 * padding - reach
    count = (extent + room - 1) // stride + 1
    starts = shifted(site, scaled(site, counting(site, len(shape), axis, count), stride), -padding)
    return Windows(axis, extent, count, taps, starts, stride, padding, dilation, padding - room)


def adaptive(site: Site, shape: Sequence[int], axis: int, count: int) -> Windows:
    """They cover the axis as evenly as they can."""
    extent, is_open = shape[axis], is_symbolic(shape[axis]) or is_symbolic(count)
    if count == extent:
        return sliding(site, shape, axis, 1, 1, 0, 1)
    if count == 1:
        return Windows(axis, extent, 1, extent, site.fixed(0, INDEX), 1)
    if not is_open and extent % count == 0:
        return sliding(site, shape, axis, extent // count, extent // count, 0, 1)
    length, parts = number(site, extent), number(site, count)
    low = counting(site, len(shape), axis, count) * length
    # A window is longest if it starts just short of a whole number.
    taps = ceil_div(extent + count - (1 if is_open else math.gcd(extent, count)), count)
    return Windows(axis, extent, count, taps, low // parts, ends=shifted(site, low + length + parts, -1) // parts)


class Taps(NamedTuple):
    """Elements of windows, and each one's index along the pooled axes. `axes` has those that run within a window."""

    values: Any
    at: list[Any]
    inside: Any
    axes: tuple[int, ...] = ()

    def padded(self, fill: Any) -> Any:
        """In the type of `fill`, which is no narrower."""
        values = self.values if self.values.dtype == fill.dtype else self.values.astype(fill.dtype)
        return values if self.inside is None else np.where(self.inside, values, fill)


def _one_tap(site: Site, x: Any, windows: Sequence[Windows], taps: Sequence[int]) -> Taps:
    places, conditions = [], []
    for it, tap in zip(windows, taps):
        places.append(at := shifted(site, it.starts, tap * it.dilation))
        if it.stays_inside(tap):
            x = it.strided(x, tap * it.dilation - it.padding)
        else:
            x = taken(x, at, it.axis)
            conditions.append(it.holds(at))
    return Taps(x, places, all_true(conditions))


def _all_taps(site: Site, x: Any, windows: Sequence[Windows]) -> Taps:
    rank, places, conditions = x.ndim, [], []
    full = rank + len(windows)
    for own, it in enumerate(windows, rank):
        starts = it.starts.reshape(it.starts.shape + (1,) * len(windows)) if it.starts.ndim else it.starts
        places.append(at := starts + scaled(site, counting(site, full, own, it.taps), it.dilation))
        if not it.starts.ndim:
            x = np.swapaxes(x[..., None], it.axis, own)
        elif it.stays_inside(0) and it.stays_inside(it.taps - 1):
            x = it.strided(site.trace.wrap(shapes.window(x.node, it.axis, (it.taps - 1) * it.dilation + 1)), 0)
            x = x[..., :: it.dilation]
        else:
            x = taken(x[..., None], at.reshape(at.shape[: own + 1]), it.axis)
            ends = None if it.ends is None else it.ends.reshape(starts.shape)
            conditions.append(it._replace(ends=ends).holds(at))
    return Taps(x, places, all_true(conditions), tuple(range(rank, full)))


def stages(windows: Sequence[Windows]) -> list[Sequence[Windows]]:
    """Larger windows are pooled one axis after another, which reads fewer elements."""
    size = math.prod(it.taps for it in windows)
    is_whole = not any(it.starts.ndim for it in windows) or (not is_symbolic(size) and size <= _MOST_AT_ONCE)
    return [windows] if is_whole else [[it] for it in windows]


def taps_of(site: Site, x: Any, windows: Sequence[Windows]) -> list[Taps]:
    """Those of small windows one by one, in row-major order; or else all at once, along further axes."""
    size = math.prod(it.taps for it in windows)
    if is_symbolic(size) or size > _MOST_UNROLLED or not all(it.starts.ndim for it in windows):
        return [_all_taps(site, x, windows)]
    return [_one_tap(site, x, windows, it) for it in itertools.product(*(range(it.taps) for it in windows))]
