"""The default schedule for a geometry, and how a launch spreads the work."""

import math
from typing import NamedTuple

from .._errors import Unimplemented
from .._targets import Target
from .._views import ceil_div
from .geometry import Geometry
from .kernel import (
    NARROW_REACH,
    Kernel,
    Schedule,
    is_adjacent,
    is_dense,
    itemsize,
    kernel_for,
    max_row_threads,
    phase,
    row_slots,
)
from .problem import Formula

ACCESS_BYTES = 16
STAGING_BYTES = 32 * 1024
# A large GPU holds about this many threads at once.
GPU_THREADS = 2**18
# Mesa's software driver silently ends a shader's loops after 65,535 turns in all.
MAX_TURNS = 4096
# What one CPU workgroup gets: enough to hide its start, and little enough to stay in cache.
CPU_GROUP_ELEMENTS = 2**15
CPU_LONG_ROW = 2**18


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


def kept_items(geometry: Geometry, schedule: Schedule) -> int:
    """How many rows there are, where a vector across columns counts as one."""
    if not schedule.column:
        return geometry.rows
    extent = geometry.kept[-1].extent
    return geometry.rows // extent * ceil_div(extent, schedule.width)


def _cpu_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    width, length = max(8, target.lanes), geometry.length
    if not formula.reduces:
        return Schedule("stream", False, 1, width, 2)
    if geometry.column:
        width *= 2 if geometry.kept[-1].extent > width else 1
        schedule = Schedule("stream", True, 1, width, 4 if formula.revisits else 2)
        few = kept_items(geometry, schedule) < 16 and length * width > 4 * CPU_GROUP_ELEMENTS
        return schedule._replace(mode="split") if few else schedule
    if formula.revisits and len(geometry.swept) == 1 and length <= 4 * width:
        return Schedule("resident", False, 1, width, 1 if length <= width else 4)
    few = geometry.rows < 16 and length > CPU_LONG_ROW
    return Schedule("split" if few else "stream", False, 1, width, 4)


def _looping(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule:
    """Split rows if they are too few to fill the device, or too long for one workgroup."""
    team = _looping_team(formula, geometry, schedule, target)
    turns = row_slots(geometry, schedule) / (team * schedule.unroll)
    threads = kept_items(geometry, schedule) * team
    few = threads < GPU_THREADS / 2 and turns > 2 if formula.revisits else threads < 2 * GPU_THREADS and turns > 8
    if few or turns > MAX_TURNS:
        return schedule._replace(mode="split", threads=min(256, schedule.threads))
    return schedule


def _staged(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule | None:
    streams, length = _streams(formula, geometry), geometry.length
    if not streams or not all(is_dense(geometry, n) and geometry.offsets[n] % width == 0 for n in streams):
        return None
    threads = min(128, target.max_threads)
    per_thread = length / _power_of_two(length / 16)
    schedule = Schedule("staged", False, threads, width, next(n for n in (4, 12, 16) if n >= per_thread))
    staged_bytes = threads * max(schedule.unroll, width) * sum(itemsize(formula, n) for n in streams)
    fits = length <= min(16, max_row_threads(schedule, target)) * 16 and staged_bytes <= STAGING_BYTES
    return schedule if fits else None


def _gpu_row_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    streams, line = _streams(formula, geometry), geometry.swept[-1].extent
    schedule = Schedule("stream", False, min(256, target.max_threads), width, 4)
    if not streams:
        schedule = schedule._replace(width=1, unroll=16)
    elif not is_adjacent(geometry, streams[0], False):
        schedule = schedule._replace(width=1)
    elif line % width or any(phase(geometry, streams[0], schedule)):
        if formula.reduces and (staged := _staged(formula, geometry, width, target)):
            return staged
        long_enough = line >= 8 * width or (not formula.reduces and len(geometry.swept) == 1 and line >= 2 * width)
        schedule = schedule._replace(ragged=True) if long_enough else schedule._replace(width=1)
    if not formula.reduces:
        return schedule._replace(unroll=2) if schedule.width > 1 else schedule
    if formula.revisits:
        slots = row_slots(geometry, schedule)
        inputs = sum(formula.slots[n].role == "input" for n in streams)
        sizes = [(256, 2), (256, 3), (256, 4), (512, 4), (1024, 4)][: 5 if inputs == 1 else 4]
        if schedule.width == 1:
            sizes = [(256, 4)]
        for threads, unroll in sizes:
            threads = min(threads, target.max_threads)
            team = max(2, _power_of_two(slots / 4))
            if team <= threads and slots <= team * unroll:
                return schedule._replace(mode="resident", threads=threads, unroll=unroll)
        if schedule.width > 1:
            schedule = schedule._replace(threads=target.max_threads, unroll=4 if inputs == 1 else 2)
    return _looping(formula, geometry, schedule, target)


def _gpu_column_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    streams, threads = _streams(formula, geometry), min(256, target.max_threads)
    schedule = Schedule("stream", True, threads, 1, 8)
    if streams and is_adjacent(geometry, streams[0], True):
        # Below a whole access, four bytes a thread is the one step that is worth its kernels.
        for candidate in (width, max(1, width // 4)):
            wider = schedule._replace(width=candidate, unroll=4 if candidate == width else 8)
            if geometry.kept[-1].extent % candidate == 0 and not any(phase(geometry, streams[0], wider)):
                schedule = wider
                break
    if formula.revisits:
        # A team leaves at least 128 contiguous bytes, or the whole of a narrow array, to each access.
        across = min(_power_of_two(geometry.kept[-1].extent / schedule.width), 32 if schedule.width < width else 8)
        most = max(1, 32 // schedule.width) if schedule.width < width else 32 // min(schedule.width, 8)
        for unroll in sorted({min(most, 4), most * 3 // 4 if most > 8 else most, most}):
            if geometry.length <= unroll:
                return schedule._replace(mode="resident", unroll=unroll)
        if geometry.length <= most * max(1, threads // across):
            return schedule._replace(mode="resident", unroll=most)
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
    if not formula.reduces:
        return schedule.threads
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
    most = team * (4 if formula.revisits else 16)
    return Spread(team, max(1, min(wanted, most, turns), ceil_div(turns, MAX_TURNS)))


def _cpu_spread(kernel: Kernel, geometry: Geometry) -> Spread:
    schedule = kernel.schedule
    row = geometry.length * (schedule.width if schedule.column else 1)
    splits = ceil_div(row, CPU_GROUP_ELEMENTS) if kernel.chunked else 1
    if kernel.formula.reduces:
        splits = min(splits, 256)
    return Spread(max(1, CPU_GROUP_ELEMENTS // row), splits)


def default_spread(kernel: Kernel, geometry: Geometry, target: Target) -> Spread:
    return _gpu_spread(kernel, geometry, target) if target.is_gpu else _cpu_spread(kernel, geometry)
