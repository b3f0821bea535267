"""The default schedule and spread of a scan.

A team walks along its row and carries the total. Few long rows are split: the first dispatch sums each chunk, and
the second starts each chunk from the sums before it, so that no workgroup waits for another.
"""

from .._devices import Target
from .._extents import ceil_div, largest, power_of_two, smallest
from .._problems import Formula
from .cpu_rules import cpu_schedule, cpu_spread
from .geometry import Geometry
from .gpu_spread import ACCESS_BYTES, GPU_THREADS, MAX_TURNS
from .kernel import Kernel, Schedule, is_adjacent, itemsize, phase, row_slots
from .traffic import Spread, kept_items

_INPUT, _OUTPUT = 0, 1
# Splitting reads the input twice, which costs more than an unfilled device until this few threads are at work.
FEW_THREADS = GPU_THREADS // 8
# Keeps the partial sums well under a tenth of the input.
SHORTEST_CHUNK = 512


def _team(geometry: Geometry, schedule: Schedule, target: Target) -> int:
    useful = min(schedule.threads, power_of_two(row_slots(geometry, schedule) / schedule.unroll))
    if not schedule.column:
        return useful
    across = power_of_two(geometry.kept[-1].extent / schedule.width)
    most = largest(1, schedule.threads // smallest(across, target.lanes if schedule.width == 1 else target.lanes // 4))
    wanted = power_of_two(GPU_THREADS / kept_items(geometry, schedule))
    return smallest(useful, most, largest(target.lanes // across, wanted))


def _gpu_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    column, line = geometry.column, geometry.inner(geometry.column).extent
    width = min(8, ACCESS_BYTES // max(itemsize(formula, _INPUT), itemsize(formula, _OUTPUT)))
    schedule = Schedule("stream", column, min(256, target.max_threads), width, 4)
    scalar = schedule._replace(width=1, unroll=8)
    if not is_adjacent(geometry, _OUTPUT, column):
        schedule = scalar
    elif line % width or any(phase(geometry, _OUTPUT, schedule)):
        is_long_line = not column and len(geometry.swept) == 1 and line >= 64 * width
        schedule = schedule._replace(ragged=True) if is_long_line else scalar
    if not column and line >= 16 * schedule.threads * width:
        schedule = schedule._replace(unroll=8)
    team = _team(geometry, schedule, target)
    turns = row_slots(geometry, schedule) / (team * schedule.unroll)
    few = kept_items(geometry, schedule) * team < FEW_THREADS and turns > 4 and geometry.length >= 2 * SHORTEST_CHUNK
    return schedule._replace(mode="split") if few or turns > MAX_TURNS else schedule


def scan_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    if target.is_gpu:
        return _gpu_schedule(formula, geometry, target)
    schedule = cpu_schedule(formula, geometry, target)
    return schedule._replace(mode="split" if schedule.mode == "split" else "stream", unroll=4)


def scan_spread(kernel: Kernel, geometry: Geometry, target: Target) -> Spread:
    if not target.is_gpu:
        return cpu_spread(kernel, geometry)
    schedule = kernel.schedule
    team = _team(geometry, schedule, target)
    if schedule.mode == "stream":
        return Spread(team)
    turns = ceil_div(row_slots(geometry, schedule), team * schedule.unroll)
    wanted = ceil_div(4 * GPU_THREADS, kept_items(geometry, schedule) * team)
    # Each chunk's team reads all of a row's partial sums.
    splits = smallest(wanted, turns, 16 * team, geometry.length // SHORTEST_CHUNK)
    return Spread(team, largest(1, splits, ceil_div(turns, MAX_TURNS)))
