"""Maps that add their values at indices, where two may meet.

A GPU adds atomically. A CPU gives each element of the output to one workgroup, which adds to it in a fixed order.
"""

import itertools
import math

from .._devices import Target, thread_count
from .._extents import ceil_div, round_up, smallest
from .._problems import Formula
from .geometry import Geometry, Loop
from .kernel import Kernel, Schedule, is_adjacent, phase
from .traffic import Spread

# A CPU's workgroup takes whole multiples of so many elements from each line, and shorter pieces defeat the prefetcher.
_STRETCH = 64


def _output(formula: Formula) -> int:
    return next(n for n, it in enumerate(formula.slots) if it.role == "output")


def atomic_width(formula: Formula, target: Target) -> int:
    """How many elements one atomic instruction can add."""
    widths = {"f16": 8, "bf16": 8, "f32": 4} if target.is_hopper_or_later else {}
    return widths.get(formula.slots[_output(formula)].dtype, 1)


def as_needed(formula: Formula, geometry: Geometry, target: Target) -> Geometry:
    """Without the strides of indices, which only tell whether vectors are aligned. A CPU's need not be."""
    return geometry._replace(lookups=()) if formula.accumulates and not target.is_gpu else geometry


def accumulating_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    """Where a GPU adds single elements, neighbouring threads take neighbours, which the cache adds together."""
    output = _output(formula)
    if not target.is_gpu:
        return Schedule("stream", False, 1, max(8, target.lanes) if is_adjacent(geometry, output, False) else 1, 2)
    wide = Schedule("stream", False, min(256, target.max_threads), atomic_width(formula, target), 2)
    is_whole = geometry.swept[-1].extent % wide.width == 0 and not any(phase(geometry, output, wide))
    has_vectors = wide.width > 1 and is_adjacent(geometry, output, False) and is_whole
    return wide if has_vectors else wide._replace(width=1, unroll=4)


def for_each_thread(spread: Spread) -> Spread:
    """More workgroups would only shorten a CPU's stretches. Their number changes no bit of the result."""
    return spread._replace(splits=smallest(spread.splits, thread_count()))


def why_not_accumulated(kernel: Kernel) -> str | None:
    schedule = kernel.schedule
    plain = Schedule("stream", False, schedule.threads, schedule.width, schedule.unroll)
    return "a sum at indices takes only plain schedules" if kernel.formula.accumulates and schedule != plain else None


def disjoint_parts(formula: Formula, geometry: Geometry, wanted: int) -> tuple[int, int]:
    """For about so many of a CPU's workgroups: how many elements make a band of lines, and a stretch of one line.

    Elements can meet only if they differ in loops that do not move the output, so those loops are never cut.
    """
    output, (*outer, line) = _output(formula), geometry.swept

    def moves(loop: Loop) -> bool:
        return loop.strides[output] != 0 and not loop.jumps[output]

    uncut = line.extent * math.prod(it.extent for it in itertools.dropwhile(moves, outer))
    band = round_up(ceil_div(geometry.length, wanted), uncut)
    stretches = ceil_div(wanted, ceil_div(geometry.length, band)) if moves(line) else 1
    return band, round_up(ceil_div(line.extent, stretches), _STRETCH)
