"""Max and average pooling over the last one, two or three axes."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...._arrays import is_float
from ...._graph import held_as, in_pairs
from .site import Declined, Site, Table
from .windows import (
    INDEX,
    Windows,
    adaptive,
    number,
    shifted,
    sliding,
    stages,
    taps_of,
)

TABLE = Table()


def _for_each_axis(setting: Any, rank: int) -> list[int]:
    listed = list(setting) if isinstance(setting, list | tuple) else [setting]
    return listed * (rank // len(listed))


def sliding_windows(
    site: Site, shape: Sequence[int], rank: int, taps: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Windows]:
    settings = zip(*(_for_each_axis(it, rank) for it in (taps, stride or taps, padding, dilation)))
    return [sliding(site, shape, axis, *it, ceil_mode=ceil_mode) for axis, it in enumerate(settings, len(shape) - rank)]


def _adaptive(site: Site, shape: Sequence[int], rank: int, counts: Any) -> list[Windows]:
    return [adaptive(site, shape, *it) for it in enumerate(_for_each_axis(counts, rank), len(shape) - rank)]


def flat_index(places: Sequence[Any], extents: Sequence[Any]) -> Any:
    """As one index into the pooled axes."""
    flat = places[0]
    for at, extent in zip(places[1:], extents[1:]):
        flat = flat * extent + at
    return flat


def _first_inside(site: Site, it: Windows) -> Any:
    if not it.padding:
        return it.starts
    zero, dilation = site.fixed(0, INDEX), site.fixed(it.dilation, INDEX)
    return np.where(it.starts < zero, it.starts % dilation if it.dilation > 1 else zero, it.starts)


def _combined(site: Site, x: Any, windows: Sequence[Windows], combine: np.ufunc, fill: Any) -> Any:
    for stage in stages(windows):
        taps = taps_of(site, x, stage)
        terms = [it.padded(fill) for it in taps]
        x = combine.reduce(terms[0], taps[0].axes) if taps[0].axes else in_pairs(combine, terms)
    return x


def _maxima(site: Site, x: Any, windows: Sequence[Windows]) -> tuple[Any, Any]:
    """With their indices. As in torch, the first of equal elements wins, but the last NaN."""
    x, lowest = x.astype(x.dtype), site.fixed(-math.inf if is_float(x.dtype) else np.iinfo(x.dtype).min, x.dtype)
    taps, extents = taps_of(site, x, windows), [number(site, it.extent) for it in windows]
    top, place = lowest, flat_index([_first_inside(site, it) for it in windows], extents)
    if axes := taps[0].axes:
        values, at = taps[0].padded(lowest), flat_index(taps[0].at, extents)
        top = values.max(axes, keepdims=True)
        # The least of these is the last NaN's, or else the first maximum's.
        ranks = np.where(values != values, ~at, np.where(values == top, at, site.fixed(2**62, INDEX))).min(axes)
        place = np.where(top.reshape(ranks.shape) == lowest, place, np.maximum(ranks, ~ranks))
        return _combined(site, x, windows, np.maximum, lowest), place
    for tap in taps:
        value = tap.padded(lowest)
        place = np.where((value > top) | (value != value), flat_index(tap.at, extents), place)
        top = value if top is lowest else np.maximum(top, value)
    return top, place


def _max_pool(
    rank: int,
    site: Site,
    x: Any,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Any, Any]:
    return _maxima(site, x, sliding_windows(site, x.shape, rank, kernel_size, stride, padding, dilation, ceil_mode))


def _adaptive_max_pool(rank: int, site: Site, x: Any, output_size: Any) -> tuple[Any, Any]:
    return _maxima(site, x, _adaptive(site, x.shape, rank, output_size))


def _length(site: Site, it: Windows, counts_padding: bool) -> Any:
    """What overhangs even the padding never counts. A length that all windows share is a plain number."""
    if it.ends is not None:
        return it.ends - it.starts
    margin = it.padding * counts_padding
    if not it.starts.ndim or (margin == it.padding and it.taps - 1 <= it.last_inside + margin):
        return it.taps
    end = np.minimum(shifted(site, it.starts, it.taps), number(site, it.extent + margin))
    return end - (it.starts if margin == it.padding else np.maximum(it.starts, site.fixed(0, INDEX)))


def divisor_of(site: Site, windows: Sequence[Windows], counts_padding: bool = True, given: int | None = None) -> Any:
    if not is_float(site.dtype):
        raise Declined("an average of integers")
    lengths = [_length(site, it, counts_padding) for it in windows] if given is None else [given]
    return site.trace.value(functools.reduce(operator.mul, lengths), held_as(site.dtype))


def _averages(site: Site, x: Any, windows: Sequence[Windows], *counted: Any) -> Any:
    divisor = divisor_of(site, windows, *counted)
    return _combined(site, x, windows, np.add, site.fixed(0, divisor.dtype)) / divisor


def _average_pool(
    rank: int,
    site: Site,
    x: Any,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    windows = sliding_windows(site, x.shape, rank, kernel_size, stride, padding, 1, ceil_mode)
    return _averages(site, x, windows, count_include_pad, divisor_override)


def _adaptive_average_pool(rank: int, site: Site, x: Any, output_size: Any) -> Any:
    return _averages(site, x, _adaptive(site, x.shape, rank, output_size))


def _values_alone(rank: int, site: Site, *args: Any, **kwargs: Any) -> Any:
    return _max_pool(rank, site, *args, **kwargs)[0]


for _rank in (1, 2, 3):
    TABLE.add(f"max_pool{_rank}d")(functools.partial(_values_alone, _rank))
    TABLE.add(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    TABLE.add(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
    TABLE.add(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    _names = [f"adaptive_avg_pool{_rank}d", *[f"_adaptive_avg_pool{_rank}d"] * (_rank > 1)]
    TABLE.add(*_names)(functools.partial(_adaptive_average_pool, _rank))
