"""The default schedule on a GPU where the fastest axis is not reduced, so that vectors lie across columns."""

from collections.abc import Iterator

from .._devices import Target
from .geometry import Geometry
from .gpu_spread import caching_team, looping_team, narrowest_tile, power_of_two, split_if_few
from .kernel import CLUSTERS, Schedule, column_items, is_adjacent, phase
from .problems import Formula
from .traffic import input_streams, kept_items, streams_of

# The elements of an input that a thread holds at once.
_HELD = 32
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

    if wide := next(filter(is_aligned, (scalar._replace(width=it) for it in (width, max(1, width // 2)))), None):
        return wide
    interleaved = scalar._replace(width=min(width, _INTERLEAVED_WIDTH), interleaved=True)
    if columns >= 128 and column_items(columns, interleaved) * interleaved.width <= 1.25 * columns:
        return interleaved
    return narrow if is_aligned(narrow := scalar._replace(width=max(1, width // 4))) else scalar


def _solo(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """A thread holds its columns alone: the shorter they are, the more of them."""
    for unroll in (2, 4, 8, 16, 24):
        width = min(schedule.width, max(2, _HELD // unroll))
        if geometry.length <= unroll and (width == schedule.width or schedule.interleaved or target.is_nvidia):
            threads = min(128, target.max_threads)
            return schedule._replace(mode="resident", threads=threads, width=width, unroll=unroll, solo=True)
    return None


def _sizes(target: Target, threads: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Of workgroups and their clusters, from the smallest team on."""
    for cluster in (1, CLUSTERS[-1]) if target.has_clusters else (1,):
        yield from ((count, cluster) for count in threads if count <= max(target.max_threads, 256))


def _resident(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    unroll = min(16, max(2, _HELD // max(schedule.width, 2) // max(1, input_streams(formula, geometry) // 2)))
    for threads, cluster in _sizes(target, (256, 512)):
        held = schedule._replace(mode="resident", threads=min(threads, target.max_threads), unroll=unroll)
        team = power_of_two(geometry.length / (unroll * cluster))
        if team * narrowest_tile(formula, geometry, held) <= held.threads and (cluster == 1 or team >= held.width):
            return held._replace(cluster=cluster)
    return None


def _cached(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """One workgroup to a multiprocessor, with a tile so narrow that the second sweep finds it in the cache."""
    for threads, cluster in _sizes(target, (1024,)):
        unroll = 16 if schedule.width == 1 else 4 if schedule.width * input_streams(formula, geometry) <= 8 else 2
        large = schedule._replace(threads=threads, unroll=unroll, cluster=cluster)
        fits = caching_team(formula, geometry, large) * narrowest_tile(formula, geometry, large) <= threads
        team = looping_team(formula, geometry, large, target)
        if fits and kept_items(geometry, large) * team * cluster >= _FEWEST_GROUPS * threads:
            return large
    return None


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
