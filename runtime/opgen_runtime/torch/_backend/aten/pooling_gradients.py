"""The gradients of pooling. Each element gathers from the windows that hold it, so nothing is added at an index.

The elements that lie a stride apart have the same place in their windows. Each such phase is one part of the result.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...._graph import held_as, in_pairs, shapes
from .pooling import divisor_of, flat_index, sliding_windows
from .site import Declined, Site, Table
from .windows import Taps, Windows, all_true, counting, is_within, number, scaled, shifted, taken

TABLE = Table()


def _blocks(site: Site, rank: int, it: Windows) -> Any:
    return counting(site, rank, it.axis, it.extent // it.stride)


def _from_windows(site: Site, tap: Taps, windows: Sequence[Windows], phases: Sequence[int]) -> Iterator[Taps]:
    """The value of each window that holds an element of these phases."""
    if not windows:
        yield tap
        return
    it, x = windows[0], tap.values
    blocks = it.extent // it.stride
    for distance, rest in (divmod(phases[0] + it.padding - n * it.dilation, it.stride) for n in range(it.taps)):
        if rest:
            continue
        if 0 <= distance <= it.count - blocks:
            own = tap._replace(
                values=site.trace.wrap(shapes.along(x.node, it.axis, range(distance, distance + blocks)))
            )
        else:
            at = shifted(site, _blocks(site, x.ndim, it), distance)
            own = Taps(taken(x, at, it.axis), [], all_true([tap.inside, is_within(at, it.count)]))
        yield from _from_windows(site, own, windows[1:], phases[1:])


def _by_phases(site: Site, x: Any, windows: Sequence[Windows], terms_of: Callable[[tuple[int, ...]], list]) -> Any:
    if any(it.extent % it.stride for it in windows):
        raise Declined("the gradient of a pooling whose stride does not divide the image")
    blocks = (*x.shape[: windows[0].axis], *(it.extent // it.stride for it in windows))

    def part(phases: tuple[int, ...]) -> Any:
        if len(phases) == len(windows):
            total = in_pairs(np.add, terms_of(phases) or [site.fixed(0, held_as(site.dtype))])
            return np.expand_dims(np.broadcast_to(total, blocks), [it.axis + n for n, it in enumerate(windows, 1)])
        it = windows[len(phases)]
        return np.concatenate([part((*phases, phase)) for phase in range(it.stride)], it.axis + len(phases) + 1)

    return part(()).reshape(x.shape)


def _max_pool(rank: int, site: Site, dy: Any, x: Any, *others: Any) -> Any:
    (*settings, indices), zero = others, site.fixed(0, held_as(site.dtype))
    windows = sliding_windows(site, x.shape, rank, *settings)
    extents = [number(site, it.extent) for it in windows]

    def terms_of(phases: tuple[int, ...]) -> list:
        starts = (scaled(site, _blocks(site, x.ndim, it), it.stride) for it in windows)
        own = flat_index([shifted(site, *it) for it in zip(starts, phases)], extents)
        pairs = zip(*(_from_windows(site, Taps(it, [], None), windows, phases) for it in (dy, indices)))
        return [it._replace(inside=all_true([it.inside, at.values == own])).padded(zero) for it, at in pairs]

    return _by_phases(site, x, windows, terms_of)


def _average_pool(rank: int, site: Site, dy: Any, x: Any, *settings: Any) -> Any:
    taps, stride, padding, ceil_mode, *counted = settings
    windows = sliding_windows(site, x.shape, rank, taps, stride, padding, 1, ceil_mode)
    divisor = divisor_of(site, windows, *counted)
    shares, zero = Taps(site.wide(dy) / divisor if divisor.ndim else dy, [], None), site.fixed(0, divisor.dtype)

    def terms_of(phases: tuple[int, ...]) -> list:
        terms = [it.padded(zero) for it in _from_windows(site, shares, windows, phases)]
        return [in_pairs(np.add, terms) / divisor] if terms and not divisor.ndim else terms

    return _by_phases(site, x, windows, terms_of)


for _rank in (2, 3):
    TABLE.add(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool, _rank))
    TABLE.add(f"avg_pool{_rank}d_backward")(functools.partial(_average_pool, _rank))
