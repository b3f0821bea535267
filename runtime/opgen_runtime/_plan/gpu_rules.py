"""The default schedule and spread on a GPU."""

import math

from .._arrays import ceil_div, round_up
from .._devices import Target
from .geometry import Geometry
from .kernel import Kernel, Schedule, is_adjacent, is_dense, is_flat, itemsize, max_row_threads, phase, row_slots
from .problems import Formula
from .traffic import Spread, input_streams, kept_items, streams_of

ACCESS_BYTES = 16
STAGING_BYTES = 32 * 1024
# Odd, so that the threads of a row read different banks of workgroup memory.
STAGED_UNROLLS = (5, 11, 15)
# The ends of longer lines cost less than finding each lane's coordinates.
FLAT_LINE = 4096
CACHED_ROW_BYTES = 128 * 1024
# A large GPU holds about this many threads at once.
GPU_THREADS = 2**18
# Mesa's software driver silently ends a shader's loops after 65,535 turns in all.
MAX_TURNS = 4096


def power_of_two(at_least: float) -> int:
    return 1 << max(0, math.ceil(at_least) - 1).bit_length()


def _looping(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule:
    """Split rows if they are too few to fill the device, or too long for one workgroup."""
    if not formula.can_split:
        return schedule
    team = _looping_team(formula, geometry, schedule, target)
    turns = row_slots(geometry, schedule) / (team * schedule.unroll)
    threads = kept_items(geometry, schedule) * team
    # A second dispatch costs two microseconds; and a second read, where outputs need the reduction.
    enough = GPU_THREADS // 4 if formula.revisits else GPU_THREADS if turns <= 8 else 2 * GPU_THREADS
    if (threads < enough and turns > (1 if formula.revisits and not schedule.column else 4)) or turns > MAX_TURNS:
        return schedule._replace(mode="split", threads=min(256, schedule.threads))
    return schedule


def _staged(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule | None:
    streams = streams_of(formula, geometry)
    if not all(is_dense(geometry, n) and geometry.offsets[n] % width == 0 for n in streams):
        return None
    team = power_of_two(geometry.length / STAGED_UNROLLS[-1])
    unroll = next(count for count in STAGED_UNROLLS if team * count >= geometry.length)
    schedule = Schedule("staged", False, min(128, target.max_threads), width, unroll)
    staged_bytes = schedule.threads * round_up(unroll, width) * sum(itemsize(formula, n) for n in streams)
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
        return _looping(formula, geometry, schedule._replace(width=1, unroll=16), target)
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
        return _looping(
            formula, geometry, schedule._replace(unroll=1 if far_apart else 2 if schedule.ragged else 4), target
        )
    if resident := _resident_row(formula, geometry, schedule, target):
        return resident
    if schedule.width > 1:
        # One or two workgroups to a multiprocessor, so that caches still hold the row for the second sweep.
        inputs = input_streams(formula, geometry)
        threads = 512 if geometry.length * itemsize(formula, streams[-1]) <= CACHED_ROW_BYTES else 1024
        unroll = 8 if threads == 1024 and width * inputs <= 4 else 2 if width * inputs * threads > 8192 else 4
        if formula.family == "fused" and threads == 512:  # Two workgroups must fit in the registers.
            unroll = 2 if width * inputs > 4 else 4
        elif formula.family == "fused" and all(it.role != "output" for it in formula.slots):
            threads, unroll = 256, 4  # Such rows are read twice in any case.
        schedule = schedule._replace(threads=min(threads, target.max_threads), unroll=unroll)
    schedule = _looping(formula, geometry, schedule, target)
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


def _column_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    streams, length, columns = streams_of(formula, geometry), geometry.length, geometry.kept[-1].extent
    scalar = Schedule("stream", True, min(256, target.max_threads), 1, 8)

    def widened(to: int) -> Schedule | None:
        schedule = scalar._replace(width=to)
        adjacent = streams and is_adjacent(geometry, streams[0], True) and columns % to == 0
        return schedule if adjacent and not any(phase(geometry, streams[0], schedule)) else None

    # Below a whole access, four bytes a thread is the one step that is worth its kernels.
    narrow = widened(max(1, width // 4)) or scalar
    schedule = widened(width) or narrow
    threads = min(128, target.max_threads)
    if formula.revisits:
        if length <= 4 and schedule.width > narrow.width:
            return schedule._replace(mode="resident", threads=threads, unroll=4, solo=True)
        if length <= 24 and narrow.width <= 2:
            unroll = 8 if length <= 8 else 24
            return narrow._replace(mode="resident", unroll=unroll, solo=True, lockstep=target.is_nvidia)
        if (
            length <= 24 * (scalar.threads // min(target.lanes, power_of_two(columns / narrow.width)))
            and narrow.width <= 2
        ):
            return narrow._replace(mode="resident", unroll=24)
    elif length <= 2 or _looping_team(formula, geometry, schedule, target) == 1:
        unroll = 2 if length <= 2 else 12 if schedule.width == 1 and width > 4 else min(8, 32 // schedule.width)
        alone = schedule._replace(threads=threads, unroll=unroll, solo=True)
        if _looping(formula, geometry, alone, target) == alone:
            return alone
    lockstep = target.is_nvidia and schedule.width < width and any(it.role == "output" for it in formula.slots)
    held = 16 if sum(map(len, formula.passes)) > 1 else 32  # Several reductions leave fewer registers.
    schedule = schedule._replace(unroll=min(8, max(1, held // schedule.width)), lockstep=lockstep)
    return _looping(formula, geometry, schedule, target)


def gpu_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    widest = max((itemsize(formula, n) for n in streams_of(formula, geometry)), default=ACCESS_BYTES)
    rule = _tallying_schedule if formula.tallies else _column_schedule if geometry.column else _row_schedule
    return rule(formula, geometry, ACCESS_BYTES // widest, target)


def _looping_team(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> int:
    """Few threads to a row keep the combining cheap; more are taken while the device is not full."""
    slots, items = row_slots(geometry, schedule), kept_items(geometry, schedule)
    useful = min(schedule.threads, power_of_two(slots / schedule.unroll))
    if not formula.reduces or schedule.solo:
        return max_row_threads(schedule, target)
    if not schedule.column:
        if formula.revisits or formula.tallies:
            return useful
        return min(useful, max(target.lanes, power_of_two(4 * GPU_THREADS / items)))
    across = power_of_two(geometry.kept[-1].extent / schedule.width)
    most = max(1, schedule.threads // min(across, target.lanes if schedule.width == 1 else target.lanes // 4))
    narrow = target.lanes // across
    return min(useful, most, max(narrow, power_of_two(2 * GPU_THREADS / items)))


def gpu_spread(kernel: Kernel, geometry: Geometry, target: Target) -> Spread:
    formula, schedule = kernel.formula, kernel.schedule
    slots = row_slots(geometry, schedule)
    if schedule.mode in ("resident", "staged"):
        team = power_of_two(slots / schedule.unroll)
        return Spread(max(team, 2 * schedule.width) if schedule.ragged else team)
    team = _looping_team(formula, geometry, schedule, target)
    turns = ceil_div(slots, team * schedule.unroll)
    if not formula.reduces:
        return Spread(team, turns)
    if schedule.mode == "stream":
        return Spread(team)
    wanted = ceil_div((2 if formula.revisits else 8) * GPU_THREADS, kept_items(geometry, schedule) * team)
    # Whoever combines the partial results reads all of a row's.
    most = team * (4 if formula.revisits else 8 if not schedule.column else 16 if team > 16 else 64)
    most //= 2 if schedule.column and sum(map(len, formula.passes)) > 1 else 1
    return Spread(team, max(1, min(wanted, most, turns), ceil_div(turns, MAX_TURNS)))
