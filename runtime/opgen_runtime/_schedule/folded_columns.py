"""Long columns of packed matrices on a GPU, whose lines are too short or too odd for aligned vectors.

Several lines are taken for one *fold*, which is a whole number of vectors. A thread steps from fold to fold, so each of
its lanes stays in one column.
"""

from .._extents import branchless, ceil_div, largest, power_of_two, round_up, smallest
from .._problems import Formula, traits_of
from .geometry import Geometry
from .gpu_spread import MAX_TURNS, MULTIPROCESSORS
from .kernel import Kernel, Schedule, is_adjacent, is_plain
from .traffic import Spread, kept_items, stores_outputs, streams_of

# A fold is whole sectors. If its lines are short it has more of them, to fill the tiles of several workgroups.
_FEWEST_LINES, _MOST_LINES, _WANTED_ELEMENTS = 16, 64, 2048
# Each line of a fold has partial results of its own, so fewer would make the workspace larger than the arrays.
_FEWEST_FOLDS = 32
# The partial results of a column that one thread combines.
_PARTIALS_FOR_A_THREAD = 4
# More partial results would take too long: for one workgroup to merge, or beside the few turns that make each.
_MOST_PARTIALS, _FEWEST_TURNS = 12288, 4
# The workgroups that run at once.
_WAVE = 3 * MULTIPROCESSORS
_LARGEST_TEAM, _MANY_VECTORS = 16, 2**15


def lines_in_fold(geometry: Geometry) -> int:
    wanted = smallest(_WANTED_ELEMENTS // geometry.kept[-1].extent, geometry.length // (2 * _FEWEST_FOLDS))
    return smallest(_MOST_LINES, power_of_two(largest(_FEWEST_LINES, wanted)))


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
    steps = [geometry.offsets[operand], *(loop.strides[operand] for loop in geometry.kept[:-1])]
    return tuple(it % width for it in steps)


def can_fold(formula: Formula, geometry: Geometry) -> bool:
    is_simple = traits_of(formula).kind == "nest" and not (formula.checks or formula.multiplies or geometry.lookups)
    if not (is_simple and formula.can_split and geometry.column and len(geometry.swept) == 1 and is_plain(geometry)):
        return False
    streams = streams_of(formula, geometry)
    return bool(streams) and is_packed(geometry, streams[0]) and geometry.length >= _FEWEST_FOLDS * _FEWEST_LINES


def merging_team(partials: int, threads: int) -> int:
    """The threads that combine so many partial results of a column."""
    return smallest(threads, power_of_two(partials / _PARTIALS_FOR_A_THREAD))


@branchless
def folded_spread(kernel: Kernel, geometry: Geometry) -> Spread:
    """Tiles are as wide as still fills the device. One wave of workgroups does, but stores do better in several."""
    schedule, folds = kernel.schedule, in_folds(geometry, kernel.schedule)
    items, most = kept_items(folds, schedule), _MOST_PARTIALS // lines_in_fold(geometry)
    team = 2 if items >= _MANY_VECTORS else 4
    while team < _LARGEST_TEAM and _leaves_idle(items * team, most, schedule):
        team *= 2
    tiles, turns = ceil_div(items * team, schedule.threads), ceil_div(folds.length, team * schedule.unroll)
    most = smallest(most, turns // _FEWEST_TURNS)
    has_waves = stores_outputs(kernel.formula) and most * tiles >= 2 * _WAVE
    splits = smallest(most, ceil_div(4 * _WAVE, tiles) if has_waves else _WAVE // tiles)
    return Spread(team, largest(1, splits, ceil_div(turns, MAX_TURNS)))


def _leaves_idle(threads: int, splits: int, schedule: Schedule) -> bool:
    """Part of the device, or much of the last tile."""
    return threads * splits < _WAVE * schedule.threads or 10 * round_up(threads, schedule.threads) > 11 * threads
