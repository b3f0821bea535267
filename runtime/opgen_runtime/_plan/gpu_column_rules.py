"""The default schedule on a GPU where the fastest axis is not reduced, so that vectors lie across columns.

An operator may have thirty kernels in all, so there are few kinds of vector, and few schedules for each.
"""

from .._arrays import DTYPES
from .._devices import Target
from .geometry import Geometry
from .gpu_spread import ACCESS_BYTES, caching_team, looping_team, narrowest_tile, power_of_two, split_if_few
from .kernel import INTERLEAVING, Schedule, column_items, is_adjacent, phase
from .problems import Formula
from .traffic import input_streams, kept_items, streams_of

# The elements that a thread holds at once: of one input, and of all.
_HELD, _HELD_IN_ALL = 32, 64
# A team exchanges a value for each of its threads' columns through workgroup memory.
_EXCHANGE_BYTES = 32 * 1024
# Fewer workgroups of 1,024 threads leave much of a large GPU idle.
_FEWEST_GROUPS = 96


def _aligned(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule | None:
    streams = streams_of(formula, geometry)
    divides = streams and is_adjacent(geometry, streams[0], True) and geometry.kept[-1].extent % schedule.width == 0
    return schedule if divides and not any(phase(geometry, streams[0], schedule)) else None


def _interleaved(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule | None:
    """If the columns fill their blocks well."""
    streams, columns = streams_of(formula, geometry), geometry.kept[-1].extent
    schedule = schedule._replace(width=4, interleaved=True)
    fills = INTERLEAVING * schedule.width <= columns >= 0.8 * column_items(columns, schedule) * schedule.width
    return schedule if fills and streams and is_adjacent(geometry, streams[0], True) else None


def _resident(
    formula: Formula, geometry: Geometry, widest: Schedule, narrow: Schedule, target: Target
) -> Schedule | None:
    """A thread holds short columns alone, and a team longer ones."""
    length, is_wide = geometry.length, widest.width > narrow.width
    if length <= 4 and (several := widest if is_wide else _interleaved(formula, geometry, narrow)):
        return several._replace(mode="resident", threads=min(128, target.max_threads), unroll=4, solo=True)
    if length <= 24 and narrow.width <= 2 and (target.is_nvidia or not is_wide):
        return narrow._replace(mode="resident", unroll=8 if length <= 8 else 24, solo=True, lockstep=target.is_nvidia)
    held = min(_HELD, _HELD_IN_ALL // power_of_two(input_streams(formula, geometry)))
    unroll = 24 if widest.width <= 2 else max(2, held // widest.width)
    fits = power_of_two(length / unroll) * narrowest_tile(formula, geometry, widest) <= widest.threads
    return widest._replace(mode="resident", unroll=unroll) if fits else None


def _cached(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """One workgroup to a multiprocessor, with a tile so narrow that the second sweep finds it in the cache."""
    sizes = {max(4, DTYPES[formula.options[0][step][1]].itemsize) for steps in formula.passes for step in steps}
    unroll = 16 if schedule.width == 1 else 4 if schedule.width * input_streams(formula, geometry) <= 8 else 2
    large = schedule._replace(threads=1024, unroll=unroll)
    if not target.is_nvidia or large.threads * large.width * sum(sizes | {4}) > _EXCHANGE_BYTES:
        return None
    fits = caching_team(formula, geometry, large) * narrowest_tile(formula, geometry, large) <= large.threads
    team = looping_team(formula, geometry, large, target)
    fills = kept_items(geometry, large) * team >= _FEWEST_GROUPS * large.threads
    is_brief = geometry.length <= 2 * team * unroll  # A second dispatch would cost more than idling does.
    return large if fits and (fills or is_brief) else None


def column_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    length, scalar = geometry.length, Schedule("stream", True, min(256, target.max_threads), 1, 8)
    # Below a whole access, four bytes a thread is the one step that is worth its kernels.
    narrow = _aligned(formula, geometry, scalar._replace(width=max(1, width // 4))) or scalar
    schedule = _aligned(formula, geometry, scalar._replace(width=width)) or narrow
    if formula.revisits:
        held = _resident(formula, geometry, schedule, narrow, target) or _cached(formula, geometry, schedule, target)
        if held:
            return held
    else:
        if schedule.width * ACCESS_BYTES < 4 * width:  # Under four bytes a thread, too few would be in flight.
            schedule = _interleaved(formula, geometry, schedule) or schedule
        unroll = 2 if length <= 2 else 12 if schedule.width == 1 and width > 4 else min(8, _HELD // schedule.width)
        alone = schedule._replace(threads=min(128, target.max_threads), unroll=unroll, solo=True)
        is_alone = length <= 2 or looping_team(formula, geometry, schedule, target) == 1
        if is_alone and split_if_few(formula, geometry, alone, target) == alone:
            return alone
    is_narrow = schedule.width < width and not schedule.interleaved
    lockstep = target.is_nvidia and is_narrow and any(it.role == "output" for it in formula.slots)
    at_once = _HELD // 2 if sum(map(len, formula.passes)) > 1 else _HELD  # Several reductions leave fewer registers.
    schedule = schedule._replace(unroll=min(8, max(1, at_once // schedule.width)), lockstep=lockstep)
    has_few_partials = length > 2**11 or geometry.rows < 2**17
    if formula.revisits and formula.can_split and target.is_nvidia and has_few_partials:  # Either way reads twice.
        return schedule._replace(mode="split")
    return split_if_few(formula, geometry, schedule, target)
