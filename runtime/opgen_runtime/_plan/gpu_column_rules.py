"""The default schedule on a GPU where the fastest axis is not reduced, so that vectors lie across columns."""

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
_INTERLEAVED_WIDTH = 4
# Fewer workgroups of 1,024 threads leave much of a large GPU idle.
_FEWEST_GROUPS = 96


def _vectors(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    """The widest that the columns allow, up to `width`."""
    streams, columns = streams_of(formula, geometry), geometry.kept[-1].extent
    scalar = Schedule("stream", True, min(256, target.max_threads), 1, 8)
    if not streams or not is_adjacent(geometry, streams[0], True):
        return scalar

    def is_aligned(schedule: Schedule) -> bool:
        return columns % schedule.width == 0 and not any(phase(geometry, streams[0], schedule))

    widths = (scalar._replace(width=max(1, width // part)) for part in (1, 2, 4))
    aligned = next(filter(is_aligned, widths), scalar)
    # Four bytes a thread keep memory busy, if a column has enough of them.
    access = aligned.width * ACCESS_BYTES // width
    is_starved = access < 4 or (access == 4 and geometry.length <= 4)
    interleaved = scalar._replace(width=min(width, _INTERLEAVED_WIDTH), interleaved=True)
    covered = column_items(columns, interleaved) * interleaved.width
    is_wide = columns >= INTERLEAVING * interleaved.width and covered <= 1.25 * columns
    return interleaved if is_starved and is_wide else aligned


def _held(formula: Formula, geometry: Geometry) -> int:
    return min(_HELD, _HELD_IN_ALL // power_of_two(input_streams(formula, geometry)))


def _solo(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """A thread holds its columns alone: the shorter they are, the more of them."""
    for unroll in (2, 4, 8, 16, 24):
        width = min(schedule.width, max(2, _held(formula, geometry) // unroll))
        if geometry.length <= unroll and (width == schedule.width or schedule.interleaved or target.is_nvidia):
            alone = schedule._replace(mode="resident", width=width, unroll=unroll, solo=True)
            if target.is_nvidia and width <= 2 and not schedule.interleaved:
                return alone._replace(lockstep=True)
            return alone._replace(threads=min(128, target.max_threads))
    return None


def _most_threads(formula: Formula, schedule: Schedule, target: Target) -> int:
    sizes = {max(4, DTYPES[formula.options[0][step][1]].itemsize) for steps in formula.passes for step in steps}
    return min(target.max_threads, max(schedule.threads, _EXCHANGE_BYTES // (sum(sizes | {4}) * schedule.width)))


def _resident(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    unroll = max(2, _held(formula, geometry) // max(schedule.width, 2))
    team = power_of_two(geometry.length / unroll)
    threads = max(schedule.threads, team * narrowest_tile(formula, geometry, schedule))
    fits = threads <= min(512, _most_threads(formula, schedule, target))
    return schedule._replace(mode="resident", threads=threads, unroll=unroll) if fits else None


def _cached(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """One workgroup to a multiprocessor, with a tile so narrow that the second sweep finds it in the cache."""
    unroll = 16 if schedule.width == 1 else 4 if schedule.width * input_streams(formula, geometry) <= 8 else 2
    large = schedule._replace(threads=1024, unroll=unroll)
    needed = caching_team(formula, geometry, large) * narrowest_tile(formula, geometry, large)
    groups = kept_items(geometry, large) * looping_team(formula, geometry, large, target) // large.threads
    fits = needed <= large.threads <= _most_threads(formula, schedule, target)
    return large if fits and groups >= _FEWEST_GROUPS else None


def column_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    schedule, length = _vectors(formula, geometry, width, target), geometry.length
    if formula.revisits:
        rules = (_solo, _resident, _cached) if target.is_nvidia else (_solo, _resident)
        if held := next(filter(None, (rule(formula, geometry, schedule, target) for rule in rules)), None):
            return held
    elif length <= 2 or looping_team(formula, geometry, schedule, target) == 1:
        unroll = 2 if length <= 2 else 12 if schedule.width == 1 and width > 4 else min(8, _HELD // schedule.width)
        alone = schedule._replace(threads=min(128, target.max_threads), unroll=unroll, solo=True)
        if split_if_few(formula, geometry, alone, target) == alone:
            return alone
    is_narrow = schedule.width < width and not schedule.interleaved
    lockstep = target.is_nvidia and is_narrow and any(it.role == "output" for it in formula.slots)
    held_at_once = _HELD // 2 if sum(map(len, formula.passes)) > 1 else _HELD  # Several reductions need registers.
    schedule = schedule._replace(unroll=min(8, max(1, held_at_once // schedule.width)), lockstep=lockstep)
    return split_if_few(formula, geometry, schedule, target)
