"""What the rules of CPUs and GPUs share: which operands carry the bytes, and how a launch spreads them."""

from typing import NamedTuple

from .._extents import ceil_div
from .._problems import Formula
from .geometry import Geometry
from .kernel import Schedule, column_items, is_adjacent, itemsize, phase


class Spread(NamedTuple):
    """The run-time half of a schedule. Each row is cut into `splits` chunks.

    On a GPU `team` threads, a power of two, share a chunk; on a CPU one workgroup takes `team` rows.
    """

    team: int
    splits: int = 1


def streams_of(formula: Formula, geometry: Geometry) -> list[int]:
    """The operands that carry the traffic: those that move with every loop, or else rows at indices. Outputs first."""
    loops = [loop for loop in geometry.kept + geometry.swept if loop.extent > 1]
    stored = [n for role in ("output", "input") for n, it in enumerate(formula.slots) if it.role == role]
    moving = [n for n in stored if all(loop.strides[n] for loop in loops)]
    indexed = (n for n in stored if n in dict(geometry.lookups) and geometry.inner(geometry.column).strides[n] == 1)
    return moving or [*indexed] or stored


def stores_outputs(formula: Formula) -> bool:
    return any(slot.role == "output" for slot in formula.slots)


def input_streams(formula: Formula, geometry: Geometry) -> int:
    return sum(formula.slots[n].role == "input" for n in streams_of(formula, geometry))


def input_bytes(formula: Formula, geometry: Geometry) -> int:
    """Of one element of each input that carries traffic."""
    return sum(itemsize(formula, n) for n in streams_of(formula, geometry) if formula.slots[n].role == "input")


def kept_items(geometry: Geometry, schedule: Schedule) -> int:
    """How many rows there are, where a vector across columns or a tally's band counts as one."""
    if not schedule.column:
        return ceil_div(geometry.rows, geometry.band)
    extent = geometry.kept[-1].extent
    return geometry.rows // extent * column_items(extent, schedule)


def has_whole_vectors(
    formula: Formula, geometry: Geometry, schedule: Schedule, roles: tuple[str, ...] = ("input", "output")
) -> bool:
    """Whether all lines are whole vectors, in each array of those roles that moves along them."""
    arrays = (n for n, it in enumerate(formula.slots) if it.role in roles)
    moving = [n for n in arrays if geometry.swept[-1].strides[n] != 0]
    is_aligned = all(is_adjacent(geometry, n, False) and not any(phase(geometry, n, schedule)) for n in moving)
    return geometry.swept[-1].extent % schedule.width == 0 and is_aligned


def with_ragged_ends(schedule: Schedule, line: int) -> Schedule:
    """For lines that are not aligned. Short ones would be all ends."""
    return schedule._replace(ragged=True) if line >= 6 * schedule.width else schedule._replace(width=1)


def aligned_columns(formula: Formula, geometry: Geometry, schedule: Schedule) -> Schedule | None:
    streams = streams_of(formula, geometry)
    divides = streams and is_adjacent(geometry, streams[0], True) and geometry.kept[-1].extent % schedule.width == 0
    return schedule if divides and not any(phase(geometry, streams[0], schedule)) else None
