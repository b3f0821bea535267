"""Where a GPU keeps a row that is swept more than once: in registers if it fits, and else in the L2 cache."""

from .._devices import Target
from .._extents import largest, power_of_two, smallest
from .._problems import Formula, traits_of
from .geometry import Geometry
from .gpu_spread import caching_team, split_if_few
from .kernel import Schedule, row_slots
from .traffic import input_bytes, input_streams, stores_outputs

# The most bytes of input in a row for so many threads and workgroups, if the L2 cache is to keep it for a second sweep.
_CACHED_ROWS = ((48 << 10, 256, 1), (192 << 10, 512, 1))
_CLUSTERED_ROWS = ((320 << 10, 256, 4), (640 << 10, 256, 8), (4 << 20, 512, 8))
_HALF_CACHED_ROWS = ((720 << 10, 1024, 1),)
# The same for a formula that is not light, and a cluster of two.
_PAIRED_HEAVY_ROW = 400 << 10
# Threads and workgroups that hold a longer row of 32-bit elements in their registers.
_RESIDENT_CLUSTERS = ((256, 4), (256, 8), (512, 8))


def _resident_heavy_row(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """Each reduction costs every thread the same, however little it holds, so threads hold much and teams are small."""
    slots, most = row_slots(geometry, schedule), 64 // (schedule.width * max(1, input_streams(formula, geometry)))
    share = 2 if formula.chains and schedule.width == 8 and slots >= 256 else 4  # Passes keep more values alive.
    for threads, unrolls in ((128, range(2, 9)), (256, range(2, 9)), (512, range(2, 5))):
        threads = min(threads, target.max_threads)
        team = smallest(threads, largest(2, power_of_two(slots / smallest(share, max(most, 1)))))
        for unroll in unrolls:
            if slots <= team * unroll and unroll <= most:
                return schedule._replace(mode="resident", threads=threads, unroll=unroll)
    return None


def _ragged_anyway(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule:
    """The ends of a very long row cost next to nothing, so one kernel serves aligned rows and others."""
    return schedule._replace(ragged=True) if len(geometry.swept) == 1 and traits_of(formula).is_light else schedule


def _resident_lean_row(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule | None:
    slots, inputs = row_slots(geometry, schedule), input_streams(formula, geometry)
    least = 2 * schedule.width if schedule.ragged else 2
    for unroll in [4] if schedule.width == 1 else [2, 3, 4, 8 if schedule.width <= 4 else 6][schedule.ragged :]:
        team = smallest(schedule.threads, largest(least, power_of_two(slots / 4)))
        if slots <= team * unroll and unroll * schedule.width * inputs <= (96 if schedule.width == 8 else 64):
            return schedule._replace(mode="resident", unroll=unroll)
    return None


def _resident_in_cluster(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule | None:
    slots = row_slots(geometry, schedule)
    if schedule.width == 4 and slots > 16 * schedule.threads:
        for threads, cluster in _RESIDENT_CLUSTERS:
            if slots <= threads * cluster * 8:
                held = schedule._replace(mode="resident", threads=threads, unroll=8, cluster=cluster)
                return _ragged_anyway(formula, geometry, held)
    return None


def _resident_row(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """The smallest that holds the row."""
    if schedule.ragged and len(geometry.swept) > 1:
        return None
    traits = traits_of(formula)
    if traits.is_lean or schedule.width == 1:
        held = _resident_lean_row(formula, geometry, schedule)
    else:
        held = _resident_heavy_row(formula, geometry, schedule, target)
    return held or (
        _resident_in_cluster(formula, geometry, schedule) if target.has_clusters and traits.is_light else None
    )


def _cached_heavy_row(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule:
    """Its arithmetic may be long, so a thread takes fewer elements at once."""
    inputs, size = max(1, input_streams(formula, geometry)), geometry.length * input_bytes(formula, geometry)
    team, elements = caching_team(formula, geometry, schedule), schedule.width * inputs
    if team <= 512 * inputs or target.has_clusters:  # Two workgroups must fit in the registers.
        threads, unroll = 512, 2 if elements > 4 else 4
        schedule = schedule._replace(cluster=1 if team <= 512 * inputs else 2 if size <= _PAIRED_HEAVY_ROW else 8)
    elif (team > 2048 or traits_of(formula).passes > 2) and not stores_outputs(formula):
        threads, unroll = 256, 4  # Such rows are read from memory again in any case.
    else:
        threads, unroll = 1024, 8 if elements <= 4 else 2 if elements > 8 else 4
    return schedule._replace(threads=min(threads, target.max_threads), unroll=unroll)


def _cached_row(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule:
    """So few rows are at work at once that caches still hold each for the second sweep."""
    if not traits_of(formula).is_light:
        return _cached_heavy_row(formula, geometry, schedule, target)
    size = geometry.length * input_bytes(formula, geometry)
    for most, threads, cluster in (*_CACHED_ROWS, *(_CLUSTERED_ROWS if target.has_clusters else _HALF_CACHED_ROWS)):
        if size <= most:
            cached = schedule._replace(threads=min(threads, target.max_threads), cluster=cluster)
            return _ragged_anyway(formula, geometry, cached) if threads * cluster > 256 else cached
    return schedule._replace(mode="split")


def revisiting_schedule(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule:
    """`schedule` gives the kind of vector."""
    if resident := _resident_row(formula, geometry, schedule, target):
        return resident
    if schedule.width > 1:
        schedule = _cached_row(formula, geometry, schedule, target)
    schedule = split_if_few(formula, geometry, schedule, target)
    if schedule.mode != "split" or schedule.width == 1:
        return schedule
    return _ragged_anyway(formula, geometry, schedule._replace(unroll=4))
