"""The default schedule on a GPU where the fastest axis is not reduced, so that vectors lie across columns.

An operator may have thirty kernels in all, so there are few kinds of vector, and few schedules for each.
"""

from .._devices import Target
from .._extents import power_of_two, smallest
from .._problems import Formula, traits_of
from .folded_columns import can_fold
from .geometry import Geometry
from .gpu_spread import (
    ACCESS_BYTES,
    GPU_THREADS,
    MAX_TURNS,
    TILE_BYTES,
    looping_team,
    split_if_few,
    tile_threads,
    widest_element,
)
from .kernel import INTERLEAVING, Schedule, column_items, is_adjacent, is_uniform, itemsize
from .traffic import aligned_columns, input_bytes, input_streams, kept_items, stores_outputs, streams_of

# The elements that a thread holds at once: of one input, and of all.
_HELD, _HELD_IN_ALL = 32, 64
# A team exchanges a value for each of its threads' columns through workgroup memory.
_EXCHANGE_BYTES = 32 * 1024
# Of a larger tile the cache keeps next to nothing.
_HALF_CACHED_TILE = 512 * 1024
# With fewer threads along either loop, a subgroup spans both in any case.
_CROSSWISE_THREADS = 8
# Wider vectors take so many registers that too few workgroups are resident.
_MERGING_ACCESS_BYTES = 8
_FEWEST_MERGED_BYTES = 12 << 20
# Shorter columns have too many partial results for their elements.
_SHORTEST_MERGED, _SHORTEST_FOLDED = 4096, 1280
_SECTOR_BYTES, _CACHE_LINE_BYTES, _LONG_LINE_BYTES = 32, 128, 1024


def _interleaved(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule | None:
    """If the columns fill their blocks well."""
    streams, columns = streams_of(formula, geometry), geometry.kept[-1].extent
    schedule = schedule._replace(width=4, interleaved=True)
    fills = INTERLEAVING * schedule.width <= columns >= 0.75 * column_items(columns, schedule) * schedule.width
    return schedule if fills and streams and is_adjacent(geometry, streams[0], True) else None


def _resident(
    formula: Formula, geometry: Geometry, widest: Schedule, narrow: Schedule, target: Target
) -> Schedule | None:
    """A thread holds short columns alone, and a team longer ones."""
    length, is_wide = geometry.length, widest.width > narrow.width
    if length <= 4 and (several := widest if is_wide else _interleaved(formula, geometry, narrow)):
        return several._replace(mode="resident", threads=min(128, target.max_threads), unroll=4, solo=True)
    schedule = _for_a_team(formula, geometry, widest, target) or widest
    if schedule.width == 1 and target.is_nvidia and traits_of(formula).is_lean and length > 24:
        is_16_bit = widest_element(formula, geometry) == 2
        schedule = (is_16_bit and _interleaved(formula, geometry, schedule)) or schedule
    if schedule != widest and traits_of(formula).is_lean:
        unrolls = [12] if schedule.interleaved else [12, 8]
    else:
        held = min(_HELD, _HELD_IN_ALL // power_of_two(input_streams(formula, geometry)))
        unrolls = [24 if schedule.width == 1 else max(2, min(16, held // schedule.width))]
    unroll = min(unrolls, key=lambda it: it * power_of_two(length / it))
    is_alone = length <= 8 or unroll < length <= 16 or (length <= 24 and schedule.width <= 2)
    if is_alone and narrow.width <= 2 and (target.is_nvidia or not is_wide):
        return narrow._replace(mode="resident", unroll=8 if length <= 8 else 24, solo=True, lockstep=target.is_nvidia)
    # The neighbours that share an unaligned tile's sectors may come too late, so it must be wider.
    is_unaligned = schedule.width <= 2 and _interleaved(formula, geometry, schedule)
    tile = tile_threads(formula, geometry, schedule, TILE_BYTES * (2 if is_unaligned else 1))
    fits = power_of_two(length / unroll) * (INTERLEAVING // 2 if schedule.interleaved else tile) <= schedule.threads
    return schedule._replace(mode="resident", unroll=unroll) if fits else None


def _for_a_team(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """A team exchanges values for each of a thread's columns, so fewer and longer ones cost less."""
    is_16_bit = widest_element(formula, geometry) == 2
    return aligned_columns(formula, geometry, schedule._replace(width=4)) if target.is_nvidia and is_16_bit else None


def _cached(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """Few workgroups to a multiprocessor, with tiles so narrow that a second sweep finds much of them in cache."""
    exchanged = 4 + 8 if traits_of(formula).is_double else 4  # Bytes: each size of value has memory of its own.
    if schedule.width == 1:
        schedule = _interleaved(formula, geometry, schedule) or schedule
    is_light = schedule.width * input_bytes(formula, geometry) <= 8 and not schedule.interleaved
    large = schedule._replace(threads=256 if is_light and schedule.width == 4 else 512, unroll=8 if is_light else 4)
    if not target.is_nvidia or large.threads * large.width * exchanged > _EXCHANGE_BYTES:
        return None
    team = looping_team(formula, geometry, large, target)
    tile_bytes = tile_threads(formula, geometry, large, 2 * TILE_BYTES) * large.width * input_bytes(formula, geometry)
    is_brief = geometry.length <= 4 * team * large.unroll  # A second dispatch would cost more than idling does.
    fills = kept_items(geometry, large) * team >= GPU_THREADS // 4
    return large if geometry.length * tile_bytes <= _HALF_CACHED_TILE and (fills or is_brief) else None


def _is_small(formula: Formula, geometry: Geometry) -> bool:
    """Whether another dispatch would cost more than it saves."""
    return geometry.rows * geometry.length * input_bytes(formula, geometry) < _FEWEST_MERGED_BYTES


def _is_long(geometry: Geometry) -> bool:
    return geometry.length >= smallest(8 * geometry.rows, _SHORTEST_MERGED)


def _folded(formula: Formula, geometry: Geometry, target: Target) -> Schedule | None:
    """Tiles share the sectors at their edges unless a line is whole ones, and short lines leave threads idle."""
    if not target.is_nvidia or geometry.length < _SHORTEST_FOLDED or _is_small(formula, geometry):
        return None
    size = widest_element(formula, geometry)
    line = geometry.kept[-1].extent * size
    is_narrow = (formula.revisits or traits_of(formula).locates) and line < _LONG_LINE_BYTES
    unit = _CACHE_LINE_BYTES if is_narrow else _SECTOR_BYTES if formula.revisits else ACCESS_BYTES
    is_odd = line % unit != 0 and (line not in (4, 8, 16, 32, 64) or (formula.revisits and line < ACCESS_BYTES))
    # For a lean formula a fold is as quick as merging, and so spares that kernel.
    would_merge = traits_of(formula).is_lean and _is_long(geometry)
    if not (is_odd or would_merge) or size > 4 or not can_fold(formula, geometry):
        return None
    unroll = 8 if input_streams(formula, geometry) <= 2 and not traits_of(formula).is_crowded else 4
    threads, width = min(256, target.max_threads), min(4, _MERGING_ACCESS_BYTES // size)
    return Schedule("split", True, threads, width, unroll, merges=formula.revisits, folded=True)


def _merging(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """Few long columns, as a batch norm has with channels last, need many chunks to fill the device with wide tiles."""
    width = max(1, _MERGING_ACCESS_BYTES // widest_element(formula, geometry))
    if not (formula.revisits and formula.can_split and target.is_nvidia and 1 < width <= min(4, schedule.width)):
        return None
    if schedule.interleaved or traits_of(formula).kind != "nest" or _is_small(formula, geometry):
        return None
    if not _is_long(geometry):
        return None
    unroll = 8 if width * input_streams(formula, geometry) <= 4 else 4
    return Schedule("split", True, schedule.threads, width, unroll, merges=True)


def _crosswise_if_it_pays(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule:
    """Where results lie across the input's columns, either each of them or each load takes a sector of its own."""
    results = [n for n, it in enumerate(formula.slots) if it.role == "result"]
    if len(geometry.kept) < 2 or stores_outputs(formula) or schedule.interleaved:
        return schedule
    *_, across, columns = geometry.kept
    lie_across = all(across.strides[n] == 1 for n in results) and across.extent >= _CROSSWISE_THREADS
    pays = lie_across and geometry.length * input_streams(formula, geometry) <= schedule.width * len(results)
    return schedule._replace(crosswise=bool(pays and columns.extent >= _CROSSWISE_THREADS * schedule.width))


def _for_all_pairs(formula: Formula, geometry: Geometry, scalar: Schedule, target: Target) -> Schedule | None:
    """Each input is a column's own, or all columns share it, as in a search for the nearest of some vectors.

    A thread then keeps several columns' inputs in its registers, and loads the shared ones once for all of them.
    """
    inputs, columns = [n for n, it in enumerate(formula.slots) if it.role == "input"], geometry.kept[-1]
    shared = [n for n in inputs if not is_uniform(geometry, n)]
    has_pairs = 0 < len(shared) < len(inputs) and not any(columns.strides[n] for n in shared)
    if formula.revisits or geometry.lookups or not has_pairs:
        return None
    schedule = scalar._replace(width=4, unroll=max(1, 8 // len(shared)), interleaved=True)
    if columns.extent < 4 * INTERLEAVING * schedule.width:
        return None
    alone = schedule._replace(threads=min(128, target.max_threads), solo=True)
    is_alone = geometry.rows >= GPU_THREADS and geometry.length <= MAX_TURNS
    return alone if is_alone else split_if_few(formula, geometry, schedule, target)


def column_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    length, scalar = geometry.length, Schedule("stream", True, min(256, target.max_threads), 1, 8)
    if pairwise := _for_all_pairs(formula, geometry, scalar, target):
        return pairwise
    if folded := _folded(formula, geometry, target):
        return folded
    # Below a whole access, four bytes a thread is the one step that is worth its kernels.
    narrow = aligned_columns(formula, geometry, scalar._replace(width=max(1, width // 4))) or scalar
    schedule = aligned_columns(formula, geometry, scalar._replace(width=width)) or narrow
    # Several reductions leave fewer registers, and so does a store for each element.
    is_crowded = traits_of(formula).is_crowded or (stores_outputs(formula) and not formula.revisits)
    at_once = _HELD // 2 if is_crowded else _HELD
    if formula.revisits:
        if held := _resident(formula, geometry, schedule, narrow, target):
            return held
        if input_streams(formula, geometry) == 1:
            schedule = _for_a_team(formula, geometry, schedule, target) or schedule
        if held := _cached(formula, geometry, schedule, target):
            return held
    else:
        results = max((itemsize(formula, n) for n, it in enumerate(formula.slots) if it.role == "result"), default=1)
        if length <= 4 and target.is_nvidia and schedule.width * results > 2 * ACCESS_BYTES:
            schedule = schedule._replace(width=2 * ACCESS_BYTES // results)  # The results are most of the traffic.
        # Under four bytes a thread, or with two loads of that size, too few would be in flight.
        elif schedule.width * ACCESS_BYTES < 4 * width or (length <= 2 and schedule.width == 1 and width == 4):
            schedule = _interleaved(formula, geometry, schedule) or schedule
        is_lone_narrow = schedule.width == 1 and width > 4
        unroll = 2 if length <= 2 else 12 if is_lone_narrow else min(8, max(1, at_once // schedule.width))
        alone = schedule._replace(threads=min(128, target.max_threads), unroll=unroll, solo=True)
        is_alone = length <= 2 or looping_team(formula, geometry, schedule, target) == 1
        if is_alone and split_if_few(formula, geometry, alone, target) == alone:
            return _crosswise_if_it_pays(formula, geometry, alone)
    is_narrow = schedule.width * widest_element(formula, geometry) <= 4 and not schedule.interleaved
    lockstep = target.is_nvidia and is_narrow and stores_outputs(formula)
    schedule = schedule._replace(unroll=min(8, max(1, at_once // schedule.width)), lockstep=lockstep)
    if merging := _merging(formula, geometry, schedule, target):
        return merging
    has_few_partials = length > 2**11 or geometry.rows < 2**17
    if formula.revisits and formula.can_split and target.is_nvidia and has_few_partials:  # Either way reads twice.
        # Large calls of this kind are folded, so the others can share the narrowest kernel.
        is_rare = traits_of(formula).is_lean and schedule.width == 2 and is_narrow
        return schedule._replace(mode="split", width=1 if is_rare else schedule.width)
    return split_if_few(formula, geometry, schedule, target)
