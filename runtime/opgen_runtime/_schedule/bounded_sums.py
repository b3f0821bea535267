"""Sums down columns whose terms are zeros from some position on, which the data decides: `where(j < count, term, 0)`.

A GPU stops there, so that a bag or a run of rows costs what it holds and not what it might hold.
"""

from .._devices import Target
from .._extents import largest, power_of_two, smallest
from .._problems import Formula
from .geometry import Geometry
from .gpu_spread import GPU_THREADS, MAX_TURNS
from .kernel import Kernel, is_plain, is_uniform
from .traffic import Spread, kept_items, stores_outputs

_LARGEST_TEAM = 16


def _leaves(steps: tuple, number: int) -> set[tuple]:
    """The steps with a name or a text on which it depends."""
    needed, found = {number}, set()
    for earlier in range(number, -1, -1):
        if earlier in needed:
            needed.update(it for it in steps[earlier][2:] if isinstance(it, int))
            found |= {steps[earlier]} if isinstance(steps[earlier][2], str) else set()
    return found


def is_bounded_sum(formula: Formula, geometry: Geometry) -> bool:
    """Whether its one sum has that form, with a position that is at least the term's number."""
    if not formula.is_fused or formula.checks or stores_outputs(formula) or [*map(len, formula.passes)] != [1]:
        return False
    steps, slots = formula.options.steps, {it.name: n for n, it in enumerate(formula.slots)}
    op, _, term, *_ = steps[formula.passes[0][0]]
    if op != "sum" or steps[term][0] != "where" or not geometry.column or len(geometry.swept) > 1:
        return False
    test, _, otherwise = (steps[it] for it in steps[term][2:])
    if test[0] != "less" or otherwise[::2] != ("constant", "0.0") or not is_plain(geometry):
        return False
    position = steps[test[2]]
    if position[:2] != ("position", "s64") or len(position) > 3:
        return False
    counter, read = slots[position[2]], [slots[it[2]] for it in _leaves(steps, test[3]) if it[2] in slots]
    counts = geometry.swept[0].strides[counter] >= 1 and all(it.strides[counter] >= 0 for it in geometry.kept)
    return counts and geometry.offsets[counter] >= 0 and all(is_uniform(geometry, n) for n in read)


def suits_one_team(geometry: Geometry, target: Target) -> bool:
    return target.kind != "vulkan" or geometry.length <= MAX_TURNS


def bounded_spread(kernel: Kernel, geometry: Geometry) -> Spread:
    """Most columns are taken to end early, so only few of them get more than one thread."""
    if kernel.schedule.solo:
        return Spread(1)
    filling = power_of_two(GPU_THREADS / (4 * kept_items(geometry, kernel.schedule)))
    return Spread(largest(1, smallest(_LARGEST_TEAM, filling, power_of_two(geometry.length / kernel.schedule.unroll))))
