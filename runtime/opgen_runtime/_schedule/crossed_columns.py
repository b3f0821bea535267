"""Reductions in which some operands lie along the rows and others across them, as when a result is transposed.

Vectors lie across the rows. A thread takes several consecutive elements of each of its columns, so a crossed operand
gets vectors too, and the block turns in registers. All other rules and the launch count such a stretch as one element.
"""

from .._devices import Target
from .._extents import ceil_div, isqrt, largest, power_of_two, smallest
from .._problems import Formula, traits_of
from .cpu_rules import cpu_schedule, cpu_spread
from .crossing import has_vectors
from .fitting import kernel_for
from .geometry import Geometry
from .gpu_spread import ACCESS_BYTES, MAX_TURNS, MULTIPROCESSORS, gpu_spread, split_if_few
from .kernel import Access, Crossing, Kernel, Schedule, is_plain, is_uniform, itemsize
from .traffic import Spread, input_bytes, input_streams, kept_items, streams_of
from .validity import why_loops_invalid

# The threads of a subgroup that lie side by side across the columns. The others then continue the crossed vectors.
_THREADS_ACROSS = 8
_WIDTH, _HELD = 4, 64
# Of a tile of columns that the L2 cache keeps for a second sweep.
_CACHED_TILE = 128 * 1024
_FEWEST_COLUMNS = 16
# One wave: turning the blocks leaves a multiprocessor registers for four small workgroups.
_SPLIT_GROUPS = 4 * MULTIPROCESSORS
# Elements that lie a multiple of this apart share a few sets of a CPU's caches, which then keep only so many.
_ALIASING_BYTES, _ALIASING_STRETCH = 2048, 64


def _across(geometry: Geometry, number: int) -> Geometry:
    """With that kept loop as the fastest."""
    kept = [*geometry.kept]
    kept.append(kept.pop(-number))
    return geometry._replace(kept=tuple(kept), column=True)


def in_stretches(geometry: Geometry, crossing: Crossing) -> Geometry:
    """The strides stay those of single elements."""
    *outer, line = geometry.swept
    swept = (*outer, line._replace(extent=line.extent // crossing.width))
    return _across(geometry, crossing.order[1])._replace(swept=swept)


def why_columns_not_crossed(kernel: Kernel, crossing: Crossing, geometry: Geometry, target: Target) -> str | None:
    if len(geometry.kept) < crossing.order[1] or not is_plain(geometry):
        return "the call has other axes, or blocks"
    if geometry.swept[-1].extent % crossing.width:
        return f"the rows are no multiple of {crossing.width} elements"
    for operand, (slot, access) in enumerate(zip(kernel.formula.slots, kernel.accesses)):
        if access.lanes == "crossed" and not has_vectors(
            geometry, operand, [-1], crossing.width if target.is_gpu else 1
        ):
            return f"{slot.name} is not contiguous and aligned along the rows"
    return why_loops_invalid(kernel, in_stretches(geometry, crossing), target)


def _direct_strides(kernel: Kernel, geometry: Geometry) -> list[int]:
    """In bytes, from one element of a column to the next."""
    vectors = (n for n, it in enumerate(kernel.accesses) if it.lanes == "vector")
    return [geometry.swept[-1].strides[n] * itemsize(kernel.formula, n) for n in vectors]


def crossed_columns_spread(kernel: Kernel, crossing: Crossing, geometry: Geometry, target: Target) -> Spread:
    if not target.is_gpu:
        spread, direct = cpu_spread(kernel, _across(geometry, crossing.order[1])), _direct_strides(kernel, geometry)
        if kernel.chunked and not any(it % _ALIASING_BYTES for it in direct):
            shortest = smallest(ceil_div(geometry.length, _ALIASING_STRETCH), isqrt(geometry.length))
            return spread._replace(splits=largest(spread.splits, shortest))
        return spread
    seen = in_stretches(geometry, crossing)
    is_read_twice = kernel.schedule.mode == "split" and kernel.formula.revisits
    across = _THREADS_ACROSS * (2 if is_read_twice else 1)
    spread, wanted = gpu_spread(kernel, seen, target), kernel.schedule.threads // across
    if kernel.schedule.mode == "resident":
        return spread
    team = smallest(wanted, power_of_two(seen.length))
    if not is_read_twice:
        return spread._replace(team=largest(spread.team, team))
    tiles = ceil_div(kept_items(seen, kernel.schedule) * team, kernel.schedule.threads)
    splits = smallest(_SPLIT_GROUPS // tiles, 4 * team, seen.length // team)
    return Spread(team, largest(1, splits, ceil_div(seen.length, team * MAX_TURNS)))


def _gpu_schedule(formula: Formula, seen: Geometry, stretch: int, target: Target) -> Schedule:
    """A column stays in its team's registers if it fits, and else in the cache if that is likely."""
    schedule = Schedule("stream", True, min(256, target.max_threads), _WIDTH, 1)
    if formula.revisits:
        unrolls = range(1, max(1, _HELD // (_WIDTH * stretch * max(1, input_streams(formula, seen)))) + 1)
        for threads in (schedule.threads, min(512, target.max_threads)):
            for unroll in (it for it in unrolls if seen.length <= threads // _THREADS_ACROSS * it):
                return schedule._replace(mode="resident", threads=threads, unroll=unroll)
        tile = seen.length * stretch * _THREADS_ACROSS * _WIDTH * input_bytes(formula, seen)
        if formula.can_split and tile > _CACHED_TILE:
            return schedule._replace(mode="split", threads=min(128, schedule.threads))
    return split_if_few(formula, seen, schedule, target)


def crossed_columns_kernel(formula: Formula, geometry: Geometry, target: Target) -> Kernel | None:
    """For a reduction. None unless it gains from this, and its rows are whole stretches."""
    if traits_of(formula).kind != "nest" or formula.multiplies or formula.tallies:
        return None
    line, looked_up = geometry.swept[-1], dict(geometry.lookups)
    streams = [n for n in streams_of(formula, geometry) if n not in looked_up and line.strides[n]]
    crossed = [n for n in streams if line.strides[n] == 1]
    direct = [n for n in streams if n not in crossed]
    if not (crossed and direct):
        return None
    loops = (it for it in enumerate(reversed(geometry.kept), 1) if it[1].strides[direct[0]] == 1)
    number, columns = next(loops, (0, line))
    if not number or columns.extent < _FEWEST_COLUMNS or not all(columns.strides[n] for n in crossed):
        return None
    if target.is_gpu:
        stretches = [max(8, ACCESS_BYTES // max(itemsize(formula, n) for n in crossed)), 8]
    else:
        stretches = [max(8, target.lanes), 8]
    for stretch in (it for it in stretches if line.extent % it == 0):
        crossing = Crossing((-1, number), stretch)
        seen = in_stretches(geometry, crossing)
        if target.is_gpu:
            schedule = _gpu_schedule(formula, seen, stretch, target)
        else:
            is_split = cpu_schedule(formula, _across(geometry, number), target).mode == "split"
            schedule = Schedule("split" if is_split else "stream", True, 1, stretch, 1)
        kernel = kernel_for(formula, seen, schedule, target)
        accesses = tuple(
            Access("crossed") if n in crossed else it._replace(uniform=is_uniform(geometry, n))
            for n, it in enumerate(kernel.accesses)
        )
        kernel = kernel._replace(accesses=accesses, crossing=crossing)
        if accesses[direct[0]].lanes == "vector" and not why_columns_not_crossed(kernel, crossing, geometry, target):
            return kernel
    return None
