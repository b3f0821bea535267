"""The default schedule on a GPU."""

import itertools
import math

from .._devices import Target
from .._extents import power_of_two, smallest
from .._problems import Formula, traits_of
from .geometry import Geometry
from .gpu_column_rules import column_schedule
from .gpu_revisit_rules import revisiting_schedule
from .gpu_spread import ACCESS_BYTES, BAND_PLANES, split_if_few, widest_element
from .gpu_staged_rules import staged_columns, staged_schedule
from .kernel import (
    INTERLEAVING,
    MOST_REPEATS,
    Schedule,
    column_items,
    is_adjacent,
    is_flat,
    is_same_in_planes,
    itemsize,
    phase,
    row_slots,
)
from .traffic import stores_outputs, streams_of

# The ends of longer lines cost less than finding each lane's coordinates.
FLAT_LINE = 4096
# The L2 cache does not keep a larger operand while the others stream through it.
_KEPT_BYTES = 8 << 20
_SHORT_LINE, _LARGE_MAP = 512, 2**22
# More vectors than this would not fit in the registers at twice their width.
_MOST_DOUBLED = 8
_SMALLEST_BANDED, _MOST_PLACES = 2**20, 18


def _flat(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule | None:
    streams, flat = streams_of(formula, geometry), schedule._replace(ragged=True, flat=True)
    if len(geometry.swept) == 1 or geometry.length < 6 * schedule.width or geometry.swept[-1].extent > FLAT_LINE:
        return None
    alike = len({phase(geometry, n, flat) for n in streams}) == 1
    return flat if alike and all(is_flat(geometry, n) for n in streams) else None


def _for_shifted_inputs(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule | None:
    """An input that is not aligned as the output is, as in a stencil, is read an element at a time.

    If a thread's elements are neighbours, each such load spans four lines of the first cache, which then sets the pace.
    """
    streams, line = streams_of(formula, geometry), geometry.swept[-1].extent
    if formula.scatters or not all(is_adjacent(geometry, n, False) for n in streams):
        return None
    shifted = sum(phase(geometry, n, schedule) != phase(geometry, streams[0], schedule) for n in streams)
    arrays = {formula.slots[n].binding: itemsize(formula, n) for n in streams}
    if 4 * shifted <= sum(arrays.values()):
        return None
    apart = schedule._replace(width=4, unroll=2 if len(streams) <= 6 else 1, interleaved=True)
    return apart if INTERLEAVING * apart.width <= line >= 0.75 * column_items(line, apart) * apart.width else None


def _repeats_a_large_operand(formula: Formula, geometry: Geometry) -> bool:
    slowest, *others = geometry.swept
    repeated = (n for n, it in enumerate(formula.slots) if it.role == "input" and not slowest.strides[n])
    sizes = [itemsize(formula, n) * math.prod(it.extent for it in others if it.strides[n]) for n in repeated]
    return any(it > _KEPT_BYTES for it in sizes) and slowest.extent <= MOST_REPEATS and not formula.scatters


def _divides(formula: Formula, geometry: Geometry, schedule: Schedule) -> bool:
    """Whether all lines are whole vectors, in each array that moves along them."""
    arrays = (n for n, it in enumerate(formula.slots) if it.role in ("input", "output"))
    moving = [n for n in arrays if geometry.swept[-1].strides[n] != 0]
    is_aligned = all(is_adjacent(geometry, n, False) and not any(phase(geometry, n, schedule)) for n in moving)
    return geometry.swept[-1].extent % schedule.width == 0 and is_aligned


def _at_half_width(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule | None:
    """The ends of short lines, such as planes of 14 by 14, would repeat much of a long formula."""
    half, traits = schedule._replace(width=schedule.width // 2), traits_of(formula)
    is_long = formula.reduces and not (traits.is_simple or traits.stores_as_it_sums)
    has_many_ends = geometry.swept[-1].extent < _SHORT_LINE and (len(geometry.swept) > 1 or not formula.revisits)
    pays = is_long and has_many_ends and half.width == 4
    return half if pays and _divides(formula, geometry, half) else None


def _at_double_width(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """A large and costly map is bound by its instructions, and over several loops many go to addresses."""
    double, line = schedule._replace(width=2 * schedule.width), geometry.swept[-1]
    if target.kind != "cuda" or not traits_of(formula).is_costly or schedule.ragged or schedule.width not in (4, 8):
        return None
    vectors = sum(it.role == "input" and line.strides[n] != 0 for n, it in enumerate(formula.slots))
    pays = len(geometry.swept) > 1 and vectors <= _MOST_DOUBLED and geometry.length >= _LARGE_MAP
    pays = pays and not formula.scatters
    return double if pays and _divides(formula, geometry, double) else None


def _lookups(formula: Formula) -> list[int]:
    """The operand of each."""
    names = [it.name for it in formula.slots]
    return [names.index(it[2]) for it in formula.options.steps if it[0] == "lookup"] if formula.is_fused else []


def _scattered_taps(formula: Formula, geometry: Geometry) -> int:
    return sum(geometry.swept[-1].strides[n] != 1 for n in _lookups(formula))


def _has_whole_outputs(formula: Formula, geometry: Geometry, schedule: Schedule) -> bool:
    outputs = (n for n, it in enumerate(formula.slots) if it.role == "output")
    is_aligned = all(is_adjacent(geometry, n, False) and not any(phase(geometry, n, schedule)) for n in outputs)
    return geometry.swept[-1].extent % schedule.width == 0 and is_aligned


def _in_bands(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """For a large map that would work out the same places, or the same factors, again in each plane."""
    planes, line, looked_up = geometry.swept[0], geometry.swept[-1], dict(geometry.lookups)
    if not target.is_nvidia or formula.scatters or len(geometry.swept) == 1 or geometry.length < _SMALLEST_BANDED:
        return None
    positions, inputs = ([n for n, it in enumerate(formula.slots) if it.role == role] for role in ("position", "input"))
    has_places = any(is_same_in_planes(geometry, n) for n in positions)
    factors = sum(is_same_in_planes(geometry, n) and n not in looked_up and line.strides[n] != 0 for n in inputs)
    pays = planes.extent >= BAND_PLANES if has_places else factors > 1 and planes.extent >= 2 * BAND_PLANES
    if not pays or _repeats_a_large_operand(formula, geometry):
        return None
    # Each lane of a tap has its place in a register.
    taps = _scattered_taps(formula, geometry) * any(line.strides[n] != 0 for n in positions)
    unroll = 2 if not looked_up and len(inputs) - factors <= 1 else 1
    banded = schedule._replace(unroll=unroll, windows=True)
    if not taps:
        return banded if _divides(formula, geometry, banded) else None
    widths = (it for it in (8, 4, 2) if it <= schedule.width and it * taps <= _MOST_PLACES)
    fitting = (banded._replace(width=it) for it in widths)
    return next((it for it in fitting if _has_whole_outputs(formula, geometry, it)), banded._replace(width=1))


def _row_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    streams, line = streams_of(formula, geometry), geometry.swept[-1].extent
    schedule = Schedule("stream", False, min(256, target.max_threads), width, 4)
    if not streams:
        return split_if_few(formula, geometry, schedule._replace(width=1, unroll=16), target)
    if not formula.reduces and (interleaved := _for_shifted_inputs(formula, geometry, schedule)):
        return interleaved
    if not formula.reduces and (banded := _in_bands(formula, geometry, schedule, target)):
        return banded
    if not is_adjacent(geometry, streams[0], False):
        schedule = schedule._replace(width=1)
    elif line % width or any(phase(geometry, streams[0], schedule)):
        if formula.reduces and (staged := staged_schedule(formula, geometry, width, target)):
            return staged
        if not formula.reduces and (flat := _flat(formula, geometry, schedule)):
            return flat._replace(unroll=1)
        ragged = schedule._replace(ragged=True) if line >= 6 * width else schedule._replace(width=1)
        schedule = _at_half_width(formula, geometry, schedule) or ragged
    if not formula.reduces:
        crosswise = schedule.width > 1 and _repeats_a_large_operand(formula, geometry)
        schedule = _at_double_width(formula, geometry, schedule, target) or schedule
        # A row at an index waits for that index, so a thread has fewer bytes under way.
        waits = len(_lookups(formula)) == 1 and schedule.width <= width and geometry.length >= _SMALLEST_BANDED
        return schedule._replace(unroll=8 if schedule.width == 1 else 2 if waits else 1, crosswise=crosswise)
    if not formula.revisits:
        far_apart = abs(geometry.swept[-1].strides[streams[0]]) * itemsize(formula, streams[0]) >= 128
        is_crowded = stores_outputs(formula) or (schedule.ragged and not traits_of(formula).locates)
        unroll = 1 if far_apart else 2 if is_crowded and schedule.width > 1 else 4
        if traits_of(formula).locates and schedule.width > 1 and row_slots(geometry, schedule) <= 2:
            unroll = row_slots(geometry, schedule)
        return split_if_few(formula, geometry, schedule._replace(unroll=unroll), target)
    return revisiting_schedule(formula, geometry, schedule, target)


def _tallying_schedule(formula: Formula, geometry: Geometry, width: int, target: Target) -> Schedule:
    """A thread's share of each tally stays in registers too, so it holds less of the row."""
    streams, schedule = streams_of(formula, geometry), Schedule("stream", False, min(256, target.max_threads), width, 2)
    is_whole = geometry.swept[-1].extent % width == 0 and not any(phase(geometry, streams[0], schedule))
    if not (is_whole and is_adjacent(geometry, streams[0], False)):
        schedule = schedule._replace(width=1)
    unit = max(1, 8 // max(schedule.width, 4))
    # Only a workgroup's size holds down the registers that this driver takes.
    if target.arch == "nvidia" and 256 * unit < row_slots(geometry, schedule) <= 1024 * unit and schedule.width > 1:
        return schedule._replace(mode="resident", threads=1024, unroll=unit)
    # Several tallies need more registers than two workgroups of 256 threads can have.
    is_crowded = target.kind == "cuda" and sum(it.role == "tally" for it in formula.slots) > 1
    for threads, unroll in itertools.product((128, 256, 512) if is_crowded else (256, 512), (2 * unit, 3 * unit)):
        held = schedule._replace(mode="resident", threads=min(threads, target.max_threads), unroll=unroll)
        slots = row_slots(geometry, held)
        if slots <= smallest(held.threads, power_of_two(slots / (3 * unit))) * unroll or slots == held.threads * unroll:
            return held
    return schedule._replace(threads=min(1024, target.max_threads))


def gpu_schedule(formula: Formula, geometry: Geometry, target: Target) -> Schedule:
    width = ACCESS_BYTES // widest_element(formula, geometry)
    if formula.tallies:
        return _tallying_schedule(formula, geometry, width, target)
    if geometry.column:
        return staged_columns(formula, geometry, width, target) or column_schedule(formula, geometry, width, target)
    return _row_schedule(formula, geometry, width, target)
