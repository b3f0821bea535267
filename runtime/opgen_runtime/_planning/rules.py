"""The default schedule for a geometry, and how a launch spreads the work."""

import math
from typing import NamedTuple

from .._errors import Unimplemented
from .._targets import Target
from .._views import ceil_div, round_up
from .geometry import Geometry
from .kernel import (
    NARROW_REACH,
    Kernel,
    Schedule,
    is_adjacent,
    is_dense,
    is_flat,
    itemsize,
    kernel_for,
    max_row_threads,
    phase,
    row_slots,
)
from .problem import Formula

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
# What one CPU workgroup gets: enough to hide its start, and little enough to stay in cache.
CPU_GROUP_ELEMENTS = 2**15
CPU_LONG_ROW = 2**18
CPU_RESIDENT_UNROLLS = (1, 2, 4, 8, 12)


class Spread(NamedTuple):
    """The run-time half of a schedule. Each row is cut into `splits` chunks.

    On a GPU `team` threads, a power of two, share a chunk; on a CPU one workgroup takes `team` rows.
    """

    team: int
    splits: int = 1


def _power_of_two(at_least: float) -> int:
    return 1 << max(0, math.ceil(at_least) - 1).bit_length()


def _streams(formula: Formula, geometry: Geometry) -> list[int]:
    """The operands that carry the traffic: those that move with every loop. Outputs come first."""
    loops = [loop for loop in geometry.kept + geometry.swept if loop.extent > 1]
    stored = [n for role in ("output", "input") for n, it in enumerate(formula.slots) if it.role == role]
    return [n for n in stored if all(loop.strides[n] for loop in loops)] or stored


def _inputs(formula: Formula, geometry: Geometry) -> int:
    return sum(formula.slots[n].role == "input" for n in _streams(formula, geometry))


def kept_items(geometry: Geometry, schedule: Schedule) -> int:
    """How many rows there are, where a vector across columns counts as one."""
    if not schedule.column:
        return geometry.rows
    extent = geometry.kept[-1].extent
    return geometry.rows // extent * ceil_div(extent, schedule.width)


def _cpu_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    width, length = max(8, target.lanes), geometry.length
    if not formula.reduces:
        # Narrow types are short of instructions, and several registers a step share the packing.
        streams, line, wide = _streams(formula, geometry), geometry.swept[-1].extent, min(32, 4 * target.lanes)
        narrow = streams and all(itemsize(formula, n) < 4 and is_adjacent(geometry, n, False) for n in streams)
        return Schedule("stream", False, 1, wide if narrow and (line >= 1024 or line % wide == 0) else width, 2)
    if geometry.column:
        columns, is_long = geometry.kept[-1].extent, length > CPU_GROUP_ELEMENTS and not formula.revisits
        width *= 4 if is_long and columns >= 4 * width else 2 if columns > width else 1
        schedule = Schedule("stream", True, 1, width, 4 if formula.revisits else 2)
        few = kept_items(geometry, schedule) < 16 and length * width > 4 * CPU_GROUP_ELEMENTS
        return schedule._replace(mode="split") if few else schedule
    one_line, one_input = len(geometry.swept) == 1, _inputs(formula, geometry) == 1
    # Combining a vector's lanes takes longer than gathering a tiny row, unless masks are cheap, as in AVX-512.
    tiny = length <= (0 if width >= 16 else 12) if formula.revisits else length <= 24
    if one_line and one_input and tiny and geometry.kept[-1].extent >= 4 * width:
        return Schedule("stream", True, 1, width, 2)
    if formula.revisits and one_line and length <= CPU_RESIDENT_UNROLLS[-1] * width:
        return Schedule("resident", False, 1, width, next(it for it in CPU_RESIDENT_UNROLLS if length <= it * width))
    few = geometry.rows < 16 and length > CPU_LONG_ROW
    # Rows that take turns in memory, as channels do, are walked together a stretch at a time.
    interleaved = len(geometry.swept) > 1 and not formula.revisits and length > 2 * CPU_GROUP_ELEMENTS
    unroll = 4 if not formula.revisits or length < 64 * width else 16 if one_input and length >= 256 * width else 8
    return Schedule("split" if few or interleaved else "stream", False, 1, width, unroll)


def _looping(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule:
    """Split rows if they are too few to fill the device, or too long for one workgroup."""
    if not formula.reduces:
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
    streams = _streams(formula, geometry)
    if not all(is_dense(geometry, n) and geometry.offsets[n] % width == 0 for n in streams):
        return None
    team = _power_of_two(geometry.length / STAGED_UNROLLS[-1])
    unroll = next(count for count in STAGED_UNROLLS if team * count >= geometry.length)
    schedule = Schedule("staged", False, min(128, target.max_threads), width, unroll)
    staged_bytes = schedule.threads * round_up(unroll, width) * sum(itemsize(formula, n) for n in streams)
    return schedule if team <= max_row_threads(schedule, target) and staged_bytes <= STAGING_BYTES else None


def _resident_row(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """The smallest that holds the row."""
    slots, inputs = row_slots(geometry, schedule), _inputs(formula, geometry)
    if schedule.width == 1:
        sizes = [(256, 4)]
    else:
        sizes = [(256, 2), (256, 3), (256, 4), (256, 8) if schedule.width <= 4 else (512, 4)][schedule.ragged :]
    for threads, unroll in sizes:
        threads = min(threads, target.max_threads)
        team = min(threads, max(2, _power_of_two(slots / 4)))
        if slots <= team * unroll and unroll * schedule.width * inputs <= 64:
            return schedule._replace(mode="resident", threads=threads, unroll=unroll)
    return None


def _flat(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule | None:
    streams, flat = _streams(formula, geometry), schedule._replace(ragged=True, flat=True)
    if len(geometry.swept) == 1 or geometry.length < 6 * schedule.width or geometry.swept[-1].extent > FLAT_LINE:
        return None
    alike = len({phase(geometry, n, flat) for n in streams}) == 1
    return flat if alike and all(is_flat(geometry, n) for n in streams) else None


def _gpu_row_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    streams, line = _streams(formula, geometry), geometry.swept[-1].extent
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
        inputs = _inputs(formula, geometry)
        threads = 512 if geometry.length * itemsize(formula, streams[-1]) <= CACHED_ROW_BYTES else 1024
        unroll = 8 if threads == 1024 and width * inputs <= 4 else 2 if width * inputs * threads > 8192 else 4
        schedule = schedule._replace(threads=min(threads, target.max_threads), unroll=unroll)
    schedule = _looping(formula, geometry, schedule, target)
    # A split's workgroups are smaller, so their threads have the registers for more.
    return schedule._replace(unroll=max(4, schedule.unroll)) if schedule.mode == "split" else schedule


def _gpu_column_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    streams, length, columns = _streams(formula, geometry), geometry.length, geometry.kept[-1].extent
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
            length <= 24 * (scalar.threads // min(target.lanes, _power_of_two(columns / narrow.width)))
            and narrow.width <= 2
        ):
            return narrow._replace(mode="resident", unroll=24)
    elif length <= 2 or _looping_team(formula, geometry, schedule, target) == 1:
        unroll = 2 if length <= 2 else 12 if schedule.width == 1 and width > 4 else min(8, 32 // schedule.width)
        alone = schedule._replace(threads=threads, unroll=unroll, solo=True)
        if _looping(formula, geometry, alone, target) == alone:
            return alone
    lockstep = target.is_nvidia and schedule.width < width and any(it.role == "output" for it in formula.slots)
    schedule = schedule._replace(unroll=min(8, 32 // schedule.width), lockstep=lockstep)
    return _looping(formula, geometry, schedule, target)


def default_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    if not target.is_gpu:
        return _cpu_schedule(formula, geometry, target)
    widest = max((itemsize(formula, n) for n in _streams(formula, geometry)), default=ACCESS_BYTES)
    rule = _gpu_column_schedule if geometry.column else _gpu_row_schedule
    return rule(formula, geometry, ACCESS_BYTES // widest, target)


def check_reach(formula: Formula, geometry: Geometry, target: Target) -> None:
    """Vulkan binds at most 4 GiB at once, and IREE indexes that with 32 bits."""
    if (
        target.kind == "vulkan"
        and geometry.reach > NARROW_REACH
        and any(it.binding is not None and it.role != "result" for it in formula.slots)
    ):
        raise Unimplemented(f"Vulkan reaches {NARROW_REACH:,} elements of an array, not {geometry.reach:,}")


def default_kernel(formula: Formula, geometry: Geometry, target: Target) -> Kernel:
    return kernel_for(formula, geometry, default_schedule(formula, geometry, target), target)


def _looping_team(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> int:
    """Few threads to a row keep the combining cheap; more are taken while the device is not full."""
    slots, items = row_slots(geometry, schedule), kept_items(geometry, schedule)
    useful = min(schedule.threads, _power_of_two(slots / schedule.unroll))
    if not formula.reduces or schedule.solo:
        return max_row_threads(schedule, target)
    if not schedule.column:
        if formula.revisits:
            return useful
        return min(useful, max(target.lanes, _power_of_two(4 * GPU_THREADS / items)))
    across = _power_of_two(geometry.kept[-1].extent / schedule.width)
    most = max(1, schedule.threads // min(across, target.lanes if schedule.width == 1 else target.lanes // 4))
    narrow = target.lanes // across
    return min(useful, most, max(narrow, _power_of_two(2 * GPU_THREADS / items)))


def _gpu_spread(kernel: Kernel, geometry: Geometry, target: Target) -> Spread:
    formula, schedule = kernel.formula, kernel.schedule
    slots = row_slots(geometry, schedule)
    if schedule.mode in ("resident", "staged"):
        team = _power_of_two(slots / schedule.unroll)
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
    return Spread(team, max(1, min(wanted, most, turns), ceil_div(turns, MAX_TURNS)))


def _cpu_spread(kernel: Kernel, geometry: Geometry) -> Spread:
    schedule = kernel.schedule
    row = geometry.length * (schedule.width if schedule.column else 1)
    # Threads that write a fresh output side by side would wait for each other's huge pages.
    share = min(max(geometry.rows * geometry.length // 32, CPU_GROUP_ELEMENTS), 2**20)
    if not kernel.chunked:
        return Spread(max(1, share // row))
    if schedule.column:
        # Neighbouring columns share cache lines, so one workgroup takes them all for a short stretch.
        team = min(16, kept_items(geometry, schedule))
        return Spread(team, min(4096, ceil_div(row * team, CPU_GROUP_ELEMENTS if team > 1 else share)))
    if kernel.formula.reduces and len(geometry.swept) > 1 and geometry.rows > 1:
        return Spread(geometry.rows, max(1, min(geometry.length // 1024, 128)))
    splits = ceil_div(row, min(share, CPU_LONG_ROW // 2) if kernel.formula.revisits else share)
    return Spread(max(1, share // row), min(splits, 256) if kernel.formula.reduces else splits)


def default_spread(kernel: Kernel, geometry: Geometry, target: Target) -> Spread:
    return _gpu_spread(kernel, geometry, target) if target.is_gpu else _cpu_spread(kernel, geometry)
