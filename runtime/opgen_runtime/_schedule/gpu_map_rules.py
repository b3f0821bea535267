"""The default schedule of a map on a GPU."""

import math

from .._devices import Target
from .._problems import Formula, traits_of
from .geometry import Geometry
from .gpu_spread import BAND_PLANES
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
)
from .traffic import has_whole_vectors, streams_of, with_ragged_ends

# The ends of longer lines cost less than finding each lane's coordinates.
FLAT_LINE = 4096
# The L2 cache does not keep a larger operand while the others stream through it.
_KEPT_BYTES = 8 << 20
_LARGE_MAP = 2**22
# More vectors than this would not fit in the registers at twice their width.
_MOST_DOUBLED = 8
# A smaller map needs all its threads to fill the device.
_SMALLEST_BANDED = 2**20
# Of the lanes of a thread's taps, each of which has its place in a register.
_MOST_PLACES = 18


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


def _at_double_width(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule | None:
    """A large and costly map is bound by its instructions, and over several loops many go to addresses."""
    double, line = schedule._replace(width=2 * schedule.width), geometry.swept[-1]
    if target.kind != "cuda" or not traits_of(formula).is_costly or schedule.ragged or schedule.width not in (4, 8):
        return None
    vectors = sum(it.role == "input" and line.strides[n] != 0 for n, it in enumerate(formula.slots))
    pays = len(geometry.swept) > 1 and vectors <= _MOST_DOUBLED and geometry.length >= _LARGE_MAP
    pays = pays and not formula.scatters
    return double if pays and has_whole_vectors(formula, geometry, double) else None


def _lookups(formula: Formula) -> list[int]:
    """The operand of each."""
    names = [it.name for it in formula.slots]
    return [names.index(it[2]) for it in formula.options.steps if it[0] == "lookup"] if formula.is_fused else []


def _scattered_taps(formula: Formula, geometry: Geometry) -> int:
    return sum(geometry.swept[-1].strides[n] != 1 for n in _lookups(formula))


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
    taps = _scattered_taps(formula, geometry) * any(line.strides[n] != 0 for n in positions)
    unroll = 2 if not looked_up and len(inputs) - factors <= 1 else 1
    banded = schedule._replace(unroll=unroll, windows=True)
    if not taps:
        return banded if has_whole_vectors(formula, geometry, banded) else None
    widths = (it for it in (8, 4, 2) if it <= schedule.width and it * taps <= _MOST_PLACES)
    fitting = (banded._replace(width=it) for it in widths)
    whole = (it for it in fitting if has_whole_vectors(formula, geometry, it, ("output",)))
    return next(whole, banded._replace(width=1))


def map_schedule(formula: Formula, geometry: Geometry, schedule: Schedule, target: Target) -> Schedule:
    """`schedule` has the widest vectors."""
    first, line, width = streams_of(formula, geometry)[0], geometry.swept[-1].extent, schedule.width
    if special := _for_shifted_inputs(formula, geometry, schedule) or _in_bands(formula, geometry, schedule, target):
        return special
    if not is_adjacent(geometry, first, False):
        schedule = schedule._replace(width=1)
    elif line % width or any(phase(geometry, first, schedule)):
        if flat := _flat(formula, geometry, schedule):
            return flat._replace(unroll=1)
        schedule = with_ragged_ends(schedule, line)
    crosswise = schedule.width > 1 and _repeats_a_large_operand(formula, geometry)
    schedule = _at_double_width(formula, geometry, schedule, target) or schedule
    # A row at an index waits for that index, so a thread has fewer bytes under way.
    waits = len(_lookups(formula)) == 1 and schedule.width <= width and geometry.length >= _SMALLEST_BANDED
    return schedule._replace(unroll=8 if schedule.width == 1 else 2 if waits else 1, crosswise=crosswise)
