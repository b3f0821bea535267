"""The default schedule on a GPU."""

import itertools

from .._devices import Target
from .._extents import power_of_two, smallest
from .._problems import Formula, traits_of
from .bounded_sums import bounded_schedule
from .geometry import Geometry
from .gpu_column_rules import column_schedule
from .gpu_map_rules import map_schedule
from .gpu_revisit_rules import revisiting_schedule
from .gpu_spread import ACCESS_BYTES, split_if_few, widest_element
from .gpu_staged_rules import staged_columns, staged_schedule
from .kernel import (
    Schedule,
    is_adjacent,
    itemsize,
    phase,
    row_slots,
)
from .traffic import has_whole_vectors, stores_outputs, streams_of, with_ragged_ends

_SHORT_LINE = 512


def _at_half_width(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule | None:
    """The ends of short lines, such as planes of 14 by 14, would repeat much of a long formula."""
    half, traits = schedule._replace(width=schedule.width // 2), traits_of(formula)
    is_long = not (traits.is_simple or traits.stores_as_it_sums)
    has_many_ends = geometry.swept[-1].extent < _SHORT_LINE and (len(geometry.swept) > 1 or not formula.revisits)
    pays = is_long and has_many_ends and half.width == 4
    return half if pays and has_whole_vectors(formula, geometry, half) else None


def _row_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    streams, line = streams_of(formula, geometry), geometry.swept[-1].extent
    schedule = Schedule("stream", False, min(256, target.max_threads), width, 4)
    if not streams:
        return split_if_few(formula, geometry, schedule._replace(width=1, unroll=16), target)
    if not formula.reduces:
        return map_schedule(formula, geometry, schedule, target)
    if not is_adjacent(geometry, streams[0], False):
        schedule = schedule._replace(width=1)
    elif line % width or any(phase(geometry, streams[0], schedule)):
        if staged := staged_schedule(formula, geometry, width, target):
            return staged
        schedule = _at_half_width(formula, geometry, schedule) or with_ragged_ends(schedule, line)
    if not formula.revisits:
        far_apart = abs(geometry.swept[-1].strides[streams[0]]) * itemsize(formula, streams[0]) >= 128
        is_crowded = stores_outputs(formula) or (schedule.ragged and not traits_of(formula).locates)
        unroll = 1 if far_apart else 2 if is_crowded and schedule.width > 1 else 4
        if traits_of(formula).locates and schedule.width > 1 and row_slots(geometry, schedule) <= 2:
            unroll = row_slots(geometry, schedule)
        return split_if_few(formula, geometry, schedule._replace(unroll=unroll), target)
    return revisiting_schedule(formula, geometry, schedule, target)


def _tallying_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    """A thread's share of each tally stays in registers too, so it holds less of the row."""
    streams, schedule = streams_of(formula, geometry), Schedule("stream", False, min(256, target.max_threads), width, 2)
    is_whole = geometry.swept[-1].extent % width == 0 and not any(phase(geometry, streams[0], schedule))
    if not (is_whole and is_adjacent(geometry, streams[0], False)):
        schedule = schedule._replace(width=1)
    unit = max(1, 8 // max(schedule.width, 4))
    # Only a workgroup's size holds down the registers that this driver takes.
    if target.arch == "nvidia" and 256 * unit < row_slots(geometry, schedule) <= 1024 * unit and schedule.width > 1:
        return schedule._replace(mode="resident", threads=1024, unroll=unit)
    # Several tallies need more registers than two workgroups of 256 threads can have.
    is_crowded = target.kind == "cuda" and sum(it.role == "tally" for it in formula.slots) > 1
    for threads, unroll in itertools.product((128, 256, 512) if is_crowded else (256, 512), (2 * unit, 3 * unit)):
        held = schedule._replace(mode="resident", threads=min(threads, target.max_threads), unroll=unroll)
        slots = row_slots(geometry, held)
        if slots <= smallest(held.threads, power_of_two(slots / (3 * unit))) * unroll or slots == held.threads * unroll:
            return held
    return schedule._replace(threads=min(1024, target.max_threads))


def gpu_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    width = ACCESS_BYTES // widest_element(formula, geometry)
    if formula.tallies:
        return _tallying_schedule(formula, geometry, width, target)
    if bounded := bounded_schedule(formula, geometry, target):
        return bounded
    if geometry.column:
        return staged_columns(formula, geometry, width, target) or column_schedule(formula, geometry, width, target)
    return _row_schedule(formula, geometry, width, target)
