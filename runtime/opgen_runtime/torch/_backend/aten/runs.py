"""Sums of the rows that have equal keys, once those are sorted. Nothing is atomic, so every call gives the same bits.

A run of up to four equal keys is summed and written at once. The terms of a longer one are summed at every fourth
place, which leaves the same task at a quarter of the size. So no thread has a long loop, however often a key repeats.

A key is a row of the result plus one. Terms with the key 0 are dropped, and that is also what lies beyond both ends.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from ...._arrays import DTYPES
from ...._graph import in_pairs, shapes
from .site import Site, Table
from .windows import INDEX, counting, is_within, number, shifted, taken

TABLE = Table()
torch.library.define("opgen::sum_runs", "(Tensor rows, Tensor keys, Tensor order, int count, bool means) -> Tensor")

_BITS = 2
_SHORT = 1 << _BITS


def _at(x: Any, places: Any) -> Any:
    """Its rows at a column of places, or at a matrix of them."""
    return taken(x.reshape(len(x), *[1] * (places.ndim - 2), -1), places, 0)


class _Runs(NamedTuple):
    """Columns of the places at which some runs start and end."""

    site: Site
    starts: Any
    ends: Any

    def thinned(self, level: int) -> "_Runs":
        """Among the places that are left at that level."""
        bits, rest = (number(self.site, it) for it in (_BITS * level, _SHORT**level - 1))
        return _Runs(self.site, (self.starts + rest) >> bits, (self.ends + rest) >> bits)

    @property
    def are_long(self) -> Any:
        return self.ends > shifted(self.site, self.starts, _SHORT)


class _Level(NamedTuple):
    """`order` has the row of each place, unless the rows are in order."""

    site: Site
    rows: Any
    order: Any = None

    def _terms(self, places: Any, are_wanted: Any) -> Any:
        """Where none is wanted the first row is read, which stays in the cache."""
        site = self.site
        at = np.where(are_wanted, places if self.order is None else _at(self.order, places), site.fixed(-1, INDEX))
        rows = site.wide(_at(self.rows, at))
        return np.where(is_within(at, len(self.rows)), rows, site.fixed(0, rows.dtype))

    def short_sums(self, runs: _Runs, are_wanted: Any) -> Any:
        places = (shifted(self.site, runs.starts, it) for it in range(_SHORT))
        return in_pairs(np.add, [self._terms(it, are_wanted & (it < runs.ends)) for it in places])

    def next_level(self, runs: _Runs) -> "_Level":
        """`runs` are those of every fourth place. A run's first such place also takes the terms before it."""
        site, step = self.site, self.site.fixed(_SHORT, INDEX)
        own = counting(site, 2, 0, len(runs.starts)) * step
        first = np.where(own - step < runs.starts, runs.starts, own)
        end = np.where(runs.are_long, np.minimum(own + step, runs.ends), first)
        places = first[:, None] + counting(site, 3, 1, 2 * _SHORT - 1)
        return _Level(site, self._terms(places, places < end[:, None]).sum(1))


def _put(site: Site, x: Any, at: Any, are_wanted: Any, values: Any, axis: int = 0) -> Any:
    at = np.where(are_wanted, at, site.fixed(-1, INDEX))
    return site.trace.wrap(shapes.scatter(x.node, at.node, values.node, axis))


def _bounds(site: Site, keys: Any, count: int) -> Any:
    """Where the run of each row of the result starts, and below that where it ends."""
    dtype, sides = DTYPES["s32"], counting(site, 2, 0, 2)
    bounds = counting(site, 2, 1, len(keys)) + sides
    are_bounds = taken(keys[None], shifted(site, bounds + sides, -1), 1) != keys
    zeros, targets = np.broadcast_to(site.fixed(0, dtype), (2, count)), shifted(site, keys.astype(INDEX), -1)
    return _put(site, zeros, targets, are_bounds, bounds.astype(dtype), 1)


def _sum_runs(site: Site, rows: Any, keys: Any, order: Any, count: int, means: bool) -> Any:
    bounds, terms = _bounds(site, keys, count), _Level(site, rows, order)

    def runs_at(targets: Any) -> _Runs:
        return _Runs(site, *(_at(bounds[it], targets).astype(INDEX) for it in (0, 1)))

    def results(runs: _Runs, level: int, are_wanted: Any) -> Any:
        sums = terms.short_sums(runs.thinned(level), are_wanted)
        lengths = np.maximum(runs.ends - runs.starts, site.fixed(1, INDEX))
        return site.loose(sums / site.wide(lengths) if means else sums)

    targets = shifted(site, keys[:, None].astype(INDEX), -1)
    table = np.broadcast_to(site.fixed(0, site.dtype), (count, rows.shape[1]))
    for level in itertools.count():
        if not level and count <= 2 * len(keys):  # That spares filling the result with zeros first.
            runs = _Runs(site, *(bounds[it, :, None].astype(INDEX) for it in (0, 1)))
            table = results(runs, level, ~runs.are_long)
        else:
            own = (runs := runs_at(targets)).thinned(level)
            ends_here = (own.starts == counting(site, 2, 0, len(targets))) & ~own.are_long
            ends_here = ends_here & runs.thinned(level - 1).are_long if level else ends_here
            table = _put(site, table, targets, ends_here, results(runs, level, ends_here))
        if len(targets) <= _SHORT:
            return table
        targets = targets[::_SHORT]
        terms = terms.next_level(runs_at(targets).thinned(level))


TABLE[torch.ops.opgen.sum_runs.default] = _sum_runs
