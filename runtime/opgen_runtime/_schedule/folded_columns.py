"""Long columns of packed matrices on a GPU, whose lines are too short or too odd for aligned vectors.

Several lines are taken for one *fold*, which is a whole number of vectors. A thread steps from fold to fold, so each of
its lanes stays in one column.
"""

from .._extents import largest, power_of_two, smallest
from .._problems import Formula, traits_of
from .geometry import Geometry
from .kernel import Schedule, is_adjacent, is_plain
from .traffic import streams_of

# A fold is whole sectors. If its lines are short it has more of them, to fill the tiles of several workgroups.
_FEWEST_LINES, _MOST_LINES, _WANTED_ELEMENTS = 16, 64, 2048
# The partial results of a column that one thread combines.
_PARTIALS_FOR_A_THREAD = 4


def lines_in_fold(geometry: Geometry) -> int:
    return largest(_FEWEST_LINES, smallest(_MOST_LINES, power_of_two(_WANTED_ELEMENTS / geometry.kept[-1].extent)))


def in_folds(geometry: Geometry, schedule: Schedule) -> Geometry:
    """As if each fold were a line. The last whole one and the rest are left out, and go lane by lane."""
    if not schedule.folded:
        return geometry
    (*slabs, columns), (rows,), lines = geometry.kept, geometry.swept, lines_in_fold(geometry)
    kept = (*slabs, columns._replace(extent=columns.extent * lines))
    return geometry._replace(kept=kept, swept=(rows._replace(extent=rows.extent // lines - 1),))


def is_packed(geometry: Geometry, operand: int) -> bool:
    """Whether each line of its columns follows the one before without a gap."""
    return is_adjacent(geometry, operand, True) and geometry.swept[-1].strides[operand] == geometry.kept[-1].extent


def slab_phase(geometry: Geometry, operand: int, width: int) -> tuple[int, ...]:
    """How the start of each matrix lies against vector boundaries."""
    return tuple(it % width for it in (geometry.offsets[operand], *(loop.strides[operand] for loop in geometry.kept[:-1])))


def can_fold(formula: Formula, geometry: Geometry) -> bool:
    is_simple = traits_of(formula).kind == "nest" and not (formula.checks or formula.multiplies or geometry.lookups)
    if not (is_simple and formula.can_split and geometry.column and len(geometry.swept) == 1 and is_plain(geometry)):
        return False
    streams = streams_of(formula, geometry)
    return bool(streams) and is_packed(geometry, streams[0]) and geometry.length >= 2 * _MOST_LINES


def merging_team(partials: int, threads: int) -> int:
    """The threads that combine so many partial results of a column."""
    return smallest(threads, power_of_two(partials / _PARTIALS_FOR_A_THREAD))
