"""Sums of the rows that have equal keys, once those are sorted. Nothing is atomic, so every call gives the same bits.

The sorted terms are cut into blocks, and each block that lies within one run is summed first. A run then adds its whole
blocks to the terms at its ends. So no loop is longer than a few times the root of the number of terms, however often a
key repeats. A GPU ends each of these sums at its last term.

A key is a row of the result plus one. Terms with the key 0 are dropped.
"""

from typing import Any

import numpy as np
import torch

from ...._arrays import DTYPES
from ...._graph import clip_index, shapes
from .site import Site, Table
from .windows import INDEX, counting, number, shifted, taken

TABLE = Table()
torch.library.define("opgen::sum_runs", "(Tensor rows, Tensor keys, Tensor order, int count, bool means) -> Tensor")

_PLACE = DTYPES["s32"]
_SMALLEST_BLOCK_BITS = 5


def _at(x: Any, places: Any) -> Any:
    """Its rows at a matrix of places. A place outside gives the nearest row."""
    return taken(x.reshape(len(x), 1, -1), clip_index(places, len(x)), 0)


def _sum_of_first(site: Site, terms: Any, places: Any, counts: Any) -> Any:
    return np.where(places < counts, terms, site.fixed(0, terms.dtype)).sum(1)


def _bounds(site: Site, keys: Any, count: int) -> Any:
    """Where the run of each row of the result starts, and below that where it ends."""
    sides = counting(site, 2, 0, 2)
    bounds = counting(site, 2, 1, len(keys)) + sides
    are_bounds = taken(keys[None], shifted(site, bounds + sides, -1), 1) != keys
    zeros: Any = np.broadcast_to(site.fixed(0, _PLACE), (2, count))
    targets = shifted(site, keys.astype(INDEX), -1)
    at: Any = np.where(are_bounds, targets, site.fixed(-1, INDEX))
    return site.trace.wrap(shapes.scatter(zeros.node, at.node, bounds.astype(_PLACE).node, 1))


def _block_sums(site: Site, rows: Any, keys: Any, order: Any, size: int) -> Any:
    """Zeros for a block with several keys."""
    count = len(keys) // size
    firsts, lasts = (keys[it : count * size : size, None, None] for it in (0, size - 1))
    is_wanted = (firsts == lasts) & (firsts != site.fixed(0, keys.dtype))
    terms = site.wide(_at(rows, order[: count * size].reshape(count, size, 1)))
    return _sum_of_first(site, terms, counting(site, 3, 1, size), is_wanted.astype(INDEX) * number(site, size))


def _sum_runs(site: Site, rows: Any, keys: Any, order: Any, count: int, means: bool) -> Any:
    digits = len(keys).bit_length()
    shift = min(digits - 1, max(_SMALLEST_BLOCK_BITS, (digits - 3) // 2))
    size, bits, zero = 1 << shift, site.fixed(shift, _PLACE), site.fixed(0, _PLACE)
    bounds, block_sums = _bounds(site, keys, count), _block_sums(site, rows, keys, order, size)
    starts, ends = (bounds[it, :, None, None] for it in (0, 1))
    first_block = (starts + site.fixed(size - 1, _PLACE)) >> bits
    blocks = np.maximum((ends >> bits) - first_block, zero)
    singles = ends - starts - (blocks << bits)
    positions = counting(site, 3, 1, 2 * size + len(block_sums))
    turns = positions.astype(_PLACE)
    places, is_single = starts + turns, turns < singles
    places = np.where(places < first_block << bits, places, places + (blocks << bits))
    # Each term reads both arrays. Of the one that it does not need it reads the first row, which stays in the cache.
    single = site.wide(_at(rows, np.where(is_single, _at(order, places).astype(_PLACE), zero)))
    block = _at(block_sums, np.where(is_single, zero, first_block + turns - singles))
    sums = _sum_of_first(site, np.where(is_single, single, block), positions, (singles + blocks).astype(INDEX))
    return site.loose(sums / site.wide(np.maximum(ends - starts, site.fixed(1, _PLACE))[:, 0]) if means else sums)


TABLE[torch.ops.opgen.sum_runs.default] = _sum_runs
