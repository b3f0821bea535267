"""How many threads of a GPU share a row, and into how many chunks it is split."""

import math

from .._arrays import ceil_div
from .._devices import Target
from .geometry import Geometry
from .kernel import INTERLEAVING, Kernel, Schedule, itemsize, max_row_threads, min_row_threads, row_slots
from .problems import Formula
from .traffic import Spread, input_bytes, kept_items, streams_of

ACCESS_BYTES = 16
# Memory is fetched in pairs of sectors, so a tile of columns is at least this wide.
TILE_BYTES = 64
# The L2 cache keeps this much for each thread from one sweep to the next, when a multiprocessor has 1,024 of them.
CACHED_BYTES = 256
# A large GPU holds about this many threads at once.
GPU_THREADS = 2**18
# Mesa's software driver silently ends a shader's loops after 65,535 turns in all.
MAX_TURNS = 4096


def power_of_two(at_least: float) -> int:
    return 1 << max(0, math.ceil(at_least) - 1).bit_length()


def widest_element(formula: Formula, geometry: Geometry) -> int:
    """In bytes, among the operands that carry the traffic."""
    return max((itemsize(formula, n) for n in streams_of(formula, geometry)), default=ACCESS_BYTES)


def split_if_few(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule:
    """Split rows if they are too few to fill the device, or too long for one workgroup."""
    if not formula.can_split:
        return schedule
    team = looping_team(formula, geometry, schedule, target)
    turns = row_slots(geometry, schedule) / (team * schedule.unroll)
    threads = kept_items(geometry, schedule) * team
    # A second dispatch costs two microseconds; and a second read, where outputs need the reduction.
    enough = GPU_THREADS // 4 if formula.revisits else GPU_THREADS if turns <= 8 else 2 * GPU_THREADS
    if (threads < enough and turns > (1 if formula.revisits and not schedule.column else 4)) or turns > MAX_TURNS:
        return schedule._replace(mode="split", threads=min(256, schedule.threads))
    return schedule


def narrowest_tile(formula: Formula, geometry: Geometry, schedule: Schedule) -> int:
    """The fewest threads that should lie side by side across columns."""
    if schedule.interleaved:
        return INTERLEAVING
    size = widest_element(formula, geometry)
    return power_of_two(min(TILE_BYTES // size, geometry.kept[-1].extent) / schedule.width)


def caching_team(formula: Formula, geometry: Geometry, schedule: Schedule) -> int:
    """The smallest whose threads' shares stay in the cache."""
    row_bytes = geometry.length * input_bytes(formula, geometry) * (schedule.width if schedule.column else 1)
    return power_of_two(row_bytes / (CACHED_BYTES * schedule.cluster))


def looping_team(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> int:
    """Few threads to a row keep the combining cheap; more are taken while the device is not full."""
    slots, items = row_slots(geometry, schedule), kept_items(geometry, schedule)
    useful = min(schedule.threads, power_of_two(slots / schedule.unroll))
    if not formula.reduces or schedule.solo:
        return max_row_threads(schedule, target)
    if not schedule.column:
        if schedule.cluster > 1:
            return schedule.threads
        if formula.revisits or formula.tallies:
            return useful
        return min(useful, max(target.lanes, power_of_two(4 * GPU_THREADS / items)))
    across = power_of_two(geometry.kept[-1].extent / schedule.width)
    if formula.revisits and schedule.threads == 1024:
        most = schedule.threads // narrowest_tile(formula, geometry, schedule)
        wanted = max(caching_team(formula, geometry, schedule), schedule.threads // across)
        return max(min(most, wanted), min_row_threads(schedule))
    tile = INTERLEAVING if schedule.interleaved else min(across, target.lanes // (1 if schedule.width == 1 else 4))
    most = max(1, schedule.threads // tile)
    narrow = target.lanes // across
    return max(min(useful, most, max(narrow, power_of_two(2 * GPU_THREADS / items))), min_row_threads(schedule))


def gpu_spread(kernel: Kernel, geometry: Geometry, target: Target) -> Spread:
    formula, schedule = kernel.formula, kernel.schedule
    slots = row_slots(geometry, schedule)
    if schedule.mode in ("resident", "staged"):
        return Spread(max(power_of_two(slots / (schedule.unroll * schedule.cluster)), min_row_threads(schedule)))
    team = looping_team(formula, geometry, schedule, target)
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
