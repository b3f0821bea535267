"""Nearest, linear and cubic interpolation, one axis after another. Places are worked out in floats, as torch does."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...._arrays import DTYPES, is_float
from ...._extents import is_symbolic, largest
from ...._graph import clip_index, held_as, in_pairs, shapes
from .site import Declined, Site, Table
from .windows import INDEX, UNSIGNED, counting, is_within, number, shifted, taken

TABLE = Table()
# torch's operator for each mode of `F.interpolate`, given the number of axes.
MODES = {
    "nearest": "upsample_nearest{}d",
    "nearest-exact": "_upsample_nearest_exact{}d",
    **{it: f"upsample_{it}{{}}d" for it in ("linear", "bilinear", "trilinear", "bicubic")},
}
# For torch.compile. `shape` is that of the result.
for _name in ("upsample", "upsample_backward"):
    torch.library.define(
        f"opgen::{_name}", "(Tensor x, SymInt[] shape, str mode, bool aligns, float[]? factors) -> Tensor"
    )
# Up to this factor, torch's floats pick the same elements as whole numbers do.
_MOST_REPEATS = 16
# Up to this height plus width of the result, torch's nearest on the CPU disregards a factor that is nearly 1 or 2.
_SMALL_IMAGE = 128
_CUBIC = -0.75
# Of the results that one element of an axis goes into.
_MOST_READERS = 20


class Resizing(NamedTuple):
    """An axis goes from `extent` to `count` elements. A `factor` that was given decides where they lie."""

    axis: int
    extent: int
    count: int  # type: ignore[assignment]
    factor: float | None
    aligns_corners: bool = False

    @property
    def repeats(self) -> int | None:
        """The factor, if it is a small whole number."""
        whole = (it for it in range(1, _MOST_REPEATS + 1) if self.extent * it == self.count)
        return next((it for it in whole if self.factor in (None, it)), None)

    def decline_if_unclear(self) -> None:
        if self.factor and self.count in (self.extent, 2 * self.extent) and self.count != self.extent * self.factor:
            raise Declined("a factor that torch disregards on some devices and in some layouts")


# The indices that each result reads, each with its weight.
Terms = list[tuple[Any, Any]]


def _step(site: Site, it: Resizing, dtype: np.dtype, exact_factors: Sequence[int] = (), room: int = 0) -> Any:
    """From one result to the next, in elements.

    torch disregards a factor where the extents show an exact one, unless `room` is negative.
    """
    if it.aligns_corners:
        return site.trace.run_time_number((it.extent - 1) / largest(it.count - 1, 1), dtype)
    step = site.trace.run_time_number(1 / it.factor if it.factor else it.extent / it.count, dtype)
    for exact in exact_factors if it.factor and not float(it.factor).is_integer() else ():
        is_exact = number(
            site, largest(it.count - exact * it.extent, exact * it.extent - it.count, -room)
        ) == site.fixed(0, INDEX)
        step = np.where(is_exact, site.fixed(1 / exact, dtype), step)
    return step


def nearest_places(site: Site, results: Any, it: Resizing, is_centred: bool, room: int = -1) -> Any:
    dtype = DTYPES["f32"]
    centres = results.astype(dtype) + site.fixed(0.5, dtype) if is_centred else results.astype(dtype)
    places = centres * _step(site, it, dtype, () if is_centred else (1, 2), room)
    return clip_index(places, it.extent)


def _whole(places: Any) -> Any:
    """By way of 32 bits, which far more machines convert in one instruction."""
    return places.astype(DTYPES["s32"]).astype(INDEX)


def _real_places(site: Site, results: Any, it: Resizing, exact_factors: Sequence[int]) -> Any:
    dtype = held_as(site.dtype)
    half, step = site.fixed(0.5, dtype), _step(site, it, dtype, exact_factors)
    return results.astype(dtype) * step if it.aligns_corners else (results.astype(dtype) + half) * step - half


def _taps(site: Site, whole: Any, it: Resizing, distances: Sequence[int]) -> list[Any]:
    first = whole.astype(DTYPES["s32"])
    return [clip_index(first + site.fixed(each, first.dtype) if each else first, it.extent) for each in distances]


def linear_terms(site: Site, results: Any, it: Resizing) -> Terms:
    places = _real_places(site, results, it, (1,))
    places, one = np.maximum(places, site.fixed(0, places.dtype)), site.fixed(1, places.dtype)
    whole = np.floor(places)
    part = places - whole
    return [*zip(_taps(site, whole, it, (0, 1)), (one - part, part))]


def cubic_terms(site: Site, results: Any, it: Resizing) -> Terms:
    places = _real_places(site, results, it, ())
    whole, fixed = np.floor(places), functools.partial(site.fixed, dtype=places.dtype)
    part = places - whole

    def near(t: Any) -> Any:
        return (t * fixed(_CUBIC + 2) - fixed(_CUBIC + 3)) * t * t + fixed(1)

    def far(t: Any) -> Any:
        return ((t * fixed(_CUBIC) - fixed(5 * _CUBIC)) * t + fixed(8 * _CUBIC)) * t - fixed(4 * _CUBIC)

    weights = far(part + fixed(1)), near(part), near(fixed(1) - part), far(fixed(2) - part)
    return [*zip(_taps(site, whole, it, (-1, 0, 1, 2)), weights)]


def _nearest(is_centred: bool, site: Site, x: Any, axes: Sequence[Resizing]) -> Any:
    room = _SMALL_IMAGE - sum(it.count for it in axes) if len(axes) == 2 else -1
    for it in axes:
        if it.repeats == 1:
            continue
        if it.repeats and it.axis == x.ndim - 1:  # As a view, it would make lines of a few elements.
            places = counting(site, x.ndim, it.axis, it.count).astype(UNSIGNED) // site.fixed(it.repeats, UNSIGNED)
            x = taken(x, places, it.axis)
        elif it.repeats:
            spread = shapes.replaced(x.shape, it.axis, it.extent, it.repeats)
            x = np.broadcast_to(np.expand_dims(x, it.axis + 1), spread)
            x = x.reshape(*spread[: it.axis], it.count, *spread[it.axis + 2 :])
        else:
            results = counting(site, x.ndim, it.axis, it.count)
            x = taken(x, nearest_places(site, results, it, is_centred, room), it.axis)
    return x


def _interpolated(terms_of: Callable[..., Terms], site: Site, x: Any, axes: Sequence[Resizing]) -> Any:
    if not is_float(x.dtype):
        raise Declined("an interpolation of integers")
    # An axis that stays as it is would only spread its infinities, through weights of 0.
    for it in (it for it in reversed(axes) if it.repeats != 1):
        terms = terms_of(site, counting(site, x.ndim, it.axis, it.count), it)
        x = in_pairs(np.add, [site.wide(taken(x, at, it.axis)) * weight for at, weight in terms])
    return x


def _readers(site: Site, elements: Any, it: Resizing, mode: str) -> list[Any]:
    """For each element, a run of results that takes in all which read it."""
    step = (it.extent - 1) / max(it.count - 1, 1) if it.aligns_corners else 1 / (it.factor or it.count / it.extent)
    it.decline_if_unclear()
    centre = 0 if it.aligns_corners or mode == "nearest" else 0.5
    below, width = (0, 1) if "nearest" in mode else (2 - centre, 4) if mode == "bicubic" else (1 - centre, 2)
    # Unless floats hold the places exactly, the run is longer by a margin at both ends.
    margin = 0 if step and math.log2(step).is_integer() and "nearest" not in mode else 0.25
    if not step or (count := math.ceil(width / step + 2 * margin)) > _MOST_READERS:
        raise Declined("an upsampling by a large factor")
    dtype = DTYPES["f32"]
    rate, start = (site.trace.run_time_number(n, dtype) for n in (1 / step, 1 - below / step - centre - margin))
    first = _whole(np.floor(elements.astype(dtype) * rate + start))
    return [shifted(site, first, tap) for tap in range(count)]


def _gradient_along(site: Site, dy: Any, it: Resizing, mode: str) -> Any:
    """Each element works out again how the results near it were made, so nothing is added at an index."""
    zero = site.fixed(0, held_as(site.dtype))
    if it.repeats == 1 or ("nearest" in mode and it.repeats):
        parts = (shapes.along(dy.node, it.axis, range(first, it.count, it.repeats)) for first in range(it.repeats))
        return in_pairs(np.add, [site.wide(site.trace.wrap(part)) for part in parts])
    elements, shares = counting(site, dy.ndim, it.axis, it.extent), []
    for at in _readers(site, elements, it, mode):
        slope, inside = site.wide(taken(dy, at, it.axis)), is_within(at, it.count)
        if "nearest" in mode:
            shares.append(np.where(inside & (nearest_places(site, at, it, mode != "nearest") == elements), slope, zero))
            continue
        terms = (cubic_terms if mode == "bicubic" else linear_terms)(site, at, it)
        weight = in_pairs(np.add, [np.where(index == elements, own, zero) for index, own in terms])
        shares.append(np.where(inside & (weight != zero), slope * weight, zero))
    return in_pairs(np.add, shares)


def _gradient(site: Site, dy: Any, shape: Sequence[int], mode: str, aligns_corners: bool, factors: Any) -> Any:
    for it in resizings(shape, dy.shape[2:], aligns_corners, factors):
        dy = _gradient_along(site, dy, it, mode)
    return dy


def _count(extent: int, factor: float) -> int:
    is_whole = not is_symbolic(factor) and float(factor).is_integer()
    return extent * int(factor) if is_whole else math.floor(extent * factor)


def resizings(shape: Sequence[int], size: Sequence[int] | None, *others: Any, **named: Any) -> list[Resizing]:
    """`others` has `align_corners`, if the operator takes it, and then the factors, listed or one by one."""
    rank, given = len(shape) - 2, [*others]
    aligns = named.pop("align_corners", False) or (bool(given) and type(given[0]) is bool and given[0])
    given = [it for it in given if type(it) is not bool]
    factors = named.pop("scale_factors", None) or (given[0] if given and isinstance(given[0], list | tuple) else given)
    names = ("scales_d", "scales_h", "scales_w")[-rank:] if rank > 1 else ("scales",)
    factors = [named.get(name, it) for name, it in zip(names, [*factors, *[None] * rank])]
    counts = size or [*map(_count, shape[2:], factors)]
    return [Resizing(axis, shape[axis], *it, aligns) for axis, it in enumerate(zip(counts, factors), 2)]


def _upsample(resize: Callable[..., Any], site: Site, x: Any, output_size: Any, *others: Any, **named: Any) -> Any:
    return resize(site, x, resizings(x.shape, output_size, *others, **named))


_KINDS = {
    **{f"upsample_nearest{rank}d": functools.partial(_nearest, False) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": functools.partial(_nearest, True) for rank in (1, 2, 3)},
    **{f"upsample_{it}": functools.partial(_interpolated, linear_terms) for it in ("linear1d", "bilinear2d")},
    "upsample_trilinear3d": functools.partial(_interpolated, linear_terms),
    "upsample_bicubic2d": functools.partial(_interpolated, cubic_terms),
}
for _name, _resize in _KINDS.items():
    TABLE.add(_name, f"{_name}.vec")(functools.partial(_upsample, _resize))


def _upsample_in_mode(site: Site, x: Any, shape: Sequence[int], mode: str, *settings: Any) -> Any:
    for it in resizings(x.shape, shape[2:], *settings):
        it.decline_if_unclear()
    return _upsample(_KINDS[MODES[mode].format(x.ndim - 2)], site, x, shape[2:], *settings)


TABLE[torch.ops.opgen.upsample.default] = _upsample_in_mode
TABLE[torch.ops.opgen.upsample_backward.default] = _gradient
