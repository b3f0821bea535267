"""Sums down columns whose terms are zeros from some position on, which the data decides: `where(j < count, term, 0)`.

A GPU stops there, so that a bag or a run of rows costs what it holds and not what it might hold.
"""

from .._devices import Target
from .._extents import largest, power_of_two, smallest
from .._faults import FAULTS
from .._graph import postorder
from .._problems import Formula
from .geometry import Geometry
from .gpu_spread import GPU_THREADS, MAX_TURNS
from .kernel import Kernel, Schedule, is_plain, is_uniform
from .traffic import Spread, aligned_columns, kept_items, stores_outputs

_LARGEST_TEAM = 16


def _needed(steps: tuple, number: int) -> list[tuple]:
    """A step, and those on which it depends."""
    return [steps[it] for it in postorder([number], lambda it: [n for n in steps[it][2:] if isinstance(n, int)])]


def _ends_at_a_count(formula: Formula, geometry: Geometry, reduction: int) -> bool:
    """Its position must be at least the term's number, and no term may have a check to make."""
    steps, slots = formula.options.steps, {it.name: n for n, it in enumerate(formula.slots)}
    op, _, term, *_ = steps[reduction]
    if op != "sum" or steps[term][0] != "where" or any(it[0] in FAULTS for it in _needed(steps, term)):
        return False
    test, _, otherwise = (steps[it] for it in steps[term][2:])
    if test[0] != "less" or otherwise[::2] != ("constant", "0.0"):
        return False
    position = steps[test[2]]
    if position[:2] != ("position", "s64") or len(position) > 3:
        return False
    counter, read = slots[position[2]], [slots[it[2]] for it in _needed(steps, test[3]) if it[2] in slots]
    counts = geometry.swept[0].strides[counter] >= 1 and all(it.strides[counter] >= 0 for it in geometry.kept)
    return counts and geometry.offsets[counter] >= 0 and all(is_uniform(geometry, n) for n in read)


def is_bounded_sum(formula: Formula, geometry: Geometry) -> bool:
    """Whether all its reductions have that form, and nothing else needs the terms that are left out."""
    if not formula.is_fused or stores_outputs(formula) or len(formula.passes) != 1:
        return False
    is_one_line = len(geometry.swept) == 1 and is_plain(geometry)
    return is_one_line and all(_ends_at_a_count(formula, geometry, it) for it in formula.passes[0])


def bounded_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule | None:
    """For a sum of rows at indices. It is across columns however its operands lie, since only those can stop early."""
    has_short_loops = target.kind != "vulkan" or geometry.length <= MAX_TURNS
    if not (geometry.lookups and has_short_loops and is_bounded_sum(formula, geometry)):
        return None
    scalar = Schedule("stream", True, min(256, target.max_threads), 1, 2, bounded=True)
    # A thread's columns share the work of finding each row.
    aligned = (aligned_columns(formula, geometry, scalar._replace(width=it)) for it in (8, 4))
    schedule = next(filter(None, aligned), scalar)
    is_alone = kept_items(geometry, schedule) >= GPU_THREADS // 4
    return schedule._replace(threads=min(128, schedule.threads), solo=True) if is_alone else schedule


def bounded_spread(kernel: Kernel, geometry: Geometry) -> Spread:
    """Most columns are taken to end early, so only few of them get more than one thread."""
    if kernel.schedule.solo:
        return Spread(1)
    filling = power_of_two(GPU_THREADS / (4 * kept_items(geometry, kernel.schedule)))
    return Spread(largest(1, smallest(_LARGEST_TEAM, filling, power_of_two(geometry.length / kernel.schedule.unroll))))
