"""The default schedule on a GPU."""

from .._arrays import round_up
from .._devices import Target
from .geometry import Geometry
from .gpu_column_rules import column_schedule
from .gpu_spread import ACCESS_BYTES, caching_team, power_of_two, split_if_few, widest_element
from .kernel import Schedule, is_adjacent, is_dense, is_flat, itemsize, max_row_threads, phase, row_slots
from .problems import Formula
from .traffic import input_streams, streams_of

STAGING_BYTES = 32 * 1024
# Odd, so that the threads of a row read different banks of workgroup memory.
STAGED_UNROLLS = (5, 11, 15)
# How many wide accesses a thread makes in all, if its rows are short enough to take several.
STAGED_THREAD_ACCESSES = 8
# The ends of longer lines cost less than finding each lane's coordinates.
FLAT_LINE = 4096


def _staged(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule | None:
    streams = streams_of(formula, geometry)
    if not all(is_dense(geometry, n) and geometry.offsets[n] % width == 0 for n in streams):
        return None
    team = power_of_two(geometry.length / STAGED_UNROLLS[-1])
    unroll = next(count for count in STAGED_UNROLLS if team * count >= geometry.length)
    schedule = Schedule("staged", False, min(128, target.max_threads), width, unroll)
    batches = min(8, max(1, STAGED_THREAD_ACCESSES * width // (unroll * max(2, len(streams)))))
    staged_bytes = schedule.threads * round_up(unroll * batches, width) * sum(itemsize(formula, n) for n in streams)
    schedule = schedule._replace(batches=batches)
    return schedule if team <= max_row_threads(schedule, target) and staged_bytes <= STAGING_BYTES else None


def _resident_fused_row(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """Each reduction costs every thread the same, however little it holds, so threads hold much and teams are small."""
    slots, most = row_slots(geometry, schedule), 64 // (schedule.width * max(1, input_streams(formula, geometry)))
    for threads, unrolls in ((128, range(2, 9)), (256, range(2, 9)), (512, range(2, 5))):
        threads = min(threads, target.max_threads)
        team = min(threads, max(2, power_of_two(slots / min(4, max(most, 1)))))
        for unroll in unrolls:
            if slots <= team * unroll and unroll <= most:
                return schedule._replace(mode="resident", threads=threads, unroll=unroll)
    return None


def _resident_row(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """The smallest that holds the row."""
    if schedule.ragged and len(geometry.swept) > 1:
        return None
    if formula.family == "fused" and schedule.width > 1:
        return _resident_fused_row(formula, geometry, schedule, target)
    slots, inputs = row_slots(geometry, schedule), input_streams(formula, geometry)
    if schedule.width == 1:
        sizes = [(256, 4)]
    else:
        sizes = [(256, 2), (256, 3), (256, 4), (256, 8) if schedule.width <= 4 else (512, 4)][schedule.ragged :]
    for threads, unroll in sizes:
        threads = min(threads, target.max_threads)
        team = min(threads, max(2, power_of_two(slots / 4)))
        if slots <= team * unroll and unroll * schedule.width * inputs <= 64:
            return schedule._replace(mode="resident", threads=threads, unroll=unroll)
    return None


def _cached_row(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule:
    """One or two workgroups to a multiprocessor, so that caches still hold the row for the second sweep."""
    team, inputs, width = caching_team(formula, geometry, schedule), input_streams(formula, geometry), schedule.width
    threads = 512 if team <= 512 * max(1, inputs) else 1024
    unroll = 8 if threads == 1024 and width * inputs <= 4 else 2 if width * inputs * threads > 8192 else 4
    is_uncached = team > 2048 or len(formula.passes) > 2
    if formula.family == "fused" and threads == 512:  # Two workgroups must fit in the registers.
        unroll = 2 if width * inputs > 4 else 4
    elif formula.family == "fused" and is_uncached and all(it.role != "output" for it in formula.slots):
        threads, unroll = 256, 4  # Such rows are read from memory again in any case.
    return schedule._replace(threads=min(threads, target.max_threads), unroll=unroll)


def _flat(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule | None:
    streams, flat = streams_of(formula, geometry), schedule._replace(ragged=True, flat=True)
    if len(geometry.swept) == 1 or geometry.length < 6 * schedule.width or geometry.swept[-1].extent > FLAT_LINE:
        return None
    alike = len({phase(geometry, n, flat) for n in streams}) == 1
    return flat if alike and all(is_flat(geometry, n) for n in streams) else None


def _row_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    streams, line = streams_of(formula, geometry), geometry.swept[-1].extent
    schedule = Schedule("stream", False, min(256, target.max_threads), width, 4)
    if not streams:
        return split_if_few(formula, geometry, schedule._replace(width=1, unroll=16), target)
    if not is_adjacent(geometry, streams[0], False):
        schedule = schedule._replace(width=1)
    elif line % width or any(phase(geometry, streams[0], schedule)):
        if formula.reduces and (staged := _staged(formula, geometry, width, target)):
            return staged
        if not formula.reduces and (flat := _flat(formula, geometry, schedule)):
            return flat._replace(unroll=1)
        schedule = schedule._replace(ragged=True) if line >= 6 * width else schedule._replace(width=1)
    if not formula.reduces:
        return schedule._replace(unroll=8 if schedule.width == 1 else 1)
    if not formula.revisits:
        far_apart = abs(geometry.swept[-1].strides[streams[0]]) * itemsize(formula, streams[0]) >= 128
        return split_if_few(
            formula, geometry, schedule._replace(unroll=1 if far_apart else 2 if schedule.ragged else 4), target
        )
    if resident := _resident_row(formula, geometry, schedule, target):
        return resident
    if schedule.width > 1:
        schedule = _cached_row(formula, geometry, schedule, target)
    schedule = split_if_few(formula, geometry, schedule, target)
    # A split's workgroups are smaller, so their threads have the registers for more.
    return schedule._replace(unroll=max(4, schedule.unroll)) if schedule.mode == "split" else schedule


def _tallying_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    """A thread's share of each tally stays in registers too, so it holds less of the row."""
    streams, schedule = streams_of(formula, geometry), Schedule("stream", False, min(256, target.max_threads), width, 2)
    is_whole = geometry.swept[-1].extent % width == 0 and not any(phase(geometry, streams[0], schedule))
    if not (is_whole and is_adjacent(geometry, streams[0], False)):
        schedule = schedule._replace(width=1)
    unit = max(1, 8 // max(schedule.width, 4))
    for threads, unroll in ((256, 2 * unit), (256, 3 * unit), (512, 2 * unit), (512, 3 * unit)):
        held = schedule._replace(mode="resident", threads=min(threads, target.max_threads), unroll=unroll)
        slots = row_slots(geometry, held)
        if slots <= min(held.threads, power_of_two(slots / (3 * unit))) * unroll or slots == held.threads * unroll:
            return held
    return schedule._replace(threads=min(1024, target.max_threads))


def gpu_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    rule = _tallying_schedule if formula.tallies else column_schedule if geometry.column else _row_schedule
    return rule(formula, geometry, ACCESS_BYTES // widest_element(formula, geometry), target)
